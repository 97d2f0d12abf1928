package main

import (
	"bytes"
	"cmp"
	"errors"
	"fmt"
	"io/fs"
	"net"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/nfsrdma/nfsrdma/backend"
	"github.com/nfsrdma/nfsrdma/backend/soft"
	"github.com/nfsrdma/nfsrdma/internal/client"
	"github.com/nfsrdma/nfsrdma/internal/nfs/nfs4proto"
	"github.com/nfsrdma/nfsrdma/internal/nfs/nlm"
	"github.com/nfsrdma/nfsrdma/internal/testing/servertest"
	"github.com/nfsrdma/nfsrdma/internal/testing/wait"
	"github.com/nfsrdma/nfsrdma/oncrpc"
	"github.com/nfsrdma/nfsrdma/xdr"
)

func writeKey(t *testing.T, path, digits string) {
	t.Helper()
	servertest.Must(t, os.WriteFile(path, []byte(strings.Repeat(digits, 32)+"\n"), 0o600))
}

func (s *lockSite) clusterDir() string { return s.flags[len(s.flags)-1] }

func TestClusterKeepsTheLocksOfADeadMember(t *testing.T) {
	a, b := newCluster(t, "--grace-period", "2s")
	other := b.staying()
	a.lock(0, 7, false, lockGranted)
	other.lock(1, 8, false, lockBlocked)
	fails(t, b.cluster("take", movingAddr), "still has clients of "+movingAddr)
	b.says(b.cluster("serves", "192.0.2.250"), "no")

	a.kill()
	other.lock(1, 9, false, lockInGrace)
	b.comesToSay(b.locks(), "new locks wait for the clients of ["+movingAddr+"]")
	other.unlocks(1, 9)
	b.says(b.locks(), "waiting exclusive 10-14 127.0.0.3")
	b.says(b.cluster(), "gone "+movingAddr, "(this server) settled "+stayingAddr)

	b.says(b.cluster("take", movingAddr), "Clients adopted: 1.")
	b.hosts[0].Notified(b.tcp.Addr())
	b.lock(0, 7, true, lockGranted)
	other.afterGrace(1, 9, lockBlocked)
	b.says(b.locks("release", "127.0.0.2"), "released: 1")
	b.hosts[1].Expect(nlm.ProgramNumber, 5).Reply(make([]byte, 8))
}

func TestClusterMovesAnAddressThereAndBack(t *testing.T) {
	a, b := newCluster(t)
	holder := a.opens("holder")
	servertest.Must(t, holder.lock(false))
	_, err := b.introduce("holder")
	wantStatus(t, err, nfs4proto.ErrDelay) // it has come before its record
	// One on each member, and neither may notice more than a wait.
	rivals := []*v4Client{a.staying().opens("rival0"), b.staying().opens("rival1")}
	for _, move := range [][2]*lockSite{{a, b}, {b, a}} {
		from, to := move[0], move[1]
		succeeds(t, from.cluster("release", movingAddr)...)
		from.says(from.cluster("serves", movingAddr), "no")
		from.says(from.cluster(), "This server has released: "+movingAddr)
		if clients := from.status(t).NFS4Clients; len(clients) != 1 {
			t.Errorf("want only the rival, and got %+v", clients)
		}
		wantStatus(t, rivals[0].lock(false), nfs4proto.ErrGrace)

		to.says(to.cluster("take", movingAddr), "Clients adopted: 1.")
		to.says(to.cluster("serves", movingAddr), "yes")
		before := holder.server
		holder = to.reopens()
		if !bytes.Equal(before.Scope, holder.server.Scope) {
			t.Errorf("the scope changes from %s to %s", before.Scope, holder.server.Scope)
		}
		for _, r := range rivals {
			wantStatus(t, r.lock(false), nfs4proto.ErrGrace)
		}
		servertest.Must(t, holder.lock(true))
		holder.complete()
		for _, r := range rivals {
			r.isDenied()
		}
	}
}

