//go:build e2e

package e2e

import (
	"context"
	"fmt"
	"math"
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
func (s *pairCheck) mountForTwo(ctx context.Context, proto rig.Proto, options ...string) (m *rig.Mount, light *rig.Steady, alone float64, err error) {
	err = trace.InTurn(
		shellStep(ctx, s.ServerNode, `chmod 777 $1`, s.dir),
		func() error { return s.Serve(ctx, rig.Line(s.dir, "rw")) },
		func() (err error) {
			m, err = s.Client.Mount(ctx, s.Server.Export().At(s.dir).By(s.Version), proto, options...)
			return err
		},
		func() (err error) {
			light, err = s.Client.StartSteady(ctx, lightUser, "read", m.Dir+"/light", 1, 4*kib)
			return err
		},
		func() (err error) { alone, err = rateOver(ctx, light, 1); return err },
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
	var before, after rig.Reading
	return trace.InTurn(
		s.limitStep(ctx, "--bandwidth", fmt.Sprint(perSecond*size)),
		shellStep(ctx, s.Client, `head -c $1 /dev/urandom >/tmp/capped`, fmt.Sprint(calls*size)),
		func() (err error) { before, err = light.Read(ctx); return err },
		func() error {
			p, err := s.Client.Start(ctx, agent.Command{User: heavyUser, Args: []string{"dd", "if=/tmp/capped", "of=" + m.Dir + "/heavy", "bs=1M", "conv=fsync"}})
			if err != nil {
				return err
			}
			return p.Wait(ctx)
		},
		func() (err error) { after, err = light.Read(ctx); return err },
		func() error {
			// The last calls may come back a JUKEBOX's pause late, so only the upper bound holds for a short job.
			capped, beside := calls/(after.Seconds-before.Seconds), after.RateSince(before)
			logf("%s: the capped user made %.1f of %d calls a second; the other %.0f, and %.0f alone", s.name, capped, perSecond, beside, alone)
			return trace.Join(
				expect(capped <= 1.1*perSecond, "the capped user made %.1f calls a second, want %d", capped, perSecond),
				expect(beside > min(alone/4, 2*perSecond), "the other user made %.0f calls a second, and %.0f alone", beside, alone),
			)
		},
		s.limitStep(ctx, "--clear"),
		shellStep(ctx, s.Client, `dd if=$1/heavy bs=1M iflag=direct | cmp - /tmp/capped; rm /tmp/capped`, m.Dir),
		func() error { return trace.Join(light.End(ctx), m.Unmount(ctx)) },
	)
}

// capOneOfTwo caps a user who has more calls outstanding than the connection has credits.
// Were those left to fill the window, the other user would get one call through for each of theirs.
// The benchmark's row "caps" measures how much of its rate that user keeps.
func (s *pairCheck) capOneOfTwo(ctx context.Context, proto rig.Proto, way string, logf func(string, ...any)) error {
	const depth, size, perSecond = 132, 16 * kib, 20
	m, light, alone, err := s.mountForTwo(ctx, proto)
	if err != nil {
		return err
	}
	var heavy *rig.Steady
	var beside, capped float64
	return trace.InTurn(
		func() (err error) {
			heavy, err = s.Client.StartSteady(ctx, heavyUser, way, m.Dir+"/heavy", depth, size)
			return err
		},
		s.limitStep(ctx, "--bandwidth", fmt.Sprint(perSecond*size)),
		func() error {
			// The calls that were under way have ended once the rate has come down.
			var err error
			for rate := math.Inf(1); err == nil && rate > 2*perSecond; {
				rate, err = rateOver(ctx, heavy, 0.3)
			}
			before, readErr := light.Read(ctx)
			if err = trace.Join(err, readErr); err == nil {
				capped, err = rateOver(ctx, heavy, float64(scale(3, 10)))
			}
			after, readErr := light.Read(ctx)
			beside = after.RateSince(before)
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
		func() error { return trace.Join(light.End(ctx), heavy.End(ctx)) },
		func() error { return m.Unmount(ctx) },
	)
}

// rateOver returns the calls a second, over at least so many seconds.
func rateOver(ctx context.Context, w *rig.Steady, seconds float64) (float64, error) {
	first, err := w.Read(ctx)
	last := first
	waitErr := waitUntil(ctx, func() bool {
		if err == nil {
			last, err = w.Read(ctx)
		}
		return err != nil || last.Seconds-first.Seconds >= seconds
	})
	return last.RateSince(first), trace.Join(err, waitErr)
}
