package exports

import (
	"context"
	"errors"
	"slices"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/nfsrdma/nfsrdma/internal/rpc/lograte"
	"github.com/nfsrdma/nfsrdma/oncrpc"
)

// A nameService gives every user the same answer.
type nameService struct {
	mu      sync.Mutex
	groups  []oncrpc.GID
	err     error
	delay   time.Duration
	lookups atomic.Int32
	broken  oncrpc.UID // unless 0, it fails every question that names it
}

func (n *nameService) set(delay time.Duration, err error, groups ...oncrpc.GID) {
	synctest.Wait()
	n.mu.Lock()
	defer n.mu.Unlock()
	n.delay, n.err, n.groups = delay, err, groups
}

func (n *nameService) lookUp(_ context.Context, uids []oncrpc.UID) (map[oncrpc.UID][]oncrpc.GID, error) {
	n.mu.Lock()
	n.lookups.Add(1)
	groups, delay, err := n.groups, n.delay, n.err
	n.mu.Unlock()
	time.Sleep(delay)
	if n.broken != 0 && slices.Contains(uids, n.broken) {
		return nil, errOutage
	}
	all := make(map[oncrpc.UID][]oncrpc.GID)
	for _, uid := range uids {
		all[uid] = groups
	}
	return all, err
}

func withGroupCache(t *testing.T, test func(*testing.T, *nameService, *GroupCache)) {
	t.Helper()
	synctest.Test(t, func(t *testing.T) {
		var n nameService
		test(t, &n, NewGroupCache(n.lookUp, lograte.New(nil)))
		time.Sleep(24 * time.Hour) // look-ups end
	})
}

func callBy(uid oncrpc.UID) *oncrpc.Call {
	return &oncrpc.Call{CallHeader: oncrpc.CallHeader{Cred: oncrpc.Credential{Flavor: oncrpc.AuthSys, UID: uid}}}
}

func expectGroups(t *testing.T, c *GroupCache, wantErr error, want ...oncrpc.GID) {
	t.Helper()
	if got, err := c.Get(callBy(7), true); !errors.Is(err, wantErr) || !slices.Equal(got, want) {
		t.Errorf("got %v, %v; want %v, %v", got, err, want, wantErr)
	}
}

func TestGroupsAreRefreshed(t *testing.T) {
	withGroupCache(t, func(t *testing.T, n *nameService, c *GroupCache) {
		n.set(time.Second, nil, 1, 2)
		var wg sync.WaitGroup
		for range 10 {
			wg.Go(func() { expectGroups(t, c, nil, 1, 2) })
		}
		wg.Wait()
		n.set(time.Second, nil, 3)
		expectGroups(t, c, nil, 1, 2)
		if n.lookups.Load() != 1 {
			t.Errorf("%d look-ups for one user", n.lookups.Load())
		}

		time.Sleep(groupsFresh)
		expectGroups(t, c, nil, 1, 2) // without waiting for the refresh
		time.Sleep(2 * time.Second)
		expectGroups(t, c, nil, 3)

		n.set(time.Second, nil, 4)
		time.Sleep(groupsUsable)
		expectGroups(t, c, nil, 4)
	})
}

func TestFailedLookupIsNotNoGroups(t *testing.T) {
	withGroupCache(t, func(t *testing.T, n *nameService, c *GroupCache) {
		down := errors.New("down")
		n.set(0, down)
		expectGroups(t, c, ErrGroups)
		expectGroups(t, c, ErrGroups)

		n.set(time.Second, nil, 1)
		time.Sleep(groupsRetry)
		expectGroups(t, c, nil, 1)

		n.set(0, down)
		time.Sleep(time.Hour)
		expectGroups(t, c, nil, 1)
	})
}

func TestUnknownUserIsSoonAskedForAgain(t *testing.T) {
	withGroupCache(t, func(t *testing.T, n *nameService, c *GroupCache) {
		n.set(0, ErrNoSuchName)
		expectGroups(t, c, nil)
		n.set(time.Second, nil, 1)
		time.Sleep(groupsRetry)
		expectGroups(t, c, nil, 1)
	})
}

func TestSlowNameServiceIsBounded(t *testing.T) {
	withGroupCache(t, func(t *testing.T, n *nameService, c *GroupCache) {
		n.set(time.Minute, nil, 1)
		start := time.Now()
		expectGroups(t, c, ErrGroups)
		for uid := range oncrpc.UID(1000) {
			if _, err := c.Get(callBy(uid), false); err == nil {
				t.Fatal("got groups before the look-up ended")
			}
		}
		waited := time.Since(start)
		time.Sleep(time.Second)
		synctest.Wait()
		if waited != groupsPatience || n.lookups.Load() != maxBatches {
			t.Errorf("waited %v and started %d look-ups", waited, n.lookups.Load())
		}
	})
}

const crowd = 1000

// callTogether returns how many of a crowd of users were turned away.
func callTogether(c *GroupCache) int32 {
	var calls sync.WaitGroup
	var failures atomic.Int32
	for uid := range oncrpc.UID(crowd) {
		calls.Go(func() {
			if _, err := c.Get(callBy(uid), true); err != nil {
				failures.Add(1)
			}
		})
	}
	calls.Wait()
	return failures.Load()
}

func TestCrowdQueuesInBatches(t *testing.T) {
	for _, delay := range []time.Duration{time.Millisecond, 2 * time.Second} {
		withGroupCache(t, func(t *testing.T, n *nameService, c *GroupCache) {
			n.set(delay, nil, 1)
			if failures := callTogether(c); failures > 0 || n.lookups.Load() > crowd/maxBatch+2 {
				t.Errorf("%d users were turned away, after %d look-ups", failures, n.lookups.Load())
			}
		})
	}
}

func TestBrokenUserFailsAlone(t *testing.T) {
	withGroupCache(t, func(t *testing.T, n *nameService, c *GroupCache) {
		n.broken = crowd / 2
		n.set(time.Millisecond, nil, 1)
		if failures := callTogether(c); failures != 1 {
			t.Errorf("%d users were turned away", failures)
		}
	})
}

func TestNoCallWaitsForARenewal(t *testing.T) {
	withGroupCache(t, func(t *testing.T, n *nameService, c *GroupCache) {
		expectAll := func(want oncrpc.GID) {
			t.Helper()
			for uid := range oncrpc.UID(crowd) {
				if got, err := c.Get(callBy(uid), false); err != nil || got[0] != want {
					t.Fatalf("user %d has %v, %v; want %d", uid, got, err, want)
				}
			}
		}
		n.set(time.Second, nil, 1)
		callTogether(c)
		n.set(time.Second, nil, 2)
		var reload sync.WaitGroup
		reload.Go(c.Renew)
		synctest.Wait()
		expectAll(1)
		reload.Wait()
		expectAll(2)
	})
}

func TestNoAnswerOutlivesARenewal(t *testing.T) {
	withGroupCache(t, func(t *testing.T, n *nameService, c *GroupCache) {
		n.set(0, nil, 1)
		expectGroups(t, c, nil, 1)
		n.set(time.Minute, nil, 2)
		start := time.Now()
		if c.Renew(); time.Since(start) != groupsPatience {
			t.Errorf("waited %v", time.Since(start))
		}
		expectGroups(t, c, ErrGroups)
	})
}
