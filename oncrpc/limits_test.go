package oncrpc

import (
	"context"
	"errors"
	"net"
	"net/netip"
	"slices"
	"sync/atomic"
	"testing"
	"time"

	"golang.org/x/sync/semaphore"

	"github.com/nfsrdma/nfsrdma/internal/testing/wait"
)

const shortTimeout = 400 * time.Millisecond

func TestConnectionLimits(t *testing.T) {
	r := newRig(t, ServerConfig{MaxConns: 3, MaxConnsPerAddress: 2})
	first := r.dial()
	first.ping()
	r.dial().ping()
	r.dial().expectClosed()
	r.awaitLog("limit of 2 connections per address")
	r.dialFrom(2).ping()
	r.dialFrom(3).expectClosed()
	r.awaitLog("limit of 3 connections")
	if stats := r.server.Stats(); stats.Open != 3 || stats.Accepted != 3 || stats.Refused != 2 {
		t.Errorf("%+v", stats)
	}
	first.Close()
	r.awaitOpen(2)
	r.dial().ping()
}

func TestServersShareAQuotaOfDescriptors(t *testing.T) {
	cfg := ServerConfig{Descriptors: semaphore.NewWeighted(1)}
	first, second := newRig(t, cfg), newRig(t, cfg)
	p := first.dial()
	p.ping()
	second.dial().expectClosed()
	second.awaitLog("used up their descriptors")
	p.Close()
	first.awaitOpen(0)
	second.dial().ping()
}

func TestNonsensicalLimitsSelectDefaults(t *testing.T) {
	p := newRig(t, ServerConfig{
		MaxConns: -1, MaxConnsPerAddress: -1, MaxCalls: -1, MaxRecord: 1 << 40, BulkMemory: -1, StallTimeout: -1, IdleTimeout: -1,
	}).dial()
	p.write(clientFrame(callOf(1, procWhere, words(1)), 10))
	p.expect(replyOf(1, words(0)))
}

// byHost admits 127.0.0.1, refuses 127.0.0.2, and restricts the rest.
func byHost(o Origin) Admission {
	switch o.Peer.Addr().As4()[3] {
	case 1:
		return Admitted
	case 2:
		return Refused
	}
	return Restricted
}

func TestAdmission(t *testing.T) {
	r := newRig(t, ServerConfig{Admit: byHost})
	r.dialFrom(2).expectClosed()
	r.awaitLog("not admitted")

	p, tooWeak := r.dialFrom(3), words(1, 1, 1, 1, 5)
	p.send(1, procRead, words(100_000, 0))
	p.expect(tooWeak)
	p.write(clientFrame(callOf(1, procRead, words(100_000, 0)), 10))
	p.expect(tooWeak)
	p.send(1, procWrite, filled(maxTestBulk, 1))
	p.expect(tooWeak)
	p.send(1, procWhere, words(1))
	p.expect(replyOf(1, words(0)))
	if allocated := r.server.pool.Stats().Allocated; allocated != 0 || r.runs.Load() != 0 {
		t.Errorf("%d bytes were allocated, and %d writes ran", allocated, r.runs.Load())
	}
}

func TestAdmissionFollowsChanges(t *testing.T) {
	var admission atomic.Uint32
	var origin atomic.Pointer[Origin]
	r := newRig(t, ServerConfig{Admit: func(o Origin) Admission {
		origin.Store(&o)
		return Admission(admission.Load())
	}})
	p := r.dial()
	for _, a := range []Admission{Admitted, Restricted, Admitted} {
		admission.Store(uint32(a))
		p.send(1, procRead, words(100_000, 9))
		if a == Admitted {
			p.expect(replyOf(1, filled(100_000, 9)))
		} else {
			p.expect(words(1, 1, 1, 1, 5))
		}
	}
	want := Origin{Transport: TCP, Peer: netip.MustParseAddrPort(p.LocalAddr().String()), Local: netip.MustParseAddrPort(r.addr)}
	if got := *origin.Load(); got != want {
		t.Errorf("origin %v, want %v", got, want)
	}
}

