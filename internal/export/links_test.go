package export

import (
	"fmt"
	"path"
	"strings"
	"sync"
	"sync/atomic"
	"syscall"
	"testing"
	"testing/synctest"
	"time"

	"github.com/nfsrdma/nfsrdma/internal/export/exports"
)

func TestHungPathsHoldBoundedThreads(t *testing.T) {
	table, err := exports.ForDirectory("/export", exports.DirectoryOptions{})
	if err != nil {
		t.Fatal(err)
	}
	synctest.Test(t, func(t *testing.T) {
		var hung atomic.Int32
		disk := make(chan struct{})
		defer close(disk)
		l := &linkReader{patience: time.Second, read: func(name string) (string, error) {
			switch base := path.Base(name); {
			case strings.HasPrefix(base, "hung"):
				hung.Add(1)
				<-disk
			case strings.HasPrefix(base, "link"):
				time.Sleep(time.Millisecond)
				return "/export", nil
			}
			return "", syscall.EINVAL
		}}
		// mount resolves 500 paths at once, and returns how many lead to the export.
		mount := func(format string) int32 {
			var calls sync.WaitGroup
			var found atomic.Int32
			for i := range 500 {
				calls.Go(func() {
					if l.resolve(t.Context(), table, fmt.Sprintf(format, i)) == "/export" {
						found.Add(1)
					}
				})
			}
			calls.Wait()
			return found.Load()
		}
		if mount("/hung/%d"); hung.Load() != 1 {
			t.Errorf("one hung name holds %d threads", hung.Load())
		}
		if mount("/net/hung%d"); hung.Load() != 1+maxReadsPerDirectory {
			t.Errorf("with a hung directory, %d threads are held", hung.Load())
		}
		start := time.Now() // by the bubble's clock
		if mount("/hung/%d"); mount("/net/hung-too%d") > 0 || time.Since(start) > 0 {
			t.Error("calls wait for what is known to hang")
		}
		if found := mount("/link%d"); found != 500 {
			t.Errorf("%d of the links beside the hung names are followed", found)
		}
		if mount("/%d/hung"); hung.Load() != maxReads {
			t.Errorf("in all, %d threads are held", hung.Load())
		}
		if found := mount("/export/%d/.."); found != 500 {
			t.Errorf("%d calls reach the export by its own path", found)
		}
	})
}
