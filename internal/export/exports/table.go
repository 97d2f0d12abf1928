// Package exports decides who may do what: it reads exports(5) and matches a
// caller's address against it.
//
// A [Table] comes from [Load] or [ForDirectory] and never changes; a reload makes
// a new one. Everything reached from it is read-only and safe for concurrent
// use. Matching allocates nothing and takes no lock once the names that it needs
// are cached.
//
// An entry with a mistake is left out, but keeps its place in the order of
// matching: its hosts must not fall through to an entry that gives them more.
//
// Matching has four outcomes besides success, and callers must keep them apart.
// [ErrRefused] is final. [ErrLookup] means that a name service is failing, so the
// client should be asked to wait: a refusal would fail its running jobs.
// [ErrLeftOut] calls for the same. [ErrWouldBlock] comes only from the variants that
// do not wait.
package exports

import (
	"cmp"
	"iter"
	"net/netip"
	"os"
	"path"
	"slices"
	"strings"
)

// A Table is a set of exports.
type Table struct {
	exports []*Export
	names   *names // nil under ForDirectory

	lost       []Omission // text that could not be read at all
	incomplete bool
	written    wording // nil unless it comes from [Load]

	// clients has each client of any export once, and listedBy the positions of its exports.
	clients  *index
	listedBy [][]int
	// byPath has the positions of the exports by Path and by RealPath.
	byPath map[string][]int
	// onTheWay has each RealPath, and every directory above one.
	onTheWay map[string]bool
}

// newTable indexes exports, whose entries are final.
func newTable(exports []*Export, n *names) *Table {
	t := &Table{exports: exports, names: n, byPath: make(map[string][]int), onTheWay: make(map[string]bool)}
	var clients []*Client
	listedBy, byName := make(map[*Client][]int), make(map[string]*Client)
	for i, e := range exports {
		e.index = newIndex(e.entries, n)
		t.byPath[e.Path] = append(t.byPath[e.Path], i)
		t.byPath[e.RealPath] = append(t.byPath[e.RealPath], i)
		for dir := range upwards(e.RealPath) {
			t.onTheWay[dir] = true
		}
		for _, c := range e.entries {
			if c.served() { // then its rule follows from its name
				c = cmp.Or(byName[c.Name], c)
				byName[c.Name] = c
			}
			if listedBy[c] == nil {
				clients = append(clients, c)
			}
			listedBy[c] = append(listedBy[c], i)
		}
	}
	slices.SortStableFunc(clients, byKind)
	for _, c := range clients {
		t.listedBy = append(t.listedBy, listedBy[c])
	}
	t.clients = newIndex(clients, n)
	return t
}

func byKind(a, b *Client) int { return cmp.Compare(a.kind, b.kind) }

// upwards yields a clean path, and each directory above it.
func upwards(name string) iter.Seq[string] {
	return func(yield func(string) bool) {
		for dir := name; yield(dir) && dir != "/" && path.IsAbs(dir); {
			dir = dir[:max(1, strings.LastIndexByte(dir, '/'))]
		}
	}
}

// above lists the exports that contain a clean path by either of their names, in their order.
func (t *Table) above(name string) []*Export {
	var positions []int
	for dir := range upwards(name) {
		positions = append(positions, t.byPath[dir]...)
	}
	slices.Sort(positions)
	var exports []*Export
	for _, i := range slices.Compact(positions) {
		exports = append(exports, t.exports[i])
	}
	return exports
}

// An Export is a directory and the clients that may use it.
type Export struct {
	// Path is absolute and clean, and is how the administrator spelt it. The
	// directory may be missing, as when its filesystem is not mounted yet.
	Path string
	// RealPath is Path with the symbolic links that existed at loading resolved.
	RealPath string
	// FSID is the value of fsid=, which is unique in the table: a decimal number,
	// or a UUID as 32 lower-case hex digits. It is empty if there is none.
	FSID string
	// Contested says that an export that is left out has the same fsid.
	Contested bool
	// Mountpoint, unless it is empty, must be a mount point for the export to be
	// served. The table does not check that.
	Mountpoint string
	// CrossMount and NoHide say that at least one client has that option.
	CrossMount, NoHide bool
	// Local is left to the caller to enforce, like [Options.Secure].
	Local LocalTrust
	// Clients are the entries that are served, in the order in which they are tried.
	Clients []*Client

	entries []*Client
	index   *index // of entries
}

