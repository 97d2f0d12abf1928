package export

import (
	"encoding/binary"
	"errors"
	"path"
	"strings"
	"syscall"

	"github.com/nfsrdma/nfsrdma/internal/export/exports"
	"github.com/nfsrdma/nfsrdma/internal/storage/localfs"
	"github.com/nfsrdma/nfsrdma/oncrpc"
)

// A Place is where a step through the namespace of NFSv4 has led: to a Node of the
// pseudo filesystem or, if that is nil, to a file.
type Place struct {
	Node   *Node
	Handle localfs.Handle
	// Attr is the file's, if the step has read that and has stayed within its export.
	Attr localfs.Attr
}

// admits reports whether e is served to the caller's address. An entry with a mistake is
// not, so the client falls back to MOUNT, which can refuse it. NFSv4 could only make it wait.
func admits(e *exports.Export, call *oncrpc.Call) (bool, error) {
	if e == nil {
		return false, nil
	}
	_, err := e.Match(call.Context(), call.Peer.Addr())
	if errors.Is(err, exports.ErrLookup) {
		return false, err
	}
	return err == nil, nil
}

// leadsSomewhere reports whether the caller has an export at n or beneath it. The error
// says that this cannot be told yet.
func (n *Node) leadsSomewhere(call *oncrpc.Call) (bool, error) {
	ok, undecided := admits(n.export, call)
	for i := 0; !ok && i < len(n.children); i++ {
		var err error
		if ok, err = n.children[i].leadsSomewhere(call); err != nil {
			undecided = err
		}
	}
	if ok {
		return true, nil
	}
	return false, undecided
}

// enter returns what the caller finds at n: an export's root, the node, or nothing.
func (p *Policy) enter(call *oncrpc.Call, n *Node) (Place, error) {
	if n == nil {
		return Place{}, syscall.ENOENT
	}
	switch ok, err := admits(n.export, call); {
	case err != nil:
		return Place{}, err
	case ok:
		return p.within(call, n.export, "")
	}
	switch ok, err := n.leadsSomewhere(call); {
	case err != nil:
		return Place{}, err
	case !ok:
		return Place{}, syscall.ENOENT
	}
	return Place{Node: n}, nil
}

// within returns the directory at a path from an export's root, as MOUNT would.
func (p *Policy) within(call *oncrpc.Call, e *exports.Export, rest string) (place Place, err error) {
	a := &Access{policy: p, rpc: call, view: p.current.Load(), export: e}
	if err = a.match(true); err == nil {
		place.Handle, err = p.fs.Mount(&a.Call, directory(e).ID(), rest)
	}
	switch {
	case errors.Is(err, syscall.EAGAIN):
		a.Log("mount refused", ErrNotReady)
		err = syscall.ENOENT
	case errors.Is(err, ErrNotBelieved):
		a.Log("mount refused", err)
	default:
		return place, err
	}
	p.refusedMounts.Add(1)
	return place, err
}

// Root returns where the caller's paths start.
func (p *Policy) Root(call *oncrpc.Call) (Place, error) {
	p.CatchUp(call.Context())
	return p.enter(call, p.RootNode())
}

// RootNode returns the node of that place, whoever asks.
func (p *Policy) RootNode() *Node { return p.current.Load().namespace.root }

// NodeOf returns the node of a handle for which [IsNodeHandle] holds, whoever asks, or nil.
func (p *Policy) NodeOf(handle []byte) *Node {
	ns := p.current.Load().namespace
	if n := ns.byID[NodeID(binary.BigEndian.Uint64(handle[len(nodeHandlePrefix):]))]; ns.reaches(n) {
		return n
	}
	return nil
}

// Check fails with ESTALE unless the caller may know of n, which may be nil.
func (n *Node) Check(call *oncrpc.Call) error {
	if n == nil {
		return syscall.ESTALE
	}
	ok, err := n.leadsSomewhere(call)
	if err == nil && !ok {
		return syscall.ESTALE
	}
	return err
}

