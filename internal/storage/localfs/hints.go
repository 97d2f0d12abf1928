package localfs

import (
	"errors"
	"hash/maphash"
	"slices"
	"sync"

	"github.com/hashicorp/golang-lru/v2/simplelru"
	"golang.org/x/sys/unix"
)

const (
	hintShards = 16
	// maxDepth ends a chain of hints that outdated ones have bent into a loop.
	maxDepth = 4096
)

// hints remember where files were last seen. Nothing depends on their being
// right or present, except the time that it takes to find a file.
type hints struct {
	shards   [hintShards]hintShard
	perShard int
	seed     maphash.Seed
}

type hintShard struct {
	mu  sync.Mutex
	lru *simplelru.LRU[hintKey, hint]
}

type hintKey struct {
	volume uint64
	number number
}

// A place is a name in a directory.
type place struct {
	dir  number
	name string
}

type hint struct {
	places [2]place // the latest, and the one before it, which may be another link

	// The file whose fid has this hash is taken to be gone, until the given time.
	gone      uint64
	goneUntil instant
}

func newHints(limit int) *hints {
	t := &hints{perShard: max(limit/hintShards, 1), seed: maphash.MakeSeed()}
	for i := range t.shards {
		t.shards[i].lru, _ = simplelru.NewLRU[hintKey, hint](t.perShard, nil) // fails only for a size below 1
	}
	return t
}

func (t *hints) len() (n int) {
	for i := range t.shards {
		s := &t.shards[i]
		s.mu.Lock()
		n += s.lru.Len()
		s.mu.Unlock()
	}
	return n
}

func (v *volume) lockHints(num number) (*hintShard, hintKey) {
	t, key := v.fs.hints, hintKey{v.fsid, num}
	s := &t.shards[maphash.Comparable(t.seed, key)%hintShards]
	s.mu.Lock()
	return s, key
}

func (v *volume) hint(num number) hint {
	s, key := v.lockHints(num)
	defer s.mu.Unlock()
	h, _ := s.lru.Get(key)
	return h
}

// noteName records that the file num is name in dir.
func (v *volume) noteName(num, dir number, name []byte) {
	s, key := v.lockHints(num)
	defer s.mu.Unlock()
	s.note(key, dir, name)
}

// offerName is noteName for a file that nobody asked for, and so displaces no
// other. It reports whether there was room.
func (v *volume) offerName(num, dir number, name []byte) bool {
	s, key := v.lockHints(num)
	defer s.mu.Unlock()
	room := s.lru.Len() < v.fs.hints.perShard
	if room {
		s.note(key, dir, name)
	}
	return room
}

func (s *hintShard) note(key hintKey, dir number, name []byte) {
	h, _ := s.lru.Get(key)
	if latest := h.places[0]; latest.dir != dir || latest.name != string(name) {
		s.lru.Add(key, hint{places: [2]place{{dir, string(name)}, latest}})
	} else if h.goneUntil != 0 {
		s.lru.Add(key, hint{places: h.places})
	}
}

// noteGone spares later calls with h a search.
func (v *volume) noteGone(h *Handle, until instant) {
	if !v.needsHint(h) {
		return
	}
	s, key := v.lockHints(h.number())
	defer s.mu.Unlock()
	known, _ := s.lru.Get(key)
	known.gone, known.goneUntil = maphash.Bytes(v.fs.hints.seed, h.fid()), until
	s.lru.Add(key, known)
}

// find returns the file that h names, without open_by_handle_at.
func (v *volume) find(c *Cred, h *Handle) (file, error) {
	f, err := v.followHints(c, h)
	if !missed(err) {
		return f, err
	}
	known := v.hint(h.number())
	switch {
	case now() >= known.goneUntil || known.gone != maphash.Bytes(v.fs.hints.seed, h.fid()):
		if f, err = v.search(h); !errors.Is(err, unix.ESTALE) {
			return f, err
		}
		// A client may have moved it ahead of the search.
		if f, err = v.followHints(c, h); !missed(err) {
			return f, err
		}
		v.noteGone(h, now()+missTime) // not for ever: it may have left the export for a while
	case known.goneUntil == forever:
		return file{}, unix.ESTALE
	}
	if errors.Is(err, unix.EACCES) {
		return file{}, err // it may well be behind the directory that is closed
	}
	return file{}, unix.ESTALE
}

// missed reports whether err leaves open where the file is.
func missed(err error) bool { return errors.Is(err, unix.ENOENT) || errors.Is(err, unix.EACCES) }

func (v *volume) followHints(c *Cred, h *Handle) (file, error) {
	if h.number() == number(v.top.FileID) {
		f, err := examine(v.fs.proc.reopen(v.top.fd, unix.O_PATH))
		if f, err = v.confirm(h, f, err); !missed(err) {
			return f, err
		}
	}
	miss := unix.ENOENT
	for _, p := range v.hint(h.number()).places {
		names := v.namesTo(p)
		if names == nil {
			continue
		}
		if f, err := v.openAt(c, h, names); !missed(err) {
			return f, err
		} else if errors.Is(err, unix.EACCES) {
			miss = unix.EACCES
		}
	}
	return file{}, miss
}

// namesTo returns the path from the volume's top to p, or nil.
func (v *volume) namesTo(p place) (names []string) {
	for p.name != "" && len(names) < maxDepth {
		if names = append(names, p.name); p.dir == number(v.top.FileID) {
			slices.Reverse(names)
			return names
		}
		p = v.hint(p.dir).places[0]
	}
	return nil
}

// openAt opens a path from the volume's top, and fails with ENOENT unless it leads to h's number.
// c is the caller, or nil.
func (v *volume) openAt(c *Cred, h *Handle, names []string) (file, error) {
	f, err := examine(walker{fs: v.fs, caller: c}.walk(v.top.fd, names))
	return v.confirm(h, f, err)
}

// confirm takes the results of examine, and passes on only the file that h names.
func (v *volume) confirm(h *Handle, f file, err error) (file, error) {
	if transient(err) || errors.Is(err, unix.EACCES) {
		return file{}, err
	} else if err != nil {
		return file{}, unix.ENOENT
	}
	if err = v.verdict(h, &f); err != nil {
		f.close()
		return file{}, err
	}
	return f, nil
}

func (v *volume) verdict(h *Handle, f *file) error {
	if f.mount != v.top.mount {
		return unix.ENOENT
	}
	s, err := v.subvolumeOf(f)
	if err != nil {
		return err
	}
	if s.number(f.FileID) != h.number() {
		return unix.ENOENT
	}
	switch same, err := v.matches(h, f); {
	case same || err != nil:
		return err
	case v.looseEntries:
		return unix.ENOENT // two layers may use one number
	}
	return unix.ESTALE // its number has passed to another file
}
