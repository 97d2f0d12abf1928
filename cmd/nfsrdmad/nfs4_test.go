package main

import (
	"encoding/json"
	"io"
	"net/http"
	"net/netip"
	"os"
	"path/filepath"
	"regexp"
	"strings"
	"testing"

	"github.com/nfsrdma/nfsrdma/internal/client"
	"github.com/nfsrdma/nfsrdma/internal/daemon"
	"github.com/nfsrdma/nfsrdma/internal/nfs/nfs4proto"
	"github.com/nfsrdma/nfsrdma/internal/ops/activity"
	"github.com/nfsrdma/nfsrdma/internal/ops/admin"
	"github.com/nfsrdma/nfsrdma/internal/testing/servertest"
	"github.com/nfsrdma/nfsrdma/internal/testing/transcript"
	"github.com/nfsrdma/nfsrdma/oncrpc"
)

// openByNFS4 opens a file over TCP, as a new client. do runs an operation on the file.
func (s *server) openByNFS4(t *testing.T, path string) (session *client.Session, open nfs4proto.Stateid, do func(nfs4proto.Op) error) {
	t.Helper()
	ctx := t.Context()
	c, err := client.Dial(ctx, client.URL{Transport: oncrpc.TCP, Host: s.tcp.Addr().String(), Port: s.tcp.Port()}, client.Config{})
	servertest.Must(t, err)
	t.Cleanup(func() { c.Close() })
	session, err = c.NewSession(ctx)
	servertest.Must(t, err)
	servertest.Must(t, session.Do(ctx, nfs4proto.Op{Code: nfs4proto.OpReclaimComplete, Args: new(nfs4proto.ReclaimCompleteArgs)}))
	handle, _, err := session.Walk(ctx, path)
	servertest.Must(t, err)
	do = func(op nfs4proto.Op) error {
		return session.Do(ctx, nfs4proto.Op{Code: nfs4proto.OpPutFH, Args: &handle}, op)
	}
	var opened nfs4proto.OpenResult
	args := nfs4proto.OpenArgs{Share: nfs4proto.Share{Access: nfs4proto.UseBoth}, Claim: nfs4proto.ClaimHandle}
	servertest.Must(t, do(nfs4proto.Op{Code: nfs4proto.OpOpen, Args: &args, Result: &opened}))
	return session, opened.Stateid, do
}

func (s *lockSite) lockByNFS4() *client.Session {
	session, open, do := s.openByNFS4(s.t, s.dir+"/db")
	args := nfs4proto.LockArgs{Type: nfs4proto.WriteLock, Range: nfs4proto.Range{Offset: 100, Length: 5}, First: true, Stateid: open}
	servertest.Must(s.t, do(nfs4proto.Op{Code: nfs4proto.OpLock, Args: &args}))
	return session
}

func TestNFS4IsCounted(t *testing.T) {
	dir, err := filepath.EvalSymlinks(openDir(t))
	servertest.Must(t, err)
	writeFile(t, dir+"/f", "")
	s := startServer(t, dir, "--no-root-squash", "--metrics", "127.0.0.1:0")
	var lines transcript.Text
	top := program(t, "top", "--json", "--interval", "100ms", "--state-dir", s.stateDir)
	top.Stdout = &lines
	servertest.Must(t, top.Start())
	defer func() {
		_ = top.Process.Signal(os.Interrupt)
		_ = top.Wait()
	}()
	lines.Await(t, "calls")

	session, open, do := s.openByNFS4(t, dir+"/f")
	servertest.Must(t, do(nfs4proto.Op{Code: nfs4proto.OpWrite, Args: &nfs4proto.WriteArgs{Stateid: open, Data: make([]byte, 301)}}))
	for range 3 { // each counts once, even if it is first hurried in vain
		servertest.Must(t, do(nfs4proto.Op{Code: nfs4proto.OpRead, Args: &nfs4proto.ReadArgs{Stateid: open, Count: 500}}))
	}
	if _, _, err := session.Walk(t.Context(), dir+"/absent"); err == nil {
		t.Fatal("a missing file is found")
	}

	var r activity.Report
	servertest.Must(t, json.Unmarshal([]byte(lines.Await(t, `(?m)^(.*"procedure":"WRITE","nfs_version":"4.2".*)\n`)[1]), &r))
	if r.Total.WrittenBytes != 301 || r.Exports[0].Path != dir || r.Clients[0].Transport != "tcp" || int(*r.Users[0].UID) != os.Geteuid() {
		t.Errorf("got %+v", r)
	}
	lines.Await(t, `"path":"`+regexp.QuoteMeta(dir)+`/f"[^}]*"written_bytes":301`)

	status := s.status(t)
	resp, err := http.Get("http://" + status.Listeners[len(status.Listeners)-1].Address.String() + "/metrics")
	servertest.Must(t, err)
	defer resp.Body.Close()
	scrape, _ := io.ReadAll(resp.Body) // what is missing fails the test
	wantMatches(t, string(scrape),
		`^nfsrdmad_read_bytes_total{transport="tcp"} 903$`, `^nfsrdmad_written_bytes_total{transport="tcp"} 301$`,
		`^nfsrdmad_calls_total{procedure="READ",program="nfs",transport="tcp"} 3$`,
		`^nfsrdmad_call_errors_total{procedure="LOOKUP",program="nfs",status="NOENT",transport="tcp"} 1$`,
		`^nfsrdmad_nfs4_operations_total{operation="READ",transport="tcp"} 3$`,
		`^nfsrdmad_nfs_calls_total{nfs_version="4.2",transport="tcp"} [1-9]`, `^nfsrdmad_nfs4_opens 1$`)
	wantMatches(t, succeeds(t, "status", "--state-dir", s.stateDir), `^NFS versions: 3, 4.1, 4.2$`, `^127.0.0.1 +tcp +4.2 +1 +0 +no +\d+s +nfsrdmad \w+$`)
}

