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

// clientReadAhead lets one read take several small replies.
const clientReadAhead = 32 << 10

var clientPadding [xdr.Unit]byte

// writeRecord sends the call as one fragment, with one writev if the socket has room.
func (c *Client) writeRecord(ctx context.Context, call *clientCall) error {
	req := &call.request
	call.head = append(req.Append(append(call.head[:0], 0, 0, 0, 0)), req.Args...)
	size := len(call.head) - markSize + xdr.Roundup(len(req.Bulk))
	if size >= lastFragment {
		return fmt.Errorf("rpc: a call of %d bytes is too long", size)
	}
	binary.BigEndian.PutUint32(call.head, lastFragment|uint32(size))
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

func (c *Client) receiveRecords() (err error) {
	source := bufio.NewReaderSize(c.conn, clientReadAhead)
	var record []byte
	for {
		if stored, err := c.receiveInPlace(source); err != nil {
			return err
		} else if stored {
			continue
		}
		if record, err = appendRecord(record[:0], source, c.config.MaxReply); err != nil {
			return err
		}
		c.deliver(record)
	}
}

// receiveInPlace reads the next record's bulk result straight into its call's buffer,
// which saves a copy. It leaves alone any record but a large, sound one in one fragment.
func (c *Client) receiveInPlace(source *bufio.Reader) (stored bool, err error) {
	mark, err := source.Peek(markSize)
	if err != nil {
		return false, err
	}
	size := int(binary.BigEndian.Uint32(mark) ^ lastFragment)
	if size <= clientReadAhead || size > c.config.MaxReply || size >= lastFragment {
		return false, nil
	}
	head, err := source.Peek(markSize + headSize)
	if err != nil {
		return false, err
	}
	call, headLength := c.startFilling(head[markSize:], size)
	if call == nil {
		return false, nil
	}
	_, _ = source.Discard(markSize + headLength) // they are buffered
	n, err := io.ReadFull(source, call.reply.Bulk)
	if err = c.endFilling(call, err); err == nil {
		_, err = source.Discard(size - headLength - n)
	}
	return true, err
}

// startFilling stores the results before the bulk result, and returns where in head they end.
func (c *Client) startFilling(head []byte, size int) (*clientCall, int) {
	xid, results, err := ParseReply(head)
	c.mu.Lock()
	defer c.mu.Unlock()
	call := c.pending[xid]
	if err != nil || call == nil {
		return nil, 0
	}
	start, length := call.request.LocateBulk(results)
	end := len(head) - len(results) + start
	if length == 0 || length > int64(min(cap(call.reply.Bulk), size-end)) {
		return nil, 0
	}
	call.reply.Results, call.reply.Bulk = append(call.reply.Results, results[:start]...), call.reply.Bulk[:length]
	c.filling = call
	return call, end
}

// endFilling takes the outcome of the read, and returns the error that ends the connection.
func (c *Client) endFilling(call *clientCall, err error) error {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.filling = nil
	c.filled.Broadcast()
	switch xid := call.request.XID; {
	case c.pending[xid] != call: // the caller has given up, and has set a deadline to get its buffer back
		if err == nil || errors.Is(err, os.ErrDeadlineExceeded) {
			err = c.conn.SetReadDeadline(time.Time{})
		}
	case err == nil:
		delete(c.pending, xid)
		call.outcome <- nil
	}
	return err
}

// appendRecord reads the next record. Marks after the first count towards limit, so
// that empty fragments cannot go on for ever.
func appendRecord(dst []byte, source *bufio.Reader, limit int) ([]byte, error) {
	for left := limit; ; left -= markSize {
		f, err := readFragment(source)
		if err != nil {
			return nil, err
		}
		if f.size > left {
			return nil, fmt.Errorf("%w: a record is longer than %d bytes", ErrMalformed, limit)
		}
		start := len(dst)
		dst, left = slices.Grow(dst, f.size)[:start+f.size], left-f.size
		if _, err := io.ReadFull(source, dst[start:]); err != nil || f.last {
			return dst, err
		}
	}
}