func TestClusterReleasesOnlyOneAddress(t *testing.T) {
	a, b := newCluster(t)
	other := a.staying()
	a.lock(0, 7, false, lockGranted)
	other.lock(1, 8, false, lockBlocked)
	succeeds(t, a.cluster("release", movingAddr)...)
	if out := succeeds(t, a.locks()...); strings.Contains(out, "held") || !strings.Contains(out, "waiting") {
		t.Errorf("want only the waiter:\n%s", out)
	}
	b.says(b.cluster("take", movingAddr), "Clients adopted: 1.")
	b.hosts[0].Notified(b.tcp.Addr())
	b.lock(0, 7, true, lockGranted)
	other.lock(1, 9, false, lockInGrace)
	fails(t, b.cluster("take", "192.0.2.250"), "does not listen on 192.0.2.250")
	fails(t, b.cluster("take", "gpu1"), "not an IP address")
}

// A socket that outlived its address would be in the way when both the address and the client,
// from the same port, are back. A reset leaves none.
func TestReleaseResetsTCPConnections(t *testing.T) {
	s := &lockSite{t: t, server: startServer(t, openDir(t), "--cluster-dir", t.TempDir())}
	conn, err := net.Dial("tcp", s.tcp.String())
	servertest.Must(t, err)
	defer conn.Close()
	wait.Eventually(t, "the connection is listed", func() bool { return len(s.status(t).Connections) == 1 })
	succeeds(t, s.cluster("release", movingAddr)...)
	servertest.Must(t, conn.SetReadDeadline(time.Now().Add(wait.Patience)))
	if _, err := conn.Read(make([]byte, 1)); !errors.Is(err, unix.ECONNRESET) {
		t.Errorf("got %v, want a reset", err)
	}
}

func TestReleaseClosesRDMAConnections(t *testing.T) {
	s := &lockSite{t: t, server: startServer(t, openDir(t), "--cluster-dir", t.TempDir())}
	c, err := client.Dial(t.Context(), client.URL{Transport: oncrpc.RDMA, Host: movingAddr, Port: s.rdma.Port()}, client.Config{Providers: []backend.Provider{soft.New(soft.Config{})}})
	servertest.Must(t, err)
	defer c.Close()
	has := func(n int) func() bool { return func() bool { return len(s.status(t).Connections) == n } }
	wait.Eventually(t, "the connection is listed", has(1))
	succeeds(t, s.cluster("release", movingAddr)...)
	wait.Eventually(t, "the connection ends", has(0))
}

func TestClusterOutlastsADeathInTheGracePeriod(t *testing.T) {
	a, b := newCluster(t)
	c := a.member(t.TempDir())
	servertest.Must(t, a.opens("holder").lock(false))
	rival := c.staying().opens("rival")
	a.kill()
	wantStatus(t, rival.lock(false), nfs4proto.ErrGrace)
	b.says(b.cluster("take", movingAddr), "Clients adopted: 1.")
	servertest.Must(t, b.reopens().lock(true))
	b.kill()
	wantStatus(t, rival.lock(false), nfs4proto.ErrGrace)

	// The first is back, and has no claim to what has been taken from it.
	a = a.member(a.stateDir)
	_, err := a.introduce("holder")
	wantStatus(t, err, nfs4proto.ErrDelay)
	a.says(a.cluster("take", movingAddr), "Clients adopted: 1.")
	holder := a.reopens()
	servertest.Must(t, holder.lock(true))
	holder.complete()
	rival.isDenied()
}

func TestClusterWaitsForARestart(t *testing.T) {
	a, b := newCluster(t)
	servertest.Must(t, a.opens("holder").lock(false))
	rival := b.staying().opens("rival")
	for _, end := range []func(*lockSite){(*lockSite).kill, func(s *lockSite) { s.stop() }} {
		end(a)
		wantStatus(t, rival.lock(false), nfs4proto.ErrGrace)
		a = a.member(a.stateDir)
		holder := a.reopens()

		// A lock that is not yet dropped, or not yet given back, only puts the reclaim off.
		f, err := os.OpenFile(a.dir+"/db", os.O_RDWR, 0)
		servertest.Must(t, err)
		servertest.Must(t, unix.FcntlFlock(f.Fd(), unix.F_SETLK, &unix.Flock_t{Type: unix.F_WRLCK}))
		wantStatus(t, holder.lock(true), nfs4proto.ErrDelay)
		f.Close()

		servertest.Must(t, holder.lock(true))
		holder.complete()
		rival.isDenied()
	}
}

func TestClusterDirectoryOnAnotherFilesystem(t *testing.T) {
	elsewhere, err := os.MkdirTemp("/dev/shm", "") //nolint:usetesting // it must be on another filesystem
	servertest.Must(t, err)
	t.Cleanup(func() { os.RemoveAll(elsewhere) })
	startServer(t, openDir(t), "--cluster-dir", elsewhere).log.Await(t, "no export seems to be on the filesystem")
}

