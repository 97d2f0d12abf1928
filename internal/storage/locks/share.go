package locks

// Access is a set of ways to use a file. The values are those of NLM and of NFSv4.
type Access uint32

// The ways.
const (
	Read Access = 1 << iota
	Write
)

func (a Access) String() string {
	return [...]string{"none", "read", "write", "read-write"}[a&(Read|Write)]
}

// A Share is a share reservation: what its owner does with a whole file, and
// what others may not. Linux has nothing like it, so shares bind only each other.
type Share struct{ Access, Deny Access }

// Share makes a reservation, which replaces the owner's last one for the file.
func (t *Table) Share(target File, owner Owner, s Share) error {
	f, err := t.open(target, false)
	if err != nil {
		return err
	}
	defer f.done()
	for _, h := range f.holdings {
		if h.share != nil && h.owner != owner && (s.Access&h.share.Deny != 0 || s.Deny&h.share.Access != 0) {
			return ErrConflict
		}
	}
	h, err := f.hold(target, owner, false)
	if err != nil {
		return err
	}
	defer f.dropIfEmpty(h)
	if h.share == nil {
		if err := t.charge(h, 1, false); err != nil {
			return err
		}
	}
	h.share = &s
	return nil
}

// Unshare ends the owner's reservation, if it has one.
func (t *Table) Unshare(key Key, owner Owner) {
	t.with(key, owner, func(_ *file, h *holding) {
		if h.share != nil {
			h.share = nil
			t.refund(h, 1)
		}
	})
}
