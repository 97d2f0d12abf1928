package main

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"

	"golang.org/x/sync/errgroup"
	"golang.org/x/sys/unix"

	"github.com/nfsrdma/nfsrdma/e2e/internal/rig"
)

// managedUsers is how many users have their groups looked up by the server.
const managedUsers = 1000

// addUsers makes them known in the sandbox, whose mounts are its own. scratch takes the file.
func addUsers(scratch string) (remove func() error, err error) {
	const passwd = "/etc/passwd"
	users, err := os.ReadFile(passwd)
	if err != nil {
		return nil, err
	}
	for uid := user; uid < user+managedUsers; uid++ {
		users = fmt.Appendf(users, "bench%d:x:%[1]d:%d::/:/bin/false\n", uid, user)
	}
	longer := filepath.Join(scratch, "passwd")
	if err := os.WriteFile(longer, users, 0o644); err != nil {
		return nil, err
	}
	return func() error { return unix.Unmount(passwd, unix.MNT_DETACH) }, unix.Mount(longer, passwd, "", unix.MS_BIND, "")
}

func duringReload(ctx context.Context, server *rig.Daemon, turn contender) (sample, error) {
	var reload errgroup.Group
	reload.Go(func() error { return server.Reload(ctx) })
	s, err := turn()
	return s, errors.Join(err, reload.Wait())
}

func afterStart(ctx context.Context, server *rig.Daemon, turn contender) (sample, error) {
	if err := restart(ctx, server); err != nil {
		return sample{}, err
	}
	return turn()
}
