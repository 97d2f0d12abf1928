package main

import (
	"errors"
	"fmt"
	"hash/crc32"
	"math/rand/v2"
	"os"
	"runtime"
	"slices"
	"strings"

	"golang.org/x/sys/unix"
)

type user struct {
	uid, gid int
	groups   []int
}

const sharedGroup = 2000

var users = []user{{0, 0, nil}, {1000, 1000, []int{sharedGroup}}, {1001, 1001, []int{sharedGroup}}, {1002, 1002, nil}}

// become changes the calling thread alone. With any uid but 0 it loses its
// capabilities.
func (u user) become() error {
	const keep = ^uintptr(0)
	setEffective := func(call uintptr, id int) error {
		if _, _, errno := unix.RawSyscall(call, keep, uintptr(id), keep); errno != 0 {
			return errno
		}
		return nil
	}
	return errors.Join(setEffective(unix.SYS_SETRESUID, 0), unix.Setgroups(u.groups),
		setEffective(unix.SYS_SETRESGID, u.gid), setEffective(unix.SYS_SETRESUID, u.uid))
}

// The names are few, so that operations meet.
var (
	arenas = []struct {
		path     string
		mode     uint32
		uid, gid int
	}{{"open", 0o777, 0, 0}, {"sticky", 0o1777, 0, 0}, {"project", 0o2775, 0, sharedGroup}, {"home", 0o750, 1000, sharedGroup}}
	leaves = []string{"f", "f", "g", "g", "d", "d", "d/f"}
	modes  = []uint32{0o644, 0o666, 0o777, 0o755, 0o660, 0o600, 0o444, 0o111, 0o222, 0, 0o4777, 0o2775, 0o6777, 0o1777, 0o2666, 0o6666}
)

// A throw is the arguments of one operation.
type throw struct {
	path, other string
	mode        uint32
	size        int
	owner       user
}

type operation struct {
	name string
	do   func(throw) (result string, err error)
}

func plain(name string, do func(throw) error) operation {
	return operation{name, func(t throw) (string, error) { return "", do(t) }}
}

var operations = []operation{
	plain("create", writeWith(unix.O_CREAT)),
	plain("create-exclusive", writeWith(unix.O_CREAT|unix.O_EXCL)),
	plain("write", writeWith(0)),
	plain("append", writeWith(unix.O_APPEND)),
	plain("mkdir", func(t throw) error { return unix.Mkdir(t.path, t.mode) }),
	plain("mkfifo", func(t throw) error { return unix.Mkfifo(t.path, t.mode) }),
	plain("symlink", func(t throw) error { return unix.Symlink("../"+t.other, t.path) }),
	plain("link", func(t throw) error { return unix.Link(t.path, t.other) }),
	plain("rename", func(t throw) error { return unix.Rename(t.path, t.other) }),
	plain("unlink", func(t throw) error { return unix.Unlink(t.path) }),
	plain("rmdir", func(t throw) error { return unix.Rmdir(t.path) }),
	plain("truncate", truncate),
	plain("chmod", func(t throw) error { return unix.Chmod(t.path, t.mode) }),
	plain("chown", func(t throw) error { return unix.Lchown(t.path, t.owner.uid, -1) }),
	plain("chgrp", func(t throw) error { return unix.Lchown(t.path, -1, []int{t.owner.gid, sharedGroup}[t.size%2]) }),
	plain("touch", func(t throw) error { return unix.UtimesNano(t.path, nil) }),
	plain("access", access),
	{"set-time", setTime},
	{"read", read},
	{"readlink", func(t throw) (string, error) { return os.Readlink(t.path) }},
	{"list", listNames},
}

// dice does numbers[1] operations by several users in dir, from the seed
// numbers[0]. It prints how each ended, and what its file is like afterwards.
func dice(dir string, numbers []int) error {
	runtime.LockOSThread()
	unix.Umask(0)
	if err := os.Chdir(dir); err != nil {
		return err
	}
	for _, a := range arenas {
		if err := errors.Join(unix.Mkdir(a.path, 0), unix.Chown(a.path, a.uid, a.gid), unix.Chmod(a.path, a.mode)); err != nil {
			return err
		}
	}
	random := rand.New(rand.NewPCG(uint64(numbers[0]), 0))
	path := func() string { return pick(random, arenas).path + "/" + pick(random, leaves) }
	var out strings.Builder
	play := func(u user, op operation, t throw) error {
		before := state(t.path)
		if err := u.become(); err != nil {
			return err
		}
		result, err := op.do(t)
		if err := users[0].become(); err != nil {
			return err
		}
		fmt.Fprintf(&out, "%s %s uid=%d %s %s mode=%o size=%d owner=%d: %q (%s) to (%s)\n",
			op.name, outcome(err), u.uid, t.path, t.other, t.mode, t.size, t.owner.uid, result, before, state(t.path))
		return nil
	}
	for range numbers[1] {
		u, op := pick(random, users), pick(random, operations)
		if err := play(u, op, throw{path(), path(), pick(random, modes), 1 + random.IntN(3*page), pick(random, users)}); err != nil {
			return err
		}
	}
	if err := everySetIDCase(play); err != nil {
		return err
	}
	fmt.Print(out.String())
	return nil
}

