package export

import (
	"context"
	"errors"
	"fmt"
	"strconv"
	"strings"
	"syscall"
	"time"

	"github.com/nfsrdma/nfsrdma/internal/export/exports"
)

// ownerPatience is how long the name service has to say who an owner is.
const ownerPatience = 3 * time.Second

// ErrNoSuchOwner says that this host has no user, or no group, of some name.
var ErrNoSuchOwner = errors.New("no such user or group")

// IDOf returns the user or the group that an NFSv4 client names, by its number or as
// name@domain. The domain is not checked: a client could as well send any number.
func IDOf(ctx context.Context, who string, group bool) (uint32, error) {
	if id, err := strconv.ParseUint(who, 10, 32); err == nil && uint32(id) != nobody {
		return uint32(id), nil
	}
	at, database := strings.LastIndexByte(who, '@'), "passwd"
	if at <= 0 || strings.ContainsRune(who, 0) {
		return 0, ErrNoSuchOwner
	}
	if group {
		database = "group"
	}
	ctx, cancel := context.WithTimeout(ctx, ownerPatience)
	defer cancel()
	out, err := exports.Getent(ctx, database, who[:at])
	if err != nil && !errors.Is(err, exports.ErrNoSuchName) && !errors.Is(err, errors.ErrUnsupported) {
		return 0, fmt.Errorf("%w: %w", syscall.EAGAIN, err)
	}
	// Both databases have the number in their third field.
	if fields := strings.Split(out, ":"); len(fields) > 2 {
		if id, err := strconv.ParseUint(fields[2], 10, 32); err == nil {
			return uint32(id), nil
		}
	}
	return 0, ErrNoSuchOwner
}
