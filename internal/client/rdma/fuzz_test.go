package rdma

import (
	"bytes"
	"testing"

	"github.com/nfsrdma/nfsrdma/chunk"
	"github.com/nfsrdma/nfsrdma/oncrpc"
	"github.com/nfsrdma/nfsrdma/rpcrdma"
	"github.com/nfsrdma/nfsrdma/xdr"
)

// FuzzReply gives a call any Send for its reply, and any bytes in its Reply chunk.
// A result never exceeds the caller's buffer, and is as long as its length word says.
func FuzzReply(f *testing.F) {
	const xid, room = 7, 64
	segment := func(which int, length uint32) chunk.Chunk {
		return chunk.Chunk{{Key: 1, Offset: uint64(which) * room, Length: length}}
	}
	var accepted []byte
	for _, word := range []uint32{xid, 1, 0, 0, 0, 0, 5} {
		accepted = xdr.AppendUint32(accepted, word)
	}
	h := rpcrdma.Header{XID: xid, Version: rpcrdma.Version1, Credits: 1}
	f.Add(xdr.AppendFixed(append(h.Append(nil), accepted...), []byte("hello")), []byte{}, false, false)
	h.Chunks.Writes = []chunk.Chunk{segment(writeChunk, 5)}
	f.Add(append(h.Append(nil), accepted...), []byte{}, true, false)
	h.Type, h.Chunks.Reply, h.Chunks.HasReply = rpcrdma.TypeNoMsg, segment(replyChunk, uint32(len(accepted))), true
	f.Add(h.Append(nil), accepted, true, true)

	f.Fuzz(func(t *testing.T, send, long []byte, offersWrite, offersReply bool) {
		s := slot{call: call{xid: xid}}
		for which, offered := range map[int]bool{writeChunk: offersWrite, replyChunk: offersReply} {
			if w := &s.chunks[which]; offered {
				w.bytes, w.segment[0] = make([]byte, room), segment(which, room)[0]
				copy(w.bytes, long)
			}
		}
		req := oncrpc.Request{BulkResult: func([]byte) (int, bool) { return 0, true }}
		reply := oncrpc.Reply{Bulk: make([]byte, 0, room)}
		var header rpcrdma.Header
		body, err := header.Parse(send)
		if err != nil || s.accept(&header, body) != nil || s.decode(&req, &reply) != nil || len(reply.Results) < xdr.Unit {
			return
		}
		if want := xdr.AppendUint32(nil, uint32(len(reply.Bulk))); !bytes.Equal(reply.Results, want) || cap(reply.Bulk) != room {
			t.Fatalf("the results %x came with %d bytes, in a buffer of %d", reply.Results, len(reply.Bulk), cap(reply.Bulk))
		}
	})
}
