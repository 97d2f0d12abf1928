package localfs

import (
	"cmp"

	"golang.org/x/sys/unix"
)

// StatFS returns the usage of the file's filesystem.
func (f File) StatFS() (Usage, Attr, error) {
	fd := f.fd // not the volume's, since a project quota makes a directory look like a small disk
	if f.covered() {
		fd = f.vol.top.fd
	}
	var s unix.Statfs_t
	attr, err := f.failed(unix.Fstatfs(fd, &s))
	unit := uint64(cmp.Or(s.Frsize, s.Bsize))
	return Usage{
		TotalBytes: s.Blocks * unit, FreeBytes: s.Bfree * unit, AvailBytes: s.Bavail * unit,
		TotalFiles: s.Files, FreeFiles: s.Ffree, AvailFiles: s.Ffree,
	}, attr, err
}

// PathConf returns the limits of the file's filesystem, for FSINFO and PATHCONF.
func (f File) PathConf() (Limits, Attr, error) {
	attr, err := f.stat()
	return f.vol.limits, attr, err
}
