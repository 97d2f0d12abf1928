package caps

import (
	"errors"
	"math"
	"net/netip"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"
)

const mib = 1 << 20

var host = netip.MustParseAddr("192.0.2.7")

func user(uid UID) Target { return Target{User: uid, IsUser: true} }

func request(uid UID, bytes int) Request {
	return Request{Caller: Caller{User: uid, ActsAs: uid, Volume: 1}, VolumeName: "/a", Bytes: bytes, Window: 128}
}

// call takes one through the limiter, and returns once it may run.
func call(c *Conn, r Request) (*Ticket, error) {
	resumed := make(chan error, 1)
	t := c.NewTicket(func(err error) { resumed <- err })
	if !t.Match(r) {
		return t, nil
	}
	waits, err := t.Enter()
	if waits {
		err = <-resumed
	}
	return t, err
}

// A client is a connection with a window, whose callers take turns for it as Linux's do.
type client struct {
	conn     *Conn
	window   chan struct{}
	end      time.Time
	sentBack atomic.Int64
	running  sync.WaitGroup
}

const (
	length    = time.Minute
	roundTrip = 10 * time.Millisecond
)

func newClient(l *Limiter, addr netip.Addr) *client {
	return &client{conn: l.Open(addr), window: make(chan struct{}, 128), end: time.Now().Add(length)}
}

// load keeps calls outstanding, and counts those that are done. Each moves that many bytes.
func (c *client) load(r Request, depth, moves int) *atomic.Int64 {
	done := new(atomic.Int64)
	for range depth {
		c.running.Go(func() {
			for time.Now().Before(c.end) {
				c.window <- struct{}{}
				t, err := call(c.conn, r)
				if err == nil {
					t.Settle(moves)
				}
				time.Sleep(roundTrip)
				if <-c.window; err != nil {
					c.sentBack.Add(1)
					time.Sleep(5 * time.Second)
				} else if time.Now().Before(c.end) {
					done.Add(1)
				}
			}
		})
	}
	return done
}

func expectRate(t *testing.T, who string, done *atomic.Int64, want, tolerance float64) {
	t.Helper()
	if got := float64(done.Load()) / length.Seconds(); math.Abs(got-want) > want*tolerance {
		t.Errorf("%s made %.1f calls a second, want %.1f", who, got, want)
	}
}

func TestRates(t *testing.T) {
	squashed := request(0, mib)
	squashed.ActsAs = 5
	network := func(s string) Target { return Target{Network: netip.MustParsePrefix(s)} }
	for name, c := range map[string]struct {
		caps    map[Target]Rates
		request Request
		moves   int
		want    float64
	}{
		"bandwidth":           {map[Target]Rates{user(5): {Bytes: 20 * mib}}, request(5, mib), mib, 20},
		"calls":               {map[Target]Rates{user(5): {Calls: 30}}, request(5, 0), 0, 30},
		"the lower of both":   {map[Target]Rates{user(5): {Bytes: 20 * mib, Calls: 10}}, request(5, mib), mib, 10},
		"calls without data":  {map[Target]Rates{user(5): {Bytes: 1}}, request(5, 0), 0, 800},
		"short reads":         {map[Target]Rates{user(5): {Bytes: 20 * mib}}, request(5, mib), mib / 4, 80},
		"a squashed user":     {map[Target]Rates{user(5): {Calls: 30}}, squashed, mib, 30},
		"root":                {map[Target]Rates{user(0): {Calls: 30}}, squashed, mib, 30},
		"another user":        {map[Target]Rates{user(0): {Calls: 30}}, request(5, 0), 0, 800},
		"nested networks":     {map[Target]Rates{network("192.0.0.0/8"): {Calls: 30}, network("192.0.2.7/32"): {Calls: 40}}, request(5, 0), 0, 30},
		"another network":     {map[Target]Rates{network("192.0.3.0/24"): {Calls: 30}}, request(5, 0), 0, 800},
		"a volume and a user": {map[Target]Rates{{VolumeName: "/a"}: {Calls: 30}, user(5): {Calls: 50}}, request(5, 0), 0, 30},
	} {
		t.Run(name, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				l := New()
				l.Set(c.caps)
				client := newClient(l, host)
				done := client.load(c.request, 8, c.moves)
				client.running.Wait()
				expectRate(t, "the user", done, c.want, 0.01)
				if s := l.Stats(); s.SentBack+uint64(s.Waiting) > 0 {
					t.Errorf("at the end: %+v", s)
				}
			})
		})
	}
}

