package exports

import (
	"errors"
	"os"
	"path"
	"slices"
	"strings"

	"golang.org/x/sys/unix"
)

// maxLinks is how many symbolic links one path may pass, as in Linux.
const maxLinks = 40

// A LinkReader is like [os.Readlink]: it fails with EINVAL for what is not a link.
type LinkReader func(name string) (target string, err error)

// ReadLink is the [LinkReader] for a client's path. It refuses the links in /proc,
// which would tell which processes run and what they have open.
func ReadLink(name string) (string, error) {
	target, err := os.Readlink(name)
	if err != nil {
		return "", err
	}
	var fs unix.Statfs_t
	if err := unix.Statfs(path.Dir(name), &fs); err != nil || fs.Type == unix.PROC_SUPER_MAGIC {
		return "", unix.EACCES
	}
	return target, nil
}

// Resolve follows the symbolic links in a path that a client wants to mount. It never
// fails: from a name that cannot be read, the rest stays as it is spelt. It reads
// nothing on the way to an export, so a hung filesystem elsewhere is not touched.
//
// A client that could step into a name and out again by ".." would learn whether that
// name exists. So ".." in its path only cancels the name before it, and a link that it
// may have made with such a step is not followed here, but within its export.
func (t *Table) Resolve(name string, read LinkReader) string {
	if !path.IsAbs(name) {
		return name
	}
	dir, rest := "/", path.Clean(name)
	if places := t.Covering(name); len(places) > 0 {
		dir, rest = places[0].Export.RealPath, places[0].Rest
	}
	for links := 0; rest != ""; {
		var step string
		step, rest, _ = strings.Cut(rest, "/")
		next := path.Join(dir, step)
		if step == "" || step == "." || step == ".." || t.onTheWay[next] {
			dir = next
			continue
		}
		switch target, err := read(next); {
		case errors.Is(err, unix.EINVAL):
			dir = next
		case err != nil, links == maxLinks, stepsBack(target) && len(t.Covering(next)) > 0:
			return path.Join(next, rest)
		default:
			if links, rest = links+1, target+"/"+rest; path.IsAbs(target) {
				dir = "/"
			}
		}
	}
	return dir
}

// stepsBack reports whether target has ".." after a name.
func stepsBack(target string) bool {
	steps := strings.Split(target, "/")
	first := slices.IndexFunc(steps, func(s string) bool { return s != "" && s != "." && s != ".." })
	return first >= 0 && slices.Contains(steps[first:], "..")
}
