package localfs

import (
	"testing"

	"golang.org/x/sys/unix"
)

func TestACloserClosesOnlyItsOwn(t *testing.T) {
	null, err := unix.Open("/dev/null", unix.O_RDONLY|unix.O_CLOEXEC, 0)
	must(t, err)
	defer unix.Close(null)
	c := closer{table: new(nodeTable)}
	var fds []int
	for range 3 * maxUnclosed {
		// The numbers are high, so that no other test takes one that is closed.
		fd, err := unix.FcntlInt(uintptr(null), unix.F_DUPFD_CLOEXEC, 700)
		must(t, err)
		fds = append(fds, fd)
	}
	kept := func(i int) bool { return i%7 == 0 || i%7 == 2 }
	for i := len(fds) - 1; i >= 0; i-- {
		if !kept(i) {
			c.table.open.Add(1)
			c.add(fds[i])
		}
	}
	c.close()
	equal(t, c.table.open.Load(), 0)
	for i, fd := range fds {
		_, err := unix.FcntlInt(uintptr(fd), unix.F_GETFD, 0)
		if equal(t, err == nil, kept(i)); kept(i) {
			unix.Close(fd)
		}
	}
}
