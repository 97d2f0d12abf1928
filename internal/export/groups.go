package export

import (
	"context"
	"errors"
	"log/slog"
	"net/netip"
	"sync"
	"time"

	lru "github.com/hashicorp/golang-lru/v2"

	"github.com/nfsrdma/nfsrdma/internal/export/exports"
	"github.com/nfsrdma/nfsrdma/internal/rpc/lograte"
	"github.com/nfsrdma/nfsrdma/oncrpc"
)

// A GroupSource lists the groups that a user is in. It returns [ErrUnknownUser]
// if the name service has no such user.
type GroupSource func(ctx context.Context, uid oncrpc.UID) ([]oncrpc.GID, error)

// ErrUnknownUser is a [GroupSource]'s answer for a user that does not exist.
var ErrUnknownUser = errors.New("no such user")

const (
	maxCachedUsers = 16384
	maxLookups     = 32
	// maxGroups is Linux's NGROUPS_MAX.
	maxGroups = 65536

	// After groupsFresh an answer is looked up again, while calls go on using it.
	// After groupsUsable they wait for the new one.
	groupsFresh  = time.Minute
	groupsUsable = 5 * time.Minute
	// groupsRetry replaces groupsFresh after a failure. It does so for an unknown
	// user too, which is how some name services report their own outage.
	groupsRetry = 2 * time.Second
	// groupsPatience is how long a call waits for a look-up, and groupsTimeout
	// how long the look-up goes on.
	groupsPatience = 5 * time.Second
	groupsTimeout  = 30 * time.Second
)

// A groupCache remembers what a GroupSource said. While the source fails, the
// last answer stands, and a user without one has to wait.
type groupCache struct {
	source GroupSource
	log    *lograte.Logger
	known  *lru.Cache[oncrpc.UID, membership]

	mu      sync.Mutex
	running map[oncrpc.UID]chan struct{} // each is closed once known has the outcome
}

type membership struct {
	groups   []oncrpc.GID // never changed
	answered bool         // false if every look-up so far has failed
	// From refresh on a new look-up is due, and from expire on calls wait for it.
	refresh, expire time.Time
}

func newGroupCache(source GroupSource, log *lograte.Logger) *groupCache {
	known, err := lru.New[oncrpc.UID, membership](maxCachedUsers)
	if err != nil {
		panic(err) // only for a size that is not positive
	}
	return &groupCache{source: source, log: log, known: known, running: make(map[oncrpc.UID]chan struct{})}
}

// get returns the groups of call's user, which the caller must not change.
func (c *groupCache) get(call *oncrpc.Call, wait bool) ([]oncrpc.GID, error) {
	uid, now := call.Cred.UID, time.Now()
	// Peek takes no exclusive lock. Users in use stay recent by being refreshed.
	m, ok := c.known.Peek(uid)
	if ok && now.Before(m.refresh) {
		return m.result()
	}
	done := c.start(uid)
	if ok && now.Before(m.expire) || done == nil {
		return m.result()
	}
	if !wait {
		return nil, exports.ErrWouldBlock
	}
	patience := time.NewTimer(groupsPatience)
	defer patience.Stop()
	select {
	case <-done:
		m, _ = c.known.Peek(uid)
	case <-patience.C:
	case <-call.Context().Done():
	}
	return m.result()
}

func (m *membership) result() ([]oncrpc.GID, error) {
	if !m.answered {
		return nil, errGroups
	}
	return m.groups, nil
}

// start joins or begins the look-up of uid. It returns nil if too many are running.
func (c *groupCache) start(uid oncrpc.UID) <-chan struct{} {
	c.mu.Lock()
	defer c.mu.Unlock()
	done := c.running[uid]
	if done == nil && len(c.running) < maxLookups {
		done = make(chan struct{})
		c.running[uid] = done
		// Nobody waits for this goroutine: the C library cannot be interrupted.
		go func() {
			c.known.Add(uid, c.lookUp(uid))
			c.mu.Lock()
			delete(c.running, uid)
			c.mu.Unlock()
			close(done)
		}()
	}
	return done
}

func (c *groupCache) lookUp(uid oncrpc.UID) membership {
	ctx, cancel := context.WithTimeout(context.Background(), groupsTimeout)
	defer cancel()
	groups, err := c.source(ctx, uid)
	now := time.Now()
	switch {
	case err == nil:
		groups = groups[:min(len(groups), maxGroups)]
		return membership{groups: groups, answered: true, refresh: now.Add(groupsFresh), expire: now.Add(groupsUsable)}
	case errors.Is(err, ErrUnknownUser):
		return membership{answered: true, refresh: now.Add(groupsRetry), expire: now.Add(groupsRetry)}
	}
	c.log.Log(slog.LevelWarn, netip.Addr{}, "cannot look up a user's groups", slog.Uint64("uid", uint64(uid)), slog.Any("error", err))
	m, _ := c.known.Peek(uid)
	m.refresh = now.Add(groupsRetry)
	if m.answered {
		m.expire = now.Add(groupsUsable)
	}
	return m
}
