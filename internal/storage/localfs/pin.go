package localfs

// A Pin keeps a file and its handle usable after its last name is removed, as a program's
// open file does. Its methods never wait, and may be called on nil.
type Pin struct{ node *node }

// Pin returns nil if pins have an eighth of MaxDescriptors already, or a quarter for one that is needed.
func (f File) Pin(needed bool) *Pin {
	t := &f.vol.fs.nodes
	if pins := t.pins.Add(1); pins > t.limit/4 || pins > t.limit/8 && !needed {
		t.pins.Add(-1)
		return nil
	}
	f.refs.Add(1)
	f.retains.Add(1)
	return &Pin{f.node}
}

// Release must be called once, before the FS is closed.
func (p *Pin) Release() {
	if p != nil {
		p.node.vol.fs.nodes.pins.Add(-1)
		p.node.retains.Add(-1)
		p.node.release()
	}
}

// Outdated reports whether the file's export is gone, or has been seen to lead elsewhere.
func (p *Pin) Outdated() bool { return p != nil && p.node.vol.outdated() }
