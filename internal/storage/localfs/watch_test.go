package localfs

import (
	"encoding/binary"
	"errors"
	"sync"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/nfsrdma/nfsrdma/internal/testing/wait"
)

// watchCloses returns a function that counts the IN_CLOSE_WRITE events in a
// directory since its last call. A watch folder takes one for the end of a file.
func (s *site) watchCloses(dir string) func() int {
	fd, err := unix.InotifyInit1(unix.IN_NONBLOCK | unix.IN_CLOEXEC)
	must(s.t, err)
	s.t.Cleanup(func() { unix.Close(fd) })
	must(s.t, second(unix.InotifyAddWatch(fd, s.path(dir), unix.IN_CLOSE_WRITE)))
	return func() (count int) {
		buf := make([]byte, 1<<16)
		n, _ := unix.Read(fd, buf)
		for events := buf[:max(n, 0)]; len(events) > 0; count++ {
			nameSize := binary.NativeEndian.Uint32(events[unix.SizeofInotifyEvent-4:])
			events = events[unix.SizeofInotifyEvent+nameSize:]
		}
		return count
	}
}

// pause does to a file what a client's silence of a few seconds would.
func (s *site) pause(h *Handle) {
	n := s.open(h).node
	n.inode.epoch.Add(1)
	n.release()
	s.sweep(now()+1, false)
	wait.Eventually(s.t, "the sweep ends", func() bool { return n.refs.Load() == 0 || n.refs.Load() == 1 && s.nodes.holds(n) })
}

func (t *nodeTable) holds(n *node) bool {
	s := t.lock(&n.handle)
	defer s.mu.Unlock()
	return s.nodes[n.handle] == n
}

func TestWatchersSeeOneCloseWhenAFileIsComplete(t *testing.T) {
	create := func(mode CreateMode) func(*site, *Call) *Handle {
		return func(s *site, c *Call) *Handle {
			o, _, err := s.Create(c, s.root, []byte("new"), &CreateHow{Mode: mode})
			must(s.t, err)
			return &o.Handle
		}
	}
	for name, open := range map[string]func(*site, *Call) *Handle{
		"created":             create(Guarded),
		"created exclusively": create(Exclusive),
		"truncated": func(s *site, c *Call) *Handle {
			h := s.find("old")
			must(s.t, second(s.SetAttr(c, h, &Change{Set: SetSize}, nil)))
			return h
		},
	} {
		t.Run(name, func(t *testing.T) {
			s := onDisk(t, func(string) error { return nil })
			s.put("old", "data", 0o666)
			c, closes := s.owner(), s.watchCloses("")
			h := open(s, c)
			for step := range 3 {
				s.pause(h)
				var writes sync.WaitGroup
				for range 16 {
					writes.Go(func() { fails(t, s.write(c, h, "x"), nil) })
				}
				if writes.Wait(); closes() != 0 {
					t.Fatalf("the file was closed before round %d of its writes ended", step)
				}
			}
			must(t, third(s.Commit(c, h)))
			s.pause(h)
			seen := 0
			wait.Eventually(t, "the file is closed", func() bool { seen += closes(); return seen > 0 })
			equal(t, seen, 1)
		})
	}
}

func TestAnOpenWriterLosesItsRightsToo(t *testing.T) {
	const appendOnly, immutable = 0x20, 0x10 // chattr(1)
	s := impersonating(t)
	h := s.file("f", "", 0o666)
	must(t, s.write(bob, h, "x"))
	must(t, unix.Chmod(s.path("f"), 0o644))
	s.pause(h)
	fails(t, s.write(bob, h, "x"), unix.EACCES)

	must(t, errors.Join(unix.Chmod(s.path("f"), 0o666), s.write(bob, h, "x")))
	fd, err := unix.Open(s.path("f"), unix.O_RDONLY|unix.O_CLOEXEC, 0)
	must(t, err)
	defer unix.Close(fd)
	usual, err := unix.IoctlGetInt(fd, unix.FS_IOC_GETFLAGS)
	for _, flag := range []int{appendOnly, immutable} {
		if err != nil || unix.IoctlSetPointerInt(fd, unix.FS_IOC_SETFLAGS, usual|flag) != nil {
			t.Skip("chattr is not possible here")
		}
		s.pause(h)
		refusal := s.write(bob, h, "x")
		must(t, unix.IoctlSetPointerInt(fd, unix.FS_IOC_SETFLAGS, usual))
		fails(t, refusal, unix.EPERM)
	}
}

func TestFinishWritingClosesOnlyWhatIsCommitted(t *testing.T) {
	s := onDisk(t, func(string) error { return nil })
	h := s.file("f", "", 0o666)
	closes, f := s.watchCloses(""), s.open(h)
	defer f.Close()
	must(t, s.write(s.c, h, "x"))
	s.FinishWriting(f.Identity())
	equal(t, closes(), 0)

	must(t, third(s.Commit(s.c, h)))
	s.FinishWriting(f.Identity())
	equal(t, closes(), 1)
	must(t, s.write(s.c, h, "y"))
	s.holds(h, "y")
}
