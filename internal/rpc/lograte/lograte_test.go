package lograte

import (
	"log/slog"
	"net/netip"
	"strings"
	"testing"
	"testing/synctest"
	"time"
)

func newLogger() (*Logger, *strings.Builder) {
	out := new(strings.Builder)
	return New(slog.New(slog.NewTextHandler(out, &slog.HandlerOptions{ReplaceAttr: func(_ []string, a slog.Attr) slog.Attr {
		if a.Key == slog.TimeKey || a.Key == slog.LevelKey {
			return slog.Attr{}
		}
		return a
	}}))), out
}

func host(n int) netip.Addr { return netip.AddrFrom4([4]byte{10, 0, byte(n >> 8), byte(n)}) }

func TestOneLinePerCauseAndPeer(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		log, out := newLogger()
		for i := range 3 {
			log.Log(slog.LevelDebug, host(1), "a")
			log.Log(slog.LevelWarn, host(1), "a", slog.Int("i", i))
			log.Log(slog.LevelWarn, host(2), "a")
			log.Log(slog.LevelWarn, netip.Addr{}, "b")
			time.Sleep(window / 3)
		}
		for range 2 {
			time.Sleep(window)
			log.Log(slog.LevelWarn, host(1), "a")
		}
		want := "msg=a peer=10.0.0.1 i=0\nmsg=a peer=10.0.0.2\nmsg=b\nmsg=a peer=10.0.0.1 suppressed=2\nmsg=a peer=10.0.0.1\n"
		if out.String() != want {
			t.Errorf("got\n%s", out)
		}
	})
}

func TestEachReasonIsACause(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		log, out := newLogger()
		for _, reason := range []string{"over-10", "over-200", "gone", "over-3", "gone"} {
			log.Log(slog.LevelWarn, host(1), "a", slog.String("reason", reason))
		}
		if want := "msg=a peer=10.0.0.1 reason=over-10\nmsg=a peer=10.0.0.1 reason=gone suppressed=1\n"; out.String() != want {
			t.Errorf("got\n%s", out)
		}
		for n := range 100 {
			log.Log(slog.LevelWarn, host(1), "a", slog.String("reason", strings.Repeat("x", n)))
		}
		if lines := strings.Count(out.String(), "\n"); lines != 4 {
			t.Errorf("ever new reasons made %d lines", lines)
		}
	})
}

func TestManyPeersCannotFloodOrHideOtherCauses(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		log, out := newLogger()
		for round := range 3 {
			out.Reset()
			for n := range 5000 {
				log.Log(slog.LevelWarn, host(round*5000+n), "flood")
			}
			log.Log(slog.LevelWarn, host(1), "other")
			if lines := strings.Count(out.String(), "\n"); lines < maxTracked || lines > maxTracked+2 || len(log.seen) > maxTracked+2 {
				t.Errorf("round %d: %d lines, %d entries", round, lines, len(log.seen))
			}
			if !strings.Contains(out.String(), "msg=other") {
				t.Errorf("round %d: the other cause is missing", round)
			}
			time.Sleep(window)
		}
	})
}

func TestSuppressedLinesCostNoAllocation(t *testing.T) {
	log, _ := newLogger()
	for _, l := range []*Logger{log, New(nil)} {
		if allocs := testing.AllocsPerRun(100, func() { l.Log(slog.LevelWarn, host(1), "a", slog.String("k", "v")) }); allocs != 0 {
			t.Errorf("%v allocations", allocs)
		}
	}
}
