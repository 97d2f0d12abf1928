package prefetch

import (
	"runtime/debug"
	"testing"

	"golang.org/x/sys/unix"
)

func TestMemoryIsNotTouched(t *testing.T) {
	defer debug.SetPanicOnFault(debug.SetPanicOnFault(true))
	forbidden, err := unix.Mmap(-1, 0, 4096, unix.PROT_NONE, unix.MAP_PRIVATE|unix.MAP_ANONYMOUS)
	if err != nil {
		t.Fatal(err)
	}
	defer func() {
		if fault := recover(); fault != nil {
			t.Error(fault)
		}
		_ = unix.Munmap(forbidden)
	}()
	for _, b := range [][]byte{nil, forbidden[:0], forbidden[1:2], forbidden} {
		Head(b)
		Room(b, 1<<40)
	}
	Value((*[4096]byte)(nil))
}