func TestLocksOfNFS4(t *testing.T) {
	s := newLockSite(t)
	session := s.lockByNFS4()
	s.says(s.locks(), "held exclusive 100-104 127.0.0.1 nfsrdmad", " - 4 "+s.dir+"/db")
	s.says(s.locks("release", "127.0.0.1"), "released: 1")
	if err := session.Do(t.Context()); err == nil {
		t.Error("the session has outlasted its locks")
	}
	s.says(s.locks("--json"), `"locks":[],"delegations":[]`)

	s.lockByNFS4()
	s.lock(0, 7, false, lockGranted)
	s.stop()
	dead := s.stateDir
	s.server = startServer(t, append(s.flags, "--key-file", filepath.Join(dead, "key"))...)
	s.says(s.locks("adopt", dead), "Clients adopted: 2.")
	s.hosts[0].Notified(s.tcp.Addr())
	s.says(s.locks("release", "127.0.0.2"), "released: 0")
	s.says(s.locks(), "reclaim theirs: 127.0.0.1 No locks")
	s.says(s.locks("release", "127.0.0.1"), "released: 0")
	s.lock(1, 8, false, lockGranted)
}

func TestDelegationsAreListed(t *testing.T) {
	var out strings.Builder
	addr := netip.MustParseAddr("192.0.2.7")
	servertest.Must(t, printLocks(&out, &admin.LockReport{Delegations: []admin.Delegation{
		{Path: "/a", Client: addr, Name: "gpu\x1b1"}, {Inode: 7, Client: addr, Name: "gpu2", Recalled: true},
	}}))
	wantMatches(t, out.String(), `^held +192.0.2.7 +"gpu\\x1b1" +/a$`, `^recalled +192.0.2.7 +gpu2 +\(inode 7\)$`)
}

func TestServeWithoutNFS3(t *testing.T) {
	s := newLockSite(t)
	s.crash()
	s.server = startServerOn(t, s.stateDir, append(s.flags, "--nfs-versions", "4", "--mount-port", "0")...)
	s.log.Await(t, "loses the locks")
	s.lockByNFS4() // no grace period waits for the client of NFSv3
	if status := s.status(t); len(status.Problems)+len(status.Notes) > 0 || len(status.Listeners) != 1 {
		t.Errorf("got %+v", status)
	}
	url := client.URL{Transport: oncrpc.TCP, Host: s.tcp.Addr().String(), Port: s.tcp.Port(), MountPort: s.tcp.Port(), Path: s.dir}.String()
	fails(t, []string{"ls", url}, "serves only NFSv4", "--nfs-versions")
}

func TestHintsNameTheVersions(t *testing.T) {
	for versions, want := range map[string]string{
		"3,4": `^  mount -t nfs -o vers=4.2,proto=tcp,port=2049 192.0.2.1:/home /mnt\nFor NFSv3, write vers=3,mountproto=tcp,mountport=2049,nolock in place of vers=4.2, and the path /srv/home.\n`,
		"4.1": `^  mount -t nfs -o vers=4.1,proto=tcp,port=2049 192.0.2.1:/home /mnt\n\z`,
		"3":   `^  mount -t nfs -o vers=3,proto=tcp,port=2049,mountproto=tcp,mountport=2049,nolock 192.0.2.1:/srv/home /mnt\nWith nolock`,
	} {
		tcp := netip.MustParseAddrPort("192.0.2.1:2049")
		served, err := daemon.ParseVersions(versions)
		servertest.Must(t, err)
		var hints strings.Builder
		printHints(&hints, daemon.Reach{TCP: tcp, Host: tcp.Addr(), Path: "/srv/home", NFS4Path: "/home", Versions: served})
		wantMatches(t, hints.String(), want)
	}
}
