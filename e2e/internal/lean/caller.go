package lean

import (
	"errors"
	"fmt"

	"github.com/nfsrdma/nfsrdma/chunk"
	"github.com/nfsrdma/nfsrdma/internal/nfs/nfsproto"
	"github.com/nfsrdma/nfsrdma/oncrpc"
	"github.com/nfsrdma/nfsrdma/rpcrdma"
	"github.com/nfsrdma/nfsrdma/xdr"
)

// A Caller goes through a file in order, with each call's data in one segment.
type Caller struct {
	file                   nfsproto.Handle
	size, offset, fileSize uint64

	rpc         oncrpc.CallHeader
	call, reply rpcrdma.Header
}

// NewCaller returns a caller of GETATTR, or of READ or WRITE with size bytes.
func NewCaller(cred oncrpc.Credential, procedure oncrpc.ProcedureNumber, file nfsproto.LookupResult, size int) *Caller {
	c := &Caller{
		file: file.File, size: uint64(size), fileSize: file.Attr.Size,
		rpc:  oncrpc.CallHeader{Program: nfsproto.Program, Version: nfsproto.Version, Procedure: procedure, Cred: cred},
		call: rpcrdma.Header{Version: rpcrdma.Version1, Credits: 128},
	}
	data := chunk.Chunk{{Key: 1 << 8, Length: uint32(size)}}
	switch procedure {
	case nfsproto.ProcRead:
		c.call.Chunks.Writes = []chunk.Chunk{data}
	case nfsproto.ProcWrite:
		c.call.Chunks.Reads = []chunk.ReadChunk{{Position: uint32(len(c.appendRPC(nil))), Segments: data}}
	}
	return c
}

// AppendCall appends the next call's Send.
func (c *Caller) AppendCall(dst []byte) []byte {
	c.rpc.XID++
	c.call.XID = rpcrdma.XID(c.rpc.XID)
	if c.offset += c.size; c.offset+c.size > c.fileSize {
		c.offset = 0
	}
	return c.appendRPC(c.call.Append(dst))
}

func (c *Caller) appendRPC(dst []byte) []byte {
	args := xdr.Encoding(c.rpc.Append(dst))
	switch c.rpc.Procedure {
	case nfsproto.ProcRead:
		(&nfsproto.RangeArgs{File: c.file, Offset: c.offset, Count: uint32(c.size)}).XDR(&args)
	case nfsproto.ProcWrite:
		(&nfsproto.WriteArgs{File: c.file, Offset: c.offset, Count: uint32(c.size)}).XDR(&args)
	default:
		(&nfsproto.HandleArgs{File: c.file}).XDR(&args)
	}
	return args.Out
}

// Check fails unless a Send is the reply to a call that succeeded.
func (c *Caller) Check(send []byte) error {
	body, err := c.reply.Parse(send)
	if err != nil {
		return err
	}
	if c.reply.Type != rpcrdma.TypeMsg {
		return fmt.Errorf("a reply has the type %d", c.reply.Type)
	}
	_, results, err := oncrpc.ParseReply(body)
	d := xdr.NewDecoder(results)
	return errors.Join(err, nfsproto.Status(d.Uint32()).Err(), d.Err())
}

// Size returns the bytes of data in each call.
func (c *Caller) Size() uint64 { return c.size }
