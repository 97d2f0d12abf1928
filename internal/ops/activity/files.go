package activity

import (
	"bytes"
	"encoding/binary"

	"github.com/nfsrdma/nfsrdma/internal/storage/localfs"
)

const (
	fileSetBits = 6
	fileWays    = 4
)

// A fileTable finds the busiest files in a fixed space. A new file takes the
// place of the least busy one in its set, so a walk over a million files pushes
// out only its own. A file's count may be too low, and is never too high.
type fileTable [1 << fileSetBits][fileWays]fileEntry

type fileEntry struct {
	handle localfs.Handle
	// served says that the filesystem took the handle, so it is not forged.
	served bool
	callSum
}

// macSize is that of the MAC that a handle ends with, which is as good as a hash.
const macSize = 8

func (t *fileTable) setOf(handle []byte) *[fileWays]fileEntry {
	return &t[spread(binary.LittleEndian.Uint64(handle[len(handle)-macSize:]), fileSetBits)]
}

// find returns the entry for a handle, or nil if it is malformed. A file that makes room goes to pushedOut.
func (t *fileTable) find(handle []byte, pushedOut *fileSample) *fileEntry {
	if len(handle) < macSize {
		return nil
	}
	set := t.setOf(handle)
	least := &set[0]
	for i := range set {
		if bytes.Equal(set[i].handle.Bytes(), handle) {
			return &set[i]
		}
		if set[i].load() < least.load() {
			least = &set[i]
		}
	}
	parsed, err := localfs.ParseHandle(handle)
	if err != nil {
		return nil
	}
	if least.served {
		pushedOut.add(least)
	}
	*least = fileEntry{handle: parsed}
	return least
}

// take adds the files that were served to files, and empties the table.
func (t *fileTable) take(files grouping[localfs.Handle]) {
	for set := range t {
		for i := range t[set] {
			if e := &t[set][i]; e.served {
				files.add(e.handle, &e.callSum)
			}
		}
	}
	clear(t[:])
}
