package nfs4

import (
	"bytes"
	"net/netip"
	"os"
	"slices"
	"strconv"
	"sync"
	"sync/atomic"
	"testing"

	"github.com/nfsrdma/nfsrdma/internal/export/exports"
	p "github.com/nfsrdma/nfsrdma/internal/nfs/nfs4proto"
	"github.com/nfsrdma/nfsrdma/internal/nfs/nfs4state"
	"github.com/nfsrdma/nfsrdma/internal/testing/wait"
	"github.com/nfsrdma/nfsrdma/oncrpc"
	"github.com/nfsrdma/nfsrdma/xdr"
)

func TestLinuxGetsMoreSlotsThanItAsksFor(t *testing.T) {
	s := newSite(t, everyone, nfs4state.Config{Limits: nfs4state.Limits{Clients: 1, Sessions: 3, Slots: 1100}})
	c := s.connect("1:700")
	for _, want := range []uint32{1024, 76, 16} {
		known, err := c.exchangeID()
		must(t, err)
		res, err := c.createSession(known)
		must(t, err)
		equal(t, res.Fore.Slots, want)
		equal(t, res.Fore.MaxReply, linuxChannel.MaxReply)
		equal(t, res.Flags, p.SessionBackchannel)
		must(t, c.raw(c.position(p.SlotID(want-1), 1, false)))
		fails(t, c.raw(c.position(p.SlotID(want), 1, false)), p.ErrBadSlot)
	}
	known, _ := c.exchangeID()
	fails(t, second(c.createSession(known)), p.ErrNoSpace)
}

func TestRetransmissionNeverRunsTwice(t *testing.T) {
	s := plainSite(t)
	c := s.mount("1")
	for slot, cache := range []bool{1: true, 2: false} {
		if slot == 0 {
			continue
		}
		s.put("f", "")
		call := p.AppendCompound(nil, 2, c.position(p.SlotID(slot), 1, cache), at(c.dir), named(p.OpRemove, "f"))
		first, err := c.send(call)
		must(t, err)
		s.put("f", "another")
		c.dial()
		again, err := c.send(call)
		must(t, err)
		equal(t, bytes.Equal(first, again), cache)
		if equal(t, s.exists("f"), true); !cache {
			fails(t, c.raw(c.position(2, 1, false), at(c.dir), named(p.OpRemove, "f")), p.ErrRetryUncachedRep)
		}
	}
	fails(t, c.raw(c.position(1, 1, true), at(c.dir), named(p.OpLookup, "f")), p.ErrSeqFalseRetry)
	fails(t, c.raw(c.position(1, 3, true)), p.ErrSeqMisordered)
	fails(t, c.raw(c.position(3, 0, true)), p.ErrSeqMisordered)
	must(t, c.raw(c.position(1, 2, true)))
}

func TestCopyOfARunningCallGetsItsReply(t *testing.T) {
	s, c, holder := delegatedSite(t, longLease)
	call := p.AppendCompound(nil, 2, c.position(1, 1, true), at(c.dir), named(p.OpRemove, "f"))
	var replies [2][]byte
	var sent sync.WaitGroup
	sent.Go(func() { replies[0], _ = c.send(call) })
	holder.awaitCallback(p.CallbackRecall)
	sent.Go(func() { replies[1], _ = c.send(call) })
	wait.Eventually(t, "the copy waits", func() bool { return wait.Blocked("nfs4state.(*Session).await") })
	holder.giveBack()
	sent.Wait()
	equal(t, string(replies[0]), string(replies[1]))
	equal(t, s.exists("f"), false)
}

// A hungTask stands for a disk that does not answer.
type hungTask struct {
	oncrpc.Task
	hung    bool
	running *atomic.Int32
	disk    chan struct{}
}

func (h *hungTask) Plan(call *oncrpc.Call) (oncrpc.Plan, error) {
	plan, err := h.Task.Plan(call)
	h.hung = bytes.Contains(call.Args, []byte("hangs"))
	return plan, err
}

func (h *hungTask) ServeRPC(call *oncrpc.Call, reply *oncrpc.Reply) error {
	if h.hung && call.TurnedAway == nil {
		h.running.Add(1)
		<-h.disk
	}
	return h.Task.ServeRPC(call, reply)
}

