package exports

import (
	"context"
	"errors"
	"slices"
	"sync"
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
	lookups int
}

func (n *nameService) set(delay time.Duration, err error, groups ...oncrpc.GID) {
	synctest.Wait()
	n.mu.Lock()
	defer n.mu.Unlock()
	n.delay, n.err, n.groups = delay, err, groups
}

func (n *nameService) lookUp(context.Context, oncrpc.UID) ([]oncrpc.GID, error) {
	n.mu.Lock()
	n.lookups++
	groups, delay, err := n.groups, n.delay, n.err
	n.mu.Unlock()
	time.Sleep(delay)
	return groups, err
}

func withGroupCache(t *testing.T, test func(*testing.T, *nameService, *GroupCache)) {
	t.Helper()
	synctest.Test(t, func(t *testing.T) {
		var n nameService
		test(t, &n, NewGroupCache(n.lookUp, lograte.New(nil)))
		time.Sleep(time.Hour) // look-ups end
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
		if n.lookups != 1 {
			t.Errorf("%d look-ups for one user", n.lookups)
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
		synctest.Wait()
		if waited := time.Since(start); waited != groupsPatience || n.lookups != maxLookups {
			t.Errorf("waited %v and started %d look-ups", waited, n.lookups)
		}
	})
}
