package locks

import (
	"slices"
	"sync/atomic"
)

// A Loss is what one owner had of one file when that was withdrawn.
type Loss struct {
	Client Client
	Key    Key
	// Items counts its locks, waiters and shares. Those on a disk that hangs go uncounted.
	Items int
}

// Withdraw drops all that owners have by way of keys that are gone, and closes their
// descriptors. An owner that has also used another key of the file keeps its locks. gone
// must neither block nor use the table. Withdraw waits as [Table.Release] does.
func (t *Table) Withdraw(gone func(Key) bool) (losses []Loss) {
	var marked []*holding
	files := make(map[*file]struct{})
	t.mu.Lock()
	for _, a := range t.accounts {
		for _, holdings := range a.holdings {
			for h := range holdings {
				if !slices.ContainsFunc(h.keys, func(k Key) bool { return !gone(k) }) && h.mark(new(atomic.Int64)) {
					marked, files[h.file] = append(marked, h), struct{}{}
					losses = append(losses, Loss{Client: h.owner.Client, Key: h.keys[0]})
				}
			}
		}
	}
	t.mu.Unlock()
	t.clearMarked(files)
	for i, h := range marked {
		losses[i].Items = int(h.freed.Load())
	}
	return losses
}

// noteKey records that the owner has used key. The caller holds the file's mutex.
func (h *holding) noteKey(key Key) {
	if t := h.file.table; !slices.Contains(h.keys, key) {
		t.mu.Lock()
		defer t.mu.Unlock()
		h.keys = append(h.keys, key)
	}
}
