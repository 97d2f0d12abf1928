package main

import (
	"context"
	"errors"
	"net/netip"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/nfsrdma/nfsrdma/backend/soft"
	"github.com/nfsrdma/nfsrdma/e2e/internal/lean"
	"github.com/nfsrdma/nfsrdma/e2e/internal/rig"
	"github.com/nfsrdma/nfsrdma/internal/client/load"
)

// leanWarmUp lets every connection get its credits.
const leanWarmUp = 250 * time.Millisecond

// leanTurn is turn for GETATTR on soft, from package lean. It has only a sample.
func (s *nativeServer) leanTurn(ctx context.Context, o offer) (sample, load.Result, error) {
	v, err := s.open(ctx, o.via)
	if err != nil {
		return sample{}, load.Result{}, err
	}
	defer v.Close()
	ctx, stop := context.WithCancel(ctx)
	defer stop()
	running, ctx := errgroup.WithContext(ctx)
	provider, addr := soft.New(soft.Config{}), netip.AddrPortFrom(s.Node.Addr, rig.RDMAPort)
	conns, begin := make([]*lean.Conn, o.connections), make(chan struct{})
	for i := range conns {
		if conns[i], err = lean.Dial(ctx, provider, addr, *asUser, v.Root.Handle, o.depth); err != nil {
			break
		}
		running.Go(func() error { <-begin; return conns[i].Run(ctx) })
	}
	close(begin)
	var got sample
	if err == nil {
		answered := func() (calls uint64) {
			for _, c := range conns {
				calls += c.Answered()
			}
			return calls
		}
		time.Sleep(leanWarmUp)
		got, err = s.during(func() (float64, error) {
			before := answered()
			time.Sleep(o.length)
			return float64(answered() - before), nil
		})
	}
	stop()
	return got, load.Result{}, errors.Join(err, running.Wait())
}
