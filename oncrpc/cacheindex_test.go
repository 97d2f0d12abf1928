package oncrpc

import "testing"

func TestIndexKeepsEntriesAsItGrows(t *testing.T) {
	var p indexPart
	entries := make([]entry, 2000)
	for i := range entries {
		entries[i].key = callKey{xid: XID(i), hash: uint64(i / 3)} // three share a chain
		p.add(&entries[i])
	}
	for i := 0; i < len(entries); i += 2 {
		p.remove(&entries[i])
	}
	for i := range entries {
		if got := p.find(&entries[i].key); i%2 == 0 && got != nil || i%2 == 1 && got != &entries[i] {
			t.Fatalf("entry %d: found %v", i, got)
		}
	}
}
