package localfs

// Describe names a file for people, without touching a disk. path is empty
// unless the file was used in the last seconds and the kernel knows a name for it.
func (fs *FS) Describe(h *Handle) (path string, inode uint64) {
	// The lock keeps the descriptor open. A reference would too, but dropping
	// the last one can wait for a disk.
	s := fs.nodes.lock(h)
	defer s.mu.Unlock()
	if n := s.nodes[*h]; n != nil && !n.covered() {
		path, _ = pathOf(n.fd)
	}
	if path == "/" { // opened by handle, and not looked up since the cache was cold
		path = ""
	}
	return path, uint64(h.number())
}
