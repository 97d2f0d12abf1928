package localfs

import "testing"

// The ctime stands still here, as it does within a tick.
func TestChangesDifferWhateverWasSeenBetween(t *testing.T) {
	for name, seconds := range map[string]int64{"a slow reader's older ctime": -1, "a ctime from before the clock was set back": 1} {
		t.Run(name, func(t *testing.T) {
			s := newSite(t)
			f := s.open(s.file("f", "", 0o644))
			defer f.Close()
			first, err := f.statChanged()
			must(t, err)
			f.inode.see(Time{Sec: first.Ctime.Sec + seconds})
			next, err := f.statChanged()
			must(t, err)
			if next.Change == first.Change {
				t.Errorf("two changes are both %d", next.Change)
			}
			later, err := f.GetAttr()
			must(t, err)
			equal(t, later.Change, next.Change)
		})
	}
}
