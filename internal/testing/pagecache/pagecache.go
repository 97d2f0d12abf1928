// Package pagecache tells tests whether a file's data has passed through the page cache.
package pagecache

import (
	"os"
	"path/filepath"
	"testing"
	"unsafe"

	"golang.org/x/sys/unix"
)

// Pages returns how many pages of a file, which is not empty, are in the cache.
func Pages(t testing.TB, path string) (count int) {
	t.Helper()
	f, err := os.Open(path)
	if err != nil {
		t.Fatal(err)
	}
	defer f.Close()
	info, err := f.Stat()
	if err != nil {
		t.Fatal(err)
	}
	memory, err := unix.Mmap(int(f.Fd()), 0, int(info.Size()), unix.PROT_READ, unix.MAP_SHARED)
	if err != nil {
		t.Fatal(err)
	}
	defer func() { _ = unix.Munmap(memory) }()
	resident := make([]byte, (len(memory)-1)/os.Getpagesize()+1)
	if _, _, errno := unix.Syscall(unix.SYS_MINCORE, uintptr(unsafe.Pointer(&memory[0])), uintptr(len(memory)), uintptr(unsafe.Pointer(&resident[0]))); errno != 0 {
		t.Fatal(errno)
	}
	for _, b := range resident {
		count += int(b & 1)
	}
	return count
}

// Aligned returns memory that starts a page, until the test ends. It has its pages, as registered
// memory does: btrfs reads through the cache into any that was never touched.
func Aligned(t testing.TB, size int) []byte {
	t.Helper()
	memory, err := unix.Mmap(-1, 0, size, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_PRIVATE|unix.MAP_ANONYMOUS|unix.MAP_POPULATE)
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { _ = unix.Munmap(memory) })
	return memory
}

// MustBeAvoidable skips the test unless O_DIRECT bypasses the cache in temporary directories.
func MustBeAvoidable(t testing.TB) {
	t.Helper()
	path := filepath.Join(t.TempDir(), "probe")
	f, err := os.OpenFile(path, os.O_CREATE|os.O_WRONLY|unix.O_DIRECT, 0o600)
	if err == nil {
		defer f.Close()
		_, err = f.Write(Aligned(t, 64<<10))
	}
	if err != nil || Pages(t, path) != 0 {
		t.Skip("this filesystem has no direct I/O")
	}
}
