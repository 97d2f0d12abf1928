package exports

import (
	"cmp"
	"context"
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
	"time"
)

// maxFileSize is far above any real file. It stops a wrong one from being read whole.
const maxFileSize = 16 << 20

// directoryPatience is how long loading waits to hear of directories that are missing.
// A disk that hangs must not keep the other exports from changing.
const directoryPatience = 2 * time.Second

// Config is what a table needs besides its file. The zero value is ready for use.
type Config struct {
	// Resolver looks names up. The default asks the host's name services.
	Resolver Resolver
	// Logger hears of look-ups that fail.
	Logger *slog.Logger
	// Previous is the table that this one replaces, if any. Its names are looked up
	// again, by its Resolver, and keep their addresses if that fails. Its exports must keep their fsids.
	Previous *Table
	// Kerberos says that the server has it. If not, the flavors that need it are left out.
	Kerberos bool
}

// Load reads an exports(5) file, and then FILE.d/*.exports in the order of their
// names. It looks no name up, so it works while DNS is down.
//
// If any diagnostic is an [Error], the error is a [FileError], and comes with a
// table of all that the mistakes do not touch. With any other error there is none.
func Load(file string, cfg Config) (*Table, []Diagnostic, error) {
	b, written := newBuilder(cfg), make(wording)
	err := b.readFiles(file, func(name, text string) {
		b.parse(name, text)
		written.add(text)
	})
	if err != nil {
		return nil, nil, err
	}
	b.names.expire()
	if len(b.findings) == 0 && len(b.pending) == 0 {
		b.add(Position{File: file}, Warning, "nothing is exported", "add a line such as: /data 10.0.0.0/24(rw)")
	}
	t, diagnostics, err := b.finish(directoryPatience)
	t.written = written
	return t, diagnostics, err
}

// readFiles passes on the text of file, and of each of FILE.d/*.exports.
func (b *builder) readFiles(file string, use func(name, text string)) error {
	extra, err := ExtraFiles(file+".d", ".exports")
	if err != nil {
		b.lose(Position{File: file + ".d"}, fmt.Sprintf("it cannot be listed (%v)", err), "make it readable for the server's user")
	}
	for _, name := range append([]string{file}, extra...) {
		switch text, err := readFile(name); {
		case err == nil:
			use(name, text)
		case len(extra) == 0:
			return fmt.Errorf("read the exports: %w", err)
		case name == file && errors.Is(err, fs.ErrNotExist):
			b.add(Position{File: file}, Warning, "the file does not exist, so only "+file+".d is read", "create it, even if empty")
		default:
			b.lose(Position{File: name}, fmt.Sprintf("the file cannot be read (%v)", err), "mend it, or remove it")
		}
	}
	return nil
}

