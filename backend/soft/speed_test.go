package soft

import (
	"context"
	"fmt"
	"io"
	"net"
	"runtime"
	"sync"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/nfsrdma/nfsrdma/backend"
	"github.com/nfsrdma/nfsrdma/internal/testing/wait"
)

const (
	callSize = 128
	maxCalls = 8
)

// A service has the traffic of RPC-over-RDMA. For each Send from the client, the
// server replies at once, after a Write, or after a bundle.
type service struct {
	testing.TB
	client  backend.QueuePair
	memory  backend.Memory
	batch   [4 * maxCalls]backend.Completion
	receive [1]backend.RecvRequest
	request [1]backend.WorkRequest
}

// pair returns both ends of a connection through l, each with maxCalls receives
// posted on the start of its memory.
func pair(tb testing.TB, p *Provider, l backend.Listener, size int) (qps [2]backend.QueuePair, memory [2]backend.Memory) {
	tb.Helper()
	var dialling sync.WaitGroup
	for i := range qps {
		var (
			ep  backend.Endpoint
			err error
		)
		if i == 0 {
			ep, err = p.Dial(context.Background(), l.Addr())
			check(tb, err)
		} else {
			ep = accept(tb, l)
		}
		qp, err := ep.Open(backend.Queues{Send: 512, Recv: maxCalls})
		check(tb, err)
		tb.Cleanup(func() { qp.Close() })
		qps[i] = qp
		memory[i], err = qp.Domain().Alloc(2*callSize+maxCalls*size, allRights)
		check(tb, err)
		for range maxCalls {
			_, err = qp.PostRecv([]backend.RecvRequest{{Local: memory[i].Span(0, callSize)}})
			check(tb, err)
		}
		dialling.Go(func() {
			if _, err := qp.Establish(context.Background(), backend.Params{ORD: maxCalls, IRD: maxCalls}); err != nil {
				tb.Error(err)
			}
		})
	}
	dialling.Wait()
	return qps, memory
}

func newService(tb testing.TB, cfg Config, op backend.Opcode, size int) *service {
	p := New(cfg)
	qps, memory := pair(tb, p, listen(tb, p), size)
	for _, m := range memory {
		copy(m.Bytes, noise(len(m.Bytes)))
	}
	var running sync.WaitGroup
	running.Go(func() {
		if err := backend.Cause(serve(qps[1], &memory[1], &memory[0], op, size)); err != nil {
			tb.Error(err)
		}
	})
	tb.Cleanup(func() {
		qps[1].Disconnect()
		running.Wait()
	})
	s := &service{TB: tb, client: qps[0], memory: memory[0]}
	s.receive[0].Local = s.memory.Span(0, callSize)
	s.request[0] = work(0, backend.OpSend, s.memory.Span(callSize, callSize))
	return s
}

func serve(qp backend.QueuePair, m, client *backend.Memory, op backend.Opcode, size int) (err error) {
	var (
		regions [maxCalls]backend.Key
		batch   [4 * maxCalls]backend.Completion
		chain   []backend.WorkRequest
		calls   int
	)
	for i := 0; i < len(regions) && err == nil; i++ {
		regions[i], err = qp.Domain().AllocRegion()
	}
	receive, reply := []backend.RecvRequest{{Local: m.Span(0, callSize)}}, work(0, backend.OpSend, m.Span(callSize, callSize))
	for err == nil {
		var n int
		n, err = qp.Poll(batch[:])
		chain = chain[:0]
		for _, c := range batch[:n] {
			if c.Op == backend.OpLocalInv {
				chain = append(chain, reply)
			}
			if c.Op != backend.OpRecv || c.Status != backend.StatusOK {
				continue
			}
			_, _ = qp.PostRecv(receive) // Poll reports a failure too
			calls++
			offset, key := 2*callSize+calls%maxCalls*size, &regions[calls%maxCalls]
			transfer := backend.WorkRequest{Op: op, Local: m.Span(offset, size), Key: client.RKey, RemoteAddr: client.Addr + uint64(offset)}
			switch op {
			case backend.OpRead:
				*key = key.Next()
				register := backend.WorkRequest{Op: backend.OpRegMR, Key: *key, Local: transfer.Local, Access: backend.LocalWrite}
				transfer.Local.Key = *key
				chain = append(chain, register, transfer, fenced(localInv(0, *key)))
			case backend.OpWrite:
				chain = append(chain, transfer, reply)
			default:
				chain = append(chain, reply)
			}
		}
		if len(chain) > 0 {
			_, err = qp.PostSend(chain)
		}
	}
	return err
}

// call makes n calls, depth at a time.
func (s *service) call(n, depth int) {
	for sent, answered := 0, 0; answered < n; {
		for ; sent < min(n, answered+depth); sent++ {
			if _, err := s.client.PostSend(s.request[:]); err != nil {
				s.Fatal(err)
			}
		}
		polled, err := s.client.Poll(s.batch[:])
		for _, c := range s.batch[:polled] {
			if c.Op == backend.OpRecv {
				answered++
				_, err = s.client.PostRecv(s.receive[:])
			}
		}
		if err != nil {
			s.Fatal(err)
		}
	}
}