func TestRestrictedPeersCannotTakeAllConnections(t *testing.T) {
	r := newRig(t, ServerConfig{MaxConns: 8, Admit: byHost})
	r.dialFrom(3).ping()
	r.dialFrom(4).ping()
	for host := range byte(8) {
		r.dialFrom(5 + host).expectClosed()
	}
	r.awaitLog("restricted")
	for range 6 {
		r.dial().ping()
	}
}

func TestRestrictedPeersThatConnectInALoopKeepNobodyOut(t *testing.T) {
	r := newRig(t, ServerConfig{MaxConns: 64, MaxConnsPerAddress: 32, Admit: byHost})
	const loops = 1500
	for i := range loops {
		r.dialFrom(byte(2 + i%2)).Close()
	}
	wait.Eventually(t, "all but the delayed ones have gone", func() bool {
		s := r.server.Stats()
		return s.Accepted+s.Refused >= loops-16
	})
	for range 24 {
		r.dial().ping()
	}
}

func TestHangUpShowsBehindUnreadCalls(t *testing.T) {
	l, err := net.Listen("tcp", "127.0.0.1:0")
	if err != nil {
		t.Fatal(err)
	}
	defer l.Close()
	client, err := net.Dial("tcp", l.Addr().String())
	if err != nil {
		t.Fatal(err)
	}
	nc, err := l.Accept()
	if err != nil {
		t.Fatal(err)
	}
	defer nc.Close()
	if _, err := client.Write(words(1)); err != nil || (&tcpConn{socket: nc}).HungUp() {
		t.Errorf("an open connection counts as closed: %v", err)
	}
	client.Close()
	wait.Eventually(t, "the hang-up shows", func() bool { return (&tcpConn{socket: nc}).HungUp() })
}

func TestPanicInAdmitRefusesThePeer(t *testing.T) {
	var broken atomic.Bool
	r := newRig(t, ServerConfig{Admit: func(Origin) Admission {
		if broken.Load() {
			panic("on purpose")
		}
		return Admitted
	}})
	p := r.dial()
	p.ping()
	broken.Store(true)
	r.dial().expectClosed()
	p.send(1, procRead, words(100_000, 0))
	p.expect(words(1, 1, 1, 1, 5))
	r.awaitLog("on purpose")
}

func TestStalledAndTricklingPeersAreDropped(t *testing.T) {
	large := recordOf(callOf(1, procWrite, filled(maxTestBulk, 1)))
	for name, c := range map[string]struct{ start, drip []byte }{
		"in the mark":     {start: large[:2]},
		"in a small call": {start: recordOf(callOf(1, procNull, nil))[:20]},
		"in a large call": {start: large[:100_000]},
		"byte by byte":    {start: large[:100_000], drip: []byte{1}},
		"empty fragments": {drip: words(0)},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			r := newRig(t, ServerConfig{StallTimeout: shortTimeout})
			p := r.dial()
			p.write(c.start)
			wait.Eventually(t, "the peer is dropped", func() bool {
				_, _ = p.Write(c.drip) // fails once it is
				return r.log.has("stall timeout")
			})
			p.expectClosed()
		})
	}
}

func TestPeerThatNeverReadsIsDropped(t *testing.T) {
	for name, c := range map[string]struct {
		proc ProcedureNumber
		size uint32
	}{
		"inline": {procRead, 16 << 10}, "queued": {procFile, 4 << 10}, "large": {procRead, maxTestBulk}, "spliced": {procFile, maxTestBulk},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			r := newRig(t, ServerConfig{StallTimeout: shortTimeout, MaxCalls: 4})
			r.setFile(maxTestBulk)
			p := r.dial()
			p.send(0, procHold, nil)
			for xid := range XID(32 << 20 / c.size) {
				if _, err := p.Write(recordOf(callOf(xid, c.proc, words(c.size, 0)))); err != nil {
					break
				}
			}
			r.awaitLog("not read within the stall timeout")
			r.awaitOpen(0)
		})
	}
}

// The reader waits for a task, so only the failed write can tell that the peer is gone.
func TestFailedWriteEndsTheConnection(t *testing.T) {
	r := newRig(t, ServerConfig{MaxCalls: 2})
	p := r.dial()
	stream := recordOf(callOf(1, procHold, nil))
	for xid := range XID(64) {
		stream = append(stream, recordOf(callOf(xid, procRead, words(maxTestBulk, 0)))...)
	}
	p.write(slices.Concat(stream, recordOf(callOf(2, procHold, nil)), recordOf(callOf(3, procHold, nil))))
	p.receive()
	p.Close()
	r.awaitOpen(0)
}

