package main

import (
	"crypto/sha256"
	"errors"
	"fmt"
	"io"
	"math/rand/v2"
	"os"

	"golang.org/x/sys/unix"
)

const (
	fsxFileLimit = 2<<20 + 777
	fsxMaxShift  = 18       // transfers are up to 1<<fsxMaxShift bytes, and mostly small
	fsxLarge     = 64 << 10 // the least that --direct-io takes
)

// An exerciser keeps a file equal to a model in memory.
type exerciser struct {
	buffered, direct *os.File
	model            []byte
}

// fsx does numbers[1] reads, writes and truncates of one file, buffered, direct
// and mapped, from the seed numbers[0]. numbers[2] percent of them are large and
// aligned. It prints the SHA-256 that the file must then have.
func fsx(path string, numbers []int) (err error) {
	var e exerciser
	if e.buffered, err = os.Create(path); err != nil {
		return err
	}
	if e.direct, err = os.OpenFile(path, os.O_RDWR|unix.O_DIRECT, 0); err != nil {
		return err
	}
	random := rand.New(rand.NewPCG(uint64(numbers[0]), 0))
	steps := []struct {
		name string
		do   func(offset int, data []byte) error
	}{
		{"write", e.writer(e.buffered)}, {"direct write", e.writer(e.direct)}, {"mapped write", e.mappedWrite},
		{"read", e.reader(e.buffered)}, {"direct read", e.reader(e.direct)}, {"mapped read", e.mappedRead},
		{"truncate", func(offset int, _ []byte) error { return e.truncate(offset) }},
		{"drop the cache", e.forget},
	}
	for i := range numbers[1] {
		step, offset := steps[random.IntN(len(steps))], random.IntN(fsxFileLimit)
		size := 1 + random.IntN(1<<random.IntN(fsxMaxShift+1))
		if random.IntN(100) < numbers[2] {
			offset, size = offset/page*page, fsxLarge+size/page*page
		}
		data := pattern(fmt.Sprint(i), size)
		if err := step.do(offset, data); err != nil {
			return fmt.Errorf("step %d, %s of %d bytes at %d: %w", i, step.name, len(data), offset, err)
		}
	}
	fmt.Printf("%x\n", sha256.Sum256(e.model))
	return errors.Join(e.direct.Close(), e.buffered.Close())
}

func (e *exerciser) grow(size int) {
	e.model = append(e.model, make([]byte, max(0, size-len(e.model)))...)
}

func (e *exerciser) truncate(size int) error {
	e.grow(size)
	e.model = e.model[:size]
	return e.buffered.Truncate(int64(size))
}

func (e *exerciser) writer(f *os.File) func(int, []byte) error {
	return func(offset int, data []byte) error {
		e.grow(offset + len(data))
		copy(e.model[offset:], data)
		_, err := f.WriteAt(data, int64(offset))
		return err
	}
}

// part returns what the model has of a range.
func (e *exerciser) part(offset, size int) []byte {
	return e.model[min(offset, len(e.model)):min(offset+size, len(e.model))]
}

func (e *exerciser) reader(f *os.File) func(int, []byte) error {
	return func(offset int, buffer []byte) error {
		offset %= (len(e.model)/page + 2) * page // an aligned one stays so
		n, err := f.ReadAt(buffer, int64(offset))
		if err != nil && !errors.Is(err, io.EOF) {
			return err
		}
		return compare(buffer[:n], e.part(offset, len(buffer)))
	}
}

func (e *exerciser) mapped(offset, size int, use func([]byte) error) error {
	skew := offset % page
	memory, err := unix.Mmap(int(e.buffered.Fd()), int64(offset-skew), skew+size, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_SHARED)
	if err != nil {
		return err
	}
	return errors.Join(use(memory[skew:]), unix.Msync(memory, unix.MS_SYNC), unix.Munmap(memory))
}

func (e *exerciser) mappedWrite(offset int, data []byte) error {
	if end := offset + len(data); end > len(e.model) {
		if err := e.truncate(end); err != nil {
			return err
		}
	}
	copy(e.model[offset:], data)
	return e.mapped(offset, len(data), func(memory []byte) error {
		copy(memory, data)
		return nil
	})
}

func (e *exerciser) mappedRead(offset int, buffer []byte) error {
	if len(e.model) == 0 {
		return nil
	}
	offset %= len(e.model)
	want := e.part(offset, len(buffer))
	return e.mapped(offset, len(want), func(memory []byte) error { return compare(memory, want) })
}

// forget makes the next reads come from the server.
func (e *exerciser) forget(int, []byte) error {
	return errors.Join(e.buffered.Sync(), unix.Fadvise(int(e.buffered.Fd()), 0, 0, unix.FADV_DONTNEED))
}
