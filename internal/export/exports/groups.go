package exports

import (
	"context"
	"errors"
	"log/slog"
	"net/netip"
	"sync/atomic"
	"time"

	"github.com/nfsrdma/nfsrdma/internal/rpc/lograte"
	"github.com/nfsrdma/nfsrdma/oncrpc"
)

// A GroupSource lists the groups that some users are in. It leaves out those whom the
// name service does not know, and must not change uids.
type GroupSource func(ctx context.Context, uids []oncrpc.UID) (map[oncrpc.UID][]oncrpc.GID, error)

// ErrGroups says that no look-up of a user's groups has succeeded so far.
var ErrGroups = errors.New("the user's groups cannot be looked up")

const (
	// maxCachedUsers also bounds the look-ups that are queued.
	maxCachedUsers = 16384
	// maxGroups is Linux's NGROUPS_MAX.
	maxGroups = 65536

	groupsFresh, groupsUsable = time.Minute, 5 * time.Minute // see lifetime
	// groupsRetry replaces groupsFresh after a failure. It does so for an unknown
	// user too, which is how some name services report their own outage.
	groupsRetry = 2 * time.Second
	// groupsPatience is how long a call waits for a look-up, and a reload for all of them.
	groupsPatience = 5 * time.Second
)

// A GroupCache remembers what a GroupSource said. While the source fails, the
// last answer stands, and a user without one has to wait.
type GroupCache struct {
	users atomic.Pointer[userMap]
}

type userMap = lookupMap[oncrpc.UID, []oncrpc.GID]

// NewGroupCache returns an empty cache.
func NewGroupCache(source GroupSource, log *lograte.Logger) *GroupCache {
	s := &service{
		found: lifetime{groupsFresh, groupsUsable}, missing: lifetime{groupsRetry, groupsRetry},
		stale: lifetime{groupsRetry, groupsUsable}, failed: lifetime{groupsRetry, groupsRetry},
		slow: groupsPatience, slowRetry: groupsPatience, slots: make(chan struct{}, maxCachedUsers), maxPending: maxCachedUsers,
	}
	b := &batcher{source: source, slots: make(chan struct{}, maxBatches)}
	ask := func(ctx context.Context, uid oncrpc.UID) ([]oncrpc.GID, error) {
		groups, err := b.lookUp(ctx, uid)
		if err != nil && !errors.Is(err, ErrNoSuchName) {
			log.Log(slog.LevelWarn, netip.Addr{}, "cannot look up a user's groups", slog.Uint64("uid", uint64(uid)), slog.Any("error", err))
		}
		return groups[:min(len(groups), maxGroups)], err
	}
	c := new(GroupCache)
	c.users.Store(&userMap{service: s, limit: maxCachedUsers, ask: ask})
	return c
}

// Get returns the groups of call's user, which the caller must not change.
func (c *GroupCache) Get(call *oncrpc.Call, wait bool) ([]oncrpc.GID, error) {
	user := c.users.Load().find(call.Cred.UID)
	a, v := user.get()
	if v.done != nil {
		if !wait {
			return nil, ErrWouldBlock
		}
		ctx, cancel := context.WithTimeout(call.Context(), groupsPatience)
		defer cancel()
		a = user.wait(ctx)
	}
	if !a.succeeded() {
		return nil, ErrGroups
	}
	return a.value, nil
}

// Renew forgets every answer by the time it returns. It first looks the recent users up
// again, for groupsPatience at most, while their calls go on with the old answers.
func (c *GroupCache) Renew() {
	old := c.users.Load()
	next := &userMap{service: old.service, limit: old.limit, ask: old.ask}
	var running []*lookup
	for uid, user := range old.entries.Range {
		if a := user.(*cachedLookup[[]oncrpc.GID]).latest.Load(); a == nil || time.Since(a.at) < groupsUsable {
			if l := next.find(uid.(oncrpc.UID)).start(nil); l != nil {
				running = append(running, l)
			}
		}
	}
	for _, l := range running {
		<-l.prompt.Done()
	}
	c.users.Store(next)
}