func TestHungExportHoldsHalfOfTheSlots(t *testing.T) {
	t.Parallel()
	s := newSite(t, everyone+"\n$D/b 198.51.100.0/24(rw,no_root_squash)", nfs4state.Config{})
	running, disk := new(atomic.Int32), make(chan struct{})
	s.wrap = func(program oncrpc.Program) oncrpc.Program {
		newTask := program.Procedures[p.ProcCompound].NewTask
		program.Procedures[p.ProcCompound].NewTask = func() oncrpc.Task { return &hungTask{Task: newTask(), running: running, disk: disk} }
		return program
	}
	s.crash()
	c := s.connect("1:700")
	c.fore.Slots = 16
	c.introduce()
	hung, healthy := c.walk(s.Path("a")), c.walk(s.Path("b"))
	results := make(chan error)
	for slot := range p.SlotID(15) {
		go func() { results <- c.raw(c.position(slot+1, 1, false), at(hung), named(p.OpLookup, "hangs")) }()
	}
	for range 7 {
		fails(t, <-results, p.ErrDelay)
	}
	equal(t, running.Load(), 8)
	fails(t, c.do(at(healthy), named(p.OpLookup, "f")), p.ErrNoEnt)
	close(disk)
	for range 8 {
		fails(t, <-results, p.ErrNoEnt)
	}
}

func TestInvalidCompoundsChangeNothing(t *testing.T) {
	s := plainSite(t)
	c := s.mount("1")
	s.put("f", "data")
	removal := []p.Op{at(c.dir), named(p.OpRemove, "f")}
	for name, test := range map[string]struct {
		send func() error
		want p.Status
	}{
		"no SEQUENCE":    {func() error { return c.raw(removal...) }, p.ErrOpNotInSession},
		"SEQUENCE twice": {func() error { return c.do(append([]p.Op{c.position(1, 1, false)}, removal...)...) }, p.ErrSequencePos},
		"not alone":      {func() error { return c.raw(op(p.OpDestroySession, &c.session), removal[0]) }, p.ErrNotOnlyOp},
		"too many":       {func() error { return c.do(slices.Repeat(removal, 8)...) }, p.ErrTooManyOps},
		"far too many":   {func() error { return c.do(slices.Repeat(removal, 800)...) }, p.ErrTooManyOps},
		"unknown opcode": {func() error { return c.do(append([]p.Op{op(99, nil)}, removal...)...) }, p.ErrOpIllegal},
		"of version 4.0": {func() error { return c.do(append([]p.Op{op(p.OpRenew, &c.id)}, removal...)...) }, p.ErrNotSupp},
		"cut short":      {func() error { return c.do(append(removal, op(p.OpRead, nil))...) }, p.ErrBadXDR},
		"cut in the tail": {func() error {
			return c.do(at(c.handle("f")), op(p.OpWrite, &p.WriteArgs{Data: []byte("x")}), op(p.OpRead, nil))
		}, p.ErrBadXDR},
		"no handle":        {func() error { return c.do(removal[1]) }, p.ErrNoFileHandle},
		"malformed handle": {func() error { return c.do(at(p.Handle("nonsense")), removal[1]) }, p.ErrBadHandle},
		"forged handle": {func() error {
			return c.do(at(append(slices.Clone(c.dir[:len(c.dir)-1]), ^c.dir[len(c.dir)-1])), removal[1])
		}, p.ErrStale},
		"a path":          {func() error { return c.do(removal[0], named(p.OpRemove, "../a/f")) }, p.ErrBadName},
		"too long a call": {func() error { return c.do(at(c.handle("f")), op(p.OpWrite, &p.WriteArgs{Data: make([]byte, 1050000)})) }, p.ErrReqTooBig},
	} {
		if err := test.send(); err != test.want || s.content("f") != "data" { //nolint:errorlint // a bare status
			t.Fatalf("%s: got %v, want %v", name, err, test.want)
		}
	}
	for _, c.minor = range []p.Minor{0, 3} {
		fails(t, c.do(removal...), p.ErrMinorVersMismatch)
	}
	c.minor = 1
	fails(t, c.do(at(c.handle("f")), op(p.OpSeek, new(p.SeekArgs))), p.ErrOpIllegal)
}

func TestChangeWhoseReplyCannotBeKeptDoesNotRun(t *testing.T) {
	s := plainSite(t)
	c := s.connect("1:700")
	c.fore.MaxCachedReply = 100
	c.introduce()
	s.put("f", "")
	fails(t, c.raw(c.position(1, 1, true), at(c.walk(s.Path("a"))), named(p.OpRemove, "f")), p.ErrRepTooBigToCache)
	equal(t, s.exists("f"), true)
}

func TestRestartedClientLosesItsLocksOnlyOnceItHasASession(t *testing.T) {
	s := plainSite(t)
	s.put("f", "")
	c, other := s.mount("1"), s.mount("2").open("f", writing)
	must(t, second(c.open("f", writing).lockAll()))
	c.verifier++
	known, err := c.exchangeID()
	must(t, err)
	fails(t, second(other.lockAll()), p.ErrDenied)
	must(t, second(c.createSession(known)))
	must(t, second(other.lockAll()))
}

