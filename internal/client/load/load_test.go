package load

import (
	"context"
	"errors"
	"os"
	"runtime/debug"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"go.uber.org/goleak"

	"github.com/nfsrdma/nfsrdma/internal/client"
	"github.com/nfsrdma/nfsrdma/internal/nfs/nfsproto"
	"github.com/nfsrdma/nfsrdma/internal/testing/servertest"
	"github.com/nfsrdma/nfsrdma/oncrpc"
	"github.com/nfsrdma/nfsrdma/xdr"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

var procedures = map[Operation]oncrpc.ProcedureNumber{
	Null: nfsproto.ProcNull, Getattr: nfsproto.ProcGetattr, Read: nfsproto.ProcRead, Write: nfsproto.ProcWrite,
}

func config(op Operation, duration time.Duration) Config {
	return Config{Operation: op, Size: 16 << 10, FileSize: 100 << 10, Depth: 4, Connections: 3, Duration: duration}
}

func wantEmpty(t *testing.T, dir string) {
	t.Helper()
	if left, err := os.ReadDir(dir); err != nil || len(left) > 0 {
		t.Errorf("left behind: %v, %v", left, err)
	}
}

func TestCountsAreTheServers(t *testing.T) {
	servertest.Each(t, func(t *testing.T, s *servertest.Server) {
		v := s.Open(client.Config{})
		for op, proc := range procedures {
			cfg := config(op, 50*time.Millisecond)
			cfg.Random = op == Read
			seen := s.After(proc, 0, nil)
			res, err := Run(t.Context(), v, s.Dir, cfg)
			servertest.Must(t, err)
			want, size := uint64(int(seen.Load())-cfg.Depth*cfg.Connections), uint64(0) // less the warm-up
			if op == Write {
				want-- // it filled the file
			}
			if op.MovesData() {
				size = uint64(cfg.Size)
			}
			per := res.PerConnection
			if res.Calls != want || res.Bytes != want*size || per[0]+per[1]+per[2] != want || res.Elapsed < cfg.Duration || res.Latency.Max > res.Elapsed {
				t.Errorf("%s: got %+v, want %d calls", op, res, want)
			}
			wantEmpty(t, s.Dir)
		}
	})
}

func TestDepthIsReached(t *testing.T) {
	servertest.Each(t, func(t *testing.T, s *servertest.Server) {
		v, cfg := s.Open(client.Config{}), config(Getattr, time.Hour)
		callers := int32(cfg.Depth * cfg.Connections)
		ctx, cancel := context.WithCancel(t.Context())
		var calls atomic.Int32
		s.Hook(nfsproto.ProcGetattr, func(call *oncrpc.Call, reply *oncrpc.Reply, next oncrpc.Handler) error {
			if n := calls.Add(1); n == 2*callers {
				cancel()
			} else if n > callers {
				<-ctx.Done()
			}
			return next.ServeRPC(call, reply)
		})
		if _, err := Run(ctx, v, s.Dir, cfg); !errors.Is(err, context.Canceled) {
			t.Errorf("got %v", err)
		}
	})
}

func TestWritesCoverTheFileAndAreStableOnRequest(t *testing.T) {
	s := servertest.New(t, oncrpc.TCP)
	cfg := config(Write, time.Hour)
	cfg.Sync = true
	ctx, cancel := context.WithCancel(t.Context())
	var mu sync.Mutex
	blocks := map[uint64]bool{}
	s.Hook(nfsproto.ProcWrite, func(call *oncrpc.Call, reply *oncrpc.Reply, next oncrpc.Handler) error {
		var args nfsproto.WriteArgs
		if xdr.Parse(call.Args, &args) != nil || args.Stable != nfsproto.FileSync || args.Offset+uint64(args.Count) > uint64(cfg.FileSize) {
			t.Errorf("WRITE of %+v", args)
		}
		mu.Lock()
		if blocks[args.Offset] = true; len(blocks) == int(cfg.FileSize)/cfg.Size {
			cancel()
		}
		mu.Unlock()
		return next.ServeRPC(call, reply)
	})
	if _, err := Run(ctx, s.Open(client.Config{}), s.Dir, cfg); !errors.Is(err, context.Canceled) {
		t.Errorf("got %v", err)
	}
}

func TestScratchFileIsAlwaysRemoved(t *testing.T) {
	servertest.Each(t, func(t *testing.T, s *servertest.Server) {
		v := s.Open(client.Config{})
		for proc, nth := range map[oncrpc.ProcedureNumber]int32{nfsproto.ProcCreate: 1, nfsproto.ProcWrite: 1, nfsproto.ProcRead: 50} {
			ctx, cancel := context.WithCancel(t.Context())
			s.After(proc, nth, cancel)
			if _, err := Run(ctx, v, s.Dir, config(Read, time.Hour)); !errors.Is(err, context.Canceled) {
				t.Errorf("an interrupt at procedure %d gives %v", proc, err)
			}
			wantEmpty(t, s.Dir)

			s.Hook(proc, servertest.Refuse(nfsproto.ErrIO))
			if _, err := Run(t.Context(), v, s.Dir, config(Read, time.Hour)); !errors.Is(err, nfsproto.ErrIO) {
				t.Errorf("a failure of procedure %d gives %v", proc, err)
			}
			wantEmpty(t, s.Dir)
			s.Hook(proc, nil)
		}

		s.Hook(nfsproto.ProcRemove, servertest.Refuse(nfsproto.ErrIO))
		_, err := Run(t.Context(), v, s.Dir, config(Getattr, time.Millisecond))
		if left, _ := os.ReadDir(s.Dir); err == nil || len(left) != 1 || !strings.Contains(err.Error(), left[0].Name()) {
			t.Errorf("%v is left, and the error is %v", left, err)
		}
	})
}

// The server is in this process, so its allocations count too.
func TestCallsDoNotAllocate(t *testing.T) {
	if info, _ := debug.ReadBuildInfo(); slices.Contains(info.Settings, debug.BuildSetting{Key: "-race", Value: "true"}) {
		t.Skip("sync.Pool drops items on purpose under the race detector")
	}
	servertest.Each(t, func(t *testing.T, s *servertest.Server) {
		v := s.Open(client.Config{})
		file, err := newScratch(t.Context(), v, s.Dir)
		servertest.Must(t, err)
		servertest.Must(t, file.create(t.Context(), 100<<10))
		for op := range procedures {
			r := &run{Config: config(op, 0)}
			r.File = file.handle
			servertest.Must(t, r.connect(t.Context(), v.Client))
			c, buffer := r.connections[0], []byte(nil)
			if op.MovesData() {
				buffer = c.memory[0]
			}
			for i := 0; op == Write && i < servertest.CacheEntries && err == nil; i++ {
				_, err = r.call(c, buffer) // the server allocates until its cache of replies is full
			}
			if n := testing.AllocsPerRun(200, func() { _, err = r.call(c, buffer) }); n > 0 || err != nil {
				t.Errorf("%s: %v allocations, %v", op, n, err)
			}
			r.close()
		}
	})
}
