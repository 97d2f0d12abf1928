//go:build e2e

package e2e

import (
	"context"
	"fmt"
	"math"
	"strings"
	"syscall"
	"testing"

	"github.com/nfsrdma/nfsrdma/e2e/internal/agent"
	"github.com/nfsrdma/nfsrdma/e2e/internal/rig"
	"github.com/nfsrdma/nfsrdma/e2e/internal/trace"
)

// capChecks runs half of the cases, with each version, transport and direction. The long form runs all, and buffered writes.
func capChecks(t *testing.T, s *session[*rig.Pair]) {
	for i, version := range []rig.Version{rig.V3, rig.V42} {
		for j, proto := range []rig.Proto{rig.RDMA, rig.TCP} {
			for k, way := range []string{"read", "write"} {
				if long() || (i+j+k)%2 == 0 {
					versionRunner(t, s, version)(fmt.Sprint("cap-", proto, "-", way), func(s *pairCheck, ctx context.Context) error {
						return s.capOneOfTwo(ctx, proto, way, t.Logf)
					})
				}
			}
			if long() {
				versionRunner(t, s, version)(fmt.Sprint("cap-", proto, "-buffered"), func(s *pairCheck, ctx context.Context) error {
					return s.capBufferedWrites(ctx, proto, t.Logf)
				})
			}
		}
	}
}

const heavyUser, lightUser = 4002, 4001

func (s *pairCheck) limitStep(ctx context.Context, args ...string) func() error {
	return func() error {
		_, err := s.ServerNode.Nfsrdmad(ctx, append([]string{"limit", "--state-dir", s.Daemon.StateDir, "--user", fmt.Sprint(heavyUser)}, args...)...)
		return err
	}
}

// mountForTwo mounts the check's directory, and starts the light user on it. alone is that one's rate.
func (s *pairCheck) mountForTwo(ctx context.Context, proto rig.Proto, options ...string) (m *rig.Mount, light *steadyWork, alone float64, err error) {
	err = trace.InTurn(
		shellStep(ctx, s.ServerNode, `chmod 777 $1`, s.dir),
		func() error { return s.Serve(ctx, rig.Line(s.dir, "rw")) },
		func() (err error) {
			m, err = s.Client.Mount(ctx, s.Server.Export().At(s.dir).By(s.Version), proto, options...)
			return err
		},
		func() (err error) {
			light, err = s.startSteady(ctx, lightUser, "read", m.Dir+"/light", 1, 4*kib)
			return err
		},
		func() (err error) { alone, err = light.rateOver(ctx, 1); return err },
	)
	return m, light, alone, err
}

// capBufferedWrites has the client's write-back queue five times as many calls as there are credits.
func (s *pairCheck) capBufferedWrites(ctx context.Context, proto rig.Proto, logf func(string, ...any)) error {
	const calls, size, perSecond = 640, 16 * kib, 40
	m, light, alone, err := s.mountForTwo(ctx, proto, fmt.Sprint("wsize=", size))
	if err != nil {
		return err
	}
	var before, after reading
	return trace.InTurn(
		s.limitStep(ctx, "--bandwidth", fmt.Sprint(perSecond*size)),
		shellStep(ctx, s.Client, `head -c $1 /dev/urandom >/tmp/capped`, fmt.Sprint(calls*size)),
		func() (err error) { before, err = light.read(ctx); return err },
		func() error {
			p, err := s.Client.Start(ctx, agent.Command{User: heavyUser, Args: []string{"dd", "if=/tmp/capped", "of=" + m.Dir + "/heavy", "bs=1M", "conv=fsync"}})
			if err != nil {
				return err
			}
			return p.Wait(ctx)
		},
		func() (err error) { after, err = light.read(ctx); return err },
		func() error {
			// The last calls may come back a JUKEBOX's pause late, so only the upper bound holds for a short job.
			capped, beside := calls/(after.seconds-before.seconds), after.rateSince(before)
			logf("%s: the capped user made %.1f of %d calls a second; the other %.0f, and %.0f alone", s.name, capped, perSecond, beside, alone)
			return trace.Join(
				expect(capped <= 1.1*perSecond, "the capped user made %.1f calls a second, want %d", capped, perSecond),
				expect(beside > min(alone/4, 2*perSecond), "the other user made %.0f calls a second, and %.0f alone", beside, alone),
			)
		},
		s.limitStep(ctx, "--clear"),
		shellStep(ctx, s.Client, `dd if=$1/heavy bs=1M iflag=direct | cmp - /tmp/capped; rm /tmp/capped`, m.Dir),
		func() error { return trace.Join(light.end(ctx), m.Unmount(ctx)) },
	)
}

