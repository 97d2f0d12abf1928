package localfs

import (
	"cmp"
	"errors"
	"maps"
	"slices"
	"time"

	"golang.org/x/sys/unix"
)

const (
	// A file that moves during a scan can be missed, so directories that changed
	// are read again: all are checked up to fullRounds times, and after each time
	// those that keep changing up to quickRounds times. A busy export is never
	// still, and to wait for that would keep a deleted file's clients for ever.
	fullRounds  = 3
	quickRounds = 16

	// clockGrain is how far a ctime can lag behind the change that set it.
	clockGrain = 20 * time.Millisecond

	// maxRemembered bounds a scan's memory, at about 60 MiB. Directories beyond it
	// are covered by walking the volume a second time.
	maxRemembered = 1 << 19
)

// A scan is one walk through a volume.
type scan struct {
	v        *volume
	search   *search
	lister   *lister
	indexing bool // go on although nothing is wanted
	seen     map[number]*scanned
	overflow bool
	todo     []*scanned
	err      error // why a file may have been missed
}

// scanned is a directory that a scan has come across.
type scanned struct {
	parent *scanned // nil for the top
	name   string
	number number
	ctime  Time // as of the last listing, or zero if it may have changed since
}

func newScan(v *volume, s *search) *scan {
	return &scan{v: v, search: s, lister: new(lister), indexing: !s.indexed}
}

// run returns nil if the queries that are still open are not in the volume.
func (s *scan) run() error {
	if s.pass(); s.overflow {
		s.pass()
	}
	if s.v.fs.ctx.Err() != nil || s.v.outdated() {
		return unix.EAGAIN
	}
	s.search.indexed = true
	return s.err
}

func (s *scan) over() bool {
	return !s.indexing && s.search.idle() || s.v.fs.ctx.Err() != nil || s.v.outdated()
}

func (s *scan) pass() {
	s.seen = make(map[number]*scanned)
	s.visit([]*scanned{{}})
	s.lookAgain()
}

func (s *scan) lookAgain() {
	s.indexing = false
	for range fullRounds {
		changed := s.visit(slices.Collect(maps.Values(s.seen)))
		if len(changed) == 0 {
			return
		}
		for range quickRounds {
			if len(s.visit(changed)) == 0 {
				break
			}
		}
	}
}

// visit lists those of dirs that changed, and all new directories beneath them.
// It returns the ones that it listed or could not find.
func (s *scan) visit(dirs []*scanned) (changed []*scanned) {
	for _, d := range dirs {
		if s.over() {
			break
		}
		if s.enter(d) {
			changed = append(changed, d)
		}
		for len(s.todo) > 0 && !s.over() {
			next := s.todo[len(s.todo)-1]
			s.todo = s.todo[:len(s.todo)-1]
			s.enter(next)
		}
	}
	return changed
}

func (d *scanned) path() (names []string) {
	for ; d.parent != nil && len(names) < maxDepth; d = d.parent {
		names = append(names, d.name)
	}
	slices.Reverse(names)
	return names
}

// failed notes an error that leaves the scan unable to call anything stale.
func (s *scan) failed(err error) bool {
	if transient(err) {
		s.err = cmp.Or(s.err, err)
	}
	return err != nil
}

// enter lists d unless it is as it was, and reports whether it was not.
func (s *scan) enter(d *scanned) (changed bool) {
	v := s.v
	f, err := examine(walker{fs: v.fs}.walk(v.top.fd, d.path()))
	if s.failed(err) {
		return true
	}
	defer f.close()
	if f.mount != v.top.mount || v.fs.secrets.has(f.key) {
		return false
	}
	subvolume, err := v.subvolumeOf(&f)
	if s.failed(err) {
		return true
	}
	num := subvolume.number(f.FileID)
	if d.number != 0 && d.number != num {
		return true // it has moved, and is met again where it went
	}
	if d.parent != nil {
		s.meet(d.parent, []byte(d.name), num)
	}
	if f.Type != Directory {
		return false
	}
	if d = s.remember(d, num); d.ctime == f.Ctime && d.ctime != (Time{}) {
		return false
	}
	if d.ctime = f.Ctime; time.Since(time.Unix(f.Ctime.Sec, int64(f.Ctime.Nsec))) < clockGrain {
		d.ctime = Time{}
	}
	s.list(d, f.fd, subvolume)
	return true
}

// remember returns the record of the directory num, which is where d says.
func (s *scan) remember(d *scanned, num number) *scanned {
	if known := s.seen[num]; known != nil {
		known.parent, known.name = d.parent, d.name
		return known
	}
	if d.number = num; len(s.seen) < maxRemembered {
		s.seen[num] = d
	} else {
		s.overflow = true
	}
	return d
}

func (s *scan) list(d *scanned, dir int, subvolume subvolumeID) {
	fs := s.v.fs
	open, err := fs.openListing(nil, dir)
	if errors.Is(err, unix.EACCES) {
		open, err = fs.openListing(fs.ownerOf(dir), dir) // the filesystem may squash root
	}
	if s.failed(err) {
		return
	}
	defer unix.Close(open.fd)
	_, err = s.lister.each(open, 1<<62, func(e *Entry, dtype uint8) bool {
		switch {
		case isDots(e.Name):
		case dtype == unix.DT_DIR || dtype == unix.DT_UNKNOWN || s.v.looseEntries:
			s.todo = append(s.todo, &scanned{parent: d, name: string(e.Name)})
		default:
			s.meet(d, e.Name, subvolume.number(e.FileID))
		}
		return true
	})
	s.failed(err)
}

// meet deals with the file num, which is name in dir.
func (s *scan) meet(dir *scanned, name []byte, num number) {
	v := s.v
	if !v.offerName(num, dir.number, name) {
		s.indexing = false
	}
	for _, w := range s.search.queriesFor(num) {
		names := append(dir.path(), string(name))
		f, err := v.openAt(nil, &w.handle, names)
		switch {
		case err == nil:
			f.close()
			v.noteName(num, dir.number, name)
			for d, depth := dir, 0; d.parent != nil && depth < maxDepth; d, depth = d.parent, depth+1 {
				v.noteName(d.number, d.parent.number, []byte(d.name))
			}
			s.search.answer(w, names, nil)
		case !errors.Is(err, unix.ENOENT):
			s.search.answer(w, nil, err)
		case !v.looseEntries && !v.isMountPoint(names):
			s.failed(unix.EAGAIN) // it was here a moment ago
		}
	}
}

func (v *volume) isMountPoint(names []string) bool {
	f, err := examine(walker{fs: v.fs}.walk(v.top.fd, names))
	if err != nil {
		return false
	}
	f.close()
	return f.mount != v.top.mount
}
