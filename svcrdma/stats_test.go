package svcrdma_test

import (
	"testing"

	"github.com/nfsrdma/nfsrdma/internal/testing/wait"
	"github.com/nfsrdma/nfsrdma/oncrpc"
	"github.com/nfsrdma/nfsrdma/rpcrdma"
	"github.com/nfsrdma/nfsrdma/svcrdma"
)

func TestConnsAndCompletionErrors(t *testing.T) {
	r := start(t, svcrdma.Config{Credits: 8, InlineSize: 4096})
	p := r.dial(rpcrdma.PrivateData{SendSize: 8192, RecvSize: 2048})
	p.start(call{proc: procWait})
	wait.Eventually(r, "the call runs", func() bool { return r.waiting.Load() == 1 })
	conns := r.server.Conns()
	if len(conns) != 1 {
		t.Fatalf("got %+v", conns)
	}
	want := svcrdma.ConnStats{
		Origin:  oncrpc.Origin{Transport: oncrpc.RDMA, Peer: p.info.Local, Local: r.listener.Addr()},
		Credits: 8, Running: 1, InlineCall: 4096, InlineReply: 2048, Calls: 1,
	}
	if conns[0] != want {
		t.Errorf("got %+v, want %+v", conns[0], want)
	}
	r.release()
	p.drain(1)

	p.start(call{proc: procWork, argument: 4096}) // too large for a receive
	p.wantClosed()
	wait.Eventually(r, "the connection is gone", func() bool { return len(r.server.Conns()) == 0 })
	if got := r.server.Stats().CompletionErrors; got != 1 {
		t.Errorf("%d completion errors", got)
	}
}
