package daemon

import (
	"fmt"
	"testing"
	"testing/synctest"
	"time"

	"golang.org/x/sys/unix"
)

func TestEtabIsReadAgainOnlyAfterAnErrorThatPasses(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		for errno, again := range map[unix.Errno]bool{unix.EMFILE: true, unix.ENOENT: false} {
			f := newEtabFollower(t.TempDir())
			_ = f.read(func() error { return fmt.Errorf("read: %w", errno) })
			if time.Sleep(2 * etabRetry); f.Changed() != again {
				t.Errorf("after %v, Changed is %v", errno, !again)
			}
		}
	})
}
