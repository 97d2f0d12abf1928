package client

import (
	"context"
	"os"

	"golang.org/x/sys/unix"
)

const (
	// maxInFlight is how many READs and WRITEs a volume keeps in progress.
	maxInFlight = 8
	pageSize    = 4096
)

// A blockBuffer holds the data of one READ or WRITE at a time. It registers its
// memory at first use, and again after a reconnect.
type blockBuffer struct {
	client *Client
	size   int
	buffer *Buffer
}

// bytes returns n bytes, registered with the current connection.
func (b *blockBuffer) bytes(n int) (_ []byte, err error) {
	if b.buffer == nil || b.buffer.conn != b.client.conn.Load() {
		b.free()
		if b.buffer, err = b.client.NewBuffer(b.size); err != nil {
			return nil, err
		}
	}
	return b.buffer.Bytes[:n], nil
}

func (b *blockBuffer) free() {
	if b.buffer != nil {
		b.buffer.Free()
		b.buffer = nil
	}
}

// A bufferPool holds the idle buffers that all transfers of a volume share.
type bufferPool chan *blockBuffer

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
		pool <- &blockBuffer{client: c, size: size}
	}
	return pool
}

// get waits for one buffer, and takes up to the wanted number if they are idle.
func (p bufferPool) get(ctx context.Context, wanted uint64) (buffers []*blockBuffer, err error) {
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

func (p bufferPool) put(buffers []*blockBuffer) {
	for _, b := range buffers {
		p <- b
	}
}

// free waits until all buffers are idle, and frees their memory.
func (p bufferPool) free() {
	var buffers []*blockBuffer
	for range cap(p) {
		b := <-p
		b.free()
		buffers = append(buffers, b)
	}
	p.put(buffers)
}
