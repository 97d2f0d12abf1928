package svcrdma_test

import (
	"bytes"
	"errors"
	"log/slog"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/nfsrdma/nfsrdma/backend"
	"github.com/nfsrdma/nfsrdma/frmr"
	"github.com/nfsrdma/nfsrdma/internal/testing/wait"
	"github.com/nfsrdma/nfsrdma/oncrpc"
	"github.com/nfsrdma/nfsrdma/svcrdma"
)

// A logBuffer collects a log.
type logBuffer struct {
	mu   sync.Mutex
	text bytes.Buffer
}

func (b *logBuffer) Write(p []byte) (int, error) {
	b.mu.Lock()
	defer b.mu.Unlock()
	return b.text.Write(p)
}

func (b *logBuffer) logger() *slog.Logger { return slog.New(slog.NewTextHandler(b, nil)) }

func (b *logBuffer) says(s string) func() bool {
	return func() bool {
		b.mu.Lock()
		defer b.mu.Unlock()
		return strings.Contains(b.text.String(), s)
	}
}

func (r *rig) wantRejected() {
	r.Helper()
	if _, err := r.tryDial(4096, backend.Params{IRD: 1}); !errors.Is(err, backend.ErrRejected) {
		r.Fatalf("got %v, want a rejection", err)
	}
}

func TestConnectionLimits(t *testing.T) {
	for says, cfg := range map[string]svcrdma.Config{
		"limit of 2 connections is":          {MaxConns: 2},
		"limit of 2 connections per address": {MaxConnsPerAddress: 2},
		"bytes of receive memory":            {ReceiveMemory: 36 << 10},
	} {
		t.Run(says, func(t *testing.T) {
			var log logBuffer
			cfg.Logger = log.logger()
			r := start(t, cfg)
			first := r.dial(linux)
			first.do(call{})
			r.dial(linux).do(call{})
			r.wantRejected()
			wait.Eventually(r, "the log names the limit", log.says(says))
			first.close()
			wait.Eventually(r, "it has gone", func() bool { return r.server.Stats().Open == 1 })
			r.dial(linux).do(call{})
		})
	}
}

// A stuckWriter holds whoever logs first, until proceed is closed.
type stuckWriter struct {
	stuck   atomic.Bool
	proceed chan struct{}
}

func (w *stuckWriter) Write(p []byte) (int, error) {
	if !w.stuck.Swap(true) {
		<-w.proceed
	}
	return len(p), nil
}

// The log holds the server at the first moment when Stats tells of the end.
func TestConnectionIsFreeOnceTheEndIsKnown(t *testing.T) {
	for name, end := range map[string]func(*rig){
		"refused": func(r *rig) {
			refused := make(chan struct{})
			r.Cleanup(func() { <-refused })
			go func() {
				defer close(refused)
				_, _ = r.tryDial(4096, backend.Params{IRD: 0})
			}()
		},
		"dropped": func(r *rig) { r.dial(linux).start(call{proc: procWork, argument: 9000}) }, // too large for a receive
	} {
		t.Run(name, func(t *testing.T) {
			log := &stuckWriter{proceed: make(chan struct{})}
			defer close(log.proceed)
			r := start(t, svcrdma.Config{MaxConns: 1, InlineSize: 4096, Logger: slog.New(slog.NewTextHandler(log, nil))})
			end(r)
			wait.Eventually(r, "the end is logged", log.stuck.Load)
			if s := r.server.Stats(); s.Refused+s.Failed != 1 || s.ReceiveMemory != 0 {
				t.Fatalf("%+v", s)
			}
			r.dial(linux).do(call{})
		})
	}
}

