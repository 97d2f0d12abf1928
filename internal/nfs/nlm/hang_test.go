package nlm

import (
	"bytes"
	"errors"
	"io"
	"log/slog"
	"net/netip"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/nfsrdma/nfsrdma/internal/export/exporttest"
	"github.com/nfsrdma/nfsrdma/internal/storage/locks"
	"github.com/nfsrdma/nfsrdma/internal/testing/direct"
	"github.com/nfsrdma/nfsrdma/internal/testing/wait"
	"github.com/nfsrdma/nfsrdma/oncrpc"
	"github.com/nfsrdma/nfsrdma/xdr"
)

// newImpatientWorld soon takes a disk for hung. It also has the export b.
func newImpatientWorld(t *testing.T) *world {
	const stall = 20 * time.Millisecond
	return newWorld(t, trusting+otherExport, func(w *world) { w.timing.stall = stall })
}

// hang stops all work on a/f, which must have a lock, as an open on a dead disk does.
func (w *world) hang() (heal func()) {
	stuck, disk := make(chan struct{}), make(chan struct{})
	var opening sync.WaitGroup
	opening.Go(func() {
		_, _ = w.table.Test(locks.File{Key: locks.Key(w.file), Open: func(bool) (locks.Descriptor, error) {
			close(stuck)
			<-disk
			return nil, io.EOF
		}}, locks.Lock{Range: locks.Range{First: locks.MaxOffset, Last: locks.MaxOffset}, Mode: locks.Shared})
	})
	<-stuck
	heal = sync.OnceFunc(func() {
		close(disk)
		opening.Wait()
	})
	w.tb.Cleanup(heal)
	return heal
}

// holder returns a process that has the first byte of a/f.
func (w *world) holder(transport oncrpc.Transport) *process {
	p := w.process(0, transport)
	p.length = 1
	p.do(procLock, granted)
	return p
}

// callOf makes a call as a transport hands it over.
func (w *world) callOf(p *process, xid oncrpc.XID, procedure oncrpc.ProcedureNumber) *oncrpc.Call {
	call := exporttest.From(netip.AddrPortFrom(p.Addr, 700).String())
	call.Local, call.XID, call.Procedure, call.Args = w.tcp, xid, procedure, p.encode(procedure)
	call.Program, call.Version = ProgramNumber, Version
	return call
}

// unanswered stands for the status of a call that got no reply.
const unanswered status = 99

// begin starts a call, and returns where its status arrives. All such calls share one connection.
func (w *world) begin(p *process, xid oncrpc.XID, procedure oncrpc.ProcedureNumber) <-chan status {
	call, answer := w.callOf(p, xid, procedure), make(chan status, 1)
	if w.conn == nil {
		w.conn = direct.Dial(w.tb.Context(), w.mux, call.Origin)
	}
	go func() {
		results, _, err := w.conn.CallConcurrently(append(call.Append(nil), call.Args...))
		if errors.Is(err, oncrpc.ErrNoReply) {
			answer <- unanswered
			return
		}
		d := xdr.NewDecoder(results)
		answer <- decodeResult(&d).status
	}()
	return answer
}

func (w *world) ends(answer <-chan status, want status) {
	w.tb.Helper()
	select {
	case got := <-answer:
		if got != want {
			w.tb.Fatalf("got status %d, want %d", got, want)
		}
	case <-time.After(wait.Patience):
		w.tb.Fatalf("the call hangs, want status %d", want)
	}
}

// queued returns the length of each owner's queue.
func (w *world) queued() (lengths []int) {
	q := &w.manager.queues
	q.mu.Lock()
	defer q.mu.Unlock()
	for _, jobs := range q.jobs {
		lengths = append(lengths, len(jobs))
	}
	return lengths
}

// busy waits until n owners have work.
func (w *world) busy(n int) {
	w.tb.Helper()
	wait.Eventually(w.tb, "the owners have their work queued", func() bool { return len(w.queued()) == n })
}

