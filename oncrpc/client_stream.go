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
		if record, err = appendRecord(record[:0], source, c.config.MaxReply); err != nil {
			return err
		}
		c.deliver(record)
	}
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
