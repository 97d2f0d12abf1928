package main

import (
	"context"
	"encoding/json"
	"fmt"
	"net"
	"net/netip"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/nfsrdma/nfsrdma/internal/nfs/nfsproto"
	"github.com/nfsrdma/nfsrdma/internal/nfs/nlm"
	"github.com/nfsrdma/nfsrdma/internal/nfs/nsm"
	"github.com/nfsrdma/nfsrdma/internal/nfs/nsm/nsmtest"
	"github.com/nfsrdma/nfsrdma/internal/ops/admin"
	"github.com/nfsrdma/nfsrdma/internal/testing/transcript"
	"github.com/nfsrdma/nfsrdma/internal/testing/wait"
	"github.com/nfsrdma/nfsrdma/oncrpc"
	"github.com/nfsrdma/nfsrdma/xdr"
)

// A lockSite is a served directory with the file "db", and two clients.
type lockSite struct {
	*server
	t      *testing.T
	dir    string
	flags  []string
	hosts  []*nsmtest.Host
	handle []byte
}

func newLockSite(t *testing.T, flags ...string) *lockSite {
	hosts, port := nsmtest.Hosts(t, 2)
	s := &lockSite{t: t, dir: openDir(t), hosts: hosts}
	writeFile(t, s.dir+"/db", "")
	s.flags = append([]string{s.dir, "--allow", "127.0.0.0/8", "--no-root-squash", "--backend", "off", "--grace-period", "1h", "--client-portmap-port", fmt.Sprint(port)}, flags...)
	s.server = startServer(t, s.flags...)

	mounted := s.call(0, nfsproto.MountProgram, 3, 1, xdr.AppendOpaque(nil, s.dir))
	mounted.Uint32()
	found := s.call(0, nfsproto.Program, 3, 3, xdr.AppendOpaque(xdr.AppendOpaque(nil, mounted.Opaque(64)), "db"))
	found.Uint32()
	s.handle = found.Opaque(64)
	return s
}

func (s *lockSite) call(host int, program oncrpc.ProgramNumber, version oncrpc.Version, procedure oncrpc.ProcedureNumber, args []byte) *xdr.Decoder {
	s.t.Helper()
	conn, err := (&net.Dialer{LocalAddr: &net.TCPAddr{IP: s.hosts[host].Addr.AsSlice()}}).Dial("tcp", s.tcp.String())
	if err != nil {
		s.t.Fatal(err)
	}
	c := oncrpc.NewClient(conn, oncrpc.ClientConfig{})
	defer c.Close()
	ctx, cancel := context.WithTimeout(s.t.Context(), wait.Patience)
	defer cancel()
	header := oncrpc.CallHeader{Program: program, Version: version, Procedure: procedure, Cred: oncrpc.Credential{Flavor: oncrpc.AuthSys}}
	var reply oncrpc.Reply
	if err := c.Do(ctx, &oncrpc.Request{CallHeader: header, Args: args}, &reply); err != nil {
		s.t.Fatal(err)
	}
	return new(xdr.NewDecoder(reply.Results))
}

type lockStatus uint32

const (
	lockGranted lockStatus = 0
	lockNoLocks lockStatus = 2
	lockBlocked lockStatus = 3
	lockInGrace lockStatus = 4
)

// lockArgs asks for bytes 10 to 14 for a process, and would wait.
func (s *lockSite) lockArgs(host int, process uint32, reclaim bool) []byte {
	args := xdr.AppendBool(xdr.AppendBool(xdr.AppendOpaque(nil, ""), true), true)
	args = xdr.AppendOpaque(xdr.AppendOpaque(xdr.AppendOpaque(args, []string{"gpu1", "gpu\x1b2"}[host]), s.handle), "")
	args = xdr.AppendUint64(xdr.AppendUint64(xdr.AppendUint32(args, process), uint64(10)), uint64(5))
	return xdr.AppendUint32(xdr.AppendBool(args, reclaim), uint32(3))
}

func (s *lockSite) lock(host int, process uint32, reclaim bool, want lockStatus) {
	s.t.Helper()
	results := s.call(host, nlm.ProgramNumber, nlm.Version, 2, s.lockArgs(host, process, reclaim))
	if _, got := results.Opaque(0), lockStatus(results.Uint32()); got != want || results.Err() != nil {
		s.t.Fatalf("LOCK gives %d, want %d", got, want)
	}
}

func (s *lockSite) locks(args ...string) []string {
	return slices.Concat([]string{"locks"}, args, []string{"--state-dir", s.stateDir})
}

// crash has a server on the same state grant a lock, and then ends it by kill -9.
func (s *lockSite) crash() {
	s.stop()
	cmd := program(s.t, serveArgs(s.stateDir, s.flags...)...)
	var stdout transcript.Text
	cmd.Stdout = &stdout
	if err := cmd.Start(); err != nil {
		s.t.Fatal(err)
	}
	s.tcp = netip.MustParseAddrPort(stdout.Await(s.t, `tcp=(\S+) `)[1])
	s.lock(0, 7, false, lockGranted)
	_ = cmd.Process.Kill()
	_ = cmd.Wait()
}

func (s *lockSite) says(args []string, want ...string) {
	s.t.Helper()
	out := strings.Join(strings.Fields(succeeds(s.t, args...)), " ")
	for _, text := range want {
		if !strings.Contains(out, text) {
			s.t.Errorf("nfsrdmad %q lacks %q: %s", args, text, out)
		}
	}
}

