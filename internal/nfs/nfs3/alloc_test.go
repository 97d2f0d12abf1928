//go:build !race

// The race detector makes sync.Pool drop items at random, which allocates.

package nfs3

import (
	"testing"

	"github.com/nfsrdma/nfsrdma/internal/nfs/nfsproto"
	"github.com/nfsrdma/nfsrdma/internal/testing/direct"
	"github.com/nfsrdma/nfsrdma/oncrpc"
	"github.com/nfsrdma/nfsrdma/xdr"
)

// hotCalls returns functions that each make one call, from its message to its reply.
func hotCalls(tb testing.TB) map[string]func() {
	c := setup(tb)
	data := make([]byte, 1<<16)
	file, program := c.file("f", string(data)), Program(c.site.Policy)
	conn := direct.Dial(tb.Context(), oncrpc.NewMux(program), c.Origin)
	c.Program, c.Version, c.Cred.Groups = program.Number, program.Version, []oncrpc.GID{1, 2, 3}
	calls := make(map[string]func())
	for proc, args := range map[oncrpc.ProcedureNumber][]byte{
		nfsproto.ProcGetattr: xdr.Append(nil, &nfsproto.HandleArgs{File: file}),
		nfsproto.ProcFsstat:  xdr.Append(nil, &nfsproto.HandleArgs{File: file}), // has no cache
		nfsproto.ProcRead:    xdr.Append(nil, &nfsproto.RangeArgs{File: file, Count: 4096}),
		nfsproto.ProcWrite:   append(xdr.Append(nil, &nfsproto.WriteArgs{File: file, Count: 4096}), data[:4096]...),
	} {
		c.Procedure = proc
		msg := append(c.Append(nil), args...)
		calls[program.Procedures[proc].Name] = func() {
			c.XID++
			xdr.AppendUint32(msg[:0], c.XID)
			if results, _, err := conn.Call(msg); err != nil || string(results[:4]) != "\x00\x00\x00\x00" {
				tb.Fatalf("procedure %d: %x, %v", proc, results, err)
			}
		}
	}
	return calls
}

func TestHotCallsDoNotAllocate(t *testing.T) {
	for name, call := range hotCalls(t) {
		if n := testing.AllocsPerRun(200, call); n != 0 {
			t.Errorf("%s: %v allocations", name, n)
		}
	}
}

func BenchmarkHotCalls(b *testing.B) {
	for name, call := range hotCalls(b) {
		b.Run(name, func(b *testing.B) {
			for b.Loop() {
				call()
			}
		})
	}
}
