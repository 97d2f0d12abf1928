package exports

import (
	"context"
	"errors"
	"log/slog"
	"net/netip"
	"time"

	"github.com/nfsrdma/nfsrdma/internal/rpc/lograte"
	"github.com/nfsrdma/nfsrdma/oncrpc"
)

// A GroupSource lists the groups that a user is in. It returns [ErrNoSuchName]
// if the name service has no such user.
type GroupSource func(ctx context.Context, uid oncrpc.UID) ([]oncrpc.GID, error)

// ErrGroups says that no look-up of a user's groups has succeeded so far.
var ErrGroups = errors.New("the user's groups cannot be looked up")

const (
	maxCachedUsers = 16384
	maxLookups     = 32
	// maxGroups is Linux's NGROUPS_MAX.
	maxGroups = 65536

	groupsFresh, groupsUsable = time.Minute, 5 * time.Minute // see lifetime
	// groupsRetry replaces groupsFresh after a failure. It does so for an unknown
	// user too, which is how some name services report their own outage.
	groupsRetry = 2 * time.Second
	// groupsPatience is how long a call waits for a look-up.
	groupsPatience = 5 * time.Second
)

// A GroupCache remembers what a GroupSource said. While the source fails, the
// last answer stands, and a user without one has to wait.
type GroupCache struct {
	users lookupMap[oncrpc.UID, []oncrpc.GID]
}

// NewGroupCache returns an empty cache.
func NewGroupCache(source GroupSource, log *lograte.Logger) *GroupCache {
	s := &service{
		found: lifetime{groupsFresh, groupsUsable}, missing: lifetime{groupsRetry, groupsRetry},
		stale: lifetime{groupsRetry, groupsUsable}, failed: lifetime{groupsRetry, groupsRetry},
		slow: groupsPatience, slowRetry: groupsPatience, slots: make(chan struct{}, maxLookups), maxPending: maxLookups,
	}
	ask := func(ctx context.Context, uid oncrpc.UID) ([]oncrpc.GID, error) {
		groups, err := source(ctx, uid)
		if err != nil && !errors.Is(err, ErrNoSuchName) {
			log.Log(slog.LevelWarn, netip.Addr{}, "cannot look up a user's groups", slog.Uint64("uid", uint64(uid)), slog.Any("error", err))
		}
		return groups[:min(len(groups), maxGroups)], err
	}
	return &GroupCache{lookupMap[oncrpc.UID, []oncrpc.GID]{service: s, limit: maxCachedUsers, ask: ask}}
}

// Get returns the groups of call's user, which the caller must not change.
func (c *GroupCache) Get(call *oncrpc.Call, wait bool) ([]oncrpc.GID, error) {
	user := c.users.find(call.Cred.UID)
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

// Clear forgets every answer.
func (c *GroupCache) Clear() { c.users.entries.Clear() }
