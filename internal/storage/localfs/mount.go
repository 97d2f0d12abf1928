package localfs

import (
	"path/filepath"
	"strings"

	"golang.org/x/sys/unix"
)

// maxLinks is how many symbolic links one path may pass, as in Linux.
const maxLinks = 40

// Mount resolves path, which is relative to the export's root ("" for the root), to a
// directory. Symbolic links are followed while they stay beneath the root; leaving it gives EACCES.
// The result may belong to another export if c.Nested allowed it.
func (fs *FS) Mount(c *Call, id ExportID, path string) (Handle, error) {
	e, err := fs.export(id)
	if err != nil {
		return Handle{}, err
	}
	root, err := e.rootObject()
	if err != nil {
		return Handle{}, err
	}
	trail := []Handle{root.Handle}
	for links := 0; path != ""; {
		var name string
		name, path, _ = strings.Cut(path, "/")
		if name == "" || name == "." {
			continue
		}
		if name == ".." {
			if trail = trail[:len(trail)-1]; len(trail) == 0 {
				return Handle{}, unix.EACCES
			}
			continue
		}
		o, err := fs.lookup(c, &trail[len(trail)-1], name)
		switch {
		case err != nil:
			return Handle{}, err
		case o.Handle.Covered():
			return Handle{}, unix.EACCES
		case o.Attr.Type == Directory:
			trail = append(trail, o.Handle)
			continue
		case o.Attr.Type != Symlink:
			return Handle{}, unix.ENOTDIR
		}
		if links++; links > maxLinks {
			return Handle{}, unix.ELOOP
		}
		target, absolute, err := e.follow(c, &o.Handle)
		if err != nil {
			return Handle{}, err
		}
		if path = target + "/" + path; absolute {
			trail = trail[:1]
		}
	}
	return trail[len(trail)-1], nil
}

func (fs *FS) lookup(c *Call, h *Handle, name string) (Object, error) {
	dir, err := fs.Open(c, h)
	if err != nil {
		return Object{}, err
	}
	defer dir.Close()
	o, _, err := dir.Lookup(c, []byte(name))
	return o, err
}

// follow returns a link's target. An absolute one is made relative to the export's root.
func (e *export) follow(c *Call, link *Handle) (target string, absolute bool, err error) {
	f, err := e.fs.Open(c, link)
	if err != nil {
		return "", false, err
	}
	defer f.Close()
	buf := make([]byte, unix.PathMax)
	size, _, err := f.Readlink(buf)
	if target = string(buf[:size]); err != nil || !filepath.IsAbs(target) {
		return target, false, err
	}
	e.mu.Lock()
	defer e.mu.Unlock()
	for _, root := range []string{filepath.Clean(e.Path), e.realPath} {
		if rest, ok := beneath(root, target+"/."); ok {
			return rest, true, nil
		}
	}
	return "", true, unix.EACCES
}
