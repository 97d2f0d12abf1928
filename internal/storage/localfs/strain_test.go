package localfs

import (
	"errors"
	"os"
	"sync"
	"sync/atomic"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/nfsrdma/nfsrdma/internal/testing/wait"
)

// A disk that is failing is also slow, so this is when the report matters.
func TestASlowWriteIsFlushedBeforeItsFileCloses(t *testing.T) {
	for name, meanwhile := range map[string]func(*site, *Handle){
		"a sweep": func(s *site, _ *Handle) { s.sweep(forever, false) },
		"many callers": func(s *site, h *Handle) {
			for id := range uint32(64) {
				s.rights(user(5000+id, 5000), h)
			}
		},
	} {
		t.Run(name, func(t *testing.T) {
			var broken atomic.Bool
			s := onDisk(t, func(string) error {
				if broken.Swap(false) {
					return unix.EIO
				}
				return nil
			})
			h := s.file("f", "", 0o644)
			n := s.open(h).node
			// The write must not have to open the file, which takes the lock.
			must(t, errors.Join(s.write(s.c, h, "x"), third(s.Commit(s.c, h))))
			before, d := n.currentVerifier(), n.anyDescriptor()
			d.Release()
			var writer sync.WaitGroup
			n.inode.change.Lock()
			writer.Go(func() { fails(t, s.write(s.c, h, "x"), nil) })
			wait.Eventually(t, "the write has its descriptor", func() bool { return d.users.Load() == 1 })
			meanwhile(s, h)
			wait.Eventually(t, "the sweep ends", func() bool { return n.refs.Load() == 3 })
			broken.Store(true)
			n.inode.change.Unlock()
			writer.Wait()
			n.release()
			s.forget()
			if n.currentVerifier() == before {
				t.Error("the file was closed without a flush")
			}
		})
	}
}

// The last close of a removed file frees its blocks, which a call that must not wait cannot afford.
func TestACallNeverClosesAFileItself(t *testing.T) {
	s := newSite(t)
	h := s.file("f", "data", 0o644)
	s.is(h, nil)
	n := s.open(h).node
	must(t, second(s.Remove(s.c, s.root, []byte("f"))))
	// Closing a node takes this lock, so a call that closed one would never return.
	shard := s.inodes.lock(n.inode.key)
	var returned atomic.Bool
	go func() { n.release(); returned.Store(true) }()
	func() {
		defer shard.mu.Unlock()
		wait.Eventually(t, "the call returns", returned.Load)
	}()
	wait.Eventually(t, "the file is closed", func() bool { return s.Stats().Descriptors == 1 })
}

// withDescriptors runs f while the process can open only that many more.
func withDescriptors(t *testing.T, spare int, f func()) {
	var limit unix.Rlimit
	must(t, unix.Getrlimit(unix.RLIMIT_NOFILE, &limit))
	must(t, unix.Setrlimit(unix.RLIMIT_NOFILE, &unix.Rlimit{Cur: 128, Max: limit.Max}))
	defer func() { must(t, unix.Setrlimit(unix.RLIMIT_NOFILE, &limit)) }()
	var taken []int
	for fd, err := unix.Dup(0); err == nil; fd, err = unix.Dup(0) {
		taken = append(taken, fd)
	}
	for i, fd := range taken {
		if i < spare {
			unix.Close(fd)
		} else {
			defer unix.Close(fd)
		}
	}
	f()
}

// EMFILE reaches the client as JUKEBOX, and it calls again.
func TestACallThatLacksDescriptorsCanBeRepeated(t *testing.T) {
	eachWay(t, func(t *testing.T, s *site) {
		c, name := with(s.owner(), func(c *Call) { c.Async = true }), []byte("new")
		for what, call := range map[string]func() error{
			"exclusive": func() error { return third(s.Create(c, s.root, name, &CreateHow{Mode: Exclusive})) },
			"guarded":   func() error { return third(s.Create(c, s.root, name, &CreateHow{Mode: Guarded})) },
			"mkdir":     func() error { return third(s.Mkdir(c, s.root, name, &Change{})) },
			"symlink":   func() error { return third(s.Symlink(c, s.root, name, name, &Change{})) },
			"mknod":     func() error { return third(s.Mknod(c, s.root, name, FIFO, Device{}, &Change{})) },
		} {
			for spare := range 4 {
				s.forget()
				s.is(s.root, nil)
				var err error
				withDescriptors(t, spare, func() { err = call() })
				if errors.Is(err, unix.EMFILE) {
					err = call()
				}
				if err != nil {
					t.Errorf("%s with %d descriptors to spare: %v", what, spare, err)
				}
				must(t, os.Remove(s.path("new")))
			}
		}
	})
}
