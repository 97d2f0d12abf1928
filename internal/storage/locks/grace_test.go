package locks

import (
	"testing"
	"testing/synctest"
	"time"
)

// A clientList is a protocol's record.
type clientList struct {
	grace       *Grace
	awaited     int
	ends        int
	endedActive bool
}

func register(g *Grace) *clientList {
	l := &clientList{grace: g, awaited: 1}
	g.Register(l)
	g.Hold()
	return l
}

func (l *clientList) Awaited() int { return l.awaited }
func (l *clientList) EndGrace()    { l.awaited, l.ends, l.endedActive = 0, l.ends+1, l.grace.Active() }

func expectLeft(t *testing.T, g *Grace, active bool, want time.Duration) {
	t.Helper()
	synctest.Wait()
	if _, left := g.Progress(); g.Active() != active || left != want {
		t.Fatalf("active is %v with %v left, want %v with %v", g.Active(), left, active, want)
	}
}

func TestGraceRunsOnceEveryProtocolIsReady(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		g := New(Config{Grace: time.Minute}).Grace()
		lists := []*clientList{register(g), register(g)}
		g.Start()
		time.Sleep(time.Hour)
		expectLeft(t, g, true, 0)
		g.Start()
		time.Sleep(40 * time.Second)
		expectLeft(t, g, true, 20*time.Second)

		g.Hold() // a takeover
		g.Start()
		time.Sleep(59 * time.Second)
		expectLeft(t, g, true, time.Second)
		time.Sleep(time.Second)
		expectLeft(t, g, false, 0)
		for _, l := range lists {
			if l.ends != 1 || !l.endedActive {
				t.Errorf("a record was not told once, before the end: %+v", l)
			}
		}
	})
}

func TestGraceEndsEarlyOnlyIfNoProtocolAwaitsAClient(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		g := New(Config{Grace: time.Minute}).Grace()
		one, other := register(g), register(g)
		g.Start()
		g.Start()
		one.awaited = 0
		g.EndIfDue()
		expectLeft(t, g, true, time.Minute)
		other.awaited = 0
		g.EndIfDue()
		expectLeft(t, g, false, 0)
	})
}

func TestReclaimsStretchThePeriodToTwiceItsLength(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		g := New(Config{Grace: 10 * time.Second}).Grace()
		register(g)
		g.Lengthen(100 * time.Second)
		g.Start()
		g.Reclaimed()
		expectLeft(t, g, true, 100*time.Second)
		for range 39 {
			time.Sleep(5 * time.Second)
			g.Reclaimed()
		}
		expectLeft(t, g, true, 5*time.Second)
		time.Sleep(5 * time.Second)
		expectLeft(t, g, false, 0)

		register(g)
		g.Start()
		expectLeft(t, g, true, 10*time.Second)
	})
}