// ExtraFiles lists the files of a directory such as exports.d that end in suffix, in
// the order in which nfs-utils reads them. The directory need not exist.
func ExtraFiles(dir, suffix string) ([]string, error) {
	entries, err := os.ReadDir(dir)
	if err != nil && !errors.Is(err, fs.ErrNotExist) && !errors.Is(err, syscall.ENOTDIR) {
		return nil, err
	}
	var files []string
	for _, e := range entries {
		name := filepath.Join(dir, e.Name())
		if strings.HasSuffix(name, suffix) && !strings.HasPrefix(e.Name(), ".") && !isDirectory(name) {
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

// finish makes the checks that need every entry, and then the table. It waits for the
// exports' directories up to patience.
func (b *builder) finish(patience time.Duration) (*Table, []Diagnostic, error) {
	b.assignFSIDs()
	var exports []*Export
	for _, d := range b.pending {
		slices.SortStableFunc(d.entries, byKind)
		d.Clients = slices.DeleteFunc(slices.Clone(d.entries), func(c *Client) bool { return !c.served() })
		exports = append(exports, d.Export)
	}
	t := newTable(exports, b.names)
	t.lost, t.incomplete = b.lost, b.incomplete
	ctx, cancel := context.WithTimeout(context.Background(), patience)
	defer cancel()
	for _, d := range b.pending {
		if len(d.Clients) > 0 {
			b.checkDirectory(ctx, d)
			b.checkShadows(d)
		}
		b.checkOuterExports(t, d)
	}
	diagnostics := b.sorted()
	if failures := slices.DeleteFunc(slices.Clone(diagnostics), func(d Diagnostic) bool { return d.Severity != Error }); len(failures) > 0 {
		return t, diagnostics, FileError(failures)
	}
	return t, diagnostics, nil
}

// assignFSIDs leaves each fsid to the first export that has it and is served. The
// kernel's server tells such exports apart only by their clients, so that sharing
// one is a mistake if they share a client too.
func (b *builder) assignFSIDs() {
	owners := make(map[string]*pendingExport)
	for _, d := range b.pending {
		if d.FSID != "" && owners[d.FSID] == nil && d.served() {
			owners[d.FSID] = d
		}
	}
	for _, d := range b.pending {
		if d.FSID == "" {
			continue
		}
		owner := cmp.Or(owners[d.FSID], d)
		if owners[d.FSID] = owner; owner == d {
			continue
		}
		const remedy = "give each export its own fsid"
		cause := fmt.Sprintf("%s has fsid=%s, as %s has (%s)", d.Path, d.FSID, owner.Path, owner.at)
		switch d.FSID = ""; {
		case !d.served():
			owner.Contested = true
		case d.sharesClientWith(owner):
			owner.Contested, cause = true, b.add(d.at, Error, cause, remedy)
			for _, c := range d.entries {
				c.LeftOut = cmp.Or(c.LeftOut, cause)
			}
		case b.previous != nil && slices.ContainsFunc(b.previous.above(d.Path), func(e *Export) bool { return e.Path == d.Path && e.FSID == owner.FSID }):
			b.add(d.at, Error, cause+", and its mounted clients would lose it", remedy)
		default:
			b.warnOf(d.at, d.Path, remedy, "%s is known by its path in file handles, because %s has its fsid", owner.Path)
		}
	}
}

func (d *pendingExport) served() bool { return slices.ContainsFunc(d.entries, (*Client).served) }

// sharesClientWith reports whether two exports that are served have a host in common, as
// far as that shows without looking names up.
func (d *pendingExport) sharesClientWith(other *pendingExport) bool {
	return d.hasClientWithin(other) || other.hasClientWithin(d)
}

func (d *pendingExport) hasClientWithin(other *pendingExport) bool {
	networks := make(map[netip.Prefix]int)
	for i, c := range other.entries {
		if c.served() && c.kind == kindAnyone {
			return true
		}
		if c.served() {
			networks[c.network] = i
		}
	}
	return slices.ContainsFunc(d.entries, func(c *Client) bool {
		return c.served() && (other.listed[c.identity()] != nil || firstAround(networks, c.network) >= 0)
	})
}

// firstAround returns the least position of a network that holds all of p, or -1.
func firstAround(positions map[netip.Prefix]int, p netip.Prefix) int {
	first := -1
	for bits := range p.Bits() + 1 {
		if i, ok := positions[netip.PrefixFrom(p.Addr(), bits).Masked()]; ok && (first < 0 || i < first) {
			first = i
		}
	}
	return first
}

// checkOuterExports looks for a way around Kerberos, or around a restriction that cannot be honoured.
func (b *builder) checkOuterExports(t *Table, d *pendingExport) {
	believes := func(c *Client) bool { return c.BelievesClaims() }
	unsupported := slices.ContainsFunc(d.entries, func(c *Client) bool { return c.unsupported })
	if !unsupported && !slices.ContainsFunc(d.Clients, func(c *Client) bool { return !believes(c) }) {
		return
	}
	for _, e := range t.above(d.RealPath) {
		outer := b.byPath[e.RealPath]
		if _, inside := beneath(outer.RealPath, d.RealPath); inside && outer != d && len(outer.Clients) > 0 && (unsupported || slices.ContainsFunc(outer.Clients, believes)) {
			b.warnOf(d.at, d.Path, "move it out of that export if they must not",
				"the clients of %[2]s (%[3]s) still reach %[1]s, unless it is a filesystem of its own", outer.Path, outer.at.String())
		}
	}
}

// checkDirectory says nothing once ctx has ended, and leaves a goroutine to a disk that hangs.
func (b *builder) checkDirectory(ctx context.Context, d *pendingExport) {
	if ctx.Err() != nil {
		return
	}
	var (
		info fs.FileInfo
		err  error
	)
	answered := make(chan struct{})
	go func() {
		defer close(answered)
		info, err = os.Stat(d.Path)
	}()
	select {
	case <-answered:
	case <-ctx.Done():
		return
	}
	switch {
	case errors.Is(err, fs.ErrNotExist):
		const remedy = "create or mount it, or remove the entry"
		if strings.ContainsFunc(d.Path, func(r rune) bool { return r > '~' }) {
			b.add(d.at, Warning, d.Path+" does not exist", fmt.Sprintf("it is spelt %+q here, so check that its accents are encoded as on the disk, or %s", d.Path, remedy))
		} else {
			b.warnOf(d.at, d.Path, remedy, "%s does not exist")
		}
	case err != nil:
		b.warnOf(d.at, d.Path, "make the directory reachable for the server's user", "%s cannot be reached (%s)", errors.Unwrap(err).Error())
	case !info.IsDir():
		b.warnOf(d.at, d.Path, "export the directory that holds it", "%s is not a directory")
	}
}

// checkShadows finds networks that an earlier one covers: the first listed wins,
// not the longest prefix.
func (b *builder) checkShadows(d *pendingExport) {
	earlier := make(map[netip.Prefix]int) // no two that are served have the same network
	for at, c := range d.Clients {
		if !c.network.IsValid() || c.kind != kindNetwork {
			continue
		}
		if i := firstAround(earlier, c.network); i >= 0 {
			b.warnOf(c.Position, c.Name, "list the smaller network first", "%s never matches, because %s comes first and covers it", d.Clients[i].Name)
		}
		earlier[c.network] = at
	}
}