// However few credits a client gets, it can use them all at once.
func TestGrantNeverExceedsTheReceives(t *testing.T) {
	var log logBuffer
	r := start(t, svcrdma.Config{ReceiveMemory: 3 * mebibyte, Logger: log.logger()})
	var peers []*peer
	var grants []int
	total := 0
	for range 8 {
		p := r.dial(linux)
		grant := p.fullGrant()
		for range grant {
			p.start(call{proc: procWait})
		}
		peers, grants, total = append(peers, p), append(grants, grant), total+grant
	}
	if grants[0] != svcrdma.DefaultCredits || grants[7] >= grants[0] {
		t.Errorf("the grants are %v, and should shrink with the memory", grants)
	}
	wait.Eventually(r, "the log names the limit", log.says("fewer credits: the limit of receive memory"))
	wait.Eventually(r, "all handlers run", func() bool { return int(r.waiting.Load()) == total })
	r.release()
	for i, p := range peers {
		p.drain(grants[i])
	}
}

func TestScarceBulkMemoryOnlySlowsDown(t *testing.T) {
	const limit, depth = 3 * mebibyte, 12
	var log logBuffer
	p := start(t, svcrdma.Config{Bulk: frmr.Config{Limit: limit, Share: limit}, Logger: log.logger()}).dial(linux)
	for range depth {
		p.start(call{proc: procWait, result: mebibyte, write: []int{mebibyte}})
	}
	wait.Eventually(p, "the calls wait", func() bool { return p.server.Stats().Bulk.Waits == depth-2 })
	wait.Eventually(p, "the log names the limit", log.says("limit of bulk memory"))
	p.do(call{proc: procWork})
	if s := p.server.Stats().Bulk; s.OnLoan > limit || s.Registered > limit {
		t.Errorf("%+v exceeds the limit", s)
	}
	p.release()
	p.drain(depth)
}

func TestStalledPeerIsDropped(t *testing.T) {
	for says, c := range map[string]call{
		"no RDMA Read completed": {proc: procWork, argument: 9000, read: []int{}},
		"no reply completed":     {proc: procWork, result: mebibyte, write: []int{mebibyte}},
	} {
		t.Run(says, func(t *testing.T) {
			var log logBuffer
			r := start(t, svcrdma.Config{StallTimeout: 500 * time.Millisecond, Logger: log.logger()})
			stalled := r.dial(linux)
			for range 32 { // more than the sockets hold
				stalled.start(c)
			}
			wait.Eventually(r, "the log names the limit", log.says(says))
			if s := r.server.Stats(); s.Open != 0 || s.Bulk.OnLoan != 0 || s.Failed != 1 {
				t.Errorf("left behind: %+v", s)
			}
		})
	}
}

func TestSlowHandlerIsNeitherStallNorIdleness(t *testing.T) {
	r := start(t, svcrdma.Config{StallTimeout: time.Second, IdleTimeout: time.Second})
	busy := r.dial(linux)
	busy.start(call{proc: procWait})
	for range 2 {
		idle := r.dial(linux)
		idle.do(call{})
		idle.wantClosed()
	}
	r.release()
	busy.drain(1)
}

func TestAdmission(t *testing.T) {
	var admission atomic.Uint32
	var origin atomic.Pointer[oncrpc.Origin]
	admit := func(a oncrpc.Admission) { admission.Store(uint32(a)) }
	r := start(t, svcrdma.Config{Admit: func(o oncrpc.Origin) oncrpc.Admission {
		origin.Store(&o)
		return oncrpc.Admission(admission.Load())
	}})
	admit(oncrpc.Refused)
	r.wantRejected()

	admit(oncrpc.Restricted)
	p := r.dial(linux)
	if got, want := *origin.Load(), (oncrpc.Origin{Transport: oncrpc.RDMA, Peer: p.info.Local, Local: p.info.Peer}); got != want {
		t.Errorf("asked about %v, want %v", got, want)
	}
	p.do(call{proc: procWork, argument: 100, result: 100})
	p.do(call{proc: procCount, reply: []int{9000}})
	for _, c := range []call{{proc: procWork, argument: 9000, read: []int{}}, {proc: procWork, result: 9000, write: []int{9000}}} {
		if _, err := p.try(c); !errors.Is(err, oncrpc.AuthTooWeak) {
			t.Errorf("a bulk call of a restricted peer got %v", err)
		}
	}
	if s := r.server.Stats(); s.Bulk.Registered != 0 {
		t.Errorf("a restricted peer was lent memory: %+v", s.Bulk)
	}

	r.server.Readmit()
	p.do(call{})
	admit(oncrpc.Admitted)
	r.server.Readmit()
	p.wantClosed()
	r.dial(linux).do(call{proc: procWork, argument: 9000, read: []int{}})
}

