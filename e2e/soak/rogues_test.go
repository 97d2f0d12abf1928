//go:build e2e

package soak

import (
	"context"
	"encoding/binary"
	"math/rand/v2"
	"net"
	"net/netip"
	"os"
	"path/filepath"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/nfsrdma/nfsrdma/backend"
	"github.com/nfsrdma/nfsrdma/backend/soft"
	"github.com/nfsrdma/nfsrdma/chunk"
	"github.com/nfsrdma/nfsrdma/e2e/internal/rig"
	"github.com/nfsrdma/nfsrdma/internal/nfs/nfsproto"
	"github.com/nfsrdma/nfsrdma/oncrpc"
	"github.com/nfsrdma/nfsrdma/rpcrdma"
	"github.com/nfsrdma/nfsrdma/xdr"
)

const (
	// rogueCalls is how many of the largest calls a rogue has outstanding.
	rogueCalls = 60
	// rogueLife is how long a rogue keeps a connection. The soak's server drops
	// it sooner.
	rogueLife = 7 * time.Second
)

var (
	badRDMA = netip.AddrPortFrom(badHost, rig.RDMAPort)
	badTCP  = netip.AddrPortFrom(badHost, rig.TCPPort)
)

// A rogue misbehaves on one connection, until ctx ends at the latest. It reports
// whether it reached the server. file is a file of 1 MiB.
type rogue func(ctx context.Context, file nfsproto.Handle) bool

var rogues = map[string]rogue{
	"withholds-reads":      rdmaRogue(nfsproto.ProcWrite),
	"ignores-rdma-replies": rdmaRogue(nfsproto.ProcRead),
	"ignores-tcp-replies": socketRogue(badTCP, func(ctx context.Context, conn net.Conn, file nfsproto.Handle) {
		for range rogueCalls {
			_, _ = conn.Write(record(bulkCall(nfsproto.ProcRead, file), 0))
		}
		<-ctx.Done()
	}),
	"trickles-a-record": socketRogue(badTCP, func(_ context.Context, conn net.Conn, file nfsproto.Handle) {
		trickle(conn, record(bulkCall(nfsproto.ProcWrite, file), nfsproto.MaxTransfer))
	}),
	"trickles-a-handshake": socketRogue(badRDMA, func(_ context.Context, conn net.Conn, _ nfsproto.Handle) {
		trickle(conn, []byte("MPA ID Req Frame\x50\x02\x00\xff"))
	}),
	"reconnects-tcp": socketRogue(badTCP, func(_ context.Context, conn net.Conn, file nfsproto.Handle) {
		_, _ = conn.Write(record(bulkCall(nfsproto.ProcRead, file), 0))
	}),
	"reconnects-rdma": func(ctx context.Context, _ nfsproto.Handle) bool {
		return withQueuePair(ctx, func(backend.QueuePair) {})
	},
	"sends-noise": func(ctx context.Context, _ nfsproto.Handle) bool {
		return withQueuePair(ctx, func(qp backend.QueuePair) {
			mem := must(qp.Domain().Alloc(rpcrdma.MinInline, 0))
			for i := 0; i < rpcrdma.MinInline; i += 4 {
				binary.BigEndian.PutUint32(mem.Bytes[i:], rand.Uint32N(3))
			}
			for range rogueCalls {
				_, _ = qp.PostSend([]backend.WorkRequest{{Op: backend.OpSend, Flags: backend.Signaled, Local: mem.Span(4*rand.IntN(128), 512)}})
			}
			time.Sleep(10 * time.Millisecond)
		})
	},
}

// startRogue runs a rogue again and again, until the result is called.
func startRogue(t testing.TB, name string, file nfsproto.Handle) (stop func()) {
	ctx, cancel := context.WithCancel(t.Context())
	var running sync.WaitGroup
	var reached atomic.Bool
	running.Go(func() {
		for ctx.Err() == nil {
			life, end := context.WithTimeout(ctx, rogueLife)
			if rogues[name](life, file) {
				reached.Store(true)
			}
			end()
		}
	})
	return func() {
		cancel()
		if running.Wait(); !reached.Load() {
			t.Errorf("%s never reached the server", name)
		}
	}
}

