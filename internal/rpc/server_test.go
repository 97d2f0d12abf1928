package rpc

import (
	"net/netip"
	"testing"
	"testing/synctest"
	"time"
)

func address(n int) netip.Addr { return netip.AddrFrom4([4]byte{192, 0, 2, byte(n)}) }

func TestConnLimit(t *testing.T) {
	limit := newConnLimit(3, 2)
	for i, step := range []struct {
		address int
		ok      bool
	}{{1, true}, {1, true}, {1, false}, {2, true}, {3, false}} {
		if err := limit.take(address(step.address)); (err == nil) != step.ok {
			t.Errorf("step %d: %v", i, err)
		}
	}
	if limit.release(address(1)); limit.take(address(1)) != nil {
		t.Error("a connection that has ended still counts")
	}
}

// A briefConn is a connection that ends as soon as it is served.
type briefConn struct {
	gone, served bool
	rejected     func()
}

func (*briefConn) Peer() netip.Addr { return address(1) }
func (*briefConn) Admit() Admission { return Restricted }
func (v *briefConn) HungUp() bool   { return v.gone }
func (*briefConn) Open() error      { return nil }
func (v *briefConn) Reject()        { v.rejected() }
func (v *briefConn) Serve() error   { v.served = true; return nil }

func TestOnlyDelayedPeersThatLeftAreDropped(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		s, refusals := NewServer(Messages{}, nil, 4, 1, func(*briefConn) {}), 0
		for i := range 300 {
			start := time.Now()
			v := &briefConn{gone: i%2 == 0, rejected: func() {
				// A peer may connect again the moment that it is refused.
				if refusals++; s.all.open != 0 {
					t.Error("the connection still counts")
				}
			}}
			s.Accept(v)
			s.running.Wait()
			if delayed := time.Since(start) > 0; v.served == (delayed && v.gone) || i == 299 && !delayed {
				t.Fatalf("connection %d, delayed %v: %+v", i, delayed, v)
			}
		}
		if refusals == 0 {
			t.Error("nobody was refused")
		}
	})
}

func TestPace(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		limit, start := newConnLimit(4096, 1024), time.Now()
		for i := range 256 + 1024 {
			if held := limit.pace(t.Context(), address(1)); held != (i >= 256) {
				t.Fatalf("connection %d was held back: %v", i, held)
			}
		}
		if took := time.Since(start).Round(time.Millisecond); took != 5*time.Second {
			t.Errorf("the loop took %v", took)
		}
		// Two addresses can share a slot, but hardly three.
		if limit.pace(t.Context(), address(2)) && limit.pace(t.Context(), address(3)) && limit.pace(t.Context(), address(4)) {
			t.Error("other addresses were held back")
		}
		if time.Sleep(time.Second); limit.pace(t.Context(), address(1)) {
			t.Error("a pause earned no turn")
		}
	})
}
