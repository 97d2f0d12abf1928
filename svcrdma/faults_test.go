package svcrdma_test

import (
	"errors"
	"flag"
	"math/rand/v2"
	"testing"

	"github.com/nfsrdma/nfsrdma/backend"
	"github.com/nfsrdma/nfsrdma/internal/testing/faults"
	"github.com/nfsrdma/nfsrdma/internal/testing/wait"
	"github.com/nfsrdma/nfsrdma/svcrdma"
)

var schedules = flag.Int("schedules", 400, "the number of fault schedules to run")

var mixedCalls = []call{
	{proc: procWork, argument: 9001, read: []int{1, 4000}},
	{proc: procSlowWork, result: 9002, write: []int{5000, 5000}},
	{proc: procWork},
	{proc: procMiss, argument: 70000, read: []int{30000}, small: 5000, reply: []int{100, 6000}},
	{proc: procWork, filler: 5000, long: []int{9}, argument: 3000, read: []int{}, result: 100, write: []int{100}},
	{proc: procSlowWork, argument: 9003, read: []int{}},
}

// A connection fails at some step of a mixed load. A healthy one then reuses
// the same regions, so a key that is out of step, or a late transfer, shows there.
func TestFaultSchedules(t *testing.T) {
	r := start(t, svcrdma.Config{Credits: 8})
	healthy := r.dial(linux)
	warm := func() {
		for _, c := range mixedCalls {
			healthy.start(c)
		}
		healthy.drain(len(mixedCalls))
	}
	warm()
	steps := [faults.Kinds]int{faults.None: 1, faults.FailSetup: 2, faults.FailSend: 36, faults.RefuseSend: 36, faults.FailRecv: 15, faults.Flush: 17, faults.NoMemory: 6}
	for seed := range *schedules {
		kind := faults.Kind(seed % int(faults.Kinds))
		s := faults.Schedule{Kind: kind, Step: seed / int(faults.Kinds) % steps[kind], Seed: uint64(seed)}
		r.listener.Schedule(s)
		r.suffer(s)
		r.listener.Schedule(faults.Schedule{})
		wait.Eventually(r, "the connection is gone", func() bool { return r.listener.Ledger().QueuePairs == 1 })
		warm()
		wait.Eventually(r, "nothing is on loan", func() bool { return r.server.Stats().Bulk.OnLoan == 0 })
		if misuse := r.listener.Ledger().Misuse; len(misuse) > 0 {
			t.Fatalf("%+v: %q", s, misuse)
		}
	}
	for kind, n := range r.listener.Ledger().Injected {
		if n == 0 && faults.Kind(kind) != faults.None {
			t.Errorf("no fault of kind %d was injected", kind)
		}
	}
	if s := r.server.Stats().Bulk; s.Retired == 0 {
		t.Errorf("no fault hit a bundle: %+v", s)
	}
}

// suffer runs the load on a new connection. Without a fault, the peer hangs up
// after some of the replies.
func (r *rig) suffer(s faults.Schedule) {
	p, err := r.tryDial(linux.RecvSize, backend.Params{PrivateData: linux.Append(nil), IRD: 2})
	if err != nil {
		if s.Kind == faults.None {
			r.Fatal(err)
		}
		return
	}
	defer p.close()
	random := rand.New(rand.NewPCG(s.Seed, 1))
	for _, i := range random.Perm(len(mixedCalls)) {
		p.start(mixedCalls[i])
	}
	replies := len(mixedCalls)
	if s.Kind == faults.None {
		replies = random.IntN(replies + 1)
	}
	for range replies {
		if _, err := p.next(); errors.Is(err, backend.ErrClosed) && s.Kind != faults.None {
			return
		} else if err != nil {
			r.Fatalf("%+v: %v", s, err)
		}
	}
}