func TestRestrictedPeersCannotKeepOthersOut(t *testing.T) {
	var admission atomic.Uint32
	admission.Store(uint32(oncrpc.Restricted))
	r := start(t, svcrdma.Config{MaxConns: 4, Admit: func(oncrpc.Origin) oncrpc.Admission { return oncrpc.Admission(admission.Load()) }})
	r.dial(linux)
	r.wantRejected()
	admission.Store(uint32(oncrpc.Admitted))
	r.dial(linux).do(call{})
}

func TestReadmitReachesAConnectionThatIsBeingAccepted(t *testing.T) {
	var r *rig
	var asked atomic.Bool
	ready := make(chan struct{})
	r = start(t, svcrdma.Config{Admit: func(oncrpc.Origin) oncrpc.Admission {
		if <-ready; asked.Swap(true) {
			return oncrpc.Refused
		}
		r.server.Readmit()
		return oncrpc.Admitted
	}})
	close(ready)
	r.dial(linux)
	wait.Eventually(r, "it is closed", func() bool { s := r.server.Stats(); return s.Accepted == 1 && s.Open == 0 })
}

func TestInvariant7HungCallDoesNotLeaveOthersUnanswered(t *testing.T) {
	var admission atomic.Uint32
	r := start(t, svcrdma.Config{StallTimeout: 500 * time.Millisecond, Admit: func(oncrpc.Origin) oncrpc.Admission {
		return oncrpc.Admission(admission.Load())
	}})
	p := r.dial(linux)
	p.start(call{proc: procWait})
	wait.Eventually(r, "the handler hangs", func() bool { return r.waiting.Load() == 1 })
	admission.Store(uint32(oncrpc.Restricted))
	r.server.Readmit()
	p.start(call{})
	defer time.AfterFunc(patience, r.release).Stop() // its reply fails the test
	p.wantClosed()
}

type panickingWriter struct{ once *sync.Once }

func (w panickingWriter) Write(p []byte) (int, error) {
	w.once.Do(func() { panic("on purpose") })
	return len(p), nil
}

// The logger panics while the call that it reports holds a region.
func TestPanicInTheTransportLeaksNoMemory(t *testing.T) {
	r := start(t, svcrdma.Config{Logger: slog.New(slog.NewTextHandler(panickingWriter{new(sync.Once)}, nil))})
	p := r.dial(linux)
	p.start(call{proc: procWork, result: 5000, write: []int{4000}})
	p.wantClosed()
	wait.Eventually(r, "all is given back", func() bool { s := r.server.Stats(); return s.Open == 0 && s.Bulk.OnLoan == 0 })
}

func TestPanicInAdmitRefusesThePeer(t *testing.T) {
	start(t, svcrdma.Config{Admit: func(oncrpc.Origin) oncrpc.Admission { panic("on purpose") }}).wantRejected()
}

func TestNegativeSettingsSelectTheDefaults(t *testing.T) {
	p := start(t, svcrdma.Config{
		Credits: -1, InlineSize: -1, MaxMessage: -1, MaxConns: -1, MaxConnsPerAddress: -1, ReceiveMemory: -1,
		Bulk: frmr.Config{Limit: -1, Share: -1}, StallTimeout: -1, IdleTimeout: -1,
	}).dial(linux)
	p.do(call{proc: procWork, argument: 9000, read: []int{}})
	if grant := p.fullGrant(); grant != svcrdma.DefaultCredits {
		t.Errorf("the grant is %d", grant)
	}
	for range 2 {
		p.start(call{proc: procWait, result: 9000, write: []int{9000}})
	}
	wait.Eventually(p, "both have memory", func() bool { return p.waiting.Load() == 2 })
}
