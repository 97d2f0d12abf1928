package oncrpc

import (
	"context"
	"encoding/binary"
	"math/rand/v2"
	"slices"
	"sync"
	"sync/atomic"

	"github.com/nfsrdma/nfsrdma/internal/rpc"
	"github.com/nfsrdma/nfsrdma/xdr"
)

// A Backchannel makes calls to a client, on the connection that the client opened
// (RFC 8167). It may be kept for as long as that lasts, and is safe for concurrent use.
//
// The program must know that the client expects such calls. They have credits of their
// own: one at first, and then what the client grants, up to two. A handler must not wait
// for one: on TCP the answer may lie behind calls that wait for that handler.
type Backchannel struct {
	link *rpc.Link
	used atomic.Bool

	mu      sync.Mutex
	credits int
	lastXID XID
	// A call that its caller gave up stays pending, since the client still has it.
	pending map[XID]chan []byte
	freed   chan struct{} // closed and replaced when a credit comes back
}

// Backchannel returns the way back to the caller, or nil on UDP.
func (c *Call) Backchannel() *Backchannel {
	if c.session == nil || c.session.link.SendCall == nil {
		return nil
	}
	return &c.session.backchannel
}

// Call chooses the XID, makes the call and returns its results. Over RDMA the call and
// its reply must each fit the inline threshold. Once the connection has ended the error is
// ErrClientClosed, and the call may or may not have run.
func (b *Backchannel) Call(ctx context.Context, h CallHeader, args []byte) (results []byte, err error) {
	answer := make(chan []byte, 1)
	for {
		var freed <-chan struct{}
		if h.XID, freed = b.takeCredit(answer); freed == nil {
			break
		}
		if _, err := await(ctx, b.link, freed); err != nil {
			return nil, err
		}
	}
	if err := b.link.SendCall(ctx, append(h.Append(nil), args...)); err != nil {
		b.returnCredit(h.XID, 0)
		if b.link.Context.Err() != nil {
			err = ErrClientClosed
		}
		return nil, err
	}
	reply, err := await(ctx, b.link, answer)
	if err == nil {
		_, results, err = ParseReply(reply)
	}
	return results, err
}

func await[T any](ctx context.Context, link *rpc.Link, c <-chan T) (value T, err error) {
	select {
	case value = <-c:
	case <-ctx.Done():
		err = ctx.Err()
	case <-link.Context.Done():
		err = ErrClientClosed
	}
	return value, err
}

// takeCredit returns the XID of a new pending call, or else what to wait for.
func (b *Backchannel) takeCredit(answer chan []byte) (XID, <-chan struct{}) {
	b.mu.Lock()
	defer b.mu.Unlock()
	if !b.used.Swap(true) {
		b.credits, b.lastXID, b.pending, b.freed = 1, XID(rand.Uint32()), make(map[XID]chan []byte), make(chan struct{})
	}
	if len(b.pending) >= b.credits {
		return 0, b.freed
	}
	b.lastXID++
	b.pending[b.lastXID] = answer
	return b.lastXID, nil
}

// returnCredit ends a pending call, or returns nil. A grant of zero changes nothing.
func (b *Backchannel) returnCredit(xid XID, grant int) chan []byte {
	b.mu.Lock()
	defer b.mu.Unlock()
	answer := b.pending[xid]
	if answer != nil {
		if delete(b.pending, xid); grant > 0 {
			b.credits = min(grant, rpc.MaxCallbacks)
		}
		close(b.freed)
		b.freed = make(chan struct{})
	}
	return answer
}

// Awaits routes by direction, since calls each way may have the same XID (RFC 8167, 2.4).
func (s *session) Awaits(head []byte) bool {
	return s.backchannel.used.Load() && len(head) >= 2*xdr.Unit && binary.BigEndian.Uint32(head[xdr.Unit:]) == typeReply
}

func (s *session) Deliver(msg []byte, credits int) {
	if answer := s.backchannel.returnCredit(XID(binary.BigEndian.Uint32(msg)), credits); answer != nil {
		answer <- slices.Clone(msg)
	}
}
