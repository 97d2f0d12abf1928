package frmr

import (
	"github.com/nfsrdma/nfsrdma/backend"
	"github.com/nfsrdma/nfsrdma/chunk"
	"github.com/nfsrdma/nfsrdma/internal/rpc/bufpool"
)

// A Region is registered memory, with a fast-registration key that maps a part
// of it for the length of one bundle. It is not safe for concurrent use.
type Region struct {
	pool *Pool
	loan *bufpool.Loan[*Region]
	mem  backend.Memory

	// key is what the provider is known to hold. It advances only on proof
	// that the provider took a REG_MR, never on preparing one.
	key backend.Key
	// unsettled is set from Prepare until the key is known to be unmapped again.
	unsettled bool
}

// Bytes returns the memory.
func (r *Region) Bytes() []byte { return r.mem.Bytes }

// Span returns a part of the memory, as the source of a Write or Send.
func (r *Region) Span(offset, length int) backend.Span { return r.mem.Span(offset, length) }

// Prepare appends the bundle that pulls c into Bytes()[offset:]: one REG_MR, a
// Read for each segment that is not empty, and a fenced LOCAL_INV. Only the
// LOCAL_INV is signalled, and it carries id. Post the bundle in one call.
//
// c must not be empty, and must fit. The region takes its next bundle after
// [Region.Drop] or a successful [Region.Complete].
func (r *Region) Prepare(dst []backend.WorkRequest, id backend.RequestID, offset int, c chunk.Chunk) []backend.WorkRequest {
	length := c.Len()
	if r.unsettled || length == 0 || offset < 0 || int64(offset)+length > int64(len(r.mem.Bytes)) {
		panic("frmr: the region cannot take this bundle")
	}
	r.unsettled = true
	key, sink := r.key.Next(), r.mem.Span(offset, int(length))
	dst = append(dst, backend.WorkRequest{Op: backend.OpRegMR, Key: key, Access: backend.LocalWrite, Local: sink})
	sink.Key = key
	dst = c.AppendTransfers(dst, backend.OpRead, sink)
	return append(dst, backend.WorkRequest{ID: id, Op: backend.OpLocalInv, Flags: backend.Signaled | backend.Fence, Key: key})
}

// Drop forgets a prepared bundle of which the provider accepted no request.
func (r *Region) Drop() { r.unsettled = false }

// Complete records the completion of the bundle's LOCAL_INV, and reports whether
// the chunk is in memory.
func (r *Region) Complete(status backend.Status) bool {
	if !r.unsettled {
		panic("frmr: completion without a bundle")
	}
	if status != backend.StatusOK {
		return false
	}
	r.key, r.unsettled = r.key.Next(), false
	r.pool.bundles.Add(1)
	return true
}

// Release gives the region back. If its last bundle failed, or was posted only
// in part, nobody knows whether its key is mapped, and it is destroyed.
func (r *Region) Release() {
	if r.unsettled {
		r.pool.retired.Add(1)
		r.loan.Discard()
		return
	}
	r.loan.Return()
}