// Entries is like Clients, but includes the entries that are left out.
func (e *Export) Entries() []*Client { return e.entries }

// A Client is one entry of an export: some hosts, and their rights.
type Client struct {
	// Name is the host, network, pattern or netgroup, as it was written.
	Name string
	// Position is where it was written. It is zero under [ForDirectory].
	Position Position
	Options
	// LeftOut is why the entry is not served, or empty if it is.
	LeftOut string

	kind    kind
	rule    rule
	network netip.Prefix // valid if it is an address, or a network with a length
	lookup  nameLookup   // nil unless it is a host name or a netgroup
	// For the index: bounds, if valid, holds all that rule admits. A host name has its
	// spelling in lower case, and its look-up.
	bounds netip.Prefix
	host   string
	addrs  *cachedLookup[[]netip.Addr]
	// Of an entry that is left out, unknownRights says that Options may allow more
	// than was meant, and unsupported that it has no mistake.
	unknownRights, unsupported bool
}

func (c *Client) served() bool { return c.LeftOut == "" }

// Is reports whether c and other stand for the same entry. Matching may return a copy.
func (c *Client) Is(other *Client) bool {
	return c != nil && c.Name == other.Name && c.Position == other.Position
}

// Exports lists the exports that are served, in the order in which they first appear.
func (t *Table) Exports() []*Export {
	return slices.DeleteFunc(slices.Clone(t.exports), func(e *Export) bool { return len(e.Clients) == 0 })
}

// All is like Exports, but includes those whose every entry is left out.
func (t *Table) All() []*Export { return t.exports }

// Incomplete reports whether a mistake may have hidden the path or the fsid of an
// export. A handle of an unknown export is then not known to be stale.
func (t *Table) Incomplete() bool { return t.incomplete }

// An Omission is an entry that is left out, or text that could not be read at all.
// Path and Hosts are empty for the latter.
type Omission struct {
	Path, Hosts string
	Position    Position
	Reason      string
}

// LeftOut lists what the files have and the table does not serve.
func (t *Table) LeftOut() []Omission {
	list := slices.Clone(t.lost)
	for _, e := range t.exports {
		for _, c := range e.entries {
			if !c.served() {
				list = append(list, Omission{e.Path, c.Name, c.Position, c.LeftOut})
			}
		}
	}
	return list
}

// A Place is a path, seen from an export that contains it.
type Place struct {
	Export *Export
	// Rest is the path relative to the export, or "." for its root. It has no
	// ".." in it, but may lead through symbolic links.
	Rest string
}

// Covering lists the exports that contain an absolute path, deepest first, for
// [Choose]. Only the spelling of the path is considered.
func (t *Table) Covering(name string) []Place {
	var places []Place
	name = path.Clean(name)
	for _, e := range t.above(name) {
		rest, ok := beneath(e.Path, name)
		if !ok {
			rest, ok = beneath(e.RealPath, name)
		}
		if ok {
			places = append(places, Place{e, rest})
		}
	}
	depth := func(p Place) int {
		if p.Rest == "." {
			return 0
		}
		return len(p.Rest)
	}
	slices.SortStableFunc(places, func(a, b Place) int { return cmp.Compare(depth(a), depth(b)) })
	return places
}

func beneath(root, name string) (rest string, ok bool) {
	if name == root {
		return ".", true
	}
	return strings.CutPrefix(name, strings.TrimSuffix(root, "/")+"/")
}

// ClientNames lists the clients as MOUNT's EXPORT procedure reports them.
func (e *Export) ClientNames() []string {
	names := make([]string, len(e.Clients))
	for i, c := range e.Clients {
		names[i] = c.Name
	}
	return names
}

func newExport(name string) *Export {
	return &Export{Path: name, RealPath: new(Table).Resolve(name, os.Readlink)}
}
