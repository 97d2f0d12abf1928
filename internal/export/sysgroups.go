package export

import (
	"context"
	"errors"
	"fmt"
	"os/user"
	"slices"
	"strconv"
	"strings"

	"github.com/nfsrdma/nfsrdma/internal/export/exports"
	"github.com/nfsrdma/nfsrdma/oncrpc"
)

// SystemGroups is the [exports.GroupSource] of this host. It asks getent(1), because a
// static binary by itself sees only /etc/group, and not LDAP or SSSD. Where there
// is no getent that knows initgroups, it uses package os/user.
func SystemGroups(ctx context.Context, uids []oncrpc.UID) (map[oncrpc.UID][]oncrpc.GID, error) {
	ids := make([]string, len(uids))
	for i, uid := range uids {
		ids[i] = strconv.FormatUint(uint64(uid), 10)
	}
	byID, err := groupsByGetent(ctx, ids, exports.Getent)
	if errors.Is(err, errors.ErrUnsupported) {
		byID, err = groupsByLibrary(ids)
	}
	if err != nil {
		return nil, err
	}
	groups := make(map[oncrpc.UID][]oncrpc.GID)
	for i, id := range ids {
		var gids []oncrpc.GID
		for _, name := range byID[id] {
			gid, err := strconv.ParseUint(name, 10, 32)
			if err != nil {
				return nil, fmt.Errorf("group %q of user %s is not a number", name, id)
			}
			gids = append(gids, oncrpc.GID(gid))
		}
		if gids != nil {
			groups[uids[i]] = gids
		}
	}
	return groups, nil
}

type getentFunc func(ctx context.Context, database string, keys ...string) (string, error)

// groupsByGetent runs two processes, however many users there are.
func groupsByGetent(ctx context.Context, uids []string, getent getentFunc) (map[string][]string, error) {
	users, err := accounts(ctx, uids, getent)
	if len(users) == 0 {
		return nil, err
	}
	names := make([]string, len(users))
	for i, u := range users {
		names[i] = u.name
	}
	out, err := getent(ctx, "initgroups", names...)
	if err != nil {
		return nil, err
	}
	lines := slices.Collect(strings.Lines(out))
	if len(lines) != len(users) {
		return nil, fmt.Errorf("getent initgroups %q printed %q", names, out)
	}
	groups := make(map[string][]string)
	for i, u := range users {
		// The name comes first, and may have spaces in it.
		others, ok := strings.CutPrefix(lines[i], u.name)
		if !ok {
			return nil, fmt.Errorf("getent initgroups %q printed %q", u.name, lines[i])
		}
		groups[u.uid] = append([]string{u.primary}, strings.Fields(others)...)
	}
	return groups, nil
}

type account struct{ name, uid, primary string }

// accounts returns the passwd entries of those users that have one.
func accounts(ctx context.Context, uids []string, getent getentFunc) ([]account, error) {
	// Some getents stop at an unknown key. Root's entry, asked for last, shows that this one has not.
	const root = "0"
	keys := uids
	if len(uids) > 1 {
		keys = append(slices.DeleteFunc(slices.Clone(uids), func(uid string) bool { return uid == root }), root)
	}
	out, err := getent(ctx, "passwd", keys...)
	if err != nil && !errors.Is(err, exports.ErrNoSuchName) {
		return nil, err
	}
	var users []account
	complete := len(keys) == 1 && err != nil
	for line := range strings.Lines(out) {
		fields := strings.Split(strings.TrimSuffix(line, "\n"), ":")
		if len(fields) < 4 || len(keys) > 1 && !slices.Contains(keys, fields[2]) {
			return nil, fmt.Errorf("getent passwd %s printed %q", strings.Join(keys, " "), line)
		}
		u := account{fields[0], fields[2], fields[3]}
		if len(keys) == 1 {
			return []account{{u.name, keys[0], u.primary}}, nil
		}
		if complete = u.uid == root; slices.Contains(uids, u.uid) {
			users = append(users, u)
		}
	}
	if !complete {
		return nil, fmt.Errorf("getent passwd %s stopped early", strings.Join(keys, " "))
	}
	return users, nil
}

func groupsByLibrary(uids []string) (map[string][]string, error) {
	groups := make(map[string][]string)
	for _, uid := range uids {
		u, err := user.LookupId(uid)
		if errors.As(err, new(user.UnknownUserIdError)) {
			continue
		}
		if err == nil {
			groups[uid], err = u.GroupIds()
		}
		if err != nil {
			return nil, err
		}
	}
	return groups, nil
}
