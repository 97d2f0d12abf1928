package locks

import (
	"cmp"
	"fmt"
	"slices"
	"strings"
)

// An Entry is a lock that is held or waited for, or a share.
type Entry struct {
	// Path is empty if the kernel knows no name for the file.
	Path  string
	Inode uint64
	Lock
	Waiting bool
	// Share is nil for a lock. A share's Lock has no Mode.
	Share *Share
}

// List returns everything, by file: the holders by offset, then the waiters by age.
func (t *Table) List() []Entry {
	var files [][]Entry
	t.each(func(f *file) {
		if entries := f.list(); len(entries) > 0 {
			files = append(files, entries)
		}
	})
	slices.SortFunc(files, func(a, b []Entry) int {
		return cmp.Or(strings.Compare(a[0].Path, b[0].Path), cmp.Compare(a[0].Inode, b[0].Inode))
	})
	return slices.Concat(files...)
}

func (f *file) list() (entries []Entry) {
	var path string
	for _, h := range f.holdings {
		if path == "" {
			path = pathOf(h.descriptor)
		}
		for _, held := range h.spans {
			entries = append(entries, Entry{Lock: Lock{h.owner, held.Range, held.mode}})
		}
		if h.share != nil {
			entries = append(entries, Entry{Lock: Lock{Owner: h.owner, Range: everything.Range}, Share: new(*h.share)})
		}
	}
	slices.SortFunc(entries, func(a, b Entry) int {
		order := cmp.Or(cmp.Compare(a.First, b.First), a.Addr.Compare(b.Addr), strings.Compare(a.Name(), b.Name()), cmp.Compare(a.Process(), b.Process()))
		if order == 0 { // any order will do that is the same each time
			return strings.Compare(fmt.Sprint(a.OwnerID), fmt.Sprint(b.OwnerID))
		}
		return order
	})
	for _, w := range f.waiters {
		entries = append(entries, Entry{Lock: Lock{w.holding.owner, w.want.Range, w.want.mode}, Waiting: true})
	}
	for i := range entries {
		entries[i].Path, entries[i].Inode = path, f.inode.number
	}
	return entries
}

// Stats is what a table has now.
type Stats struct {
	// Held counts locks and shares.
	Held, Waiting int
	// Clients counts addresses, and Descriptors the files that are open for them.
	Clients, Descriptors int
}

// Stats waits for no filesystem.
func (t *Table) Stats() Stats {
	t.mu.Lock()
	defer t.mu.Unlock()
	s := Stats{Clients: len(t.accounts)}
	for _, waiters := range t.waits {
		s.Waiting += len(waiters)
	}
	for _, a := range t.accounts {
		s.Held += a.items
		s.Descriptors += a.descriptors
	}
	s.Held -= s.Waiting
	return s
}
