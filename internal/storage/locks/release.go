package locks

import (
	"sync/atomic"
	"time"
)

// Release drops the locks, waiters and shares of clients, and returns their number.
// It does not wait for a disk that hangs: what is there goes uncounted, and is dropped
// before anything else happens to its file.
func (t *Table) Release(clients ...Client) (items int) {
	var freed atomic.Int64
	t.clearMarked(t.markReleased(clients, &freed))
	return int(freed.Load())
}

// clearMarked returns once the files' marked holdings are gone, or no disk has answered for a while.
func (t *Table) clearMarked(files map[*file]struct{}) {
	byDevice, done := make(map[uint64][]*file), make(chan struct{}, len(files))
	for f := range files {
		byDevice[f.inode.device] = append(byDevice[f.inode.device], f)
	}
	for _, group := range byDevice {
		t.releases.Go(func() {
			for _, f := range group {
				if f.acquire() { // which clears what is marked
					f.done()
				}
				done <- struct{}{}
			}
		})
	}
	for range len(files) {
		select {
		case <-done:
		case <-time.After(t.stall):
			return
		}
	}
}

// markReleased returns the files that it has marked. It leaves out what is marked
// already, so repeated calls add no work for a hung disk.
func (t *Table) markReleased(clients []Client, freed *atomic.Int64) map[*file]struct{} {
	files := make(map[*file]struct{})
	t.mu.Lock()
	defer t.mu.Unlock()
	for _, c := range clients {
		a := t.accounts[c.Addr]
		if a == nil {
			continue
		}
		for h := range a.holdings[c] {
			if h.mark(freed) {
				files[h.file] = struct{}{}
			}
		}
	}
	return files
}

// mark has the next to acquire the file clear h, unless h is marked already. It needs Table.mu.
func (h *holding) mark(freed *atomic.Int64) bool {
	if h.freed != nil {
		return false
	}
	h.freed, h.file.released = freed, append(h.file.released, h)
	h.file.hasReleased.Store(true)
	return true
}

// clearReleased clears all at once, or one of them could be granted what another frees.
func (f *file) clearReleased() {
	f.table.mu.Lock()
	holdings := f.released
	f.released = nil
	f.hasReleased.Store(false)
	f.table.mu.Unlock()
	for _, h := range holdings {
		h.freed.Add(int64(f.clear(h)))
	}
	f.wake()
}