var workloads = []struct {
	op          backend.Opcode
	size, depth int
}{
	{backend.OpSend, 0, 1},
	{backend.OpWrite, 4096, maxCalls},
	{backend.OpRead, 4096, maxCalls},
	{backend.OpWrite, 1 << 20, maxCalls},
	{backend.OpRead, 1 << 20, maxCalls},
}

func TestNoAllocationPerMessage(t *testing.T) {
	for _, w := range workloads {
		t.Run(fmt.Sprintf("%v/%d", w.op, w.size), func(t *testing.T) {
			s := newService(t, Config{}, w.op, w.size)
			s.call(4*maxCalls, w.depth)
			if n := testing.AllocsPerRun(20, func() { s.call(maxCalls, w.depth) }); n != 0 {
				t.Errorf("%d calls allocate %v times", maxCalls, n)
			}
		})
	}
}

// A post that completes in one goroutine wakes Poll in another.
func TestNoAllocationPerWakeUp(t *testing.T) {
	e, _ := connect(t)
	reqs := []backend.WorkRequest{localInv(1, e.expose(e.alloc(8, 0).Span(0, 8), 0))}
	n := testing.AllocsPerRun(100, func() {
		runtime.Gosched()
		_, _ = e.qp.PostSend(reqs) // the status shows a failure
		if c := <-e.completions; c.ID != 1 || c.Status != backend.StatusOK {
			t.Fatalf("got completion %+v", c)
		}
	})
	if n != 0 {
		t.Errorf("a wake-up allocates %v times", n)
	}
}

func TestIdleConnectionIsSmall(t *testing.T) {
	const pairs, limit = 50, 48 << 10
	heap := func() int {
		var stats runtime.MemStats
		runtime.GC()
		runtime.ReadMemStats(&stats)
		return int(stats.HeapAlloc)
	}
	p := New(Config{})
	l := listen(t, p)
	before, goroutines := heap(), runtime.NumGoroutine()
	for range pairs {
		qps, memory := pair(t, p, l, 0)
		for i, qp := range qps {
			_, err := qp.PostSend([]backend.WorkRequest{work(1, backend.OpSend, memory[i].Span(callSize, callSize))})
			check(t, err)
			_, err = qp.Poll(make([]backend.Completion, 2))
			check(t, err)
		}
	}
	if each := (heap() - before) / (2 * pairs); each > limit {
		t.Errorf("a connection takes %d bytes, want at most %d", each, limit)
	}
	wait.Eventually(t, "the connections have no goroutines", func() bool { return runtime.NumGoroutine() <= goroutines })
}

// measure starts the clock, and returns a function that reports the processor
// time of both ends. Unlike the clock, that hardly depends on the machine's load.
func measure(b *testing.B, size int) (report func()) {
	used := func() int64 {
		var usage unix.Rusage
		check(b, unix.Getrusage(unix.RUSAGE_SELF, &usage))
		return usage.Utime.Nano() + usage.Stime.Nano()
	}
	b.SetBytes(int64(size))
	b.ReportAllocs()
	b.ResetTimer()
	start := used()
	return func() { b.ReportMetric(float64(used()-start)/float64(b.N), "cpu-ns/op") }
}

func BenchmarkCalls(b *testing.B) {
	for _, w := range workloads {
		for _, crc := range []bool{true, false} {
			b.Run(fmt.Sprintf("%v/size=%d/crc=%v", w.op, w.size, crc), func(b *testing.B) {
				s := newService(b, Config{OptionalCRC: !crc}, w.op, w.size)
				s.call(4*maxCalls, w.depth)
				defer measure(b, w.size)()
				s.call(b.N, w.depth)
			})
		}
	}
}

// BenchmarkBareTCP is the yardstick: the same calls and memory, with no framing.
func BenchmarkBareTCP(b *testing.B) {
	for _, w := range []struct{ size, depth int }{{callSize, 1}, {1 << 20, maxCalls}} {
		b.Run(fmt.Sprintf("size=%d", w.size), func(b *testing.B) {
			var config net.ListenConfig
			config.SetMultipathTCP(false)
			l, err := config.Listen(b.Context(), "tcp4", "127.0.0.1:0")
			check(b, err)
			defer l.Close()
			client, err := net.Dial("tcp4", l.Addr().String())
			check(b, err)
			server, err := l.Accept()
			check(b, err)
			var running sync.WaitGroup
			defer running.Wait()
			defer client.Close()
			call, source, sink := noise(callSize), noise(w.depth*w.size), noise(w.depth*w.size)
			running.Go(func() {
				defer server.Close()
				call := make([]byte, callSize)
				for i := 0; ; i++ {
					if _, err := io.ReadFull(server, call); err != nil {
						return
					}
					_, _ = server.Write(source[i%w.depth*w.size:][:w.size]) // the next read fails too
				}
			})
			defer measure(b, w.size)()
			for sent, answered := 0, 0; answered < b.N; answered++ {
				for ; sent < min(b.N, answered+w.depth); sent++ {
					_, _ = client.Write(call) // as above
				}
				if _, err := io.ReadFull(client, sink[answered%w.depth*w.size:][:w.size]); err != nil {
					b.Fatal(err)
				}
			}
		})
	}
}