func TestClusterForgetsAMemberWithoutClients(t *testing.T) {
	a, b := newCluster(t)
	a.kill()
	b.afterGrace(0, 7, lockGranted)
	if out := succeeds(t, b.cluster()...); strings.Count(out, "\n") != 2 {
		t.Errorf("want one member:\n%s", out)
	}
}

func TestJoiningAClusterKeepsLocks(t *testing.T) {
	s := newLockSite(t)
	fails(t, s.cluster(), "without --cluster-dir")
	s.crash()
	shared := s.dir + "/cluster"
	servertest.Must(t, os.Mkdir(shared, 0o755))
	s.server = startServerOn(t, s.stateDir, append(s.flags, "--cluster-dir", shared)...)
	s.hosts[0].Notified(s.tcp.Addr())
	s.lock(1, 8, false, lockInGrace)
	s.lock(0, 7, true, lockGranted)
	if out, err := program(t, "ls", s.tcpURL(shared)).CombinedOutput(); err == nil {
		t.Errorf("the cluster directory is served:\n%s", out)
	}
}

func TestLocksAdoptInACluster(t *testing.T) {
	a, b := newCluster(t)
	alone := *a
	alone.flags = a.flags[:len(a.flags)-2]
	dead := alone.member(t.TempDir())
	dead.lock(0, 7, false, lockGranted)
	dead.kill()
	a.says(a.locks("adopt", dead.stateDir), "Clients adopted: 1.")
	b.staying().lock(1, 8, false, lockInGrace)
	a.lock(0, 7, true, lockGranted)
}

func TestALostClusterDirectoryStopsNewLocks(t *testing.T) {
	a, b := newCluster(t)
	a.lock(0, 7, false, lockGranted)
	b.staying().lock(1, 8, false, lockBlocked)
	b.says(b.cluster("serves", movingAddr), "yes")
	members := a.clusterDir() + "/members"
	servertest.Must(t, os.Rename(members, members+".away"))
	a.kill()
	b.staying().lock(1, 9, false, lockInGrace)
	b.log.Await(t, "the cluster directory cannot be used")
	if problems := b.status(t).Problems; len(problems) != 1 {
		t.Errorf("the problems are %q", problems)
	}
	b.says(b.cluster("serves", movingAddr), "no")
	fails(t, b.cluster("release", movingAddr), "no such file")
	servertest.Must(t, os.Rename(members+".away", members))
	b.says(b.cluster("take", movingAddr), "Clients adopted: 1.")
}

// contentOf returns the names and contents of all beneath dir.
func contentOf(t *testing.T, dir string) (all string) {
	servertest.Must(t, filepath.WalkDir(dir, func(path string, _ fs.DirEntry, err error) error {
		text, _ := os.ReadFile(path) // a directory has none
		all += fmt.Sprintf("%s %q\n", path, text)
		return err
	}))
	return all
}

// TestClusterFixture starts on a directory of version 1, and on spoilt copies of it.
func TestClusterFixture(t *testing.T) {
	key, otherKey := t.TempDir()+"/key", t.TempDir()+"/key"
	writeKey(t, key, "ab")
	writeKey(t, otherKey, "cd")
	fixture := func() string {
		dir := t.TempDir()
		servertest.Must(t, os.CopyFS(dir, os.DirFS("testdata/cluster-v1")))
		return dir
	}
	s := &lockSite{t: t, server: startServer(t, openDir(t), "--key-file", key, "--cluster-dir", fixture())}
	s.says(s.cluster(), "node0-1a2b3c gone 192.0.2.250 192.0.2.251")

	const member = "members/node0-1a2b3c.00c0ffee0001/"
	for _, c := range []struct{ file, content, name, key, says string }{
		{name: "absent", says: "does not exist"},
		{name: "format", says: "not a directory"},
		{name: "members", says: "has other files"},
		{key: otherKey, says: "same --key-file"},
		{file: "format", content: "nfsrdmad cluster 2\n", says: "newer"},
		{file: "format", content: "nfsrdmad state 1\nkey-check 0000000000000000\n", says: "no cluster directory"},
		{file: "alive", says: "alive: no such file"},
		{file: member + "holders", content: "nfsrdmad holders 1\n", says: "00c0ffee0001: damaged"},
		{file: member + "clients", content: "nfsrdmad clients 2\n", says: "newer"},
	} {
		dir := fixture()
		if c.content != "" {
			writeFile(t, filepath.Join(dir, c.file), c.content)
		} else if c.file != "" {
			servertest.Must(t, os.Remove(filepath.Join(dir, c.file)))
		}
		before := contentOf(t, dir)
		args := serveArgs(t.TempDir(), openDir(t), "--log-level", "error", "--key-file", cmp.Or(c.key, key), "--cluster-dir", filepath.Join(dir, c.name))
		fails(t, args, "cluster directory "+dir, c.says)
		if after := contentOf(t, dir); after != before {
			t.Errorf("%s: the directory changes from\n%sto\n%s", c.says, before, after)
		}
	}
}

