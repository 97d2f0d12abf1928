package oncrpc

import (
	"testing"
	"testing/synctest"
	"time"

	"golang.org/x/sys/unix"
)

const slowTestMemory = 32 << 20

// stall connects n peers that each ask for many large results, and read none.
func (r *rig) stall(n, calls int) (peers []peer) {
	for range n {
		p := r.pipe()
		for xid := range XID(calls) {
			p.send(xid, procWorker, words(maxTestBulk, 1))
		}
		peers = append(peers, p)
	}
	synctest.Wait()
	return peers
}

func TestSlowReadersHoldUpNobody(t *testing.T) {
	onFakeClock(t, ServerConfig{BulkMemory: slowTestMemory}, func(r *rig) {
		const calls = 8
		began, slow := time.Now(), r.stall(24, calls)
		p := r.pipe()
		for xid := range XID(2 * fastBytes / maxTestBulk) {
			p.send(xid, procWorker, words(maxTestBulk, 2))
			p.expect(replyOf(xid, filled(maxTestBulk, 2)))
		}
		if waited := time.Since(began); waited > 0 {
			t.Errorf("the fast peer waited for %v", waited)
		}

		synctest.Wait()
		before := r.server.Stats().OnLoan
		for xid := range XID(3) {
			p.send(xid, procWorker, words(maxTestBulk, 2))
		}
		if synctest.Wait(); r.server.Stats().OnLoan-before < 3*maxTestBulk {
			t.Error("a peer that has read fast still gets one call at a time")
		}
		p.Close()

		for _, p := range slow {
			for range calls {
				if reply := p.receive(); string(reply[4:]) != string(replyOf(0, filled(maxTestBulk, 1))[4:]) {
					t.Fatal("a slow peer got a wrong reply")
				}
			}
		}
		synctest.Wait()
		s := &r.server.slow
		if lent, left := r.server.Stats().OnLoan, s.shared.used.Load()+s.unread.used.Load()+s.splices.used.Load(); lent != 0 || left != 0 {
			t.Errorf("%d bytes are still on loan, and %d in the budgets", lent, left)
		}
	})
}

func TestUnreadRepliesAreBounded(t *testing.T) {
	onFakeClock(t, ServerConfig{BulkMemory: slowTestMemory}, func(r *rig) {
		r.stall(2*slowTestMemory/maxTestBulk, 2)
		if unread := r.server.slow.unread.used.Load(); unread > slowTestMemory || unread < slowTestMemory/2 {
			t.Errorf("unread replies hold %d bytes", unread)
		}
	})
}

func TestOnlyAFastPeerFillsItsSocket(t *testing.T) {
	r := newRig(t, ServerConfig{})
	p := r.dial()
	p.send(1, procWorker, words(maxTestBulk, 2))
	p.expect(replyOf(1, filled(maxTestBulk, 2)))
	socket, err := (<-r.accepted).SyscallConn()
	if err != nil {
		t.Fatal(err)
	}
	expectLimit := func(want int) {
		t.Helper()
		err := socket.Control(func(fd uintptr) {
			if got, err := unix.GetsockoptInt(int(fd), unix.IPPROTO_TCP, unix.TCP_NOTSENT_LOWAT); err != nil || got != want {
				t.Errorf("the limit of unsent bytes is %d, want %d; error %v", got, want, err)
			}
		})
		if err != nil {
			t.Fatal(err)
		}
	}
	expectLimit(maxUnsent)

	synctest.Test(t, func(*testing.T) {
		m := drainMeter{socket: socket}
		m.limitIfSlow()
		m.sent(fastBytes)
		m.limitIfSlow()
		expectLimit(0)
		time.Sleep(2 * fastPeriod)
		m.limitIfSlow()
		expectLimit(maxUnsent)
	})
}

func TestAPeerThatSlowsDownIsSlowAgain(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var m drainMeter
		if m.sent(fastBytes); !m.limitIfSlow() {
			t.Error("a fast peer counts as slow")
		}
		for range 16 {
			time.Sleep(fastPeriod / 2)
			m.sent(fastBytes / 8)
		}
		if m.limitIfSlow() {
			t.Error("a slow peer counts as fast")
		}
	})
}