func TestLocksListsAndReleases(t *testing.T) {
	s := newLockSite(t, "--max-locks-per-address", "1")
	s.log.Await(t, `(?s)must mount with nolock.*,nolock .*\nWith nolock, `)
	s.says(s.locks(), "NFSv3 clients cannot lock", "--portmap off", "No locks are held.")
	s.lock(0, 7, false, lockGranted)
	s.lock(1, 8, false, lockBlocked)
	s.lock(1, 9, false, lockNoLocks)
	path := s.dir + "/db"
	s.says(s.locks(), "held exclusive 10-14 127.0.0.2 gpu1 7 3 "+path, `waiting exclusive 10-14 127.0.0.3 "gpu\x1b2" 8 3 `+path)
	var report admin.LockReport
	if err := json.Unmarshal([]byte(succeeds(t, s.locks("--json")...)), &report); err != nil || len(report.Locks) != 2 {
		t.Fatalf("%+v: %v", report, err)
	}
	got := report.Locks[0]
	if want := (admin.Lock{Path: path, Inode: got.Inode, Client: s.hosts[0].Addr, Name: "gpu1", Process: 7, Version: "3", Mode: "exclusive", Offset: 10, Length: 5}); got != want {
		t.Errorf("got %+v, want %+v", got, want)
	}

	fails(t, s.locks("release", "gpu1"), "not an IP address")
	fails(t, s.locks("release", "127.0.0.9"), "has no locks")
	s.says(s.locks("release", "127.0.0.2"), "released: 1")
	s.hosts[1].Expect(nlm.ProgramNumber, 5).Reply(make([]byte, 8))
	s.says(s.locks(), "held exclusive 10-14 127.0.0.3")

	s.call(1, nsm.ProgramNumber, nsm.Version, 6, xdr.AppendUint32(xdr.AppendOpaque(nil, "gpu\x1b2"), uint32(5)))
	s.says(s.locks("--json"), `"locks":[]`)
	s.stop()
	s.server = startServerOn(t, s.stateDir, s.flags...)
	s.lock(0, 7, false, lockGranted) // no holders, so no grace period
}

func TestLocksCountAgainstDescriptors(t *testing.T) {
	s := newLockSite(t, "--max-descriptors", "64")
	s.lock(0, 0, false, lockGranted)
	for host, waiters := range []uint32{23, 8} {
		for process := range waiters {
			s.lock(host, 1+process, false, lockBlocked)
		}
		s.lock(host, 99, false, lockNoLocks)
	}
}

func TestLocksSurviveKill(t *testing.T) {
	s := newLockSite(t)
	s.crash()
	s.server = startServerOn(t, s.stateDir, s.flags...)
	s.hosts[0].Notified(s.tcp.Addr())
	s.lock(1, 8, false, lockInGrace)
	s.lock(0, 7, true, lockGranted)
	s.says(s.locks(), "reclaim theirs: 127.0.0.2", "held exclusive 10-14 127.0.0.2")

	s.stop()
	writeFile(t, s.stateDir+"/holders", "nfsrdmad holders 1\n")
	fails(t, serveArgs(s.stateDir, s.dir), s.stateDir, "holders", "remove it")
}

func TestHoldersOutlastAFailedStart(t *testing.T) {
	s := newLockSite(t)
	s.crash()
	busy := fmt.Sprint(startServer(t, s.dir).tcp.Port())
	fails(t, serveArgs(s.stateDir, append(s.flags, "--log-level", "error", "--tcp-port", busy)...), "already in use")
	s.server = startServerOn(t, s.stateDir, s.flags...)
	s.hosts[0].Notified(s.tcp.Addr())
	s.lock(1, 8, false, lockInGrace)
	s.lock(0, 7, true, lockGranted)
}

func TestLocksAdopt(t *testing.T) {
	s := newLockSite(t)
	s.crash()
	dead := s.stateDir
	s.server = startServer(t, append(s.flags, "--key-file", filepath.Join(dead, "key"))...)
	fails(t, s.locks("adopt", s.stateDir), "still running")
	fails(t, s.locks("adopt", s.dir), "not a server's state directory")
	if names, _ := os.ReadDir(s.dir); len(names) != 1 {
		t.Errorf("adopt has left %v", names)
	}
	s.says(s.locks("adopt", dead), "Clients adopted: 1.")
	s.hosts[0].Notified(s.tcp.Addr())
	s.lock(1, 8, false, lockInGrace)
	s.lock(0, 7, true, lockGranted)
	s.says(s.locks("adopt", dead), "no lock holders")

	// An address can be bound without being the host's: any under ip_nonlocal_bind, and a group's always.
	writeFile(t, dead+"/holders", "nfsrdmad holders 1\nstate 1\nclient 127.0.0.2 server 224.0.0.1\nend\n")
	fails(t, s.locks("adopt", dead), "224.0.0.1")
	writeFile(t, dead+"/holders", "nfsrdmad holders 1\nstate 1\nclient 127.0.0.2 server 192.0.2.77\nend\n")
	fails(t, s.locks("adopt", dead), "192.0.2.77", "name the address")
	fails(t, s.locks("adopt", dead, "gpu1"), "not an IP address")
	s.says(s.locks("adopt", dead, "192.0.2.77"), "Clients adopted: 1.")
}