func TestAFullWindowStopsNoOtherUser(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		l := New()
		l.Set(map[Target]Rates{user(5): {Bytes: 40 * mib}})
		c := newClient(l, host)
		capped := c.load(request(5, mib), 1000, mib)
		time.Sleep(time.Second)
		if n := c.sentBack.Load(); n > 0 {
			t.Errorf("%d calls were sent back while nobody else wanted the window", n)
		}
		other := c.load(request(6, mib), 1, mib)
		c.running.Wait()
		expectRate(t, "the capped user", capped, 40, 0.05)
		// Its first call queues behind the client's whole backlog, which Linux would spare it.
		if got := float64(other.Load()) * roundTrip.Seconds() / length.Seconds(); got < 0.5 {
			t.Errorf("the other user kept %.2f of its rate", got)
		}
	})
}

func TestUsersOfOneCapTakeTurns(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		l := New()
		l.Set(map[Target]Rates{{VolumeName: "/a"}: {Calls: 40}})
		a, b := newClient(l, host), newClient(l, host.Next())
		heavy, light := a.load(request(5, 0), 100, 0), b.load(request(6, 0), 1, 0)
		a.running.Wait()
		b.running.Wait()
		expectRate(t, "the heavy user", heavy, 20, 0.02)
		expectRate(t, "the light user", light, 20, 0.02)
	})
}

// queue starts n calls of 1 MiB, and returns where their outcomes arrive.
func queue(c *Conn, n int) chan error {
	outcomes := make(chan error, n)
	for range n {
		go func() {
			_, err := call(c, request(5, mib))
			outcomes <- err
		}()
	}
	synctest.Wait()
	return outcomes
}

func countSentBack(outcomes chan error, n int) (sentBack int) {
	for range n {
		if errors.Is(<-outcomes, ErrComeBack) {
			sentBack++
		}
	}
	return sentBack
}

func TestWaitsEnd(t *testing.T) {
	for name, c := range map[string]struct {
		event    func(*Limiter, *Conn)
		within   time.Duration
		sentBack int
	}{
		"in time":            {func(*Limiter, *Conn) {}, maxWait, 9},
		"cleared":            {func(l *Limiter, _ *Conn) { l.Set(nil) }, 0, 9},
		"raised":             {func(l *Limiter, _ *Conn) { l.Set(map[Target]Rates{user(5): {Bytes: 100 * mib}}) }, time.Second, 9},
		"lowered":            {func(l *Limiter, _ *Conn) { l.Set(map[Target]Rates{user(5): {Bytes: mib / 2}}) }, maxWait, 23},
		"the client is gone": {func(_ *Limiter, c *Conn) { c.Lose() }, 0, 39},
	} {
		t.Run(name, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				l := New()
				l.Set(map[Target]Rates{user(5): {Bytes: mib}})
				conn, began := l.Open(host), time.Now()
				outcomes := queue(conn, 40)
				c.event(l, conn)
				if n, took := countSentBack(outcomes, 40), time.Since(began); n != c.sentBack || took > c.within || l.Stats().Waiting != 0 {
					t.Errorf("%d were sent back, and the last ended after %v: %+v", n, took, l.Stats())
				}
			})
		})
	}
}

func TestWaitsAddUp(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		l := New()
		l.Set(map[Target]Rates{user(5): {Bytes: mib}, {VolumeName: "/a"}: {Bytes: mib}})
		_, first := call(l.Open(host), request(5, 20*mib))
		if _, err := call(l.Open(host), request(5, 1)); first != nil || !errors.Is(err, ErrComeBack) {
			t.Errorf("got %v, and then %v", first, err)
		}
	})
}

// Or a client could escape its cap by reconnecting.
func TestAReplyIsPaidForThoughItsClientLeaves(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		l := New()
		l.Set(map[Target]Rates{user(5): {Bytes: mib}})
		conn, began := l.Open(host), time.Now()
		for range 10 {
			ticket := conn.NewTicket(func(err error) {
				if err != nil {
					t.Error("a call that has run was refused:", err)
				}
			})
			ticket.Match(request(5, mib))
			ticket.EnterReply()
		}
		conn.Lose()
		if _, err := call(l.Open(host), request(5, mib)); err != nil || time.Since(began) != 10*time.Second {
			t.Errorf("the next call ended with %v after %v", err, time.Since(began))
		}
	})
}
