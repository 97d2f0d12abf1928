package client_test

import (
	"context"
	"errors"
	"io"
	"sync"
	"testing"
	"time"

	"github.com/nfsrdma/nfsrdma/internal/client"
	"github.com/nfsrdma/nfsrdma/internal/nfs/nfsproto"
	"github.com/nfsrdma/nfsrdma/internal/testing/servertest"
	"github.com/nfsrdma/nfsrdma/internal/testing/wait"
	"github.com/nfsrdma/nfsrdma/oncrpc"
)

// shortTimeout is for tests that wait for it to pass.
const shortTimeout = 400 * time.Millisecond

// impatient connects with shortTimeout, which a loaded machine may miss a few times.
func impatient(t *testing.T, s *servertest.Server) (c *client.Client) {
	config, err := overSoft, errors.New("not tried")
	config.Timeout = shortTimeout
	for i := 0; i < 50 && err != nil; i++ {
		c, err = client.Dial(t.Context(), s.URL(""), config)
	}
	must(t, err)
	t.Cleanup(func() { c.Close() })
	return c
}

// stall holds a procedure's calls until the test ends, and tells of the first.
func stall(t *testing.T, s *servertest.Server, proc oncrpc.ProcedureNumber) (arrived <-chan struct{}) {
	signal := make(chan struct{})
	once := sync.OnceFunc(func() { close(signal) })
	s.Hook(proc, func(*oncrpc.Call, *oncrpc.Reply, oncrpc.Handler) error {
		once()
		<-t.Context().Done()
		return oncrpc.SystemErr
	})
	return signal
}

func TestLostReplyIsNotRunAgain(t *testing.T) {
	servertest.Each(t, func(t *testing.T, s *servertest.Server) {
		v := s.Open(client.Config{})
		put(t, s, v, nil)
		runs := s.After(nfsproto.ProcRemove, 1, s.Cut)
		_, err := v.Remove(t.Context(), in(v, "f"))
		if st := v.Stats(); err != nil || runs.Load() != 1 || st.Reconnects != 1 || st.Retransmissions != 1 {
			t.Errorf("error %v after %d runs; %+v", err, runs.Load(), st)
		}
	})
}

func TestCallersShareOneReconnect(t *testing.T) {
	servertest.Each(t, func(t *testing.T, s *servertest.Server) {
		v := s.Open(client.Config{})
		s.After(nfsproto.ProcGetattr, 50, s.Cut)
		var callers sync.WaitGroup
		for range 16 {
			callers.Go(func() {
				for range 20 {
					if _, err := v.Getattr(t.Context(), v.Root.Handle); err != nil {
						t.Error(err)
					}
				}
			})
		}
		if callers.Wait(); v.Stats().Reconnects != 1 {
			t.Errorf("%+v", v.Stats())
		}
	})
}

func TestCallOutlastsADowntime(t *testing.T) {
	servertest.Each(t, func(t *testing.T, s *servertest.Server) {
		v := s.Open(client.Config{})
		s.Stop()
		done := make(chan error, 1)
		go func() {
			_, err := v.Getattr(t.Context(), v.Root.Handle)
			done <- err
		}()
		wait.Eventually(t, "the client pauses after a failed attempt", func() bool { return len(done) > 0 || wait.Blocked("client.sleep") })
		s.Restart()
		must(t, <-done)
	})
}

func TestJukeboxIsRetriedUnderANewXID(t *testing.T) {
	servertest.Each(t, func(t *testing.T, s *servertest.Server) {
		v := s.Open(client.Config{})
		xids := make(chan oncrpc.XID, 3)
		s.Hook(nfsproto.ProcMkdir, func(call *oncrpc.Call, reply *oncrpc.Reply, next oncrpc.Handler) error {
			if xids <- call.XID; len(xids) < cap(xids) {
				return servertest.Refuse(nfsproto.ErrJukebox)(call, reply, next)
			}
			return next.ServeRPC(call, reply)
		})
		_, err := v.Mkdir(t.Context(), nfsproto.MkdirArgs{Where: in(v, "dir")})
		must(t, err)
		if a, b, c := <-xids, <-xids, <-xids; a == b || b == c {
			t.Errorf("XIDs are %x, %x and %x", a, b, c)
		}
	})
}

func TestGivesUp(t *testing.T) {
	for name, trouble := range map[string]func(*testing.T, *servertest.Server){
		"gone":   func(_ *testing.T, s *servertest.Server) { s.Stop() },
		"silent": func(t *testing.T, s *servertest.Server) { stall(t, s, nfsproto.ProcLookup) },
		"not ready": func(_ *testing.T, s *servertest.Server) {
			s.Hook(nfsproto.ProcLookup, servertest.Refuse(nfsproto.ErrJukebox))
		},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			servertest.Each(t, func(t *testing.T, s *servertest.Server) {
				c := impatient(t, s)
				trouble(t, s)
				_, err := c.Lookup(t.Context(), nfsproto.DirOp{Dir: []byte{1}, Name: []byte("x")})
				if wantError(t, err, "raise --timeout"); !errors.Is(err, client.ErrUnavailable) {
					t.Errorf("got %v", err)
				}
			})
		})
	}
}

func TestCancelledCallLeavesTheClientUsable(t *testing.T) {
	servertest.Each(t, func(t *testing.T, s *servertest.Server) {
		v := s.Open(client.Config{})
		file, arrived := put(t, s, v, noise(1<<16)), stall(t, s, nfsproto.ProcRead)
		ctx, cancel := context.WithCancel(t.Context())
		go func() { <-arrived; cancel() }()
		if _, err := v.Read(ctx, file.Handle, 0, make([]byte, 1<<16)); !errors.Is(err, context.Canceled) {
			t.Errorf("got %v", err)
		}
		must(t, v.Null(t.Context()))
	})
}

func TestCloseEndsCalls(t *testing.T) {
	servertest.Each(t, func(t *testing.T, s *servertest.Server) {
		v := s.Open(client.Config{})
		arrived := stall(t, s, nfsproto.ProcNull)
		go func() { <-arrived; v.Close() }()
		for range 2 {
			if err := v.Null(t.Context()); !errors.Is(err, oncrpc.ErrClientClosed) || errors.Is(err, client.ErrUnavailable) {
				t.Errorf("got %v", err)
			}
		}
	})
}

// Each Close collects all buffers, so two must not get some each.
func TestClosesAtOnce(t *testing.T) {
	s := servertest.New(t, oncrpc.TCP)
	for range 20 {
		v := s.Open(client.Config{})
		file, arrived := put(t, s, v, nil), stall(t, s, nfsproto.ProcRead)
		file.Size = 1 << 30
		var all sync.WaitGroup
		all.Go(func() {
			if err := v.ReadTo(t.Context(), file, io.Discard); !errors.Is(err, oncrpc.ErrClientClosed) {
				t.Errorf("got %v", err)
			}
		})
		<-arrived
		for range 4 {
			all.Go(func() { v.Close() })
		}
		all.Wait()
	}
}
