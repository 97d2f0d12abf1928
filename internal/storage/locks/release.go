package locks

import (
	"net/netip"
	"slices"
	"sync/atomic"
	"time"
)

// Release drops the locks, waiters and shares of the clients at addr for which
// match is true, and returns their number. It does not wait for a disk that hangs:
// what is there goes uncounted, and is dropped before anything else happens to its file.
func (t *Table) Release(addr netip.Addr, match func(Client) bool) (items int) {
	var freed atomic.Int64
	files := t.markReleased(addr, match, &freed)
	byDevice, done := make(map[uint64][]*file), make(chan struct{}, len(files))
	for f := range files {
		byDevice[f.inode.device] = append(byDevice[f.inode.device], f)
	}
	for _, group := range byDevice {
		t.releases.Go(func() {
			for _, f := range group {
				if v, ok := t.enter(f); ok {
					v.leave()
				}
				done <- struct{}{}
			}
		})
	}
	for range len(files) {
		select {
		case <-done:
		case <-time.After(t.stall):
			return int(freed.Load())
		}
	}
	return int(freed.Load())
}

// markReleased returns the files that it has marked. It leaves out what is marked
// already, so repeated calls add no work for a hung disk.
func (t *Table) markReleased(addr netip.Addr, match func(Client) bool, freed *atomic.Int64) map[*file]struct{} {
	var holdings []*holding
	t.mu.Lock()
	if a := t.clients[addr]; a != nil {
		for h := range a.holdings {
			holdings = append(holdings, h)
		}
	}
	t.mu.Unlock()
	holdings = slices.DeleteFunc(holdings, func(h *holding) bool { return !match(h.owner.Client) })

	files := make(map[*file]struct{})
	t.mu.Lock()
	defer t.mu.Unlock()
	for _, h := range holdings {
		if f := h.file; h.freed == nil {
			h.freed, f.released, files[f] = freed, append(f.released, h), struct{}{}
			f.hasReleased.Store(true)
		}
	}
	return files
}

// clearReleased clears all at once, or one of them could be granted what another frees.
func (v *visit) clearReleased() {
	v.table.mu.Lock()
	holdings := v.released
	v.released = nil
	v.hasReleased.Store(false)
	v.table.mu.Unlock()
	for _, h := range holdings {
		h.freed.Add(int64(v.clear(h)))
	}
	v.wake()
}
