package activity

import (
	"bufio"
	"context"
	"encoding/binary"
	"io"
	"math/rand/v2"
	"net"
	"os"
	"slices"
	"testing"
	"time"

	"github.com/nfsrdma/nfsrdma/internal/export"
	"github.com/nfsrdma/nfsrdma/internal/export/exporttest"
	"github.com/nfsrdma/nfsrdma/internal/nfs/nfs3"
	"github.com/nfsrdma/nfsrdma/internal/nfs/nfsproto"
	"github.com/nfsrdma/nfsrdma/oncrpc"
	"github.com/nfsrdma/nfsrdma/xdr"
)

// pipelineDepth is the calls in a round. Batches of small calls from a client that
// does no work are the cheapest that a server sees, and so the meter's worst case.
const pipelineDepth = 64

// BenchmarkOverhead runs the real NFS program on loopback TCP. Rounds without the
// meter, with it, with the usage behind the metrics, and with a watch take turns on one connection, and it reports
// the median excess of each over the bare round beside it. "control" is a second
// bare round, which shows the noise. "unshared" is a bare round that skips caps and fair
// shares, which shows what those cost while nobody is held back.
func BenchmarkOverhead(b *testing.B) {
	site := exporttest.NewSite(b, "$D/a 127.0.0.1(rw,insecure,no_root_squash)", export.Config{})
	exporttest.Must(b, os.WriteFile(site.Path("a/f"), make([]byte, 64<<10), 0o644))
	from, program := exporttest.From("127.0.0.1:1"), nfs3.Program(site.Policy)
	var found nfsproto.LookupResult
	exporttest.NewCaller(b, program, from).Do(nfsproto.ProcLookup, &nfsproto.DirOp{Dir: site.Mount(from, "a"), Name: nfsproto.Name("f")}, nil, &found)

	watched := NewMeter()
	w, err := watched.Watch(names)
	exporttest.Must(b, err)
	defer w.Close()
	withUsage := NewMeter()
	withUsage.Usage(names.Export)
	// Each way is a version of the program.
	ways := []string{"bare", "control", "counted", "watched", "usage", "unshared"}
	programs := []oncrpc.Program{program, program, NewMeter().Wrap(program)[0], watched.Wrap(program)[0], withUsage.Wrap(program)[0], unshared(program)}
	for i := range programs {
		programs[i].Version = oncrpc.Version(i)
	}
	conn := connect(b, oncrpc.NewMux(programs...))
	replies := bufio.NewReaderSize(conn, 256<<10)

	for _, work := range []struct {
		name string
		proc oncrpc.ProcedureNumber
		args xdr.Value
	}{
		{"getattr", nfsproto.ProcGetattr, &nfsproto.HandleArgs{File: found.File}},
		{"read4K", nfsproto.ProcRead, &nfsproto.RangeArgs{File: found.File, Count: 4 << 10}},
		{"read64K", nfsproto.ProcRead, &nfsproto.RangeArgs{File: found.File, Count: 64 << 10}},
	} {
		b.Run(work.name, func(b *testing.B) {
			var rounds [][]byte
			for _, p := range programs {
				header := oncrpc.CallHeader{Program: p.Number, Version: p.Version, Procedure: work.proc, Cred: from.Cred}
				msg := xdr.Append(header.Append(nil), work.args)
				rounds = append(rounds, slices.Repeat(append(xdr.AppendUint32(nil, 1<<31|uint32(len(msg))), msg...), pipelineDepth))
			}
			took := make([][]float64, len(ways))
			for b.Loop() {
				for _, way := range rand.Perm(len(ways)) {
					start := time.Now()
					exporttest.Must(b, exchange(conn, replies, rounds[way]))
					took[way] = append(took[way], float64(time.Since(start)))
				}
			}
			for way := 1; way < len(ways); way++ {
				for i := range took[way] {
					took[way][i] /= took[0][i]
				}
				b.ReportMetric(100*(median(took[way])-1), "%"+ways[way])
			}
			b.ReportMetric(median(took[0])/pipelineDepth, "ns/op")
		})
	}
}

type unsharedTask struct{ oncrpc.Task }

func (t unsharedTask) Plan(call *oncrpc.Call) (oncrpc.Plan, error) {
	plan, err := t.Task.Plan(call)
	plan.Share.Counted = false
	return plan, err
}

func unshared(p oncrpc.Program) oncrpc.Program {
	p.Procedures = slices.Clone(p.Procedures)
	for i, proc := range p.Procedures {
		newTask := proc.Tasks()
		p.Procedures[i].NewTask = func() oncrpc.Task { return unsharedTask{newTask()} }
	}
	return p
}

func median(values []float64) float64 { return slices.Sorted(slices.Values(values))[len(values)/2] }

func connect(b *testing.B, mux *oncrpc.Mux) net.Conn {
	l, err := net.Listen("tcp", "127.0.0.1:0")
	exporttest.Must(b, err)
	server := oncrpc.NewServer(mux, oncrpc.ServerConfig{})
	go func() { _ = server.Serve(l) }() // Shutdown waits for it
	conn, err := net.Dial("tcp", l.Addr().String())
	exporttest.Must(b, err)
	b.Cleanup(func() {
		conn.Close()
		exporttest.Must(b, server.Shutdown(context.Background()))
	})
	return conn
}

// exchange sends a round of calls, and checks the status of each reply.
func exchange(conn io.Writer, replies *bufio.Reader, calls []byte) error {
	const statusAt = xdr.Unit + oncrpc.ReplyHeaderSize
	_, err := conn.Write(calls)
	for i := 0; i < pipelineDepth && err == nil; i++ {
		var head []byte
		if head, err = replies.Peek(statusAt + xdr.Unit); err == nil {
			err = nfsproto.Status(binary.BigEndian.Uint32(head[statusAt:])).Err()
		}
		if err == nil {
			_, err = replies.Discard(xdr.Unit + int(binary.BigEndian.Uint32(head)&^(1<<31)))
		}
	}
	return err
}
