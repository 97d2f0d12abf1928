package oncrpc

import (
	"bytes"
	"context"
	"errors"
	"net/netip"
	"testing"
	"testing/synctest"
	"time"

	"github.com/nfsrdma/nfsrdma/internal/rpc"
)

func originOf(transport Transport, host int, port uint16) Origin {
	return Origin{Transport: transport, Peer: netip.AddrPortFrom(netip.AddrFrom4([4]byte{192, 0, byte(host >> 8), byte(host)}), port)}
}

// A cacheRig tells whether calls run.
type cacheRig struct {
	*service
	t   *testing.T
	mux *Mux
}

func newCacheRig(t *testing.T, entries int) cacheRig {
	s := newService()
	return cacheRig{s, t, MuxConfig{CacheEntries: entries}.NewMux(s.program())}
}

func (r cacheRig) open(host, window int) *session {
	return openSession(r.t.Context(), r.mux, originOf(RDMA, host, 40000), window)
}

func (r cacheRig) ran(s *session, msg []byte) bool {
	before := r.runs.Load()
	if _, err := answer(s, msg); err != nil {
		r.t.Fatal(err)
	}
	return r.runs.Load() > before
}

// run makes the calls with XIDs from 0 up to n, and returns how many ran.
func (r cacheRig) run(s *session, n int) (ran int) {
	for xid := range XID(n) {
		if r.ran(s, callOf(xid, procCount, nil)) {
			ran++
		}
	}
	return ran
}

func TestCacheTellsCallsApart(t *testing.T) {
	call := func(change func(*CallHeader), data string) []byte {
		h := CallHeader{XID: 1, Program: testProgram, Version: testVersion, Procedure: procWrite, Cred: Credential{Flavor: AuthSys}}
		change(&h)
		return append(append(h.Append(nil), words(uint32(len(data)))...), data...)
	}
	same := func(*CallHeader) {}
	root, original := originOf(TCP, 1, 700), call(same, "data")
	for _, c := range []struct {
		name   string
		origin Origin
		msg    []byte
		runs   bool
	}{
		{"new port", originOf(TCP, 1, 701), original, false},
		{"new stamp", root, call(func(h *CallHeader) { h.Cred.Stamp++ }, "data"), false},
		{"unprivileged port", originOf(TCP, 1, 1024), original, true},
		{"address", originOf(TCP, 2, 700), original, true},
		{"transport", originOf(UDP, 1, 700), original, true},
		{"XID", root, call(func(h *CallHeader) { h.XID++ }, "data"), true},
		{"procedure", root, call(func(h *CallHeader) { h.Procedure = procCount }, "data"), true},
		{"user", root, call(func(h *CallHeader) { h.Cred.UID++ }, "data"), true},
		{"group", root, call(func(h *CallHeader) { h.Cred.GID++ }, "data"), true},
		{"flavor", root, call(func(h *CallHeader) { h.Cred.Flavor = AuthNone }, "data"), true},
		{"bulk data", root, call(same, "dato"), true},
		{"arguments", root, call(same, "datadata"), true},
	} {
		r := newCacheRig(t, 0)
		r.ran(openSession(t.Context(), r.mux, root, 8), original)
		if runs := r.ran(openSession(t.Context(), r.mux, c.origin, 8), c.msg); runs != c.runs {
			t.Errorf("%s: ran: %v", c.name, runs)
		}
	}
}

func TestCacheMatchesWhicheverWayTheDataCame(t *testing.T) {
	r := newCacheRig(t, 0)
	first := r.open(1, 8)
	want, _ := answer(first, callOf(1, procWrite, filled(5, 'a')))
	first.Close()

	second := newTransfer(openSession(t.Context(), r.mux, originOf(RDMA, 1, 900), 8)).with(rpc.Buffers{Argument: []byte("aaaaa???"), Message: make([]byte, 32)})
	reply, err := second.do(rpc.Message{Bytes: callOf(1, procWrite, words(5)), Reduced: true, ChunkSize: 8})
	got := reply.Message
	if stats := r.mux.Stats(); err != nil || !bytes.Equal(got, want) || r.runs.Load() != 1 || stats.CacheHits != 1 {
		t.Errorf("%x, %v; %d runs, %+v", got, err, r.runs.Load(), stats)
	}
}

