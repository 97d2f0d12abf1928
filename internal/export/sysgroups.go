package export

import (
	"context"
	"errors"
	"fmt"
	"os/user"
	"strconv"
	"strings"

	"github.com/nfsrdma/nfsrdma/internal/export/exports"
	"github.com/nfsrdma/nfsrdma/oncrpc"
)

// SystemGroups is the [exports.GroupSource] of this host. It asks getent(1), because a
// static binary by itself sees only /etc/group, and not LDAP or SSSD. Where there
// is no getent that knows initgroups, it uses package os/user.
func SystemGroups(ctx context.Context, uid oncrpc.UID) ([]oncrpc.GID, error) {
	id := strconv.FormatUint(uint64(uid), 10)
	names, err := groupsByGetent(ctx, id, exports.Getent)
	if errors.Is(err, errors.ErrUnsupported) {
		names, err = groupsByLibrary(id)
	}
	if err != nil {
		return nil, err
	}
	groups := make([]oncrpc.GID, len(names))
	for i, name := range names {
		gid, err := strconv.ParseUint(name, 10, 32)
		if err != nil {
			return nil, fmt.Errorf("group %q of user %s is not a number", name, id)
		}
		groups[i] = oncrpc.GID(gid)
	}
	return groups, nil
}

func groupsByGetent(ctx context.Context, uid string, getent func(ctx context.Context, database, key string) (string, error)) ([]string, error) {
	entry, err := getent(ctx, "passwd", uid)
	if err != nil {
		return nil, err
	}
	fields := strings.Split(entry, ":")
	if len(fields) < 4 {
		return nil, fmt.Errorf("getent passwd %s printed %q", uid, entry)
	}
	name, primary := fields[0], fields[3]
	line, err := getent(ctx, "initgroups", name)
	if err != nil {
		return nil, err
	}
	// The name comes first, and may have spaces in it.
	others, ok := strings.CutPrefix(line, name)
	if !ok {
		return nil, fmt.Errorf("getent initgroups %q printed %q", name, line)
	}
	return append([]string{primary}, strings.Fields(others)...), nil
}

func groupsByLibrary(uid string) ([]string, error) {
	u, err := user.LookupId(uid)
	if errors.As(err, new(user.UnknownUserIdError)) {
		return nil, exports.ErrNoSuchName
	}
	if err != nil {
		return nil, err
	}
	return u.GroupIds()
}
