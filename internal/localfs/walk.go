package localfs

import "golang.org/x/sys/unix"

// walk opens the file that names lead to from dir, by way of no symbolic link.
func walk(dir int, names []string) (int, error) {
	if len(names) == 0 {
		return openPath(dir, ".")
	}
	fd, err := openPath(dir, names[0])
	for _, name := range names[1:] {
		if err != nil {
			break
		}
		parent := fd
		fd, err = openPath(parent, name)
		unix.Close(parent)
	}
	return fd, err
}

// climb shows visit the directory fd and each one above it, until visit returns false.
// It reports whether that happened before the top was passed.
func climb(fd int, visit func(*file) bool) (bool, error) {
	f, err := examine(unix.FcntlInt(uintptr(fd), unix.F_DUPFD_CLOEXEC, 0))
	for err == nil {
		if !visit(&f) {
			f.close()
			return true, nil
		}
		below := f
		f, err = examine(openPath(below.fd, ".."))
		below.close()
		if err == nil && f.sameSpot(&below.status) {
			f.close()
			break
		}
	}
	return false, err
}

// isMountRoot reports whether a directory is the root of a mount.
func isMountRoot(dir *file) (bool, error) {
	if dir.knownFlags&unix.STATX_ATTR_MOUNT_ROOT != 0 {
		return dir.flags&unix.STATX_ATTR_MOUNT_ROOT != 0, nil
	}
	above, err := examine(openPath(dir.fd, ".."))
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
func climbToMount(fd int, visit func(root *file) error) (height int, err error) {
	found, climbErr := climb(fd, func(f *file) bool {
		var root bool
		if root, err = isMountRoot(f); root {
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
