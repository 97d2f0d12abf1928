package main

import (
	"errors"
	"net"
	"slices"
	"strings"
	"testing"

	"github.com/nfsrdma/nfsrdma/internal/nfs/nfs4proto"
	"github.com/nfsrdma/nfsrdma/internal/nfs/nlm"
	"github.com/nfsrdma/nfsrdma/internal/testing/servertest"
	"github.com/nfsrdma/nfsrdma/internal/testing/wait"
	"github.com/nfsrdma/nfsrdma/oncrpc"
)

// The addresses of the tests' cluster. Every member listens on both, on ports of its own.
const movingAddr, stayingAddr = "127.0.0.1", "127.0.0.100"

// newCluster returns two members that serve one directory.
func newCluster(t *testing.T, flags ...string) (a, b *lockSite) {
	key := t.TempDir() + "/key"
	writeKey(t, key, "ab")
	a = newLockSite(t, append([]string{"--key-file", key, "--listen", stayingAddr}, flags...)...)
	a.stop()
	a.flags = append(a.flags, "--cluster-dir", t.TempDir())
	return a.member(a.stateDir), a.member(t.TempDir())
}

// member starts a server like s, which the test may kill.
func (s *lockSite) member(stateDir string) *lockSite {
	m := *s
	m.server = launch(s.t, program(s.t, serveArgs(stateDir, s.flags...)...), stateDir)
	s.t.Cleanup(func() {
		if m.cmd.ProcessState == nil {
			m.stop()
		}
	})
	return &m
}

func (s *lockSite) kill() {
	_ = s.cmd.Process.Kill()
	_ = s.cmd.Wait()
}

// staying returns s as the clients of stayingAddr see it.
func (s *lockSite) staying() *lockSite {
	view := *s
	view.server = &server{stateDir: s.stateDir}
	for _, l := range s.status(s.t).Listeners {
		if l.Transport == "tcp" && l.Address.Addr().String() == stayingAddr {
			view.tcp = l.Address
		}
	}
	return &view
}

func (s *lockSite) cluster(args ...string) []string {
	return slices.Concat([]string{"cluster"}, args, []string{"--state-dir", s.stateDir})
}

// comesToSay waits until a command's output has text.
func (s *lockSite) comesToSay(args []string, text string) {
	s.t.Helper()
	wait.Eventually(s.t, text, func() bool { return strings.Contains(strings.Join(strings.Fields(succeeds(s.t, args...)), " "), text) })
}

// afterGrace asks for a lock until the answer is not that of a grace period.
func (s *lockSite) afterGrace(host int, process uint32, want lockStatus) {
	s.t.Helper()
	got := lockInGrace
	wait.Eventually(s.t, "the grace period ends", func() bool {
		results := s.call(host, nlm.ProgramNumber, nlm.Version, 2, s.lockArgs(host, process, false))
		_, got = results.Opaque(0), lockStatus(results.Uint32())
		return got != lockInGrace
	})
	if got != want {
		s.t.Fatalf("LOCK gives %d, want %d", got, want)
	}
}

// unlocks frees what lockArgs asks for.
func (s *lockSite) unlocks(host int, process uint32) {
	s.t.Helper()
	args := s.lockArgs(host, process, false)
	// UNLOCK lacks the two flags after the cookie, and the two words at the end.
	results := s.call(host, nlm.ProgramNumber, nlm.Version, 4, slices.Concat(args[:4], args[12:len(args)-8]))
	if _, got := results.Opaque(0), lockStatus(results.Uint32()); got != lockGranted {
		s.t.Fatalf("UNLOCK gives %d", got)
	}
}

// A v4Client keeps its name from one server to the next, and repeats nothing.
type v4Client struct {
	site     *lockSite
	conn     *oncrpc.Client
	server   nfs4proto.ExchangeIDResult
	position nfs4proto.Position
	open     nfs4proto.Stateid
}

