package oncrpc

import (
	"bufio"
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"os"
	"slices"
	"time"

	"github.com/nfsrdma/nfsrdma/xdr"
)

const (
	// clientLastFragment is the top bit of a record mark (RFC 5531, section 11).
	clientLastFragment = 1 << 31
	// clientHeadSize is how much of a reply is read before its destination is
	// known. It covers the largest header, with room for results.
	clientHeadSize = 1024
	// clientReadAhead lets one read take several small replies. It also bounds
	// how much of a bulk result is copied.
	clientReadAhead = 32 << 10
)

var clientPadding [xdr.Unit]byte

func (c *Client) doRecord(ctx context.Context, header *CallHeader, req *Request, call *clientCall, waits bool) error {
	err := c.writeRecord(ctx, header, req, call)
	if !waits {
		return err
	}
	if err == nil {
		select {
		case err = <-call.outcome:
			return err
		case <-ctx.Done():
			err = ctx.Err()
		}
	}
	if outcome := c.abandon(header.XID, call, err); !errors.Is(outcome, ErrClientClosed) {
		return outcome
	}
	return err
}

// writeRecord sends the call as one fragment, with one writev if the socket has room.
func (c *Client) writeRecord(ctx context.Context, header *CallHeader, req *Request, call *clientCall) error {
	call.head = append(header.Append(append(call.head[:0], 0, 0, 0, 0)), req.Args...)
	size := len(call.head) - xdr.Unit + xdr.Roundup(len(req.Bulk))
	if size >= clientLastFragment {
		return fmt.Errorf("rpc: a call of %d bytes is too long", size)
	}
	binary.BigEndian.PutUint32(call.head, clientLastFragment|uint32(size))
	call.buffers = append(call.parts[:0], call.head)
	if len(req.Bulk) > 0 {
		call.buffers = append(call.buffers, req.Bulk)
	}
	if pad := xdr.Pad(len(req.Bulk)); pad > 0 {
		call.buffers = append(call.buffers, clientPadding[:pad])
	}

	select {
	case c.writing <- struct{}{}:
		defer func() { <-c.writing }()
	case <-ctx.Done():
		return ctx.Err()
	}
	// A write deadline is always set, and is renewed only once it has passed. So a
	// blocked write notices ctx, and one that does not block pays nothing for it.
	for begun := false; ; {
		n, err := call.buffers.WriteTo(c.conn)
		begun = begun || n > 0
		switch {
		case err == nil:
			return nil
		case !errors.Is(err, os.ErrDeadlineExceeded):
			return c.end(err)
		case ctx.Err() != nil:
			if begun {
				_ = c.end(errors.New("a call was cancelled while it was half sent"))
			}
			return ctx.Err()
		}
		if err := c.conn.SetWriteDeadline(time.Now().Add(clientGrace)); err != nil {
			return c.end(err)
		}
	}
}

func (c *Client) receiveRecords() error {
	record := &clientRecord{source: bufio.NewReaderSize(c.conn, clientReadAhead)}
	head := make([]byte, clientHeadSize)
	for {
		record.begin(c.config.MaxReply)
		n := record.fill(head)
		if record.err != nil {
			return record.err
		}
		xid, results, outcome := ParseReply(head[:n])
		var call *clientCall
		// A server may send calls of its own, whose XIDs are not ours.
		if clientIsReply(head[:n]) {
			call = c.claim(xid)
		} else {
			c.unmatched.Add(1)
		}
		if call != nil && outcome == nil {
			outcome = call.receive(results, record)
		}
		if record.discard(); record.err != nil {
			outcome = c.end(record.err)
		}
		if call != nil {
			call.outcome <- outcome
		}
		if record.err != nil {
			return record.err
		}
	}
}

func clientIsReply(msg []byte) bool {
	return len(msg) >= 2*xdr.Unit && binary.BigEndian.Uint32(msg[xdr.Unit:]) == typeReply
}

// receive stores results that start with head and go on in record.
func (call *clientCall) receive(head []byte, record *clientRecord) error {
	start, length, ok := call.locateBulk(head)
	if !ok {
		results := call.reply.Results[:0]
		results = append(results, head...)
		for record.more() {
			// Grow with what has arrived, not with what the mark announces.
			step := min(record.left, max(len(results), clientReadAhead))
			results = slices.Grow(results, step)
			results = results[:len(results)+record.fill(results[len(results):][:step])]
		}
		call.reply.Results = results
		return call.store(results)
	}
	if uint64(length) > uint64(cap(call.reply.Bulk)) {
		return ErrMalformed
	}
	call.reply.Results = append(call.reply.Results[:0], head[:start]...)
	call.reply.Bulk = call.reply.Bulk[:length]
	rest := call.reply.Bulk[copy(call.reply.Bulk, head[start:]):]
	if record.fill(rest) < len(rest) {
		return ErrMalformed
	}
	return nil
}

// A clientRecord reads one record after another. After a failure it stays at the end.
type clientRecord struct {
	source *bufio.Reader
	limit  int
	used   int // of limit; later marks count too, so empty fragments cannot go on for ever
	left   int // in the current fragment
	last   bool
	mark   [xdr.Unit]byte
	err    error
}

func (r *clientRecord) begin(limit int) {
	r.limit, r.used, r.left, r.last = limit, -len(r.mark), 0, false
}

// more reports whether the record has another byte, moving to its fragment.
func (r *clientRecord) more() bool {
	for r.err == nil && r.left == 0 && !r.last {
		if _, r.err = io.ReadFull(r.source, r.mark[:]); r.err != nil {
			break
		}
		mark := binary.BigEndian.Uint32(r.mark[:])
		r.left, r.last = int(mark&^clientLastFragment), mark&clientLastFragment != 0
		if r.used += len(r.mark) + r.left; r.used > r.limit {
			r.err = fmt.Errorf("%w: a record is longer than %d bytes", ErrMalformed, r.limit)
		}
	}
	return r.err == nil && r.left > 0
}

// fill reads until dst is full or the record ends.
func (r *clientRecord) fill(dst []byte) (filled int) {
	for filled < len(dst) && r.more() {
		var n int
		n, r.err = io.ReadFull(r.source, dst[filled:][:min(r.left, len(dst)-filled)])
		filled += n
		r.left -= n
	}
	return filled
}

func (r *clientRecord) discard() {
	for r.more() {
		_, r.err = r.source.Discard(r.left)
		r.left = 0
	}
}
