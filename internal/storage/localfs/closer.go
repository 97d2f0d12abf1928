package localfs

import (
	"slices"

	"golang.org/x/sys/unix"
)

// A closer closes descriptors together. Files that were opened one after another
// mostly have consecutive numbers, and one system call closes such a run.
type closer struct {
	table *nodeTable
	fds   []int
}

// maxUnclosed bounds how far a closer lags behind.
const maxUnclosed = 64

// add takes over fd, which the table has counted.
func (c *closer) add(fd int) {
	if c.fds = append(c.fds, fd); len(c.fds) == maxUnclosed {
		c.close()
	}
}

func (c *closer) close() {
	slices.Sort(c.fds)
	for rest := c.fds; len(rest) > 0; {
		n := 1
		for n < len(rest) && rest[n] == rest[0]+n {
			n++
		}
		// close_range came with Linux 5.9. If it fails, it has closed nothing.
		if n == 1 || unix.CloseRange(uint(rest[0]), uint(rest[n-1]), 0) != nil {
			for _, fd := range rest[:n] {
				unix.Close(fd)
			}
		}
		rest = rest[n:]
	}
	c.table.open.Add(-int64(len(c.fds)))
	c.fds = c.fds[:0]
}
