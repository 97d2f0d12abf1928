package localfs

import (
	"encoding/binary"
	"errors"
	"time"

	"golang.org/x/sys/unix"
)

// An exclusive create keeps the client's verifier in the file, so that it knows the
// same call when it comes again. That takes a second step, and the server may die
// before it. So the file is born with the sticky bit, which means nothing on a regular
// file, and loses it once the verifier is in place. While the bit is there, no client
// has been told that the file is its own, and the owner's next try may have it.
const (
	exclusiveMode  = 0o600
	unfinishedMode = exclusiveMode | unix.S_ISVTX
)

// verifierAsTimes puts a verifier where Linux's server does, in the 31 bits
// of a time that every filesystem holds.
func verifierAsTimes(v [8]byte) (atime, mtime unix.Timespec) {
	seconds := func(b []byte) unix.Timespec {
		return unix.Timespec{Sec: int64(binary.BigEndian.Uint32(b) &^ (1 << 31))}
	}
	return seconds(v[4:]), seconds(v[:4])
}

func holdsVerifier(a *Attr, v [8]byte) bool {
	atime, mtime := verifierAsTimes(v)
	return a.Size == 0 && a.Atime.Sec == atime.Sec && a.Mtime.Sec == mtime.Sec
}

// createExclusive runs as c, under the directory's lock.
func (fs *FS) createExclusive(c *Cred, dir int, name string, verifier [8]byte) (int, error) {
	fd, err := unix.Openat(dir, name, createFlags, unfinishedMode)
	if errors.Is(err, unix.EEXIST) {
		fd, err = fs.openUnfinished(c, dir, name)
	}
	if err != nil {
		return -1, err
	}
	atime, mtime := verifierAsTimes(verifier)
	if err = fs.proc.setTimes(fd, atime, mtime); err == nil {
		err = unix.Fchmod(fd, exclusiveMode)
		if errors.Is(err, errors.ErrUnsupported) || errors.Is(err, unix.EPERM) {
			err = nil // a filesystem without modes has not kept the bit either
		}
	}
	if err != nil {
		unix.Close(fd)
		_ = unix.Unlinkat(dir, name, 0) // or the client's next try would find the name taken
		return -1, err
	}
	return fd, nil
}

// openUnfinished gives EEXIST unless name is what is left of an exclusive create by c.
// A file from after the start is not: on a cluster filesystem, another server is at work on it.
func (fs *FS) openUnfinished(c *Cred, dir int, name string) (int, error) {
	fd, err := openPath(dir, name, 0)
	if transient(err) {
		return -1, err
	} else if err != nil {
		return -1, unix.EEXIST
	}
	defer unix.Close(fd)
	f, err := attrOf(fd, 0)
	if err != nil {
		return -1, err
	}
	marked := f.Mode|exclusiveMode == unfinishedMode // a default ACL may have taken rights away
	if f.Type != Regular || !marked || f.Size != 0 || f.Nlink != 1 || f.UID != fs.self.actor(c) ||
		!time.Unix(f.Ctime.Sec, int64(f.Ctime.Nsec)).Before(processStart) {
		return -1, unix.EEXIST
	}
	return fs.proc.reopen(fd, unix.O_RDONLY)
}
