package locks

import (
	"maps"
	"slices"
	"sync"
	"sync/atomic"
	"time"
)

// A file is in the table while it has a holding or its mutex is held. Its
// descriptors keep its inode number from being used again.
type file struct {
	table *Table
	inode inode
	keys  []Key // guarded by Table.mu
	// released is what the next to take the mutex must clear first. Table.mu guards it.
	released    []*holding
	hasReleased atomic.Bool

	mu       sync.Mutex // taken by acquire
	gone     bool       // no longer in the table
	holdings map[Owner]*holding
	waiters  []*waiter   // oldest first
	poll     *time.Timer // set while it is due
	// lastConflict had the last conflict, and most likely has the next.
	lastConflict *holding
	// spare was opened to identify the file, and saves opening it again.
	spare         Descriptor
	spareWritable bool
	toClose       []Descriptor // once the mutex is free
}

// acquire takes the file's mutex, unless the file has left the table. The caller ends with done.
func (f *file) acquire() bool {
	f.mu.Lock()
	if f.gone {
		f.mu.Unlock()
		return false
	}
	if f.hasReleased.Load() {
		f.clearReleased()
	}
	return true
}

// done frees the mutex, and takes a file without holdings out of the table.
func (f *file) done() {
	if t := f.table; len(f.holdings) == 0 {
		f.gone = true
		t.mu.Lock()
		delete(t.byInode, f.inode)
		for _, key := range f.keys {
			delete(t.byKey, key)
		}
		t.mu.Unlock()
		if f.poll != nil && f.poll.Stop() {
			t.polls.Done()
		}
	}
	spare, toClose := f.spare, f.toClose
	f.spare, f.toClose = nil, nil
	f.mu.Unlock()
	if spare != nil {
		spare.Close()
	}
	for _, d := range toClose {
		d.Close()
	}
}

// find acquires the file with a key. It returns nil if the table has none.
func (t *Table) find(key Key) *file {
	for {
		t.mu.Lock()
		f := t.byKey[key]
		t.mu.Unlock()
		if f == nil || f.acquire() {
			return f
		}
	}
}

// open acquires a file, and adds it to the table if need be.
func (t *Table) open(target File, write bool) (*file, error) {
	if f := t.find(target.Key); f != nil {
		return f, nil
	}
	d, err := target.Open(write)
	if err != nil {
		return nil, err
	}
	id, err := inodeOf(d)
	if err != nil {
		d.Close()
		return nil, err
	}
	for {
		if f := t.add(target.Key, id); f.acquire() {
			f.spare, f.spareWritable = d, write
			return f, nil
		}
	}
}

func (t *Table) add(key Key, id inode) *file {
	t.mu.Lock()
	defer t.mu.Unlock()
	if f := t.byKey[key]; f != nil {
		return f
	}
	f := t.byInode[id]
	if f == nil {
		f = &file{table: t, inode: id, holdings: make(map[Owner]*holding)}
		t.byInode[id] = f
	}
	t.byKey[key], f.keys = f, append(f.keys, key)
	return f
}

// each acquires every file, one after another.
func (t *Table) each(do func(*file)) {
	t.mu.Lock()
	files := slices.Collect(maps.Values(t.byInode))
	t.mu.Unlock()
	for _, f := range files {
		if f.acquire() {
			do(f)
			f.done()
		}
	}
}

func (f *file) openDescriptor(target File, write bool) (d Descriptor, writable bool, err error) {
	if d = f.spare; d != nil && (f.spareWritable || !write) {
		f.spare = nil
		return d, f.spareWritable, nil
	}
	d, err = target.Open(write)
	return d, write, err
}