// capOneOfTwo caps a user who has more calls outstanding than the connection has credits.
// Were those left to fill the window, the other user would get one call through for each of theirs.
func (s *pairCheck) capOneOfTwo(ctx context.Context, proto rig.Proto, way string, logf func(string, ...any)) error {
	const depth, size, perSecond = 132, 16 * kib, 20
	m, light, alone, err := s.mountForTwo(ctx, proto)
	if err != nil {
		return err
	}
	var heavy *steadyWork
	var beside, capped float64
	return trace.InTurn(
		func() (err error) {
			heavy, err = s.startSteady(ctx, heavyUser, way, m.Dir+"/heavy", depth, size)
			return err
		},
		s.limitStep(ctx, "--bandwidth", fmt.Sprint(perSecond*size)),
		func() error {
			// The calls that were under way have ended once the rate has come down.
			var err error
			for rate := math.Inf(1); err == nil && rate > 2*perSecond; {
				rate, err = heavy.rateOver(ctx, 0.3)
			}
			before, readErr := light.read(ctx)
			if err = trace.Join(err, readErr); err == nil {
				capped, err = heavy.rateOver(ctx, float64(scale(3, 10)))
			}
			after, readErr := light.read(ctx)
			beside = after.rateSince(before)
			return trace.Join(err, readErr)
		},
		func() error {
			logf("%s: the capped user made %.1f of %d calls a second; the other %.0f, and %.0f alone", s.name, capped, perSecond, beside, alone)
			return trace.Join(
				expect(math.Abs(capped-perSecond) <= 0.1*perSecond, "the capped user made %.1f calls a second, want %d", capped, perSecond),
				expect(beside > min(alone/2, 3*perSecond), "the other user made %.0f calls a second, and %.0f alone", beside, alone),
			)
		},
		s.limitStep(ctx, "--clear"),
		func() error { return trace.Join(light.end(ctx), heavy.end(ctx)) },
		func() error { return m.Unmount(ctx) },
	)
}

// A steadyWork is the workload "steady".
type steadyWork struct{ *agent.Process }

// A reading is the work so far, by the client's clock.
type reading struct{ seconds, calls float64 }

func (r reading) rateSince(earlier reading) float64 {
	return (r.calls - earlier.calls) / (r.seconds - earlier.seconds)
}

func (s *pairCheck) startSteady(ctx context.Context, user uint32, way, path string, depth, size int) (*steadyWork, error) {
	program, err := workloadProgram()
	if err != nil {
		return nil, err
	}
	p, err := s.Client.Start(ctx, agent.Command{User: user, Args: []string{program, "steady-" + way, path, fmt.Sprint(depth), fmt.Sprint(size)}})
	if err != nil {
		return nil, err
	}
	return &steadyWork{p}, p.Until(ctx, func() bool { return strings.Contains(p.Stdout(), "\n") })
}

func (w *steadyWork) read(ctx context.Context) (r reading, err error) {
	before := len(w.Stdout())
	if err = w.Signal(ctx, syscall.SIGUSR1); err == nil {
		err = w.Until(ctx, func() bool { return strings.Contains(w.Stdout()[before:], "\n") })
	}
	if err == nil {
		_, err = fmt.Sscan(w.Stdout()[before:], &r.seconds, &r.calls)
	}
	return r, err
}

// rateOver returns the calls a second, over at least so many seconds.
func (w *steadyWork) rateOver(ctx context.Context, seconds float64) (float64, error) {
	first, err := w.read(ctx)
	last := first
	waitErr := waitUntil(ctx, func() bool {
		if err == nil {
			last, err = w.read(ctx)
		}
		return err != nil || last.seconds-first.seconds >= seconds
	})
	return last.rateSince(first), trace.Join(err, waitErr)
}

func (w *steadyWork) end(ctx context.Context) error {
	return trace.Join(w.Signal(ctx, syscall.SIGTERM), w.Wait(ctx))
}
