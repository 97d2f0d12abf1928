package svcrdma_test

import (
	"bytes"
	"context"
	"errors"
	"testing"

	"github.com/nfsrdma/nfsrdma/backend"
	"github.com/nfsrdma/nfsrdma/internal/testing/wait"
	"github.com/nfsrdma/nfsrdma/oncrpc"
	"github.com/nfsrdma/nfsrdma/svcrdma"
)

func TestOutstandingCallsRunAtOnce(t *testing.T) {
	const depth = 32
	p := start(t, svcrdma.Config{}).dial(linux)
	for range depth {
		p.start(call{proc: procWait})
	}
	wait.Eventually(p, "all handlers run", func() bool { return p.waiting.Load() == depth })
	p.release()
	p.drain(depth)
}

func TestInvariant5BlockedCallHoldsUpNoOther(t *testing.T) {
	p := start(t, svcrdma.Config{}).dial(linux)
	p.start(call{proc: procWait})
	wait.Eventually(p, "the handler blocks", func() bool { return p.waiting.Load() == 1 })
	for _, c := range []call{{}, {proc: procWork, argument: mebibyte, read: []int{}}, {proc: procMiss, result: 9000, write: []int{9000}}} {
		if a := p.do(c); a.XID == 1 {
			t.Fatal("the blocked call was answered")
		}
	}
	p.release()
	p.drain(1)
}

// Both outcomes must occur: a choice that always defers is safe, and slow.
func TestInvariant5InlineOrDeferred(t *testing.T) {
	shapes := map[string]struct {
		call  call
		small bool
	}{
		"empty":             {call{}, true},
		"inline data":       {call{argument: 1000, result: 1000}, true},
		"empty Read chunk":  {call{read: []int{0}}, true},
		"small Read chunk":  {call{argument: 4096, read: []int{}}, true},
		"large Read chunk":  {call{argument: mebibyte, read: []int{}}, false},
		"empty Write chunk": {call{write: []int{4096}}, true},
		"small Write chunk": {call{result: 4096, write: []int{4096}}, true},
		"large Write chunk": {call{result: mebibyte, write: []int{mebibyte}}, false},
		"small Reply chunk": {call{small: 8000, reply: []int{9000}}, true},
		"large Reply chunk": {call{small: 60000, reply: []int{61000}}, false},
		"small long call":   {call{filler: 5000, long: []int{}}, true},
		"large long call":   {call{filler: 60000, long: []int{}}, false},
	}
	p := start(t, svcrdma.Config{}).dial(linux)
	idle := func() bool { return p.server.Stats().Bulk.OnLoan == 0 }
	for name, shape := range shapes {
		for _, proc := range []oncrpc.ProcedureNumber{procWork, procSlowWork, procMiss} {
			shape.call.proc = proc
			p.do(shape.call) // registering its memory may block
			wait.Eventually(p, "its memory is back", idle)
			before := p.server.Stats().InlineCalls
			p.do(shape.call)
			if got, want := p.server.Stats().InlineCalls > before, shape.small && proc == procWork; got != want {
				t.Errorf("%s, procedure %d: ran inline: %v, want %v", name, proc, got, want)
			}
		}
	}
}

func TestCallWithoutReplyGivesItsCreditBack(t *testing.T) {
	p := start(t, svcrdma.Config{Credits: 16}).dial(linux)
	for range 100 {
		p.start(call{proc: procOneWay})
		clear(p.pending) // so that a reply fails the test
		p.do(call{proc: procSlowWork})
	}
}

func TestPanicCostsOnlyItsCall(t *testing.T) {
	p := start(t, svcrdma.Config{}).dial(linux)
	if _, err := p.try(call{proc: procPanic}); !errors.Is(err, oncrpc.SystemErr) {
		t.Fatalf("got %v, want SYSTEM_ERR", err)
	}
	p.do(call{})
}

