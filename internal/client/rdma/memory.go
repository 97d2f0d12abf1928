package rdma

import (
	"math/bits"

	"github.com/nfsrdma/nfsrdma/backend"
	"github.com/nfsrdma/nfsrdma/chunk"
)

// Register returns size bytes, more than none, of registered memory. A bulk item that
// starts at the first of them moves without a copy on c; on any other connection they
// are ordinary memory. The caller calls free once no call is using them.
func (c *Conn) Register(size int) (bytes []byte, free func(), err error) {
	c.mu.Lock()
	if err = c.err; err == nil {
		c.users++
	}
	c.mu.Unlock()
	if err != nil {
		return nil, nil, err
	}
	memory, err := c.alloc(size, backend.RemoteRead|backend.RemoteWrite)
	if err != nil {
		c.leave()
		return nil, nil, err
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	c.buffers[&memory.Bytes[0]] = &memory
	return memory.Bytes[:size:size], func() { c.deregister(&memory) }, nil
}

func (c *Conn) deregister(memory *backend.Memory) {
	c.mu.Lock()
	delete(c.buffers, &memory.Bytes[0])
	ended := c.err != nil
	c.mu.Unlock()
	// After the end, a region whose LOCAL_INV was flushed may still map the memory,
	// which therefore goes with the domain.
	if !ended {
		c.freeMemory(memory)
	}
	c.leave()
}

// registered returns the memory from Register that data starts, or nil.
func (c *Conn) registered(data []byte) *backend.Memory {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.buffers[&data[0]]
}

// alloc returns memory that can be offered with the given remote rights.
func (c *Conn) alloc(size int, remote backend.Access) (backend.Memory, error) {
	if c.info.RemoteRegions {
		remote = 0
	}
	return c.domain.Alloc(size, backend.LocalWrite|remote)
}

func (c *Conn) freeMemory(m *backend.Memory) {
	if m.Bytes != nil {
		_ = c.domain.Free(*m) // what stays goes with the domain
	}
	*m = backend.Memory{}
}

// The chunk buffers of a slot.
const (
	readChunk = iota
	writeChunk
	replyChunk
	chunksPerCall
)

// minChunkBuffer spares a slot a series of small registrations.
const minChunkBuffer = 16 << 10

// A chunkBuffer is the memory behind one chunk, which always has a single segment.
type chunkBuffer struct {
	own    backend.Memory // grows on demand, and stays for later calls
	region backend.Key    // as the provider last accepted it; zero until needed

	// These describe the call in progress.
	bytes   []byte // nil if the chunk is not offered
	segment [1]chunk.Segment
	mapped  bool // the region is yet to be invalidated
}

// offer exposes size bytes of memory as a chunk. If memory is nil, it uses the chunk
// buffer's own. It appends the REG_MR that the call has to be posted behind.
func (c *Conn) offer(s *slot, which int, memory *backend.Memory, size int) (err error) {
	cb := &s.chunks[which]
	access := backend.LocalWrite | backend.RemoteWrite
	if which == readChunk {
		access = backend.RemoteRead
	}
	if memory == nil {
		memory = &cb.own
		if len(cb.own.Bytes) < size {
			c.freeMemory(&cb.own)
			if cb.own, err = c.alloc(max(minChunkBuffer, 1<<bits.Len(uint(size-1))), access); err != nil {
				return err
			}
		}
	}
	key := memory.RKey
	if c.info.RemoteRegions {
		if cb.region == 0 {
			if cb.region, err = c.domain.AllocRegion(); err != nil {
				return err
			}
		}
		key, cb.mapped = cb.region.Next(), true
		s.requests = append(s.requests, backend.WorkRequest{ID: s.id(), Op: backend.OpRegMR, Key: key, Access: access, Local: memory.Span(0, size)})
	}
	cb.bytes = memory.Bytes[:size]
	cb.segment[0] = chunk.Segment{Key: key, Length: uint32(size), Offset: memory.Addr}
	return nil
}
