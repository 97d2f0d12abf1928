package localfs

import (
	"bytes"
	"errors"
	"fmt"
	"os"
	"path/filepath"

	"golang.org/x/sys/unix"
)

// A symbolic link, a FIFO, a socket or a device node cannot be given to fsync. Where
// the filesystem has a journal, committing that makes their changes stable, and does
// not wait for the data of other files as syncfs does.

// A journal is a way in which a filesystem records changes.
type journal uint8

const (
	noJournal    journal = iota // or none that is known
	xfsJournal                  // syncing one change syncs all before it
	ext4Journal                 // likewise
	btrfsJournal                // only a whole transaction takes other files along
)

// syncMetadata makes all changes to the volume's inodes stable.
func (v *volume) syncMetadata() error {
	switch {
	case v.journal == btrfsJournal && v.top.readable:
		return commitTransaction(v.top.fd)
	case v.journal.ordered():
		// A new file is the latest change. This one has no name, and its access mode is
		// neither reading nor writing, so that watchers do not take it for a finished upload.
		if fd, err := unix.Openat(v.top.fd, ".", unix.O_TMPFILE|unix.O_ACCMODE|unix.O_CLOEXEC, 0); err == nil {
			defer unix.Close(fd)
			return v.fs.sync(fd, FileSync)
		}
	}
	return v.syncEverything()
}

func (v *volume) syncEverything() error {
	if !v.top.readable {
		unix.Sync()
		return nil
	}
	v.deferred.syncing.Lock()
	defer v.deferred.syncing.Unlock()
	err := v.fs.syncAll(v.top.fd)
	if err != nil {
		v.loseDeferred()
	}
	return err
}

func hasExt4Journal(dev uint64) bool {
	disk, err := os.Readlink(fmt.Sprintf("/sys/dev/block/%d:%d", unix.Major(dev), unix.Minor(dev)))
	if err != nil {
		return false
	}
	task, err := os.ReadFile(filepath.Join("/sys/fs/ext4", filepath.Base(disk), "journal_task"))
	return err == nil && !bytes.HasPrefix(task, []byte("<none>"))
}

func commitTransaction(fd int) error {
	const startSync, waitSync = 0x80089418, 0x40089416 // BTRFS_IOC_START_SYNC and BTRFS_IOC_WAIT_SYNC
	for {
		// A null argument stands for the transaction that is running.
		err := unix.IoctlSetInt(fd, startSync, 0)
		if err == nil {
			err = unix.IoctlSetInt(fd, waitSync, 0)
		}
		if !errors.Is(err, unix.EINTR) {
			return err
		}
	}
}
