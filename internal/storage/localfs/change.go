package localfs

import "sync/atomic"

// [Attr.Change] is the ctime in nanoseconds, since programs cannot read the kernel's own
// count of changes. Before Linux 6.13 the ctime moves only once a tick, so a client that
// looked between two changes would keep old data for ever. When a change of the server's
// leaves the ctime at a value that a call may have seen, a small number is added to it.

// An addend is that number in its low bits, and a hash of the file and the ctime above them.
// The number rises whichever file takes the place, so none meets an earlier value again.
type addend uint64

const addendBits = 20 // less than a tick has nanoseconds

// addends is indexed by a hash of the file. A file that loses its place returns to the bare
// ctime, so clients read it once more. Its pages take memory only once they are written.
var addends [1 << 18]atomic.Uint64

func (t Time) nanoseconds() uint64 { return uint64(t.Sec)*1e9 + uint64(t.Nsec) }

func placeOf(key inodeKey, ctime Time) (*atomic.Uint64, addend) {
	const golden = 0x9e3779b97f4a7c15
	file := (key.ino ^ key.dev*golden) * golden
	return &addends[file>>32%uint64(len(addends))], addend((file^ctime.nanoseconds())*golden) >> addendBits << addendBits
}

func (a addend) number() uint64 { return uint64(a) & (1<<addendBits - 1) }

func changeOf(key inodeKey, ctime Time) uint64 {
	place, tag := placeOf(key, ctime)
	if a := addend(place.Load()); a-addend(a.number()) == tag {
		return ctime.nanoseconds() + a.number()
	}
	return ctime.nanoseconds()
}

// see notes a ctime that a client may learn. A slow call may bring an older one than is noted already.
func (in *inode) see(ctime Time) {
	for at := ctime.nanoseconds(); ; {
		if seen := in.seen.Load(); seen >= at || in.seen.CompareAndSwap(seen, at) {
			return
		}
	}
}

// see is [inode.see] for a file that is described by name. One that is not open notes its ctime when it opens.
func (t *inodeTable) see(key inodeKey, ctime Time) {
	s := t.lock(key)
	defer s.mu.Unlock()
	if in := s.inodes[key]; in != nil {
		in.see(ctime)
	}
}

// statChanged is stat for after a change.
func (n *node) statChanged() (Attr, error) {
	seen := n.inode.seen.Load()
	attr, err := n.stat()
	if err != nil || n.covered() || attr.Ctime.nanoseconds() > seen {
		return attr, err
	}
	place, tag := placeOf(n.inode.key, attr.Ctime)
	for {
		old := place.Load()
		number := max(addend(old+1).number(), 1)
		if place.CompareAndSwap(old, uint64(tag)|number) {
			attr.Change = attr.Ctime.nanoseconds() + number
			return attr, nil
		}
	}
}
