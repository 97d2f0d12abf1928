package client

import (
	"context"
	"errors"
	"os"

	"golang.org/x/sys/unix"

	"github.com/nfsrdma/nfsrdma/oncrpc"
)

const (
	// maxInFlight is how many READs and WRITEs a volume keeps in progress.
	maxInFlight = 8
	pageSize    = 4096
)

// A Buffer is memory for one READ or WRITE at a time. Data that starts at its first
// byte crosses RDMA without a copy.
type Buffer struct {
	client *Client
	size   int

	conn  *connection // that bytes was made for
	bytes []byte
	free  func() // nil unless bytes is registered
}

// NewBuffer returns a buffer of size bytes, more than none, which the caller must free.
func (c *Client) NewBuffer(size int) *Buffer { return &Buffer{client: c, size: size} }

// Bytes returns the memory. It is registered at first use, and replaced after a reconnect.
func (b *Buffer) Bytes() (_ []byte, err error) {
	l := b.client.conn.Load()
	if b.conn == l {
		return b.bytes, nil
	}
	b.Free()
	if l.rdma != nil {
		if b.bytes, b.free, err = l.rdma.Register(b.size); err != nil && !errors.Is(err, oncrpc.ErrClientClosed) {
			return nil, explainMemory(err)
		}
	}
	if b.conn = l; b.bytes == nil {
		b.bytes = make([]byte, b.size)
	}
	return b.bytes, nil
}

// Free releases the memory, which no call may be using.
func (b *Buffer) Free() {
	if b.free != nil {
		b.free()
	}
	b.conn, b.bytes, b.free = nil, nil, nil
}

// A bufferPool holds the idle buffers that all transfers of a volume share.
type bufferPool chan *Buffer

func newBufferPool(c *Client, size int) bufferPool {
	count := uint64(maxInFlight)
	// A device pins its memory. Half of the allowance is left for the time after a
	// reconnect, when the old buffers are still in use, and a little for small chunks.
	var limit unix.Rlimit
	if c.Route().Device != "" && os.Geteuid() != 0 && unix.Getrlimit(unix.RLIMIT_MEMLOCK, &limit) == nil {
		count = min(count, max(limit.Cur/uint64(2*size), 2)-1)
	}
	pool := make(bufferPool, count)
	for range count {
		pool <- c.NewBuffer(size)
	}
	return pool
}

// get waits for one buffer, and takes up to the wanted number if they are idle.
func (p bufferPool) get(ctx context.Context, wanted uint64) (buffers []*Buffer, err error) {
	select {
	case b := <-p:
		buffers = append(buffers, b)
	case <-ctx.Done():
		return nil, ctx.Err()
	}
	for uint64(len(buffers)) < wanted {
		select {
		case b := <-p:
			buffers = append(buffers, b)
		default:
			return buffers, nil
		}
	}
	return buffers, nil
}

func (p bufferPool) put(buffers []*Buffer) {
	for _, b := range buffers {
		p <- b
	}
}

// free waits until all buffers are idle, and frees their memory.
func (p bufferPool) free() {
	var buffers []*Buffer
	for range cap(p) {
		b := <-p
		b.Free()
		buffers = append(buffers, b)
	}
	p.put(buffers)
}
