package load

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"sync"
	"sync/atomic"
	"time"

	"github.com/nfsrdma/nfsrdma/internal/client"
	"github.com/nfsrdma/nfsrdma/internal/nfs/nfsproto"
)

const progressInterval = 250 * time.Millisecond

type run struct {
	Config
	connections []*connection

	start   time.Time
	elapsed time.Duration
}

type connection struct {
	*client.Client
	buffers []*client.Buffer // one for each READ in progress, or one for all WRITEs
	memory  [][]byte         // of the buffers

	cursor       atomic.Uint64 // counts blocks, without wrapping around
	calls, bytes atomic.Uint64
	latencies    histogram
}

func (r *run) blocks() uint64 { return uint64(r.FileSize) / uint64(max(r.Size, 1)) }

func (r *run) connect(ctx context.Context, first *client.Client) error {
	buffers := map[Operation]int{Read: r.Depth, Write: 1}[r.Operation]
	for i := range r.Connections {
		another, err := first.Another(ctx)
		if err != nil {
			return fmt.Errorf("connection %d of %d: %w", i+1, r.Connections, err)
		}
		c := &connection{Client: another}
		c.cursor.Store(r.blocks() * uint64(i) / uint64(r.Connections))
		r.connections = append(r.connections, c)
		for range buffers {
			b := c.NewBuffer(r.Size)
			memory, err := b.Bytes()
			if err != nil {
				return err
			}
			c.buffers, c.memory = append(c.buffers, b), append(c.memory, memory)
		}
		if r.Operation == Write {
			_, _ = noise{}.ReadAt(c.memory[0], 0) // it cannot fail
		}
	}
	return nil
}

func (r *run) disconnect() {
	for _, c := range r.connections {
		c.Close()
	}
}

func (r *run) close() {
	r.disconnect()
	for _, c := range r.connections {
		for _, b := range c.buffers {
			b.Free()
		}
	}
}

// measure starts the clock once every caller has made one call, so that credits
// are granted and memory is touched. A failure or the end of ctx stops the callers
// by closing their connections, which spares each call a look at a shared channel.
func (r *run) measure(parent context.Context) error {
	ctx, fail := context.WithCancelCause(parent)
	defer fail(nil)
	var warm, callers sync.WaitGroup
	begin, ended := make(chan struct{}), make(chan struct{})
	defer context.AfterFunc(ctx, r.disconnect)()
	for _, c := range r.connections {
		for i := range r.Depth {
			var buffer []byte
			if len(c.memory) > 0 {
				buffer = c.memory[i%len(c.memory)]
			}
			warm.Add(1)
			callers.Go(func() {
				check := func(err error) {
					if err != nil {
						fail(fmt.Errorf("%s failed: %w", r.Operation, client.Advise(err)))
					}
				}
				_, err := r.call(c, buffer)
				check(err)
				warm.Done()
				if <-begin; err == nil {
					check(r.loop(c, buffer))
				}
			})
		}
	}
	warm.Wait()
	r.start = time.Now()
	close(begin)

	var reporter sync.WaitGroup
	if r.Progress != nil {
		reporter.Go(func() { r.report(ended) })
	}
	callers.Wait()
	r.elapsed = time.Since(r.start)
	close(ended)
	reporter.Wait()
	if parent.Err() != nil {
		return parent.Err()
	}
	return context.Cause(ctx)
}

func (r *run) loop(c *connection, buffer []byte) error {
	for before := time.Since(r.start); ; {
		n, err := r.call(c, buffer)
		if err != nil {
			return err
		}
		after := time.Since(r.start)
		c.calls.Add(1)
		c.bytes.Add(uint64(n))
		c.latencies.record(after - before)
		if before = after; after >= r.Duration {
			return nil
		}
	}
}

var errNoData = errors.New("no data moved; has someone truncated the file?")

// call returns the bytes that it moved.
func (r *run) call(c *connection, buffer []byte) (n uint32, err error) {
	ctx := context.Background()
	switch r.Operation {
	case Null:
		return 0, c.Null(ctx)
	case Getattr:
		_, err = c.Getattr(ctx, r.File)
		return 0, err
	case Read:
		var res nfsproto.ReadResult
		res, err = c.Read(ctx, r.File, r.offset(c), buffer)
		n = res.Count
	case Write:
		stable := nfsproto.Unstable
		if r.Sync {
			stable = nfsproto.FileSync
		}
		var res nfsproto.WriteResult
		res, err = c.Write(ctx, r.File, r.offset(c), buffer, stable)
		n = res.Count
	}
	if err == nil && n == 0 {
		err = errNoData
	}
	return n, err
}

func (r *run) offset(c *connection) uint64 {
	if r.Random {
		return rand.Uint64N(r.blocks()) * uint64(r.Size)
	}
	return (c.cursor.Add(1) - 1) % r.blocks() * uint64(r.Size)
}

func (r *run) report(ended <-chan struct{}) {
	ticker := time.NewTicker(cmp.Or(r.ProgressEvery, progressInterval))
	defer ticker.Stop()
	for {
		select {
		case <-ticker.C:
			r.Progress(r.totals(time.Since(r.start)))
		case <-ended:
			return
		}
	}
}

func (r *run) totals(elapsed time.Duration) Totals {
	t := Totals{Elapsed: elapsed}
	for _, c := range r.connections {
		t.Calls, t.Bytes = t.Calls+c.calls.Load(), t.Bytes+c.bytes.Load()
	}
	return t
}

func (r *run) result() Result {
	res := Result{Totals: r.totals(r.elapsed)}
	all := new(histogram)
	for _, c := range r.connections {
		res.PerConnection = append(res.PerConnection, c.calls.Load())
		res.Reconnects += c.Stats().Reconnects
		all.add(&c.latencies)
	}
	res.Latency = all.summary()
	return res
}
