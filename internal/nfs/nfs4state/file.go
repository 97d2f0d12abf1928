package nfs4state

import (
	"github.com/nfsrdma/nfsrdma/internal/nfs/nfs4proto"
	"github.com/nfsrdma/nfsrdma/internal/storage/localfs"
)

// A file is what all clients have of one file, through whichever export. It is in the
// table while that is anything.
type file struct {
	id           localfs.Identity
	access, deny useCounts // of its opens
	opens        map[*open]struct{}
	delegations  map[*Client]*delegation
}

// useCounts are how many opens have each use.
type useCounts struct{ read, write int }

func (n *useCounts) add(use nfs4proto.Use, by int) {
	if use&nfs4proto.UseRead != 0 {
		n.read += by
	}
	if use&nfs4proto.UseWrite != 0 {
		n.write += by
	}
}

func (n useCounts) meets(use nfs4proto.Use) bool {
	return use&nfs4proto.UseRead != 0 && n.read > 0 || use&nfs4proto.UseWrite != 0 && n.write > 0
}

func (t *Table) fileOf(id localfs.Identity) *file {
	f := t.files[id]
	if f == nil {
		f = &file{id: id, opens: make(map[*open]struct{})}
		t.files[id] = f
	}
	return f
}

func (t *Table) dropIfUnused(f *file) {
	if len(f.opens) == 0 && len(f.delegations) == 0 {
		delete(t.files, f.id)
	}
}

func (f *file) count(s nfs4proto.Share, by int) {
	f.access.add(s.Access, by)
	f.deny.add(s.Deny, by)
}

// conflict returns an open that rules out want, or nil. Like Linux's server it counts the
// owner's own open too, as RFC 5661, 9.7 does. f may be nil.
func (f *file) conflict(want nfs4proto.Share) *open {
	if f == nil || !f.deny.meets(want.Access) && !f.access.meets(want.Deny) {
		return nil
	}
	for o := range f.opens {
		if o.share.Deny&want.Access != 0 || o.share.Access&want.Deny != 0 {
			return o
		}
	}
	return nil
}

// Unreserved reports, without waiting, that no file has a deny mode or may get one back.
func (t *Table) Unreserved() bool { return t.denials.Load() == 0 && !t.grace.Active() }

// CheckAnonymous fails if a share reservation rules out I/O without an open.
func (t *Table) CheckAnonymous(f localfs.File, use nfs4proto.Use) error {
	if t.Unreserved() {
		return nil
	}
	attr, err := f.GetAttr()
	if err != nil {
		return err
	}
	var after cleanup
	defer after.run()
	t.mu.Lock()
	defer t.mu.Unlock()
	want := nfs4proto.Share{Access: use}
	switch {
	case t.awaited.rulesOut(f.Identity(), attr.Ctime, want):
		return nfs4proto.ErrGrace
	case t.denied(f.Identity(), want, &after):
		return nfs4proto.ErrLocked
	}
	return nil
}

// denied reports whether another open rules out want. Clients whose leases have ended give way.
func (t *Table) denied(id localfs.Identity, want nfs4proto.Share, after *cleanup) bool {
	for {
		switch o := t.files[id].conflict(want); {
		case o == nil:
			return false
		case !o.client.expired():
			return true
		default:
			o.client.expire(after)
		}
	}
}