func TestRetransmissionFromAnotherPortDoesNotRun(t *testing.T) {
	r := start(t, svcrdma.Config{})
	p := r.dial(linux)
	first := p.do(call{proc: procCount})
	p.close()
	p = r.dial(linux)
	// It has the same XID, and other chunks.
	if again := p.do(call{proc: procCount, reply: []int{100}}); !bytes.Equal(again.results, first.results) || r.counted.Load() != 1 {
		t.Errorf("got % x and then % x", first.results, again.results)
	}
	if p.do(call{proc: procCount}); r.counted.Load() != 2 {
		t.Error("a new call did not run")
	}
}

// repeater returns a function that makes the call, without allocating.
func (p *peer) repeater(c call) func() {
	msg := p.encode(&c)
	send := []backend.WorkRequest{{Op: backend.OpSend, Flags: backend.Signaled, Local: p.arena.Span(p.place(msg), len(msg))}}
	recv, wc := make([]backend.RecvRequest, 1), make([]backend.Completion, 1)
	return func() {
		_, err := p.qp.PostSend(send)
		for wc[0].Op = 0; err == nil && wc[0].Op != backend.OpRecv; {
			_, err = p.qp.Poll(wc)
		}
		if err != nil {
			p.Fatal(err)
		}
		recv[0] = backend.RecvRequest{ID: wc[0].ID, Local: p.inbox.Span(int(wc[0].ID)*p.recvSize, p.recvSize)}
		_, _ = p.qp.PostRecv(recv)
	}
}

func TestCallsAllocateNothing(t *testing.T) {
	for name, c := range map[string]call{
		"inline":      {proc: procWork, argument: 100, result: 100},
		"handed off":  {proc: procSlowWork},
		"Read chunk":  {proc: procWork, argument: 65536, read: []int{100}},
		"Write chunk": {proc: procWork, result: 65536, write: []int{100, 65536}},
	} {
		t.Run(name, func(t *testing.T) {
			p := start(t, svcrdma.Config{}).dial(linux)
			repeat := p.repeater(c)
			if allocs := testing.AllocsPerRun(300, repeat); allocs > 0 {
				t.Errorf("%v allocations per call", allocs)
			}
			if ran := p.worked.Load(); ran != 301 {
				t.Errorf("the handler ran %d times", ran)
			}
		})
	}
}

// The handler must work in the very memory that the provider registered.
func TestBulkDataIsNotCopied(t *testing.T) {
	r := newRig(t)
	program := r.program()
	program.Procedures[procWork].Handler = oncrpc.HandlerFunc(func(call *oncrpc.Call, reply *oncrpc.Reply) error {
		err := r.work(call, reply)
		if !r.listener.Registered(call.Bulk) || !r.listener.Registered(reply.Bulk) {
			return errors.New("not in registered memory")
		}
		return err
	})
	r.serve(program, svcrdma.Config{})
	r.dial(linux).do(call{proc: procWork, argument: mebibyte, read: []int{99}, result: mebibyte, write: []int{mebibyte}})
}

func TestShutdownAnswersRunningCalls(t *testing.T) {
	r := start(t, svcrdma.Config{})
	busy, idle := r.dial(linux), r.dial(linux)
	idle.do(call{})
	busy.start(call{proc: procWait, result: mebibyte, write: []int{mebibyte}})
	wait.Eventually(r, "the handler runs", func() bool { return r.waiting.Load() == 1 })
	done := make(chan error)
	go func() { done <- r.server.Shutdown(t.Context()) }()
	idle.wantClosed()
	r.release()
	busy.drain(1)
	busy.wantClosed()
	if err := <-done; err != nil {
		t.Error(err)
	}
	if _, err := r.tryDial(4096, backend.Params{IRD: 1}); err == nil {
		t.Error("a connection was accepted after Shutdown")
	}
}

func TestShutdownGivesUpWithItsContext(t *testing.T) {
	p := start(t, svcrdma.Config{}).dial(linux)
	p.start(call{proc: procWait})
	wait.Eventually(p, "the handler runs", func() bool { return p.waiting.Load() == 1 })
	ctx, cancel := context.WithCancel(t.Context())
	cancel()
	if err := p.server.Shutdown(ctx); !errors.Is(err, context.Canceled) {
		t.Errorf("got %v", err)
	}
	p.wantClosed()
}
