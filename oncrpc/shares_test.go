package oncrpc

import (
	"context"
	"encoding/binary"
	"errors"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/nfsrdma/nfsrdma/internal/rpc/caps"
)

// A sharedWrite takes a user and a bulk argument. It returns 0, or 1 if it is sent back.
type sharedWrite struct{}

func (sharedWrite) Plan(call *Call) (Plan, error) {
	user := UID(firstWord(call.Args))
	return Plan{Room: Room{Results: 4}, BulkAt: 8, Volume: 1, Share: Share{Counted: true, User: user, ActsAs: user, VolumeName: "v"}}, nil
}

func (sharedWrite) ServeRPC(call *Call, reply *Reply) error {
	if reply.Results = words(0); errors.Is(call.TurnedAway, caps.ErrComeBack) {
		reply.Results = words(1)
	}
	return nil
}

func (sharedWrite) Release() {}

const cappedUser, freeUser = 5, 6

// A cappedPeer is a connection to a server that lets cappedUser write 100 calls of size a second.
type cappedPeer struct {
	peer
	server  *Server
	size    int
	replies chan []byte
}

// withCap runs test for calls that wait themselves, and for those whose replies do.
func withCap(t *testing.T, test func(*testing.T, *cappedPeer)) {
	for name, size := range map[string]int{"small": 1 << 10, "large": 16 << 10} {
		t.Run(name, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				write := Procedure{Name: "WRITE", NewTask: func() Task { return sharedWrite{} }}
				mux := NewMux(Program{Number: testProgram, Version: testVersion, Procedures: []Procedure{write}})
				defer mux.FairShares().Close()
				mux.Caps().Set(map[caps.Target]caps.Rates{{User: cappedUser, IsUser: true}: {Bytes: uint64(100 * size)}})
				r := &rig{tb: t, server: NewServer(mux, ServerConfig{})}
				p := &cappedPeer{r.pipe(), r.server, size, make(chan []byte, 2*maxAside)}
				go func() {
					for reply, err := readReply(p); err == nil; reply, err = readReply(p) {
						p.replies <- reply
					}
				}()
				test(t, p)
				p.Close()
				began := time.Now()
				if err := r.server.Shutdown(context.Background()); err != nil || time.Since(began) > 0 || mux.Caps().Stats().Waiting > 0 {
					t.Errorf("the server ended with %v after %v: %+v", err, time.Since(began), mux.Caps().Stats())
				}
			})
		})
	}
}

func (p *cappedPeer) writeAs(user uint32, calls int) {
	for range calls {
		p.send(XID(user), 0, append(words(user), filled(p.size, 1)...))
	}
	synctest.Wait()
}

// answers counts the replies that have come: by user, and those that sent a call back.
func (p *cappedPeer) answers() (done map[uint32]int, sentBack int) {
	synctest.Wait()
	for done = map[uint32]int{}; len(p.replies) > 0; {
		if reply := <-p.replies; reply[len(reply)-1] == 1 {
			sentBack++
		} else {
			done[binary.BigEndian.Uint32(reply)]++
		}
	}
	return done, sentBack
}

func TestCappedCallsHoldUpNoOtherUser(t *testing.T) {
	withCap(t, func(t *testing.T, p *cappedPeer) {
		const calls = 5 * DefaultMaxCalls
		began := time.Now()
		p.writeAs(cappedUser, calls)
		p.writeAs(freeUser, 10)
		done, sentBack := p.answers()
		if done[freeUser] != 10 || done[cappedUser] != 1 || sentBack > 0 || time.Since(began) > 0 || p.server.Stats().OnLoan > 0 {
			t.Errorf("after %v: %v done, %d sent back, %+v", time.Since(began), done, sentBack, p.server.Stats())
		}
		time.Sleep(2 * time.Second)
		if done, sentBack = p.answers(); done[cappedUser] != 200 || sentBack > 0 {
			t.Errorf("in two seconds: %v done, %d sent back", done, sentBack)
		}
	})
}

func TestCappedCallsLeaveRoomInTheWindow(t *testing.T) {
	withCap(t, func(t *testing.T, p *cappedPeer) {
		p.writeAs(cappedUser, maxAside)
		if _, sentBack := p.answers(); sentBack > 0 {
			t.Errorf("%d were sent back for nobody's sake", sentBack)
		}
		p.writeAs(freeUser, 1)
		p.answers()
		p.writeAs(cappedUser, 10)
		if _, sentBack := p.answers(); sentBack != 10 || p.server.mux.Caps().Stats().Waiting != maxAside*3/4 {
			t.Errorf("%d were sent back: %+v", sentBack, p.server.mux.Caps().Stats())
		}
	})
}

// A removal is not idempotent. It counts its runs, unless its caller was shut out when it was planned.
type removal struct {
	runs    atomic.Int32
	shutOut atomic.Bool
}

func (r *removal) Plan(*Call) (Plan, error) {
	if r.shutOut.Load() {
		return Plan{}, AuthTooWeak
	}
	return Plan{Room: Room{Results: 4}, Volume: 1, Share: Share{Counted: true, VolumeName: "v"}}, nil
}

func (r *removal) ServeRPC(call *Call, reply *Reply) error {
	if reply.Results = words(1); call.TurnedAway == nil {
		r.runs.Add(1)
		reply.Results = words(0)
	}
	return nil
}

func (*removal) Release() {}

// behindFullQueue runs test once call 1 has run, and calls 2 to 31 wait for a cap of one a second.
// The next would be told to try again.
func behindFullQueue(t *testing.T, test func(r *rig, p peer, task *removal)) {
	synctest.Test(t, func(t *testing.T) {
		task := new(removal)
		mux := NewMux(Program{Number: testProgram, Version: testVersion, Procedures: []Procedure{{Name: "REMOVE", Cached: true, NewTask: func() Task { return task }}}})
		defer mux.FairShares().Close()
		mux.Caps().Set(map[caps.Target]caps.Rates{{VolumeName: "v"}: {Calls: 1}})
		r := &rig{tb: t, server: NewServer(mux, ServerConfig{})}
		p := r.pipe()
		p.send(1, 0, nil)
		p.expect(replyOf(1, words(0)))
		for xid := XID(2); xid <= 31; xid++ {
			p.send(xid, 0, nil)
		}
		synctest.Wait()
		test(r, p, task)
		p.Close()
		if err := r.server.Shutdown(context.Background()); err != nil || len(mux.capped.waiting) > 0 {
			t.Errorf("the server ended with %v, and %d calls", err, len(mux.capped.waiting))
		}
	})
}

func TestCappedCallIsNotBothSentBackAndRun(t *testing.T) {
	t.Run("a copy on its connection", func(t *testing.T) {
		behindFullQueue(t, func(_ *rig, p peer, _ *removal) {
			p.send(2, 0, nil)
			p.expect(replyOf(2, words(0)))
		})
	})
	t.Run("a copy on another", func(t *testing.T) {
		behindFullQueue(t, func(r *rig, p peer, _ *removal) {
			again := r.pipe()
			again.send(2, 0, nil)
			again.expect(replyOf(2, words(1)))
			again.Close()
			p.expect(replyOf(2, words(1)))
		})
	})
}

func TestCappedCallDoesNotOutlastItsRights(t *testing.T) {
	behindFullQueue(t, func(r *rig, p peer, task *removal) {
		task.shutOut.Store(true)
		if p.receive(); task.runs.Load() != 1 {
			r.tb.Error("a call ran after its caller was shut out")
		}
	})
}
