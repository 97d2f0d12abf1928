package main

import (
	"bytes"
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"sort"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/nfsrdma/nfsrdma/e2e/internal/mountstats"
)

const page = 4096

// An ioCase is a file that one call writes and one call reads.
type ioCase struct {
	size   int
	direct bool
	offset int64 // in the file; a hole comes before
	skew   int   // of the caller's buffer from a page boundary
}

// eachCase runs do on every size, direct and buffered, aligned and not.
func eachCase(do func(c ioCase, path string) error) func(string, []int) error {
	return func(dir string, sizes []int) error {
		var cases []ioCase
		for _, direct := range []bool{true, false} {
			for _, size := range sizes {
				cases = append(cases, ioCase{size, direct, 0, 0}, ioCase{size, direct, page - 3, 1})
			}
			cases = append(cases, ioCase{2*page + 1, direct, 1<<32 - page - 1, 0}, ioCase{page, direct, 5 << 30, 0})
		}
		return inParallel(cases, func(c ioCase) error {
			if err := do(c, filepath.Join(dir, c.String())); err != nil {
				return fmt.Errorf("%v: %w", c, err)
			}
			return nil
		})
	}
}

func (c ioCase) String() string {
	mode := "buffered"
	if c.direct {
		mode = "direct"
	}
	return fmt.Sprintf("%s-%d-at-%d", mode, c.size, c.offset)
}

func (c ioCase) data() []byte { return pattern(c.String(), c.size) }

func (c ioCase) open(path string, flags int) (*os.File, error) {
	if c.direct {
		flags |= unix.O_DIRECT
	}
	return os.OpenFile(path, flags, 0o644)
}

// alignedBuffer returns memory that starts at a page boundary.
func alignedBuffer(size int) []byte {
	b := make([]byte, size+page)
	skip := -uintptr(unsafe.Pointer(&b[0])) % page
	return b[skip:][:size]
}

func (c ioCase) write(path string) error {
	f, err := c.open(path, os.O_WRONLY|os.O_CREATE)
	if err != nil {
		return err
	}
	buffer := alignedBuffer(c.skew + c.size)[c.skew:]
	copy(buffer, c.data())
	_, err = f.WriteAt(buffer, c.offset)
	return errors.Join(err, f.Close())
}

// read asks for exactly the data, and then for more than the file has. In
// direct I/O the server writes into this very memory, so its surroundings are
// checked too.
func (c ioCase) read(path string) error {
	f, err := c.open(path, os.O_RDONLY)
	if err != nil {
		return err
	}
	defer f.Close()
	want, guard := c.data(), bytes.Repeat([]byte{0xa4}, page)
	for _, ask := range []int{c.size, c.size + page + 1} {
		memory := alignedBuffer(c.skew + ask + page)
		before, buffer, after := memory[:c.skew], memory[c.skew:][:ask], memory[c.skew+ask:]
		copy(before, guard)
		copy(after, guard)
		n, err := unix.Pread(int(f.Fd()), buffer, c.offset)
		if err == nil {
			err = compare(buffer[:n], want)
		}
		if err == nil && (!bytes.HasPrefix(guard, before) || !bytes.Equal(guard, after)) {
			err = errors.New("memory outside the buffer has changed")
		}
		if err != nil {
			return fmt.Errorf("read of %d bytes: %w", ask, err)
		}
	}
	return nil
}

// stored checks the file on the server's disk, from the hole before the data to
// its end.
func (c ioCase) stored(path string) error {
	f, err := os.Open(path)
	if err != nil {
		return err
	}
	defer f.Close()
	hole := min(c.offset, 2*page)
	want := append(make([]byte, hole), c.data()...)
	got := make([]byte, len(want)+1)
	n, err := f.ReadAt(got, c.offset-hole)
	if err != nil && !errors.Is(err, io.EOF) {
		return err
	}
	return compare(got[:n], want)
}

// thresholds prints the largest WRITE and the largest READ that the RDMA mount
// at dir does without a chunk. They depend on the device, the credentials and
// the length of a handle, so they are found by trying.
func thresholds(dir string, _ []int) error {
	const limit = 128 << 10 // above any inline size
	f, err := os.OpenFile(filepath.Join(dir, "thresholds"), os.O_RDWR|os.O_CREATE|unix.O_DIRECT, 0o644)
	if err != nil {
		return err
	}
	buffer := alignedBuffer(limit)
	counters := func() mountstats.Transport {
		text, readErr := os.ReadFile(mountstats.Path)
		transports, parseErr := mountstats.Parse(string(text), dir)
		if err = errors.Join(err, readErr, parseErr); err != nil {
			return mountstats.Transport{}
		}
		return transports[0]
	}
	// Only chunks in the direction of the data count: with the smallest inline size, every
	// WRITE of NFSv4 offers a Reply chunk.
	forCalls := func() int64 { return counters().ReadChunks }
	forReplies := func() int64 { t := counters(); return t.WriteChunks + t.ReplyChunks }
	largestInline := func(transfer func([]byte, int64) (int, error), chunks func() int64) int {
		return sort.Search(limit, func(size int) bool {
			before := chunks()
			if err == nil {
				_, err = transfer(buffer[:size+1], 0)
			}
			return chunks() > before
		})
	}
	_, err = f.WriteAt(buffer, 0)
	write, read := largestInline(f.WriteAt, forCalls), largestInline(f.ReadAt, forReplies)
	fmt.Println(write, read)
	return errors.Join(err, f.Close(), os.Remove(f.Name()))
}
