package rdma

import (
	"github.com/nfsrdma/nfsrdma/chunk"
	"github.com/nfsrdma/nfsrdma/oncrpc"
	"github.com/nfsrdma/nfsrdma/rpcrdma"
)

var (
	errType       = violation("a reply has an obsolete message type")
	errReadList   = violation("a reply has a Read list")
	errWriteEcho  = violation("a reply does not echo the call's Write list")
	errReplyEcho  = violation("a reply does not echo the call's Reply chunk")
	errPlacement  = violation("a reply is not either inline or in the Reply chunk")
	errXID        = violation("a reply's two XIDs differ")
	errBulkLength = violation("the Write chunk is not as long as the result")
)

// accept checks a reply's transport header against the call's offer (RFC 8166,
// 4.3), and takes the inline part out of the receive buffer.
func (s *slot) accept(h *rpcrdma.Header, body []byte) error {
	if h.Type == rpcrdma.TypeError {
		return h.Code
	}
	if h.Type != rpcrdma.TypeMsg && h.Type != rpcrdma.TypeNoMsg {
		return errType
	}
	lists := &h.Chunks
	if len(lists.Reads) > 0 {
		return errReadList
	}
	var write chunk.Chunk
	if len(lists.Writes) > 0 {
		write = lists.Writes[0]
	}
	written, ok := s.chunks[writeChunk].echoed(write, len(lists.Writes) > 0)
	if !ok || len(lists.Writes) > 1 {
		return errWriteEcho
	}
	long, ok := s.chunks[replyChunk].echoed(lists.Reply, lists.HasReply)
	if !ok {
		return errReplyEcho
	}
	if isLong := h.Type == rpcrdma.TypeNoMsg; isLong != (long > 0) || isLong && len(body) > 0 {
		return errPlacement
	}
	s.written, s.long, s.message = written, long, append(s.message[:0], body...)
	return nil
}

// echoed returns how many bytes the server put in the chunk, if echo is the
// offer with nothing changed but a length that has not grown.
func (cb *chunkBuffer) echoed(echo chunk.Chunk, present bool) (n int, ok bool) {
	if cb.bytes == nil || !present {
		return 0, cb.bytes == nil && !present
	}
	offer := cb.segment[0]
	if len(echo) != 1 || echo[0].Key != offer.Key || echo[0].Offset != offer.Offset || echo[0].Length > offer.Length {
		return 0, false
	}
	return int(echo[0].Length), true
}

// decode puts an accepted reply together, once its regions are invalidated.
func (s *slot) decode(req *oncrpc.Request, reply *oncrpc.Reply) error {
	if s.long > 0 {
		s.message = append(s.message[:0], s.chunks[replyChunk].bytes[:s.long]...)
	}
	xid, results, err := oncrpc.ParseReply(s.message)
	if xid != s.xid {
		return errXID
	}
	if err != nil {
		return err
	}
	start, length := req.LocateBulk(results)
	data := results[start:]
	if placed := s.chunks[writeChunk].bytes; placed != nil {
		if int64(s.written) != length {
			return errBulkLength
		}
		data = placed
	}
	if length > int64(min(len(data), cap(reply.Bulk))) {
		return oncrpc.ErrMalformed
	}
	reply.Results, reply.Bulk = append(reply.Results[:0], results[:start]...), reply.Bulk[:length]
	if length > 0 && &reply.Bulk[0] != &data[0] {
		copy(reply.Bulk, data)
	}
	return nil
}