// rogueFile returns the file for rogues.
func (s *server) rogueFile(t testing.TB) nfsproto.Handle {
	if err := os.WriteFile(filepath.Join(s.dir, "bait"), make([]byte, nfsproto.MaxTransfer), 0o644); err != nil {
		t.Fatal(err)
	}
	v := s.mount(t, oncrpc.TCP)
	defer v.Close()
	return must(v.Stat(t.Context(), nfsproto.DirOp{Dir: v.Root.Handle, Name: nfsproto.Name("bait")})).Handle
}

// bulkCall returns a READ or WRITE of 1 MiB, less the data.
func bulkCall(proc oncrpc.ProcedureNumber, file nfsproto.Handle) []byte {
	header := oncrpc.CallHeader{
		XID: oncrpc.XID(rand.Uint32()), Program: nfsproto.Program, Version: nfsproto.Version, Procedure: proc,
		Cred: oncrpc.Credential{Flavor: oncrpc.AuthSys},
	}
	if proc == nfsproto.ProcWrite {
		return xdr.Append(header.Append(nil), &nfsproto.WriteArgs{File: file, Count: nfsproto.MaxTransfer})
	}
	return xdr.Append(header.Append(nil), &nfsproto.RangeArgs{File: file, Count: nfsproto.MaxTransfer})
}

// record marks msg as a record that has more bytes to follow.
func record(msg []byte, more int) []byte {
	return append(binary.BigEndian.AppendUint32(nil, 1<<31|uint32(len(msg)+more)), msg...)
}

func trickle(conn net.Conn, start []byte) {
	for _, err := conn.Write(start); err == nil; _, err = conn.Write([]byte{0}) {
		time.Sleep(100 * time.Millisecond)
	}
}

func socketRogue(addr netip.AddrPort, misbehave func(context.Context, net.Conn, nfsproto.Handle)) rogue {
	return func(ctx context.Context, file nfsproto.Handle) bool {
		conn, err := new(net.Dialer).DialContext(ctx, "tcp", addr.String())
		if err != nil {
			return false
		}
		defer conn.Close()
		defer context.AfterFunc(ctx, func() { conn.Close() })()
		misbehave(ctx, conn, file)
		return true
	}
}

// withQueuePair connects and never polls, so it serves no Read and takes no reply.
func withQueuePair(ctx context.Context, misbehave func(backend.QueuePair)) bool {
	ep, err := soft.New(soft.Config{}).Dial(ctx, badRDMA)
	if err != nil {
		return false
	}
	qp := must(ep.Open(backend.Queues{Send: rogueCalls, Recv: 1}))
	defer qp.Close()
	if _, err := qp.Establish(ctx, backend.Params{IRD: 64}); err != nil {
		return false
	}
	misbehave(qp)
	return true
}

func rdmaRogue(proc oncrpc.ProcedureNumber) rogue {
	return func(ctx context.Context, file nfsproto.Handle) bool {
		return withQueuePair(ctx, func(qp backend.QueuePair) {
			mem := must(qp.Domain().Alloc(rogueCalls*rpcrdma.MinInline, 0))
			for i := range rogueCalls {
				rpc, data := bulkCall(proc, file), chunk.Chunk{{Key: 1, Length: nfsproto.MaxTransfer}}
				h := rpcrdma.Header{XID: rpcrdma.XID(binary.BigEndian.Uint32(rpc)), Version: rpcrdma.Version1, Credits: rogueCalls}
				if proc == nfsproto.ProcWrite {
					h.Chunks.Reads = []chunk.ReadChunk{{Position: uint32(len(rpc)), Segments: data}}
				} else {
					h.Chunks.Writes = []chunk.Chunk{data}
				}
				at := i * rpcrdma.MinInline
				n := copy(mem.Bytes[at:], append(h.Append(nil), rpc...))
				_, _ = qp.PostSend([]backend.WorkRequest{{Op: backend.OpSend, Flags: backend.Signaled, Local: mem.Span(at, n)}})
			}
			<-ctx.Done()
		})
	}
}