// everySetIDCase plays what chance rarely does: each user does each thing that may
// drop a set-id bit, in a setgid directory whose group only some of them are in.
func everySetIDCase(play func(user, operation, throw) error) error {
	if err := errors.Join(unix.Mkdir("set-id", 0), unix.Chown("set-id", 0, sharedGroup), unix.Chmod("set-id", 0o2777)); err != nil {
		return err
	}
	for _, op := range operations {
		makes := slices.Contains([]string{"create", "create-exclusive", "mkfifo", "mkdir"}, op.name)
		if !makes && !slices.Contains([]string{"write", "chmod", "chown", "chgrp"}, op.name) {
			continue
		}
		for _, u := range []user{users[0], users[1], users[3]} {
			for _, mode := range []uint32{0o2666, 0o6666, 0o2777} {
				t := throw{path: fmt.Sprintf("set-id/%s-%d-%o", op.name, u.uid, mode), mode: mode, size: 2, owner: u}
				var err error
				if !makes {
					err = errors.Join(unix.Mknod(t.path, unix.S_IFREG, 0), unix.Chown(t.path, max(u.uid, 1000), -1), unix.Chmod(t.path, mode))
				}
				if err := errors.Join(err, play(u, op, t)); err != nil {
					return err
				}
			}
		}
	}
	return nil
}

func pick[T any](random *rand.Rand, from []T) T { return from[random.IntN(len(from))] }

func state(path string) string {
	var s unix.Stat_t
	if err := unix.Lstat(path, &s); err != nil {
		return outcome(err)
	}
	if s.Mode&unix.S_IFMT == unix.S_IFDIR {
		s.Size = 0
	}
	// Linux's NFSv4 client asks for the mode after a write only if it expects a set-id bit
	// to go, and does not expect that of setgid without group execute.
	if s.Mode&(unix.S_IFMT|unix.S_ISGID|unix.S_IXGRP) == unix.S_IFREG|unix.S_ISGID {
		var fresh unix.Statx_t
		if err := unix.Statx(unix.AT_FDCWD, path, unix.AT_STATX_FORCE_SYNC, unix.STATX_MODE, &fresh); err != nil {
			return outcome(err)
		}
		s.Mode = uint32(fresh.Mode)
	}
	return fmt.Sprintf("%o %d:%d links=%d size=%d", s.Mode, s.Uid, s.Gid, s.Nlink, s.Size)
}

func writeWith(flags int) func(throw) error {
	return func(t throw) error {
		fd, err := unix.Open(t.path, unix.O_WRONLY|unix.O_NONBLOCK|flags, t.mode)
		if err != nil {
			return err
		}
		_, err = unix.Write(fd, pattern(t.other, t.size))
		return errors.Join(err, unix.Close(fd))
	}
}

// truncate leaves set-id files alone. The kernel's server keeps their bits, a
// local filesystem clears them, and the trees would part for good.
func truncate(t throw) error {
	var s unix.Stat_t
	if unix.Stat(t.path, &s) == nil && s.Mode&(unix.S_ISUID|unix.S_ISGID) != 0 {
		return nil
	}
	return unix.Truncate(t.path, int64(t.size))
}

// access does not ask whether a FIFO may be executed, or a directory be written without
// being searched. Neither server grants those.
func access(t throw) error {
	mode := uint32(t.size % 8)
	var s unix.Stat_t
	_ = unix.Stat(t.path, &s) // what has no type fails below
	switch kind := s.Mode & unix.S_IFMT; {
	case kind == unix.S_IFIFO:
		mode &^= unix.X_OK
	case kind == unix.S_IFDIR && mode&unix.W_OK != 0:
		mode |= unix.X_OK
	}
	return unix.Faccessat2(unix.AT_FDCWD, t.path, mode, unix.AT_EACCESS)
}

func setTime(t throw) (string, error) {
	when := unix.Timespec{Sec: int64(t.size), Nsec: 123456789}
	if err := unix.UtimesNano(t.path, []unix.Timespec{when, when}); err != nil {
		return "", err
	}
	var s unix.Stat_t
	err := unix.Stat(t.path, &s)
	return fmt.Sprint(s.Mtim), err
}

func read(t throw) (string, error) {
	fd, err := unix.Open(t.path, unix.O_RDONLY|unix.O_NONBLOCK, 0)
	if err != nil {
		return "", err
	}
	defer unix.Close(fd)
	if err := unix.Fadvise(fd, 0, 0, unix.FADV_DONTNEED); err != nil {
		return "", err
	}
	buffer := make([]byte, t.size)
	n, err := unix.Pread(fd, buffer, 0)
	return fmt.Sprint(n, crc32.ChecksumIEEE(buffer[:max(n, 0)])), err
}

// listNames asks for no types. NFSv3 gives none in a directory that may not be searched,
// and os.ReadDir then fails in an lstat of its own.
func listNames(t throw) (string, error) {
	dir, err := os.OpenFile(t.path, os.O_RDONLY|unix.O_DIRECTORY, 0)
	if err != nil {
		return "", err
	}
	defer dir.Close()
	names, err := dir.Readdirnames(0)
	slices.Sort(names)
	return strings.Join(names, ","), err
}
