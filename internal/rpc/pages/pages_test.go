package pages

import (
	"bytes"
	"fmt"
	"os"
	"strings"
	"testing"
	"unsafe"
)

// advised returns the bytes of address space for which huge pages were asked.
func advised(t *testing.T) (total uintptr) {
	maps, err := os.ReadFile("/proc/self/smaps")
	if err != nil {
		t.Fatal(err)
	}
	var size uintptr
	for line := range strings.Lines(string(maps)) {
		if strings.HasPrefix(line, "VmFlags:") && strings.Contains(line, " hg") {
			total += size << 10
		}
		_, _ = fmt.Sscanf(line, "Size: %d kB", &size)
	}
	return total
}

func TestHugeBuffersArePackedApartAndLeaveNothing(t *testing.T) {
	if _, err := os.Stat("/sys/kernel/mm/transparent_hugepage"); err != nil {
		t.Skip("this kernel has no transparent huge pages")
	}
	const size, count = 1<<20 + 1, 2 * extentSize >> 20
	before := advised(t)
	buffers := make([][]byte, count)
	for i := range buffers {
		buf, err := MapHuge(size)
		if err != nil {
			t.Fatal(err)
		}
		start := uintptr(unsafe.Pointer(&buf[0]))
		if cap(buf) != size || start%uintptr(os.Getpagesize()) != 0 || i == 0 && start%hugePage != 0 || bytes.Count(buf, []byte{0}) != size {
			t.Fatalf("buffer %d has %d bytes at %#x, or is not zero", i, cap(buf), start)
		}
		copy(buf, bytes.Repeat([]byte{byte(i + 1)}, size))
		buffers[i] = buf
	}
	if got := advised(t) - before; got < count*size || got > count*size+extentSize+hugePage {
		t.Errorf("%d buffers of %d bytes take %d bytes of huge pages", count, size, got)
	}
	for i, buf := range buffers {
		if bytes.Count(buf, []byte{byte(i + 1)}) != size {
			t.Errorf("buffer %d was changed", i)
		}
		if err := Unmap(buf); err != nil {
			t.Fatal(err)
		}
	}
	if left := advised(t) - before; left != 0 {
		t.Errorf("%d bytes are still mapped", left)
	}
}
