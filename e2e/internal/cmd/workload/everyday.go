package main

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"runtime"
	"strconv"
	"syscall"
	"time"

	"golang.org/x/sync/errgroup"
	"golang.org/x/sys/unix"
)

const (
	everydayFiles    = 96 // in a turn, for all threads together
	everydayFileSize = 8 << 10
	// evictionTime is for the calls that a client makes as it forgets files.
	evictionTime = 200 * time.Millisecond
)

// A desk is one thread's directory, and the contents of each path in it.
type desk struct {
	dir      string
	paths    []string
	contents [][]byte
}

// A chore is timed from when the threads start until the last has ended.
type chore struct {
	name string
	cold bool // it starts with empty caches, like a host that has not seen the files
	// times repeats a chore that is over too soon to be timed well.
	times int
	do    func(*desk) error
}

var chores = []chore{
	{"create", false, 1, (*desk).create},
	{"first-read", true, 1, (*desk).read},
	{"second-read", false, 1, (*desk).read},
	{"list", true, 4, (*desk).list},
	{"remove", false, 1, (*desk).remove},
}

// everyday times the life of small files, for the benchmark. It must start as root, in a
// guest. mounts is a list as in PATH. The numbers are the user, the threads, and then
// for each turn the index of its mount. A line of output is a chore and its files per second.
func everyday(mounts string, numbers []int) error {
	user, threads, dirs := numbers[0], numbers[1], filepath.SplitList(mounts)
	// No thread should wait for Go's scheduler while another is in a system call.
	runtime.GOMAXPROCS(threads + 1)
	if err := errors.Join(syscall.Setgroups(nil), syscall.Setegid(user), syscall.Seteuid(user)); err != nil {
		return err
	}
	for _, side := range numbers[2:] {
		desks, err := newDesks(dirs[side], threads)
		if err != nil {
			return err
		}
		for _, c := range chores {
			elapsed, err := c.time(desks, user)
			if err != nil {
				return fmt.Errorf("%s: %w", c.name, err)
			}
			fmt.Println(c.name, float64(everydayFiles/threads*threads*c.times)/elapsed.Seconds())
		}
	}
	return nil
}

func (c chore) time(desks []*desk, user int) (elapsed time.Duration, err error) {
	for range c.times {
		if c.cold {
			if err := forgetFiles(user); err != nil {
				return 0, err
			}
		}
		var group errgroup.Group
		start := time.Now()
		for _, d := range desks {
			group.Go(func() error { return c.do(d) })
		}
		if err := group.Wait(); err != nil {
			return 0, err
		}
		elapsed += time.Since(start)
	}
	return elapsed, nil
}

func newDesks(mount string, threads int) (desks []*desk, err error) {
	for range threads {
		d := new(desk)
		if d.dir, err = os.MkdirTemp(mount, "desk-"); err != nil {
			return nil, err
		}
		for i := range everydayFiles / threads {
			path := filepath.Join(d.dir, strconv.Itoa(i))
			d.paths, d.contents = append(d.paths, path), append(d.contents, pattern(path, everydayFileSize))
		}
		desks = append(desks, d)
	}
	return desks, nil
}

func forgetFiles(user int) error {
	if err := syscall.Seteuid(0); err != nil {
		return err
	}
	err := os.WriteFile("/proc/sys/vm/drop_caches", []byte("3"), 0)
	time.Sleep(evictionTime)
	return errors.Join(err, syscall.Seteuid(user))
}

// transfer opens, moves all of buf and closes, with none of the further calls of package os.
func transfer(path string, flags int, move func(int, []byte) (int, error), buf []byte) error {
	fd, err := unix.Open(path, flags, 0o644)
	if err == nil {
		var n int
		if n, err = move(fd, buf); err == nil && n != len(buf) {
			err = fmt.Errorf("moved %d of %d bytes", n, len(buf))
		}
		err = errors.Join(err, unix.Close(fd))
	}
	return err
}

func (d *desk) each(do func(path string, contents []byte) error) error {
	for i, path := range d.paths {
		if err := do(path, d.contents[i]); err != nil {
			return fmt.Errorf("%s: %w", path, err)
		}
	}
	return nil
}

func (d *desk) create() error {
	return d.each(func(path string, contents []byte) error {
		return transfer(path, unix.O_WRONLY|unix.O_CREAT|unix.O_TRUNC, unix.Write, contents)
	})
}

func (d *desk) read() error {
	buf := make([]byte, everydayFileSize)
	return d.each(func(path string, contents []byte) error {
		if err := transfer(path, unix.O_RDONLY, unix.Read, buf); err != nil {
			return err
		}
		return compare(buf, contents)
	})
}

// list does what ls -l does.
func (d *desk) list() error {
	dir, err := os.Open(d.dir)
	if err != nil {
		return err
	}
	defer dir.Close()
	files, err := dir.Readdir(0)
	if err != nil {
		return err
	}
	for _, file := range files {
		if !file.Mode().IsRegular() || file.Size() != everydayFileSize {
			return fmt.Errorf("%s/%s has mode %v and size %d", d.dir, file.Name(), file.Mode(), file.Size())
		}
	}
	if len(files) != len(d.paths) {
		return fmt.Errorf("%s lists %d of %d files", d.dir, len(files), len(d.paths))
	}
	return nil
}

func (d *desk) remove() error {
	return d.each(func(path string, _ []byte) error { return unix.Unlink(path) })
}