func TestCallsBehindAHungOneLeaveTheTransportFree(t *testing.T) {
	for _, transport := range []oncrpc.Transport{oncrpc.TCP, oncrpc.UDP} {
		t.Run(transport.String(), func(t *testing.T) {
			w := newImpatientWorld(t)
			healthy, p := w.createIn("b", "f", 0o666), w.holder(transport)
			heal := w.hang()
			p.offset = 1
			first := w.begin(p, 1, procLock)
			w.busy(1)
			for range 2 * oncrpc.DefaultMaxCalls {
				p.do(procLock, deniedGracePeriod)
			}
			p.handle = healthy // even for the same owner
			p.do(procLock, granted)
			p.do(procUnlock, granted)
			w.busy(1)

			heal()
			w.ends(first, granted)
			w.busy(0)
		})
	}
}

func TestAnswersBehindAHungCall(t *testing.T) {
	w := newImpatientWorld(t)
	p := w.holder(oncrpc.TCP)
	heal := w.hang()
	p.offset = 1
	first := w.begin(p, 1, procLock)
	w.busy(1)

	w.ends(w.begin(p, 1, procLock), unanswered) // it may yet succeed
	w.ends(w.begin(p, 2, procTest), deniedGracePeriod)
	w.ends(w.begin(p, 3, procCancel), unanswered)
	p.offset, p.length = 0, 0
	w.ends(w.begin(p, 4, procUnlock), deniedGracePeriod)
	p.message(procUnlock, deniedGracePeriod)
	p.reclaim = true
	w.ends(w.begin(p, 5, procLock), unanswered)
	p.reclaim = false

	heal()
	w.ends(first, granted)
	w.busy(0)
	w.expect("node0 exclusive") // nothing that gave up has run since
	w.ends(w.begin(p, 4, procUnlock), granted)
	w.expect()
}

func TestCancelNeverOvertakesASlowCallback(t *testing.T) {
	w := newImpatientWorld(t)
	a, b := w.process(0, oncrpc.TCP), w.process(1, oncrpc.TCP)
	a.do(procLock, granted)
	b.wait()
	a.do(procUnlock, granted)
	b.offered(procGranted)
	w.ends(w.begin(b, 1, procCancel), unanswered)
	w.expect("node1 exclusive")
}

func TestGivingUpOnAHungDiskIsCapped(t *testing.T) {
	for name, tc := range map[string]struct {
		exports       string
		procedure     oncrpc.ProcedureNumber
		refusal, last status
	}{
		"UNLOCK":                    {trusting, procUnlock, deniedGracePeriod, granted},
		"CANCEL":                    {trusting, procCancel, unanswered, granted},
		"UNLOCK, no export":         {otherExport, procUnlock, deniedGracePeriod, granted},
		"UNLOCK, no longer allowed": {"$D/a 192.0.2.1(rw)\n", procUnlock, deniedGracePeriod, granted},
		"waiting LOCK, no export":   {otherExport, procLock, deniedGracePeriod, staleHandle},
	} {
		t.Run(name, func(t *testing.T) {
			w := newImpatientWorld(t)
			p := w.holder(oncrpc.TCP)
			heal := w.hang()
			w.Reload(tc.exports)
			const calls, running = 2 * oncrpc.DefaultMaxCalls, oncrpc.DefaultMaxCalls / 2
			var refused, done atomic.Int32
			p.block = true
			for i := range uint32(calls) {
				p.process = 100 + i
				answer := w.begin(p, oncrpc.XID(i), tc.procedure)
				go func() {
					switch <-answer {
					case tc.refusal:
						refused.Add(1)
					case tc.last:
						done.Add(1)
					default:
					}
				}()
			}
			wait.Eventually(t, "the calls past the cap are turned away", func() bool { return refused.Load() == calls-running })
			heal()
			wait.Eventually(t, "the others are done", func() bool { return done.Load() == running })
		})
	}
}

func TestDroppedMessagesAreLogged(t *testing.T) {
	var log bytes.Buffer
	w := newWorld(t, trusting, func(w *world) { w.logger = slog.New(slog.NewTextHandler(&log, nil)) })
	for range maxMessages {
		w.manager.messages <- struct{}{}
	}
	for range 3 {
		w.ends(w.begin(w.process(0, oncrpc.UDP), 1, procLock+asMessage), unanswered)
	}
	if got := log.String(); strings.Count(got, "\n") != 1 || !strings.Contains(got, "limit=1024") {
		t.Errorf("the log has %q", got)
	}
}