func TestCacheKeepsOnlyResults(t *testing.T) {
	r := newCacheRig(t, 0)
	s := r.open(1, 8)
	_, _ = answer(s, callOf(1, procPanic, nil))
	_, _ = answer(s, callOf(3, procEcho, nil))
	indexed := 0
	for i := range s.replies.peer.index {
		indexed += s.replies.peer.index[i].len
	}
	if stats := r.mux.Stats(); stats.CacheEntries != 0 || indexed != 0 {
		t.Errorf("%+v, %d in the index", stats, indexed)
	}
}

func TestDuplicatesWaitForTheOriginal(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		r, msg := newCacheRig(t, 0), callOf(1, procCount, words(1))
		replies := make(chan []byte, 3)
		for range cap(replies) {
			go func() {
				reply, _ := answer(r.open(1, 8), msg)
				replies <- reply
			}()
			synctest.Wait()
		}
		ctx, cancel := context.WithTimeout(t.Context(), time.Hour)
		defer cancel()
		if _, err := answer(openSession(ctx, r.mux, originOf(RDMA, 1, 1), 8), msg); !errors.Is(err, ErrNoReply) || len(replies) > 0 {
			t.Errorf("a duplicate whose connection ended got %v, and %d others a reply", err, len(replies))
		}
		r.release()
		for range cap(replies) {
			if reply := <-replies; !bytes.Equal(reply, replyOf(1, words(1))) {
				t.Errorf("got %x", reply)
			}
		}
	})
}

func TestDuplicateOnAnotherConnectionAbandonsTheOriginal(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		hang := make(chan struct{})
		mux := NewMux(Program{Number: testProgram, Version: testVersion, Procedures: []Procedure{{Cached: true, NewTask: func() Task { return hungTask(hang) }}}})
		abandonedAfter := func(s *session) int {
			go func() { _, _ = answer(s, callOf(1, 0, nil)) }()
			synctest.Wait()
			return mux.Stats().Abandoned
		}
		open := func(host int) *session { return openSession(t.Context(), mux, originOf(RDMA, host, 40000), 8) }
		old := open(1)
		if abandonedAfter(old)+abandonedAfter(old)+abandonedAfter(open(2)) != 0 {
			t.Error("a copy on the same connection, or from another address, abandoned it")
		}
		if first, second := abandonedAfter(open(1)), abandonedAfter(open(1)); first != 1 || second != 1 {
			t.Errorf("%d and then %d calls are abandoned", first, second)
		}
		close(hang)
		if synctest.Wait(); mux.Stats().Abandoned != 0 {
			t.Error("it counts after its end")
		}
	})
}

type hungTask chan struct{}

func (hungTask) Plan(*Call) (Plan, error)       { return Plan{Volume: 1}, nil }
func (h hungTask) ServeRPC(*Call, *Reply) error { <-h; return nil }
func (hungTask) Release()                       {}

func TestWaitingCallOfALostConnectionDoesNotRunAfterItsCopy(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		const window = 8
		hang, runs := make(chan struct{}), make(countedTask, window+2)
		mux := NewMux(Program{Number: testProgram, Version: testVersion, Procedures: []Procedure{
			{NewTask: func() Task { return hungTask(hang) }},
			{Cached: true, NewTask: func() Task { return runs }},
		}})
		ctx, lose := context.WithCancel(t.Context())
		old := openSession(ctx, mux, originOf(RDMA, 1, 40000), window)
		start := func(msg []byte) {
			go func() { _, _ = answer(old, msg) }()
			synctest.Wait()
		}
		for xid := range XID(DefaultMaxCalls / 2) {
			start(callOf(xid, 0, nil))
		}
		start(callOf(100, 1, nil))
		time.Sleep(time.Second)
		lose()
		synctest.Wait()
		hang <- struct{}{} // that makes room on a new connection, and not yet on the old one
		synctest.Wait()

		fresh := openSession(t.Context(), mux, originOf(RDMA, 1, 40001), window)
		for xid := range XID(window + 1) { // the copy, and enough to push its reply out
			_, _ = answer(fresh, callOf(100+xid, 1, nil))
		}
		close(hang)
		if synctest.Wait(); len(runs) != window+1 {
			t.Errorf("%d calls ran %d times", window+1, len(runs))
		}
	})
}

