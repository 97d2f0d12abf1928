//go:build !race

package localfs

import (
	"fmt"
	"os"
	"runtime"
	"testing"
)

func TestAListingKeepsNothingPerEntry(t *testing.T) {
	eachWay(t, func(t *testing.T, s *site) {
		s.cfg.MaxHints = 256
		s.restart()
		const count = 5000
		for i := range count {
			must(t, os.Symlink("x", s.path(fmt.Sprint(i))))
		}
		held := func() int64 {
			var m runtime.MemStats
			runtime.GC()
			runtime.GC() // empties the pools
			runtime.ReadMemStats(&m)
			return int64(m.HeapAlloc)
		}
		before := held()
		equal(t, s.countEntries(true, 400), count+2)
		// The hints take 60 KB of this. One for each entry would take a megabyte.
		if grown, stats := held()-before, s.Stats(); grown > 256<<10 || stats.Descriptors > 1 {
			t.Errorf("%d more bytes are held: %+v", grown, stats)
		}
	})
}
