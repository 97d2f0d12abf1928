package export

import (
	"cmp"
	"crypto/sha256"
	"encoding/binary"
	"path"
	"slices"
	"strings"
	"time"

	"github.com/nfsrdma/nfsrdma/internal/export/exports"
	"github.com/nfsrdma/nfsrdma/internal/storage/localfs"
)

// NFSv4 has no MOUNT. A client starts at a root, and looks up the path of its export name
// by name. The directories on that way are not served, so it sees stand-ins for them: the
// pseudo filesystem (RFC 5661, 7.3). They hold only the names that lead to its own exports.

// rootFSID marks the export that is the root, with all paths relative to it.
const rootFSID = "0"

// A Node is an export's directory, or one on the way to it. It never changes.
type Node struct {
	Name string
	// ID comes from the path alone, so it outlasts restarts and reloads.
	ID NodeID
	// Loaded is when the exports were.
	Loaded time.Time

	path     string
	parent   *Node
	children []*Node // by name
	export   *exports.Export
}

// A NodeID names a node, in handles and as its file id.
type NodeID uint64

// A namespace is the tree of a table's nodes.
type namespace struct {
	root     *Node
	byID     map[NodeID]*Node
	byExport map[localfs.ExportID]*Node
	// innerNames are those of the nodes that lie within an export.
	innerNames map[string]bool
}

func nodeID(path string) NodeID {
	sum := sha256.Sum256([]byte("pseudo\x00" + path))
	return NodeID(binary.BigEndian.Uint64(sum[:]))
}

// newNamespace also lists an export under the symbolic links that the administrator wrote.
func newNamespace(table *exports.Table) *namespace {
	ns := &namespace{byID: make(map[NodeID]*Node), byExport: make(map[localfs.ExportID]*Node), innerNames: make(map[string]bool)}
	loaded := time.Now()
	ns.root = ns.node("/", loaded)
	for _, e := range table.Exports() {
		spelt, resolved := ns.node(e.Path, loaded), ns.node(e.RealPath, loaded)
		spelt.export, resolved.export, ns.byExport[directory(e).ID()] = cmp.Or(spelt.export, e), e, resolved
		if e.FSID == rootFSID {
			ns.root = resolved
		}
	}
	for _, n := range ns.byID {
		slices.SortFunc(n.children, func(a, b *Node) int { return strings.Compare(a.Name, b.Name) })
		for above := n.parent; above != nil; above = above.parent {
			if above.export != nil {
				ns.innerNames[n.Name] = true
			}
		}
	}
	return ns
}

// node returns the node at a clean, absolute path, which it adds if need be.
func (ns *namespace) node(at string, loaded time.Time) *Node {
	id := nodeID(at)
	if ns.byID[id] == nil {
		n := &Node{Name: path.Base(at), ID: id, Loaded: loaded, path: at}
		if ns.byID[id] = n; at != "/" {
			n.parent = ns.node(path.Dir(at), loaded)
			n.parent.children = append(n.parent.children, n)
		}
	}
	return ns.byID[id]
}

// reaches reports whether n is the root, or beneath it.
func (ns *namespace) reaches(n *Node) bool {
	for n != nil && n != ns.root {
		n = n.parent
	}
	return n != nil
}

func (n *Node) child(name []byte) *Node {
	if i, ok := slices.BinarySearchFunc(n.children, string(name), func(c *Node, name string) int { return strings.Compare(c.Name, name) }); ok {
		return n.children[i]
	}
	return nil
}

// The handle of a node is a byte that no file's handle starts with, three zeros and its id.
const (
	nodeHandlePrefix = "\x80\x00\x00\x00"
	nodeHandleSize   = len(nodeHandlePrefix) + 8
)

// AppendHandle appends the node's handle.
func (n *Node) AppendHandle(dst []byte) []byte {
	return binary.BigEndian.AppendUint64(append(dst, nodeHandlePrefix...), uint64(n.ID))
}

// IsNodeHandle reports whether a handle is of the pseudo filesystem.
func IsNodeHandle(handle []byte) bool {
	return len(handle) == nodeHandleSize && string(handle[:len(nodeHandlePrefix)]) == nodeHandlePrefix
}

// NFS4Paths returns the path by which NFSv4 clients mount each export. It lacks those that
// lie outside the export with fsid=0.
func NFS4Paths(table *exports.Table) map[*exports.Export]string {
	ns, paths := newNamespace(table), make(map[*exports.Export]string)
	for _, e := range table.Exports() {
		for _, at := range []string{e.RealPath, e.Path} {
			if ns.reaches(ns.byID[nodeID(at)]) {
				paths[e] = path.Join("/", strings.TrimPrefix(at, ns.root.path))
			}
		}
	}
	return paths
}
