package nfs4

import (
	"bytes"
	"encoding/binary"

	"github.com/nfsrdma/nfsrdma/internal/export"
	"github.com/nfsrdma/nfsrdma/internal/nfs/nfs4proto"
	"github.com/nfsrdma/nfsrdma/internal/nfs/nfsproto"
	"github.com/nfsrdma/nfsrdma/internal/storage/localfs"
	"github.com/nfsrdma/nfsrdma/xdr"
)

// planPutHandle checks the export of the call's first handle. If that comes right
// after SEQUENCE and is refused, nothing is borrowed or pulled for the call.
func planPutHandle(c *compound, arg *nfs4proto.Handle) {
	if size := len(*arg); size >= 8 {
		c.mix(binary.BigEndian.Uint64((*arg)[size-8:])) // its MAC, or a node's id
	}
	if c.node = nil; export.IsNodeHandle(*arg) {
		c.node, c.needsWorker = c.cfg.Policy.NodeOf(*arg), true
		return
	}
	handle, err := localfs.ParseHandle(*arg)
	if err != nil || c.plan.Volume != 0 {
		return
	}
	d := c.decide(*arg, handle.Export())
	if d.refusal == nil {
		c.plan.Share = d.Share()
	}
	if c.plan.Volume = d.Volume(); len(c.steps) == 2 && !export.WrongFlavor(d.refusal) {
		c.plan.TurnAway = d.refusal
	}
	if d.refusal == nil && d.Ready() {
		c.plan.Worker = c
	}
}

func putHandle(c *compound, arg *nfs4proto.Handle) error {
	if export.IsNodeHandle(*arg) {
		node := c.cfg.Policy.NodeOf(*arg)
		if err := node.Check(c.call); err != nil {
			return err
		}
		return c.put(nil, c.moveTo(export.Place{Node: node}))
	}
	handle, err := localfs.ParseHandle(*arg)
	if err == nil {
		err = c.put(&handle, c.moveToFile(&handle))
	}
	if err == nil && c.barrier == nil && c.index == len(c.steps)-1 {
		_, _, err = c.open(&c.current) // no later operation will say that it is stale
	}
	return err
}

func planPutRoot(c *compound, _ *nfs4proto.Void) { c.planNode(c.cfg.Policy.RootNode()) }

func planLookup(c *compound, name *nfs4proto.Name) { c.planNode(c.node.Peek(*name)) }

// planNode makes a call that walks into an export wait for that export's turn.
func (c *compound) planNode(n *export.Node) {
	if c.node = n; c.plan.Volume == 0 {
		c.plan.Volume, c.plan.Share = n.Volume(), n.Share(c.call)
	}
}

func putRoot(c *compound, _ *nfs4proto.Void) error {
	root, err := c.cfg.Policy.Root(c.call)
	if err == nil {
		err = c.moveTo(root)
	}
	return c.put(nil, err)
}

// appendHandle appends the bytes of the cursor's handle.
func (cur *cursor) appendHandle(dst []byte) []byte {
	if cur.node != nil {
		return cur.node.AppendHandle(dst)
	}
	return append(dst, cur.handle.Bytes()...)
}

func getHandle(c *compound, _ *nfs4proto.Void) error {
	if !c.current.set() {
		return nfs4proto.ErrNoFileHandle
	}
	c.out.Out = xdr.AppendOpaque(c.out.Out, c.current.appendHandle(make([]byte, 0, localfs.MaxHandleSize)))
	return nil
}

func saveHandle(c *compound, _ *nfs4proto.Void) error {
	if !c.current.set() {
		return nfs4proto.ErrNoFileHandle
	}
	c.saved.copyOf(&c.current)
	return nil
}

func restoreHandle(c *compound, _ *nfs4proto.Void) error {
	if !c.saved.set() {
		return nfs4proto.ErrNoFileHandle // RFC 5661, 15.1.16.4 retires ErrRestoreFH
	}
	c.current.copyOf(&c.saved)
	c.barrier = nil
	return nil
}

// checkName takes any bytes that Linux does, as Linux's server does, and not only UTF-8.
func checkName(name nfs4proto.Name) error {
	switch {
	case len(name) == 0:
		return nfs4proto.ErrInval
	case len(name) > nfsproto.MaxName:
		return nfs4proto.ErrNameTooLong
	case string(name) == ".", string(name) == "..", bytes.ContainsAny(name, "/\x00"):
		return nfs4proto.ErrBadName
	}
	return nil
}

// find looks a name up in the current directory.
func (c *compound) find(name nfs4proto.Name) (export.Place, error) {
	if c.barrier != nil {
		if err := checkName(name); err != nil {
			return export.Place{}, err
		}
		return c.pass(name)
	}
	if err := c.current.mustBe(localfs.Directory); err != nil {
		return export.Place{}, err
	}
	if err := checkName(name); err != nil {
		return export.Place{}, err
	}
	if c.current.node != nil {
		return c.cfg.Policy.Descend(c.call, c.current.node, name)
	}
	dir, _, err := c.open(&c.current)
	if err != nil {
		return export.Place{}, err
	}
	return c.current.access.Descend(dir, name)
}

func (c *compound) findParent() (export.Place, error) {
	if c.barrier != nil {
		return c.pass([]byte(".."))
	}
	if c.current.node != nil {
		return c.cfg.Policy.Ascend(c.call, c.current.node)
	}
	dir, _, err := c.openAs(&c.current, localfs.Directory)
	if err != nil {
		return export.Place{}, err
	}
	return c.current.access.Ascend(dir)
}

func lookup(c *compound, name *nfs4proto.Name) error {
	place, err := c.find(*name)
	if err != nil {
		return err
	}
	return c.moveTo(place)
}

func lookupParent(c *compound, _ *nfs4proto.Void) error {
	place, err := c.findParent()
	if err != nil {
		return err
	}
	return c.moveTo(place)
}
