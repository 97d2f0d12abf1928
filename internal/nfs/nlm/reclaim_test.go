package nlm

import (
	"testing"

	"github.com/nfsrdma/nfsrdma/oncrpc"
)

// If Linux is refused, it forgets that the lock is to be reclaimed at later restarts.
func TestReclaimOfAHeldLockNeedsNoGracePeriod(t *testing.T) {
	w := newWorld(t, trusting)
	a := w.process(0, oncrpc.TCP)
	a.length = 10
	a.do(procLock, granted)
	a.reclaim = true
	a.do(procLock, granted)
	a.length = 11
	a.do(procLock, deniedGracePeriod)
}

// Linux reclaims one lock at a time, so the next can come only after this answer.
func TestMissingFilesystemLeavesTimeForOtherReclaims(t *testing.T) {
	w := newWorld(t, trusting)
	w.process(0, oncrpc.TCP).do(procLock, granted)
	w.stop()
	w.Reload("$D/a 127.0.0.0/8(rw,insecure,no_root_squash,mountpoint)\n")
	w.timing.reclaim = 0
	w.start()
	a := w.process(0, oncrpc.TCP)
	a.reclaim = true
	a.do(procLock, deniedGracePeriod)
	w.Reload(trusting)
	a.do(procLock, granted)
}
