package main

import (
	"context"
	"errors"
	"fmt"
	"os"
	"strconv"

	"golang.org/x/sys/unix"

	"github.com/nfsrdma/nfsrdma/e2e/internal/rig"
	"github.com/nfsrdma/nfsrdma/oncrpc"
)

// user is the uid and gid of the caller, and of the files.
const user = 4001

var (
	asUser = &oncrpc.Credential{Flavor: oncrpc.AuthSys, UID: user, GID: user}
	asRoot = &oncrpc.Credential{Flavor: oncrpc.AuthSys}
)

// A filesystem is the command that makes one, with a journal.
type filesystem string

const (
	ext4 filesystem = rig.Ext4 + " -O has_journal"
	xfs  filesystem = "mkfs.xfs -qf"
)

const diskMiB = 8 << 10

// onDisk mounts a new filesystem on the host while f runs. The user owns its root.
// The loop device does direct I/O, so that what is not in that filesystem's cache
// comes from the disk that holds TMPDIR.
func onDisk(ctx context.Context, r *rig.Rig, fs filesystem, f func(dir string) error) error {
	return onLoop(ctx, r, fs, "", f)
}

// onLoop is onDisk with the given loop device, or else any.
func onLoop(ctx context.Context, r *rig.Rig, fs filesystem, device string, f func(dir string) error) error {
	image, err := r.NewDisk(diskMiB, string(fs))
	if err != nil {
		return err
	}
	defer os.Remove(image)
	dir := image + ".mount"
	if _, err := r.Host.Shell(ctx, `mkdir "$2"; mount -o "loop${3:+=$3}" "$1" "$2"`, image, dir, device); err != nil {
		return err
	}
	_, err = r.Host.Shell(ctx, `losetup --direct-io=on "$(findmnt -no SOURCE "$1")"; chown "$2:$2" "$1"`, dir, fmt.Sprint(user))
	if err == nil {
		err = f(dir)
	}
	// Unmounting frees the loop device, as does the end of the sandbox.
	_, unmountErr := r.Host.Run(context.WithoutCancel(ctx), "umount", "--lazy", dir)
	return errors.Join(err, unmountErr)
}

// makeFiles gives the user n files, named by their numbers, in a directory that need not exist.
func makeFiles(dir string, n int, contents []byte) error {
	if err := errors.Join(os.MkdirAll(dir, 0o755), os.Chown(dir, user, user)); err != nil {
		return err
	}
	parent, err := unix.Open(dir, unix.O_PATH|unix.O_CLOEXEC, 0)
	if err != nil {
		return err
	}
	defer unix.Close(parent)
	// Package os would double the system calls, and there may be millions of files.
	for i := range n {
		fd, err := unix.Openat(parent, strconv.Itoa(i), unix.O_WRONLY|unix.O_CREAT|unix.O_CLOEXEC, 0o644)
		if err != nil {
			return err
		}
		if len(contents) > 0 {
			_, err = unix.Write(fd, contents)
		}
		if err := errors.Join(err, unix.Fchown(fd, user, user), unix.Close(fd)); err != nil {
			return err
		}
	}
	return nil
}
