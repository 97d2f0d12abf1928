package mount

import (
	"slices"
	"sync"

	"github.com/nfsrdma/nfsrdma/internal/export/exports"
	"github.com/nfsrdma/nfsrdma/internal/nfs/nfsproto"
	"github.com/nfsrdma/nfsrdma/xdr"
)

// maxMountBytes bounds the encoded list of mounts, to some 5,000 with paths of
// ordinary length. Clients often go without UMNT, so the oldest make way.
const maxMountBytes = 256 << 10

// endSize is the size of the word that ends a list.
const endSize = xdr.Unit

type mountList struct {
	mu     sync.Mutex
	mounts []nfsproto.Mount // oldest first
	size   int              // of mounts, encoded
}

func (l *mountList) add(m nfsproto.Mount) {
	l.mu.Lock()
	defer l.mu.Unlock()
	if i := slices.Index(l.mounts, m); i >= 0 {
		l.mounts = append(slices.Delete(l.mounts, i, i+1), m)
		return
	}
	l.mounts, l.size = append(l.mounts, m), l.size+m.Size()
	for l.size+endSize > maxMountBytes {
		l.mounts, l.size = l.mounts[1:], l.size-l.mounts[0].Size()
	}
}

func (l *mountList) remove(gone func(nfsproto.Mount) bool) {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.mounts, l.size = slices.DeleteFunc(l.mounts, gone), 0
	for _, m := range l.mounts {
		l.size += m.Size()
	}
}

func (l *mountList) encodedSize() int {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.size + endSize
}

// newest returns as many mounts as can be encoded in room bytes.
func (l *mountList) newest(room int) []nfsproto.Mount {
	l.mu.Lock()
	defer l.mu.Unlock()
	mounts := l.mounts
	for size := l.size + endSize; size > room && len(mounts) > 0; mounts = mounts[1:] {
		size -= mounts[0].Size()
	}
	return slices.Clone(mounts)
}

// An exportList keeps the results of EXPORT for the latest table.
type exportList struct {
	mu      sync.Mutex
	table   *exports.Table
	encoded []byte // replaced, never changed
}

func (l *exportList) encode(table *exports.Table) []byte {
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.table == table {
		return l.encoded
	}
	var res nfsproto.ExportResult
	for _, e := range table.Exports() {
		if len(e.Path) > nfsproto.MaxMountPath {
			continue // MNT could not name it either
		}
		groups := e.ClientNames()
		for i, name := range groups {
			groups[i] = name[:min(len(name), nfsproto.MaxMountName)]
		}
		res.Exports = append(res.Exports, nfsproto.Export{Path: e.Path, Groups: groups})
	}
	l.table, l.encoded = table, xdr.Append(nil, &res)
	return l.encoded
}
