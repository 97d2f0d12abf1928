package localfs

import (
	"testing"
	"testing/synctest"
	"time"

	"golang.org/x/sys/unix"
)

func TestOpeningOutwaitsTheReuseOfAnInode(t *testing.T) {
	for creation, want := range map[time.Duration]error{0: unix.ESTALE, 300 * time.Millisecond: unix.ESTALE, 2 * time.Second: unix.ENOMEM} {
		synctest.Test(t, func(t *testing.T) {
			start := time.Now()
			_, err := outwaitCreation(func() (int, error) {
				if time.Since(start) < creation {
					return -1, unix.ENOMEM
				}
				return -1, unix.ESTALE
			})
			fails(t, err, want)
			if took := time.Since(start); took > 2*creation {
				t.Errorf("it waited %v for %v", took, creation)
			}
		})
	}
}
