package nlm

import (
	"context"
	"errors"
	"io"
	"testing"

	"github.com/nfsrdma/nfsrdma/internal/nfs/nsm"
	"github.com/nfsrdma/nfsrdma/internal/nfs/nsm/nsmtest"
	"github.com/nfsrdma/nfsrdma/internal/testing/wait"
	"github.com/nfsrdma/nfsrdma/oncrpc"
)

func TestConnectionIsSharedUntilItFailsOrIdles(t *testing.T) {
	hosts, port := nsmtest.Hosts(t, 1)
	pool := connPool{dialer: nsm.Dialer{PortmapPort: port}, open: make(map[route]*conn)}
	to := route{nsm.Peer{Client: hosts[0].Addr, Server: listen}, oncrpc.TCP}
	for i, step := range []struct {
		outcome error
		dials   int64
	}{{nil, 1}, {nil, 1}, {io.EOF, 1}, {nil, 2}} {
		err := pool.use(t.Context(), to, wait.Patience, func(context.Context, *oncrpc.Client) error { return step.outcome })
		if dials := hosts[0].Lookups.Load(); !errors.Is(err, step.outcome) || dials != step.dials {
			t.Fatalf("step %d: %v after %d dials, want %+v", i, err, dials, step)
		}
	}
	wait.Eventually(t, "the idle connection is closed", func() bool {
		pool.mu.Lock()
		defer pool.mu.Unlock()
		return len(pool.open) == 0
	})
}