// Descend looks a name up in the pseudo filesystem.
func (p *Policy) Descend(call *oncrpc.Call, dir *Node, name []byte) (Place, error) {
	p.CatchUp(call.Context())
	return p.enter(call, p.current.Load().namespace.byID[dir.ID].Peek(name))
}

// List returns what the caller sees in a directory of the pseudo filesystem.
func (n *Node) List(call *oncrpc.Call) (visible []*Node, err error) {
	for _, child := range n.children {
		if ok, err := child.leadsSomewhere(call); err != nil {
			return nil, err
		} else if ok {
			visible = append(visible, child)
		}
	}
	return visible, nil
}

// Ascend returns the directory above n. That is a real one if it lies in one of the caller's exports.
func (p *Policy) Ascend(call *oncrpc.Call, n *Node) (Place, error) {
	ns := p.current.Load().namespace
	if n.ID == ns.root.ID || n.parent == nil {
		return Place{}, syscall.ENOENT
	}
	for above := n.parent; above != nil; above = above.parent {
		if ok, err := admits(above.export, call); err != nil {
			return Place{}, err
		} else if ok {
			place, err := p.within(call, above.export, strings.TrimPrefix(n.parent.path, above.path))
			if !errors.Is(err, syscall.EACCES) { // the way passes a filesystem that is not served
				return place, err
			}
		}
		if above.ID == ns.root.ID {
			break
		}
	}
	return Place{Node: n.parent}, nil
}

// Peek returns the node that a name in n would lead to, whoever asks. n may be nil, and so may the result.
func (n *Node) Peek(name []byte) *Node {
	if n == nil {
		return nil
	}
	return n.child(name)
}

// Volume returns what entering n may hang on, or zero. n may be nil.
func (n *Node) Volume() oncrpc.Volume {
	if n == nil || n.export == nil {
		return 0
	}
	return oncrpc.Volume(directory(n.export).ID())
}

// MayCross reports whether a name in a real directory could lead out of its export.
func (a *Access) MayCross(name []byte) bool { return a.view.namespace.innerNames[string(name)] }

// Descend looks a name up in a real directory. It enters any inner export that admits
// the caller, so that a path has the same rules as when MOUNT is asked for it.
func (a *Access) Descend(dir localfs.File, name []byte) (Place, error) {
	found, _, err := dir.Lookup(&a.Call, name)
	if err = a.Outcome(err); err != nil || found.Attr.Type != localfs.Directory || !a.MayCross(name) {
		if found.Handle.Export() != dir.Handle().Export() {
			found.Attr = localfs.Attr{} // [Access.MountedOn] needs a root to have been opened
		}
		return Place{Handle: found.Handle, Attr: found.Attr}, err
	}
	at, err := dir.Path()
	if err != nil {
		return Place{}, err
	}
	inner, err := a.policy.enter(a.rpc, a.view.namespace.byID[nodeID(path.Join(at, string(name)))])
	switch {
	case Temporary(err), WrongFlavor(err):
		return Place{}, err
	case err == nil && (inner.Node == nil || found.Handle.Covered()):
		return inner, nil
	}
	return Place{Handle: found.Handle}, nil
}

// Ascend returns the directory above a real one.
func (a *Access) Ascend(dir localfs.File) (Place, error) {
	if n := a.MountedOn(dir.Handle()); n != nil {
		return a.policy.Ascend(a.rpc, n)
	}
	found, _, err := dir.Lookup(&a.Call, []byte(".."))
	return Place{Handle: found.Handle}, err
}

// MountedOn returns the node of a file that has just been used, if that is the root of its export.
func (a *Access) MountedOn(h *localfs.Handle) *Node {
	if h.Type() != localfs.Directory || !a.policy.fs.IsRoot(h) {
		return nil
	}
	return a.view.namespace.byExport[h.Export()]
}