func TestStalledPeerLeavesMemoryToOthers(t *testing.T) {
	r := newRig(t, ServerConfig{BulkMemory: 16 << 20})
	hog := r.dialFrom(2)
	for xid := range XID(64) {
		hog.send(xid, procRead, words(maxTestBulk, 0))
	}
	wait.Eventually(t, "the hog waits for memory", func() bool { return r.server.Stats().MemoryWaits > 0 })
	p := r.dial()
	for xid := range XID(8) {
		p.send(xid, procRead, words(maxTestBulk, 3))
		p.expect(replyOf(xid, filled(maxTestBulk, 3)))
		if lent := r.server.Stats().OnLoan; lent > 8<<20 {
			t.Fatalf("%d bytes are on loan to two addresses", lent)
		}
	}
}

func TestIdleConnectionsEnd(t *testing.T) {
	onFakeClock(t, ServerConfig{IdleTimeout: shortTimeout}, func(r *rig) {
		busy := r.pipe()
		busy.send(1, procHold, nil)
		r.awaitHeld(1)
		for range 2 {
			r.pipe().expectClosed()
		}
		r.release()
		busy.expect(replyOf(1, nil))
		busy.expectClosed()
	})
}

// Time that the server spends waiting is not the peer's fault.
func TestWaitingForATaskIsNoStall(t *testing.T) {
	onFakeClock(t, ServerConfig{StallTimeout: 4 * shortTimeout, MaxCalls: 1}, func(r *rig) {
		p := r.pipe()
		p.send(1, procHold, nil)
		r.awaitHeld(1)
		record := recordOf(callOf(2, procWrite, filled(100_000, 0)))
		p.write(record[:2])
		time.Sleep(5 * shortTimeout / 2)
		go func() { _, _ = p.Write(record[2:]) }() // a failure costs the reply
		time.Sleep(5 * shortTimeout / 2)
		r.release()
		p.expect(replyOf(1, nil))
		p.expect(replyOf(2, words(0)))
	})
}

func TestShutdownLetsCallsFinish(t *testing.T) {
	r := newRig(t, ServerConfig{})
	idle, p := r.dial(), r.dial()
	idle.ping()
	p.send(1, procHold, nil)
	r.awaitHeld(1)
	done := make(chan error, 1)
	go func() { done <- r.server.Shutdown(t.Context()) }()
	idle.expectClosed()
	idle.Close()
	select {
	case err := <-done:
		t.Fatalf("Shutdown returned %v with a call running", err)
	default:
	}
	p.write(words(1<<31 | 40)) // unread input must not reset the connection
	r.release()
	p.expect(replyOf(1, nil))
	p.expectClosed()
	p.Close()
	if err := <-done; err != nil || r.cancelled.Load() != 0 {
		t.Errorf("Shutdown: %v; %d calls were cancelled", err, r.cancelled.Load())
	}

	l, err := net.Listen("tcp", "127.0.0.1:0")
	if err != nil {
		t.Fatal(err)
	}
	if err := r.server.Serve(l); !errors.Is(err, ErrServerClosed) {
		t.Errorf("Serve after Shutdown: %v", err)
	}
}

func TestShutdownGivesUp(t *testing.T) {
	r := newRig(t, ServerConfig{})
	p := r.dial()
	p.send(1, procCount, words(1)) // ignores its context
	r.awaitHeld(1)
	ctx, cancel := context.WithCancel(t.Context())
	cancel()
	if err := r.server.Shutdown(ctx); !errors.Is(err, context.Canceled) {
		t.Errorf("Shutdown: %v", err)
	}
	p.expectClosed()
}

func TestServeReportsAClosedListener(t *testing.T) {
	l, err := net.Listen("tcp", "127.0.0.1:0")
	if err != nil {
		t.Fatal(err)
	}
	l.Close()
	if err := NewServer(NewMux(), ServerConfig{}).Serve(l); !errors.Is(err, net.ErrClosed) {
		t.Error(err)
	}
}