// A client repeats a LOCK whose answer was lost in a move. It has not reclaimed that lock.
func TestAReleaseVoidsAnswers(t *testing.T) {
	s := newLockSite(t, "--cluster-dir", t.TempDir())
	conn, err := (&net.Dialer{LocalAddr: &net.UDPAddr{IP: s.hosts[0].Addr.AsSlice()}}).Dial("udp", s.tcp.String())
	servertest.Must(t, err)
	c := oncrpc.NewClient(conn, oncrpc.ClientConfig{})
	defer c.Close()
	repeat := func(want lockStatus) {
		t.Helper()
		header := oncrpc.CallHeader{XID: 77, Program: nlm.ProgramNumber, Version: nlm.Version, Procedure: 2, Cred: oncrpc.Credential{Flavor: oncrpc.AuthSys}}
		var reply oncrpc.Reply
		servertest.Must(t, c.Do(t.Context(), &oncrpc.Request{CallHeader: header, Args: s.lockArgs(0, 7, false)}, &reply))
		results := xdr.NewDecoder(reply.Results)
		if _, got := results.Opaque(0), lockStatus(results.Uint32()); got != want {
			t.Fatalf("LOCK gives %d, want %d", got, want)
		}
	}
	repeat(lockGranted)
	for range 2 { // the second release falls in the grace period
		succeeds(t, s.cluster("release", movingAddr)...)
		s.says(s.cluster("take", movingAddr), "Clients adopted: 1.")
		s.hosts[0].Notified(s.tcp.Addr())
		repeat(lockInGrace)
	}
	s.lock(0, 7, true, lockGranted)
}

// A client repeats a reclaim that a member has died over. Linux takes any refusal as final.
func TestAnEarlyReclaimWaitsForItsRecord(t *testing.T) {
	a, b := newCluster(t)
	a.lock(0, 7, false, lockGranted)
	a.kill()
	take := program(t, b.cluster("take", movingAddr)...)
	var taking sync.WaitGroup
	defer taking.Wait()
	taking.Go(func() {
		b.log.Await(t, "a reclaim waits")
		if err := take.Run(); err != nil {
			t.Error(err)
		}
	})
	b.lock(0, 7, true, lockGranted)
}

func TestAdoptingWithoutNFS3FreesNoLock(t *testing.T) {
	a, _ := newCluster(t)
	only4 := *a
	only4.flags = append(slices.Clone(a.flags), "--nfs-versions", "4")
	b := only4.member(t.TempDir())
	servertest.Must(t, b.staying().opens("holder").lock(false))
	// The same host, by NFSv3.
	gone := a.clusterDir() + "/members/dead.000000000001"
	record := t.TempDir()
	writeFile(t, record+"/holders", "nfsrdmad holders 1\nstate 1\nclient 127.0.0.1 server 127.0.0.1\nend\n")
	servertest.Must(t, os.Rename(record, gone))
	succeeds(t, b.cluster("take", movingAddr)...)
	b.log.Await(t, "loses the locks")
	b.says(b.locks(), "held exclusive 10-14 127.0.0.1")
	wait.Eventually(t, "the member is removed", func() bool { _, err := os.Stat(gone); return err != nil })
}

func TestLoopbackIsTakenBesideItsOtherUsers(t *testing.T) {
	a, b := newCluster(t)
	c := a.member(t.TempDir())
	a.opens("on-a")
	c.opens("on-c")
	a.kill()
	b.says(b.cluster("take", movingAddr), "Clients adopted: 1.")
}
