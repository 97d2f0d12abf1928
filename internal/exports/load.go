package exports

import (
	"cmp"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"log/slog"
	"net/netip"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
)

// maxFileSize is far above any real file. It stops a wrong one from being read whole.
const maxFileSize = 16 << 20

// Config is what a table needs besides its file. The zero value is ready for use.
type Config struct {
	// Resolver looks names up. The default asks the host's name services.
	Resolver Resolver
	// Logger hears of look-ups that fail.
	Logger *slog.Logger
	// Previous is the table that this one replaces, if any. Its names are looked up
	// again, and keep their addresses if that fails.
	Previous *Table
}

// Load reads an exports(5) file, and then FILE.d/*.exports in the order of their
// names. It looks no name up, so it works while DNS is down.
//
// The diagnostics are returned even with an error. If any is an [Error], there is
// no table, and the error is a [FileError].
func Load(file string, cfg Config) (*Table, []Diagnostic, error) {
	extra, err := extraFiles(file + ".d")
	if err != nil {
		return nil, nil, err
	}
	b := newBuilder(cfg)
	for _, name := range append([]string{file}, extra...) {
		text, err := readFile(name)
		if name == file && len(extra) > 0 && errors.Is(err, fs.ErrNotExist) {
			b.add(Position{File: file}, Warning, "the file does not exist, so only "+file+".d is read", "create it, even if empty")
			continue
		}
		if err != nil {
			return nil, nil, fmt.Errorf("read the exports: %w", err)
		}
		b.parse(name, text)
	}
	if cfg.Previous != nil && cfg.Previous.names != nil {
		b.names.inherit(cfg.Previous.names)
	}
	return b.finish(file)
}

func extraFiles(dir string) ([]string, error) {
	entries, err := os.ReadDir(dir)
	if err != nil && !errors.Is(err, fs.ErrNotExist) && !errors.Is(err, syscall.ENOTDIR) {
		return nil, fmt.Errorf("read the exports: %w", err)
	}
	var files []string
	for _, e := range entries {
		name := filepath.Join(dir, e.Name())
		if strings.HasSuffix(name, ".exports") && !strings.HasPrefix(e.Name(), ".") && !isDirectory(name) {
			files = append(files, name)
		}
	}
	slices.SortStableFunc(files, compareVersions)
	return files, nil
}

// compareVersions puts 9-a before 10-a, as exportfs does.
func compareVersions(a, b string) int {
	const digits = "0123456789"
	for a != "" && b != "" {
		m, n := len(a)-len(strings.TrimLeft(a, digits)), len(b)-len(strings.TrimLeft(b, digits))
		if m == 0 || n == 0 || a[0] == '0' || b[0] == '0' {
			m, n = 1, 1
		}
		if c := cmp.Or(cmp.Compare(m, n), cmp.Compare(a[:m], b[:n])); c != 0 {
			return c
		}
		a, b = a[m:], b[n:]
	}
	return cmp.Compare(a, b)
}

func readFile(name string) (string, error) {
	f, err := os.Open(name)
	if err != nil {
		return "", err
	}
	defer f.Close()
	text, err := io.ReadAll(io.LimitReader(f, maxFileSize+1))
	if len(text) > maxFileSize {
		return "", fmt.Errorf("%s is over %d MiB, which is too large for an exports file", name, maxFileSize>>20)
	}
	return string(text), err
}

func isDirectory(name string) bool {
	info, err := os.Stat(name)
	return err == nil && info.IsDir()
}

// finish makes the checks that need every entry, and then the table.
func (b *builder) finish(file string) (*Table, []Diagnostic, error) {
	t := &Table{names: b.names}
	byFSID := make(map[string]*draft)
	for _, d := range b.drafts {
		if d.withheld {
			b.checkWithheld(d)
			continue
		}
		if len(d.Clients) == 0 { // each was an error
			continue
		}
		if other := byFSID[d.FSID]; other != nil && d.FSID != "" {
			b.add(d.at, Error, fmt.Sprintf("%s has fsid=%s, as %s has (%s)", d.Path, d.FSID, other.Path, other.at), "give each export its own fsid")
		}
		byFSID[d.FSID] = d
		slices.SortStableFunc(d.Clients, func(a, b *Client) int { return cmp.Compare(a.kind, b.kind) })
		b.checkDirectory(d)
		b.checkShadows(d)
		t.exports = append(t.exports, d.Export)
	}
	if len(b.diagnostics) == 0 && len(t.exports) == 0 {
		b.add(Position{File: file}, Warning, "nothing is exported", "add a line such as: /data 10.0.0.0/24(rw)")
	}
	diagnostics := b.sorted()
	failures := slices.DeleteFunc(slices.Clone(diagnostics), func(d Diagnostic) bool { return d.Severity != Error })
	if len(failures) > 0 {
		return nil, diagnostics, FileError(failures)
	}
	return t, diagnostics, nil
}

// checkWithheld looks for a way into an export that was left out. With crossmnt
// above it, leaving it out would open what its entry was there to guard.
func (b *builder) checkWithheld(d *draft) {
	for _, parent := range b.drafts {
		if _, inside := beneath(parent.RealPath, d.RealPath); !inside || parent.withheld {
			continue
		}
		if parent.CrossMount {
			b.add(d.at, Error, fmt.Sprintf("%s is left out, but crossmnt on %s (%s) would serve it without its restriction", d.Path, parent.Path, parent.at),
				"remove crossmnt, and export the other filesystems one by one")
		} else {
			b.add(d.at, Warning, fmt.Sprintf("the clients of %s (%s) still reach %s, unless it is a filesystem of its own", parent.Path, parent.at, d.Path),
				"move it out of that export if they must not")
		}
	}
}

func (b *builder) checkDirectory(d *draft) {
	info, err := os.Stat(d.Path)
	switch {
	case errors.Is(err, fs.ErrNotExist):
		remedy := "create or mount it, or remove the entry"
		if strings.ContainsFunc(d.Path, func(r rune) bool { return r > '~' }) {
			remedy = fmt.Sprintf("it is spelt %+q here, so check that its accents are encoded as on the disk, or %s", d.Path, remedy)
		}
		b.add(d.at, Warning, d.Path+" does not exist", remedy)
	case err != nil:
		b.add(d.at, Warning, err.Error(), "make the directory reachable for the server's user")
	case !info.IsDir():
		b.add(d.at, Warning, d.Path+" is not a directory", "export the directory that holds it")
	}
}

// checkShadows finds networks that an earlier one covers: the first listed wins,
// not the longest prefix.
func (b *builder) checkShadows(d *draft) {
	var earlier []*Client
	for _, c := range d.Clients {
		if c.kind != kindNetwork {
			continue
		}
		inner := netip.Prefix(c.rule.(networkRule))
		i := slices.IndexFunc(earlier, func(e *Client) bool {
			outer := netip.Prefix(e.rule.(networkRule))
			return outer.Bits() <= inner.Bits() && outer.Contains(inner.Addr())
		})
		if i >= 0 {
			b.add(c.Position, Warning, fmt.Sprintf("%s never matches, because %s comes first and covers it", c.Name, earlier[i].Name), "list the smaller network first")
		}
		earlier = append(earlier, c)
	}
}