func TestNobodyElseCanPassForARestartOfAClient(t *testing.T) {
	s := plainSite(t)
	s.put("f", "")
	victim := s.mount("1").open("f", writing)
	must(t, second(victim.lockAll()))
	for _, namesake := range []string{"2:700", "1:40000"} { // another host, and an ordinary user of this one
		c := s.connect(namesake)
		c.verifier++
		c.introduce()
		must(t, victim.write(0, "still here"))
	}
	user := s.connect("1:40000")
	fails(t, user.raw(op(p.OpDestroyClientID, &victim.id)), p.ErrStaleClientID)
	fails(t, second(user.createSession(p.ExchangeIDResult{Client: victim.id, Sequence: 2})), p.ErrClientIDInUse)
}

func TestTransportsAreServersOfOneScope(t *testing.T) {
	s := plainSite(t)
	tcp, rdma := s.connect("1:700"), s.connect("1:700")
	rdma.from.Transport = oncrpc.RDMA
	rdma.dial()
	a, _ := tcp.exchangeID()
	b, _ := rdma.exchangeID()
	if a.Client == b.Client || bytes.Equal(a.Server, b.Server) || !bytes.Equal(a.Scope, b.Scope) || len(a.Scope) == 0 {
		t.Errorf("%+v and %+v", a, b)
	}
}

func TestHostWithoutExportsGetsNoClient(t *testing.T) {
	s := newSite(t, "$D/a 198.51.100.1(rw)", nfs4state.Config{})
	fails(t, second(s.connect("2:700").exchangeID()), oncrpc.AuthTooWeak)
	equal(t, s.Policy.Stats().RefusedMounts, 1)
}

func TestLimitsAreByAddress(t *testing.T) {
	s := newSite(t, everyone, nfs4state.Config{Limits: nfs4state.Limits{Clients: 1, Sessions: 1, Slots: 16, Opens: 3, Lockers: 1, Delegations: 1}})
	c := s.mount("1")
	var files []opened
	for i := range 3 {
		s.put(strconv.Itoa(i), "")
		files = append(files, c.open(strconv.Itoa(i), reading))
	}
	equal(t, s.table.Stats().Delegations <= 1, true)
	fails(t, second(c.tryOpen(c.dir, p.OpenArgs{Name: p.Name("new"), Share: writing, Create: true})), p.ErrNoSpace)
	fails(t, second(os.Stat(s.path("new"))), os.ErrNotExist)
	must(t, second(files[0].tryLock(files[0].lockArgs(p.ReadLock, 0, 1))))
	fails(t, second(files[1].tryLock(files[1].lockArgs(p.ReadLock, 0, 1))), p.ErrNoSpace)
	fails(t, c.raw(op(p.OpExchangeID, &p.ExchangeIDArgs{Owner: []byte("another")})), p.ErrNoSpace)
	s.mount("2").open("0", reading)
	files[0].close()
	must(t, second(files[1].tryLock(files[1].lockArgs(p.ReadLock, 0, 1))))
	c.open("0", reading)
}

func TestTagIsEchoed(t *testing.T) {
	results, err := plainSite(t).connect("1:700").send(xdr.Append(nil, &p.CompoundHead{Tag: []byte("odd"), Minor: 1}))
	must(t, err)
	equal(t, string(results), string(xdr.Append(nil, &p.ReplyHead{Tag: []byte("odd")})))
}

// A client on the server's host cannot be identified on a connection that has broken. Its retransmission can.
func TestRefusalOfAClosedSocketLeavesItsSlotUnused(t *testing.T) {
	for _, cached := range []bool{true, false} {
		s := plainSite(t)
		s.put("f", "")
		allowed := []netip.Prefix{netip.MustParsePrefix("198.51.100.0/24"), netip.MustParsePrefix("127.0.0.0/8")}
		table, err := exports.ForDirectory(s.Path("a"), exports.DirectoryOptions{Allow: allowed, NoRootSquash: true})
		must(t, err)
		must(t, s.Policy.SetTable(table))
		c := s.mount("1")
		remove := []p.Op{c.position(0, c.sequence+1, cached), at(c.dir), named(p.OpRemove, "f")}

		broken := s.connect("1:700")
		broken.from.Peer, broken.from.Local = netip.MustParseAddrPort("127.0.0.9:1"), netip.MustParseAddrPort("127.0.0.9:2")
		broken.dial()
		fails(t, broken.raw(remove...), p.ErrPerm)
		equal(t, s.exists("f"), true)
		must(t, c.raw(remove...))
		equal(t, s.exists("f"), false)
	}
}