func (s *lockSite) introduce(name string) (*v4Client, error) {
	conn, err := net.Dial("tcp", s.tcp.String())
	servertest.Must(s.t, err)
	c := &v4Client{site: s, conn: oncrpc.NewClient(conn, oncrpc.ClientConfig{})}
	s.t.Cleanup(func() { c.conn.Close() })
	if err := c.compound(nfs4proto.Op{Code: nfs4proto.OpExchangeID, Args: &nfs4proto.ExchangeIDArgs{Owner: []byte(name)}, Result: &c.server}); err != nil {
		return nil, err
	}
	limits := nfs4proto.Channel{MaxCall: 4096, MaxReply: 4096, MaxCachedReply: 4096, MaxOperations: 8, Slots: 1}
	var created nfs4proto.CreateSessionResult
	err = c.compound(nfs4proto.Op{Code: nfs4proto.OpCreateSession, Result: &created, Args: &nfs4proto.CreateSessionArgs{
		Client: c.server.Client, SessionTerms: nfs4proto.SessionTerms{Sequence: c.server.Sequence, Fore: limits, Back: limits},
	}})
	c.position.Session = created.Session
	return c, err
}

func (c *v4Client) compound(ops ...nfs4proto.Op) error {
	header := oncrpc.CallHeader{Program: 100003, Version: nfs4proto.Version, Procedure: nfs4proto.ProcCompound, Cred: oncrpc.Credential{Flavor: oncrpc.AuthSys}}
	var reply oncrpc.Reply
	if err := c.conn.Do(c.site.t.Context(), &oncrpc.Request{CallHeader: header, Args: nfs4proto.AppendCompound(nil, 2, ops...)}, &reply); err != nil {
		return err
	}
	_, err := nfs4proto.ParseReply(slices.Clone(reply.Results), ops...)
	return err
}

// do runs an operation on the site's file.
func (c *v4Client) do(op nfs4proto.Op) error {
	c.position.Sequence++
	return c.compound(
		nfs4proto.Op{Code: nfs4proto.OpSequence, Args: &nfs4proto.SequenceArgs{Position: c.position}, Result: new(nfs4proto.SequenceResult)},
		nfs4proto.Op{Code: nfs4proto.OpPutFH, Args: new(nfs4proto.Handle(c.site.handle))}, op)
}

func (c *v4Client) openBy(claim nfs4proto.Claim) {
	c.site.t.Helper()
	var opened nfs4proto.OpenResult
	args := nfs4proto.OpenArgs{Share: nfs4proto.Share{Access: nfs4proto.UseBoth}, Claim: claim}
	servertest.Must(c.site.t, c.do(nfs4proto.Op{Code: nfs4proto.OpOpen, Args: &args, Result: &opened}))
	c.open = opened.Stateid
}

func (c *v4Client) complete() {
	c.site.t.Helper()
	servertest.Must(c.site.t, c.do(nfs4proto.Op{Code: nfs4proto.OpReclaimComplete, Args: new(nfs4proto.ReclaimCompleteArgs)}))
}

// lock asks for the bytes that the clients of NFSv3 ask for.
func (c *v4Client) lock(reclaim bool) error {
	args := nfs4proto.LockArgs{Type: nfs4proto.WriteLock, Reclaim: reclaim, Range: nfs4proto.Range{Offset: 10, Length: 5}, First: true, Stateid: c.open}
	return c.do(nfs4proto.Op{Code: nfs4proto.OpLock, Args: &args})
}

// isDenied waits until new locks are decided again, and expects to be refused.
func (c *v4Client) isDenied() {
	c.site.t.Helper()
	var err error
	wait.Eventually(c.site.t, "the grace period ends", func() bool {
		err = c.lock(false)
		return !errors.Is(err, nfs4proto.ErrGrace)
	})
	wantStatus(c.site.t, err, nfs4proto.ErrDenied)
}

// opens returns a new client that has the file open.
func (s *lockSite) opens(name string) *v4Client {
	s.t.Helper()
	c, err := s.introduce(name)
	servertest.Must(s.t, err)
	c.complete()
	c.openBy(nfs4proto.ClaimHandle)
	return c
}

// reopens returns the client "holder" once it has reclaimed its open, and nothing else yet.
func (s *lockSite) reopens() *v4Client {
	s.t.Helper()
	c, err := s.introduce("holder")
	servertest.Must(s.t, err)
	c.openBy(nfs4proto.ClaimReclaim)
	return c
}

func wantStatus(t *testing.T, err error, want nfs4proto.Status) {
	t.Helper()
	if !errors.Is(err, want) {
		t.Fatalf("got %v, want %v", err, want)
	}
}
