package localfs

import (
	"bytes"
	"cmp"
	"errors"
	"strings"

	"golang.org/x/sys/unix"
)

// Only the extended attributes of the user namespace are served, and their keys come
// and go without its prefix. The kernel judges each call, and makes no exception for the owner.

const (
	userXattrs  = "user."
	maxXattrKey = maxName - len(userXattrs)
)

// XattrMode says what SetXattr expects of a key. The values are those of
// setxattr_option4 in RFC 8276.
type XattrMode uint32

// The modes of SetXattr.
const (
	XattrEither  XattrMode = iota
	XattrCreate            // EEXIST if the key is there
	XattrReplace           // ENODATA if it is not
)

var xattrFlags = [...]int{XattrEither: 0, XattrCreate: unix.XATTR_CREATE, XattrReplace: unix.XATTR_REPLACE}

func xattrName(key []byte) (string, error) {
	switch {
	case len(key) > maxXattrKey:
		return "", unix.ENAMETOOLONG
	case len(key) == 0, bytes.IndexByte(key, 0) >= 0:
		return "", unix.EINVAL
	}
	return userXattrs + string(key), nil
}

// xattrError gives the kernel's two errors for an excessive size one name.
func xattrError(err error) error {
	if errors.Is(err, unix.ERANGE) {
		return unix.E2BIG
	}
	return err
}

// HasXattrs reports whether the file's filesystem has user attributes. If the
// server may not look, it says yes, and leaves the refusal to each call.
func (f File) HasXattrs() bool {
	_, err := unix.Getxattr(procPath(f.vol.top.fd), userXattrs+"probe", nil)
	return !errors.Is(err, unix.EOPNOTSUPP)
}

// GetXattr returns the value of a key, or ENODATA.
func (f File) GetXattr(c *Call, key []byte) ([]byte, error) {
	name, err := xattrName(key)
	if _, err = f.failed(err); err != nil {
		return nil, err
	}
	if f.covered() {
		return nil, unix.ENODATA
	}
	return f.readXattr(c, func(buf []byte) (int, error) { return unix.Getxattr(procPath(f.fd), name, buf) })
}

// ListXattrs returns the keys, in the filesystem's order. The caller must be
// allowed to read the file, as with the kernel's server.
func (f File) ListXattrs(c *Call) ([]string, error) {
	attr, err := f.stat()
	if err != nil || f.covered() {
		return nil, err
	}
	if err := f.require(c, &attr, unix.R_OK); err != nil {
		return nil, err
	}
	names, err := f.readXattr(c, func(buf []byte) (int, error) { return unix.Listxattr(procPath(f.fd), buf) })
	var keys []string
	for name := range strings.SplitSeq(string(names), "\x00") {
		if key, ok := strings.CutPrefix(name, userXattrs); ok {
			keys = append(keys, key)
		}
	}
	return keys, err
}

// readXattr runs read as c, with a small buffer and then, if need be, with the largest that the kernel fills.
func (n *node) readXattr(c *Call, read func(buf []byte) (int, error)) ([]byte, error) {
	buf, size := make([]byte, 512), 0
	err := n.vol.fs.as(&c.Cred, func() (err error) {
		if size, err = read(buf); errors.Is(err, unix.ERANGE) {
			buf = make([]byte, maxXattrSize)
			size, err = read(buf)
		}
		return err
	})
	if err != nil {
		return nil, xattrError(err)
	}
	return buf[:size], nil
}

// SetXattr gives a key a value, stably.
func (f File) SetXattr(c *Call, key, value []byte, how XattrMode) (WCC, error) {
	name, err := xattrName(key)
	if how > XattrReplace {
		err = cmp.Or(err, error(unix.EINVAL))
	}
	if err != nil {
		return WCC{}, err
	}
	return f.changeXattr(c, func() error { return unix.Setxattr(procPath(f.fd), name, value, xattrFlags[how]) })
}

// RemoveXattr removes a key, stably. If there is none the error is ENODATA.
func (f File) RemoveXattr(c *Call, key []byte) (WCC, error) {
	name, err := xattrName(key)
	if err != nil {
		return WCC{}, err
	}
	return f.changeXattr(c, func() error { return unix.Removexattr(procPath(f.fd), name) })
}

func (n *node) changeXattr(c *Call, change func() error) (WCC, error) {
	since := n.inode.flusher.mark()
	wcc, err := n.alter(c, func(*Attr) error { return n.vol.fs.as(&c.Cred, change) })
	if err != nil {
		return wcc, xattrError(err)
	}
	return wcc, n.flush(c, since)
}
