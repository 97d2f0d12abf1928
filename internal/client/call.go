package client

import (
	"context"
	"errors"
	"fmt"
	"sync"
	"time"

	"github.com/nfsrdma/nfsrdma/internal/nfs/nfsproto"
	"github.com/nfsrdma/nfsrdma/oncrpc"
	"github.com/nfsrdma/nfsrdma/xdr"
)

// The pauses between attempts double from the first to the longest.
const (
	firstPause   = 20 * time.Millisecond
	longestPause = 2 * time.Second
)

// A callState is the reusable memory of one call.
type callState struct {
	oncrpc.Request
	args, results xdr.Codec
	reply         oncrpc.Reply
	maxResults    int
}

var callStates = sync.Pool{New: func() any { return new(callState) }}

func (c *Client) begin(proc oncrpc.ProcedureNumber, maxResults int) *callState {
	x := callStates.Get().(*callState)
	x.CallHeader = oncrpc.CallHeader{Program: nfsproto.Program, Version: nfsproto.Version, Procedure: proc, Cred: *c.config.Credential}
	x.maxResults = maxResults
	return x
}

func (x *callState) free() {
	*x = callState{args: xdr.Encoding(x.Args[:0]), reply: oncrpc.Reply{Results: x.reply.Results[:0]}}
	callStates.Put(x)
}

// call runs x. Every result but NULL's starts with a status, which becomes the error.
func (c *Client) call(ctx context.Context, x *callState) error {
	x.Args = x.args.Out
	var deadline time.Time
	for pause := firstPause; ; pause = min(2*pause, longestPause) {
		// After JUKEBOX the XID must change, or a cache of replies would repeat it.
		for x.XID = 0; x.XID == 0; {
			x.XID = oncrpc.XID(c.lastXID.Add(1))
		}
		if err := c.transmit(ctx, x); err != nil || x.Procedure == nfsproto.ProcNull {
			return explainCall(err)
		}
		d := xdr.NewDecoder(x.reply.Results)
		status := nfsproto.Status(d.Uint32())
		if status != nfsproto.ErrJukebox {
			x.results = xdr.Decoding(x.reply.Results)
			return status.Err()
		}
		c.conn.Load().jukeboxes.Add(1)
		if deadline.IsZero() {
			deadline = time.Now().Add(c.config.Timeout)
		}
		left := time.Until(deadline)
		if left <= 0 {
			return c.unavailable(status)
		}
		if err := sleep(ctx, min(pause, left)); err != nil {
			return err
		}
	}
}

func explainCall(err error) error {
	if err == nil {
		return nil
	}
	if _, denied := errors.AsType[oncrpc.AuthStat](err); denied {
		return fmt.Errorf("%w; check that the export admits this host and AUTH_SYS, and is marked insecure if you are not root", err)
	}
	if _, mismatch := errors.AsType[oncrpc.MismatchError](err); mismatch || errors.Is(err, oncrpc.ProgUnavail) {
		return fmt.Errorf("%w; check the port, and that the server has version 3 enabled", err)
	}
	return explainMemory(err)
}

func (c *Client) unavailable(cause error) error {
	return fmt.Errorf("%w: gave up on %v after %v (%w); check the server, or raise --timeout", ErrUnavailable, c.addr, c.config.Timeout, cause)
}

func (c *Client) attempt(ctx context.Context, l *connection, x *callState) error {
	c.begun.Add(1)
	defer c.ended.Add(1)
	return l.do(ctx, x)
}

// transmit gets a reply to x, on a new connection if need be.
func (c *Client) transmit(parent context.Context, x *callState) error {
	l := c.conn.Load()
	err := c.attempt(parent, l, x)
	if !errors.Is(err, oncrpc.ErrClientClosed) {
		return err
	}

	timeout := c.config.Timeout
	if l.silent.Load() {
		timeout, err = timeout/2, errSilent // the watchdog has waited for the other half
	}
	ctx, cancel := context.WithTimeout(parent, timeout)
	defer cancel()
	for pause := time.Duration(0); sleep(ctx, pause) == nil; pause = min(max(2*pause, firstPause), longestPause) {
		if c.lifetime.Err() != nil {
			return oncrpc.ErrClientClosed
		}
		next, dialErr := c.replace(ctx, l)
		if dialErr != nil {
			if ctx.Err() == nil {
				err = plainNetError(dialErr)
			}
			continue
		}
		l = next
		c.retransmissions.Add(1)
		switch outcome := c.attempt(ctx, l, x); {
		case errors.Is(outcome, context.DeadlineExceeded), outcome != nil && l.silent.Load():
			err = errSilent
		case errors.Is(outcome, oncrpc.ErrClientClosed):
			err = outcome
		default:
			return outcome
		}
	}
	if parent.Err() != nil {
		return parent.Err()
	}
	return c.unavailable(err)
}

var errSilent = errors.New("no reply")

// replace returns the connection that follows a broken one, and makes it if no other
// call has.
func (c *Client) replace(ctx context.Context, broken *connection) (*connection, error) {
	select {
	case c.dialing <- struct{}{}:
		defer func() { <-c.dialing }()
	case <-ctx.Done():
		return nil, ctx.Err()
	}
	if l := c.conn.Load(); l != broken {
		return l, nil
	}
	if c.lifetime.Err() != nil {
		return nil, oncrpc.ErrClientClosed
	}
	broken.close()
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	defer context.AfterFunc(c.lifetime, cancel)()
	l, err := c.connect(ctx, broken.port)
	if err != nil {
		return nil, err
	}
	c.conn.Store(l)
	c.reconnects.Add(1)
	return l, nil
}

// watch is the watchdog. It ends a connection on which calls have waited for half the
// timeout with no reply to any of them. One ticker costs less than a timer for each call.
func (c *Client) watch() {
	const ticks = 4
	ticker := time.NewTicker(max(c.config.Timeout/2/ticks, time.Millisecond))
	defer ticker.Stop()
	var ended uint64
	for stalled := 0; ; {
		select {
		case <-c.lifetime.Done():
			return
		case <-ticker.C:
		}
		l, before := c.conn.Load(), ended
		if ended = c.ended.Load(); ended != before || c.begun.Load() == ended {
			stalled = 0
		} else if stalled++; stalled > ticks {
			stalled = 0
			l.silent.Store(true)
			l.close()
		}
	}
}

// Linger returns a context that ends some time after ctx does. It is for making and
// removing a temporary file: a call that is given up may still run, and the file
// would stay if it was made after its removal.
func Linger(ctx context.Context) (context.Context, context.CancelFunc) {
	const lingerTime = 5 * time.Second
	lingering, cancel := context.WithCancel(context.WithoutCancel(ctx))
	stop := context.AfterFunc(ctx, func() { time.AfterFunc(lingerTime, cancel) })
	return lingering, func() { stop(); cancel() }
}

func sleep(ctx context.Context, d time.Duration) error {
	select {
	case <-time.After(d):
	case <-ctx.Done():
	}
	return ctx.Err()
}