type countedTask chan struct{}

func (countedTask) Plan(*Call) (Plan, error) { return Plan{Volume: 1}, nil }
func (countedTask) Release()                 {}

func (c countedTask) ServeRPC(call *Call, _ *Reply) error {
	if call.TurnedAway == nil {
		c <- struct{}{}
	}
	return nil
}

func TestCopiesOnOneStreamDoNotPileUp(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		r, msg := newCacheRig(t, 0), callOf(1, procCount, words(1))
		outcomes := make(chan error, 6)
		for port := range uint16(2) {
			s := openSession(t.Context(), r.mux, originOf(TCP, 1, 40000+port), 8)
			for range 3 {
				go func() {
					_, err := answer(s, msg)
					outcomes <- err
				}()
				synctest.Wait()
			}
		}
		if len(outcomes) != 4 {
			t.Errorf("%d copies wait on two connections", 6-len(outcomes))
		}
		r.release()
		for i := range 6 {
			if err := <-outcomes; errors.Is(err, ErrNoReply) != (i < 4) {
				t.Errorf("outcome %d is %v", i, err)
			}
		}
	})
}

func TestCacheKeepsAWindowThatOthersCannotFlush(t *testing.T) {
	r := newCacheRig(t, 0)
	s := r.open(1, 10)
	r.run(s, 10)
	neighbour := r.open(1, 10)
	for xid := range XID(1000) {
		r.ran(neighbour, callOf(100+xid, procCount, nil))
	}
	if ran, entries := r.run(s, 10), r.mux.Stats().CacheEntries; ran != 0 || entries != 20 {
		t.Errorf("%d calls ran again; %d entries", ran, entries)
	}
	if r.ran(s, callOf(10, procCount, nil)); r.ran(s, callOf(1, procCount, nil)) || !r.ran(s, callOf(0, procCount, nil)) {
		t.Error("it was not the oldest reply that went")
	}
}

func TestCacheExpires(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		r := newCacheRig(t, 0)
		s := r.open(1, 8)
		r.run(s, 8)
		s.Close()
		time.Sleep(closedLife - time.Second)
		s = r.open(1, 8)
		if ran := r.run(s, 8); ran != 0 {
			t.Errorf("%d calls ran again", ran)
		}
		s.Close()
		time.Sleep(2 * sweepEvery)
		r.open(2, 8).Close()
		if stats := r.mux.Stats(); stats.CacheEntries != 0 || len(r.mux.cache.peers) != 0 {
			t.Errorf("%+v, %d addresses", stats, len(r.mux.cache.peers))
		}
	})
}

func TestCacheServesReconnectsWhenFull(t *testing.T) {
	const limit = 256
	r := newCacheRig(t, limit)
	for host := range 10 {
		r.run(r.open(host, 1024), 500)
	}
	if entries := r.mux.Stats().CacheEntries; entries > limit+10*scarceWindow {
		t.Errorf("%d entries", entries)
	}
	s := r.open(99, 1024)
	r.run(s, 64)
	s.Close()
	if ran := r.run(r.open(99, 1024), 64); ran != 0 {
		t.Errorf("%d calls ran again", ran)
	}
}

func TestCacheIsBoundedAndFairUnderChurn(t *testing.T) {
	const limit = 1000
	r := newCacheRig(t, limit)
	visit := func(host, calls int) int {
		s := r.open(host, 100)
		defer s.Close()
		return r.run(s, calls)
	}
	visit(0, 5)
	for host := 1; host < 3000; host++ {
		visit(host, 1+3000/host)
		if host == 50 && visit(0, 5) != 0 {
			t.Error("busy addresses pushed out a quiet one")
		}
		if entries, addresses := r.mux.Stats().CacheEntries, len(r.mux.cache.peers); entries > limit || addresses > limit {
			t.Fatalf("%d entries for %d addresses", entries, addresses)
		}
	}
}
