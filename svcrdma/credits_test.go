package svcrdma_test

import (
	"fmt"
	"slices"
	"testing"

	"github.com/nfsrdma/nfsrdma/internal/testing/wait"
	"github.com/nfsrdma/nfsrdma/rpcrdma"
	"github.com/nfsrdma/nfsrdma/svcrdma"
)

// refusedCall gets RDMA_ERROR.
var refusedCall = call{spoil: func(_ *rpcrdma.Header, rpc []byte) []byte {
	rpc[0]++ // the XID
	return rpc
}}

// wantRisingGrant checks grants, which are in the order of the wire.
func wantRisingGrant(t *testing.T, grants []int, credits int) {
	t.Helper()
	if grants[0] < 1 || grants[0] > receiveBatch || grants[len(grants)-1] != credits {
		t.Fatalf("the grants should start at %d or less, and reach %d: %v", receiveBatch, credits, grants)
	}
	if full := slices.Index(grants, credits); full > credits*4/3 {
		t.Fatalf("the full grant takes %d replies: %v", full, grants)
	}
	for i := 1; i < len(grants); i++ {
		if step := grants[i] - grants[i-1]; step != 0 && step != 1 {
			t.Fatalf("reply %d changes the grant by %d: %v", i, step, grants)
		}
	}
}

// A client that reconnects has many calls queued, and sends them as fast as it may.
func TestRepliesNeverOutrunTheReceivesOfLinux(t *testing.T) {
	for name, calls := range map[string][]call{
		"inline":  {{}},
		"refused": {refusedCall},
		"mixed":   append([]call{refusedCall}, mixedCalls...),
	} {
		for _, credits := range []int{1, 6, 7, 8, 17, svcrdma.DefaultCredits} {
			t.Run(fmt.Sprint(name, "/", credits), func(t *testing.T) {
				x := start(t, svcrdma.Config{Credits: credits}).dialXprtrdma()
				x.run(slices.Repeat(calls, 210/len(calls)))
				wantRisingGrant(t, x.grants, credits)
			})
		}
	}
}

// Handlers on many goroutines end at once, and in another order than they began.
func TestGrantGrowsInTheOrderOfTheWire(t *testing.T) {
	r := start(t, svcrdma.Config{})
	for range 20 {
		p := r.dial(linux)
		var grants []int
		for window := 1; len(grants) < 2*svcrdma.DefaultCredits; {
			for len(p.pending) < window {
				p.start([]call{{proc: procSlowWork}, {proc: procSlowWork, result: 3000}, refusedCall}[p.xid%3])
			}
			a, err := p.next()
			if a.message == nil {
				t.Fatal(err)
			}
			window = int(a.Credits)
			grants = append(grants, window)
		}
		wantRisingGrant(t, grants, svcrdma.DefaultCredits)
		p.close()
	}
}

func TestClientMayAbandonAWholeWindow(t *testing.T) {
	for _, credits := range []int{1, 7, svcrdma.DefaultCredits} {
		t.Run(fmt.Sprint(credits), func(t *testing.T) {
			r := start(t, svcrdma.Config{Credits: credits})
			x := r.dialXprtrdma()
			for x.window < credits {
				x.run([]call{{}})
			}
			window := slices.Repeat([]call{{proc: procWait}}, credits)
			for range 3 { // the spare receives are posted again
				want := r.server.Stats().Calls + 2*uint64(credits)
				x.fillWindow(window)
				x.abandonCalls()
				x.fillWindow(window)
				wait.Eventually(r, "the calls have arrived", func() bool { return r.server.Stats().Calls == want })
				for range 2 * credits {
					r.proceed <- struct{}{}
					x.awaitReply()
					x.completeCall()
					x.postReceives()
				}
			}
		})
	}
}
