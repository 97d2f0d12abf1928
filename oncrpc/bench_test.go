package oncrpc

import (
	"bufio"
	"fmt"
	"io"
	"testing"
	"time"

	"github.com/nfsrdma/nfsrdma/xdr"
)

// A pipeline makes calls in batches, and allocates nothing.
type pipeline struct {
	peer    peer
	replies *bufio.Reader
	records []byte
	depth   int
	xid     XID
}

func newPipeline(r *rig, depth int, proc ProcedureNumber, args []byte) *pipeline {
	r.setFile(1 << 20)
	p := &pipeline{peer: r.dial(), depth: depth}
	p.replies = bufio.NewReaderSize(p.peer, 256<<10)
	for range depth {
		p.records = append(p.records, recordOf(callOf(0, proc, args))...)
	}
	return p
}

func (p *pipeline) round() {
	for at := 0; at < len(p.records); at += len(p.records) / p.depth {
		p.xid++
		xdr.AppendUint32(p.records[:at+markSize], p.xid)
	}
	_, err := p.peer.Write(p.records)
	for i := 0; i < p.depth && err == nil; i++ {
		var f fragment
		if f, err = readFragment(p.replies); err == nil {
			_, err = p.replies.Discard(f.size)
		}
		if f.size < ReplyHeaderSize+xdr.Unit {
			err = io.ErrUnexpectedEOF
		}
	}
	if err != nil {
		p.peer.tb.Fatal(err)
	}
}

var workloads = []struct {
	name  string
	depth int
	proc  ProcedureNumber
	args  []byte
}{
	{"inline", 1, procWhere, words(0)},
	{"inline", 32, procWhere, words(0)},
	{"deferred", 1, procWhere, words(1)},
	{"deferred", 32, procWhere, words(1)},
	{"write4K", 32, procWrite, filled(4096, 1)},
	{"write64K", 2, procWrite, filled(64<<10, 1)},
	{"read64K", 2, procRead, words(64<<10, 1)},
	{"file256K", 2, procFile, words(256<<10, 0)},
}

func TestTCPDoesNotAllocate(t *testing.T) {
	for _, w := range workloads {
		p := newPipeline(newRig(t, ServerConfig{}), w.depth, w.proc, w.args)
		for range 1 + tcpWindow/w.depth {
			p.round()
		}
		if allocs := testing.AllocsPerRun(100, p.round); allocs != 0 {
			t.Errorf("%s: %v allocations for %d calls", w.name, allocs, w.depth)
		}
	}
}

func BenchmarkTCP(b *testing.B) {
	for _, w := range workloads {
		b.Run(fmt.Sprintf("%s/depth=%d", w.name, w.depth), func(b *testing.B) {
			p := newPipeline(newRig(b, ServerConfig{}), w.depth, w.proc, w.args)
			if err := p.peer.SetDeadline(time.Time{}); err != nil {
				b.Fatal(err)
			}
			for b.Loop() {
				p.round()
			}
			b.ReportMetric(float64(b.Elapsed())/float64(b.N*w.depth), "ns/call")
			p.peer.Close()
		})
	}
}
