package nlm

import (
	"encoding/binary"
	"io"
	"slices"
	"testing"
	"time"

	"github.com/nfsrdma/nfsrdma/internal/testing/wait"
	"github.com/nfsrdma/nfsrdma/oncrpc"
)

func fragment(data []byte, last bool) []byte {
	mark := uint32(len(data))
	if last {
		mark |= 1 << 31
	}
	return append(binary.BigEndian.AppendUint32(nil, mark), data...)
}

// A CANCEL that overtook its LOCK would leave a waiter behind.
func TestCallsOfAnOwnerKeepTheirOrder(t *testing.T) {
	for name, way := range map[string]struct {
		transport oncrpc.Transport
		frame     func(call []byte) []byte
	}{
		"records":       {oncrpc.TCP, func(call []byte) []byte { return fragment(call, true) }},
		"large records": {oncrpc.TCP, func(call []byte) []byte { return fragment(append(call, make([]byte, 24<<10)...), true) }},
		"fragments":     {oncrpc.TCP, func(call []byte) []byte { return append(fragment(call[:8], false), fragment(call[8:], true)...) }},
		"datagrams":     {oncrpc.UDP, func(call []byte) []byte { return call }},
	} {
		t.Run(name, func(t *testing.T) {
			w := newWorld(t, trusting)
			w.process(0, oncrpc.TCP).do(procLock, granted)
			waiter := w.process(1, way.transport)
			waiter.block = true
			conn := w.dial(waiter.Host, way.transport)
			defer conn.Close()
			must(t, conn.SetDeadline(time.Now().Add(wait.Patience)))
			var xid oncrpc.XID
			for range 200 {
				procedures := []oncrpc.ProcedureNumber{procLock, procCancel}
				for _, procedure := range procedures {
					xid++
					header := oncrpc.CallHeader{XID: xid, Program: ProgramNumber, Version: Version, Procedure: procedure, Cred: waiter.cred}
					_, err := conn.Write(way.frame(slices.Concat(header.Append(nil), waiter.encode(procedure))))
					must(t, err)
				}
				for range procedures {
					size := oncrpc.ReplyHeaderSize + len(result{cookie: waiter.cookie}.append(nil))
					if way.transport == oncrpc.TCP {
						size += len(fragment(nil, true))
					}
					_, err := io.ReadFull(conn, make([]byte, size))
					must(t, err)
				}
				w.expect("node0 exclusive")
			}
		})
	}
}
