package localfs

import (
	"cmp"
	"errors"

	"golang.org/x/sys/unix"
)

// A walker follows names for the server's own ends, such as to find a handle's file.
// A filesystem that squashes root may refuse the server, so a refused step is tried
// again as the directory's owner, and then as the caller.
type walker struct {
	fs       *FS
	caller   *Cred // may be nil
	mounting bool  // it sets off the automounts on its way
}

// ownerOf returns an identity that a directory should admit, or nil if the server has only its own.
func (fs *FS) ownerOf(dir int) *Cred {
	const nobody = 65534 // for a directory of root's, whose group then decides
	attr, err := attrOf(dir, 0)
	if err != nil || !fs.self.impersonates {
		return nil
	}
	return &Cred{UID: cmp.Or(attr.UID, nobody), GID: attr.GID}
}

// openAs opens one name with O_PATH as c, or as the server if that is nil.
func openAs[S string | []byte](fs *FS, c *Cred, dir int, name S, mounting bool) (int, error) {
	if fs.self.is(c) {
		return openName(dir, name, mounting)
	}
	fd, kept := -1, string(name)
	err := fs.as(c, func() (err error) {
		fd, err = openName(dir, kept, mounting)
		return err
	})
	return fd, err
}

// openName is openPath, but with mounting it mounts an automount point. Only a request for a directory does that.
func openName[S string | []byte](dir int, name S, mounting bool) (int, error) {
	if mounting {
		if fd, err := openPath(dir, name, unix.O_DIRECTORY); !errors.Is(err, unix.ENOTDIR) {
			return fd, err
		}
	}
	return openPath(dir, name, 0)
}

// step opens one name with O_PATH.
func (w walker) step(dir int, name string) (int, error) {
	fd, err := openName(dir, name, w.mounting)
	if errors.Is(err, unix.EACCES) && w.fs.self.impersonates {
		fd, err = openAs(w.fs, w.fs.ownerOf(dir), dir, name, w.mounting)
		if errors.Is(err, unix.EACCES) && w.caller != nil {
			fd, err = openAs(w.fs, w.caller, dir, name, w.mounting)
		}
	}
	return fd, err
}

// walk opens the file that names lead to from dir, by way of no symbolic link.
func (w walker) walk(dir int, names []string) (int, error) {
	if len(names) == 0 {
		return w.step(dir, ".")
	}
	fd, err := w.step(dir, names[0])
	for _, name := range names[1:] {
		if err != nil {
			break
		}
		parent := fd
		fd, err = w.step(parent, name)
		unix.Close(parent)
	}
	return fd, err
}

// climb shows visit the directory fd and each one above it, until visit returns false.
// It reports whether that happened before the top was passed.
func (w walker) climb(fd int, visit func(*file) bool) (bool, error) {
	f, err := examine(unix.FcntlInt(uintptr(fd), unix.F_DUPFD_CLOEXEC, 0))
	for err == nil {
		if !visit(&f) {
			f.close()
			return true, nil
		}
		below := f
		f, err = examine(w.step(below.fd, ".."))
		below.close()
		if err == nil && f.sameSpot(&below.status) {
			f.close()
			break
		}
	}
	return false, err
}

// isMountRoot reports whether a directory is the root of a mount.
func (w walker) isMountRoot(dir *file) (bool, error) {
	if dir.knownFlags&unix.STATX_ATTR_MOUNT_ROOT != 0 {
		return dir.flags&unix.STATX_ATTR_MOUNT_ROOT != 0, nil
	}
	above, err := examine(w.step(dir.fd, ".."))
	if transient(err) {
		return false, err
	} else if err != nil {
		return false, nil
	}
	defer above.close()
	return above.mount != dir.mount || above.key == dir.key, nil
}

// climbToMount shows visit the root of the mount that the directory fd is on.
// height is how many directories it has climbed, on failure too.
func (w walker) climbToMount(fd int, visit func(root *file) error) (height int, err error) {
	found, climbErr := w.climb(fd, func(f *file) bool {
		var root bool
		if root, err = w.isMountRoot(f); root {
			err = visit(f)
		} else if err == nil {
			height++
		}
		return !root && err == nil
	})
	if !found {
		return height, outside(climbErr)
	}
	return height, err
}
