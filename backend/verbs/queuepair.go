//go:build verbs && cgo

package verbs

// #include "shim.h"
import "C"

import (
	"context"
	"errors"
	"fmt"
	"math/bits"
	"sync"

	"github.com/nfsrdma/nfsrdma/backend"
	"github.com/nfsrdma/nfsrdma/backend/verbs/internal/workq"
)

const maxPrivateData = 56

// A queuePair joins a connection's work queues to its hardware.
type queuePair struct {
	*workq.Queues
	conn    *conn
	domain  *domain
	hw      *hardware
	closing sync.Once
}

func newQueuePair(c *conn, depth backend.Queues) (*queuePair, error) {
	dev := c.dev
	if limit := dev.maxQueues; depth.Send < 1 || depth.Recv < 1 || depth.Send > limit.Send || depth.Recv > limit.Recv {
		return nil, fmt.Errorf("%w: queue depths %+v are not between 1 and %+v", backend.ErrInvalid, depth, limit)
	}
	openSinks := dev.sinkNeedsRemoteWrite || c.p.cfg.StrictRegistration
	d, err := c.p.acquireDomain(dev, c.accepted && dev.mayShareDomain && !openSinks)
	if err != nil {
		return nil, err
	}
	hw, err := newHardware(c, d, depth)
	if err != nil {
		return nil, errors.Join(err, d.release())
	}
	qp := &queuePair{conn: c, domain: d, hw: hw, Queues: workq.New(workq.Config{
		Device:      hw,
		Keys:        &d.keys,
		Depth:       depth,
		SendWithInv: dev.sendWithInv,
		OpenSinks:   openSinks,
		// siw completes a Send ahead of an earlier Read, and lets TCP read an
		// unsignalled payload after later requests have completed.
		SignalAll:       dev.siw,
		CheckReadLength: dev.siw,
	})}
	dev.watch(qp)
	c.p.queuePairs.Add(1)
	return qp, nil
}

func (qp *queuePair) Domain() backend.Domain { return qp.domain }

func (qp *queuePair) Establish(ctx context.Context, p backend.Params) (backend.Info, error) {
	info, err := qp.establish(ctx, p)
	if err != nil {
		qp.End(backend.Cause(err))
		return backend.Info{}, fmt.Errorf("connect with %v: %w", qp.conn.info.Peer, err)
	}
	return info, nil
}

func (qp *queuePair) establish(ctx context.Context, p backend.Params) (backend.Info, error) {
	c, info := qp.conn, qp.conn.info
	if len(p.PrivateData) > maxPrivateData || p.ORD < 0 || p.IRD < 0 {
		return info, fmt.Errorf("%w: %d bytes of private data, ORD %d, IRD %d", backend.ErrInvalid, len(p.PrivateData), p.ORD, p.IRD)
	}
	if err := ctx.Err(); err != nil {
		return info, err
	}
	ord := min(p.ORD, c.dev.maxORD)
	if c.accepted {
		ord = min(ord, info.PeerIRD)
	}
	info.ORD = powerOfTwo(ord)
	// A message can arrive, and be answered, before the event that we wait for.
	qp.Start(info.ORD)
	switch err := qp.hw.handshake(p.PrivateData, info.ORD, min(p.IRD, c.dev.maxIRD)); {
	case errors.Is(err, backend.ErrClosed):
		return info, qp.Err()
	case err != nil:
		return info, err
	}
	event, err := c.await(ctx, qp.Ended())
	if err != nil {
		return info, err
	}
	qp.hw.established()
	if !c.accepted {
		info.PrivateData, info.PeerIRD = event.privateData, c.dev.answeredIRD(event)
		info.ORD = powerOfTwo(min(info.ORD, info.PeerIRD))
		qp.Start(info.ORD)
	}
	return info, nil
}

// powerOfTwo rounds down. rdma_rxe and siw round an ORD up, past the peer's IRD.
func powerOfTwo(n int) int { return 1 << bits.Len(uint(n)) >> 1 }

func (qp *queuePair) Close() (err error) {
	qp.closing.Do(func() {
		qp.Disconnect()
		qp.Destroy()
		qp.conn.dev.unwatch(qp)
		err = errors.Join(qp.hw.destroyErr, qp.domain.release())
		qp.conn.release(false)
		qp.conn.p.queuePairs.Add(-1)
	})
	return err
}
