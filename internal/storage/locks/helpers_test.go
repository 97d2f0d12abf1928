package locks

import (
	"errors"
	"fmt"
	"net/netip"
	"os"
	"path/filepath"
	"slices"
	"sync/atomic"
	"testing"
	"time"

	"go.uber.org/goleak"
	"golang.org/x/sys/unix"

	"github.com/nfsrdma/nfsrdma/internal/testing/wait"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

// failer is what testing.TB and rapid.T have in common.
type failer interface {
	Helper()
	Fatalf(format string, args ...any)
}

func is(t failer, err, want error) {
	t.Helper()
	if !errors.Is(err, want) {
		t.Fatalf("got %v, want %v", err, want)
	}
}

// A site is a table and a directory of files.
type site struct {
	*Table
	tb          testing.TB
	dir         string
	descriptors atomic.Int64
}

func newSite(tb testing.TB, cfg Config) *site {
	dir, err := filepath.EvalSymlinks(tb.TempDir())
	is(tb, err, nil)
	s := &site{Table: New(cfg), tb: tb, dir: dir}
	tb.Cleanup(func() {
		s.Close()
		s.expectEmpty(tb)
	})
	return s
}

func (s *site) expectEmpty(t failer) {
	t.Helper()
	s.mu.Lock()
	defer s.mu.Unlock()
	if n := s.descriptors.Load(); n != 0 || len(s.byKey)+len(s.byInode)+len(s.accounts)+len(s.waits) != 0 {
		t.Fatalf("left behind: %d descriptors, %v, %v, %v, %v", n, s.byKey, s.byInode, s.accounts, s.waits)
	}
}

type counted struct {
	fd   int
	open *atomic.Int64
}

func (c counted) Fd() int { return c.fd }

func (c counted) Close() error {
	c.open.Add(-1)
	return unix.Close(c.fd)
}

func (s *site) path(name string) string { return filepath.Join(s.dir, name) }

// file makes a file if it is missing.
func (s *site) file(name string) File {
	path := s.path(name)
	is(s.tb, os.WriteFile(path, nil, 0o600), nil)
	return File{Key: Key(name), Open: func(write bool) (Descriptor, error) {
		flags := unix.O_RDONLY
		if write {
			flags = unix.O_RDWR
		}
		fd, err := unix.Open(path, flags|unix.O_CLOEXEC, 0)
		if err != nil {
			return nil, err
		}
		s.descriptors.Add(1)
		return counted{fd, &s.descriptors}, nil
	}}
}

// local opens the file f as a program on the server does.
func (s *site) local() *os.File {
	f, err := os.OpenFile(s.path("f"), os.O_RDWR|os.O_CREATE, 0o600)
	is(s.tb, err, nil)
	s.tb.Cleanup(func() { f.Close() })
	return f
}

// hold sets a lock of f's own. A traditional one would be dropped whenever the
// table, which is in the same process, closes the file.
func hold(f *os.File, kind int16, start, length int64) error {
	return unix.FcntlFlock(f.Fd(), unix.F_OFD_SETLK, &unix.Flock_t{Type: kind, Start: start, Len: length})
}

type hostname string

func (n hostname) Name() string { return string(n) }

func process(host byte, pid uint32) Owner {
	return Owner{Client: Client{netip.AddrFrom4([4]byte{192, 0, 2, host}), hostname(fmt.Sprint("node", host))}, OwnerID: localProcess(pid)}
}

var alice, bob, carol = process(1, 1), process(2, 2), process(3, 3)

func shared(o Owner, first, last int64) Lock    { return Lock{o, Range{first, last}, Shared} }
func exclusive(o Owner, first, last int64) Lock { return Lock{o, Range{first, last}, Exclusive} }

func (s *site) expect(held []Lock, waiting ...Lock) {
	s.tb.Helper()
	var gotHeld, gotWaiting []Lock
	for _, e := range s.List() {
		if e.Waiting {
			gotWaiting = append(gotWaiting, e.Lock)
		} else {
			gotHeld = append(gotHeld, e.Lock)
		}
	}
	if !slices.Equal(gotHeld, held) || !slices.Equal(gotWaiting, waiting) {
		s.tb.Fatalf("held %v and waiting %v, want %v and %v", gotHeld, gotWaiting, held, waiting)
	}
}

// wait queues a lock, and returns where its grant arrives.
func (s *site) wait(f File, l Lock) chan *Grant {
	s.tb.Helper()
	grants := make(chan *Grant, 1)
	is(s.tb, s.Lock(f, l, func(g *Grant) { grants <- g }), ErrQueued)
	return grants
}

func receive(t *testing.T, grants chan *Grant) *Grant {
	t.Helper()
	select {
	case g := <-grants:
		return g
	case <-time.After(wait.Patience):
		t.Fatal("no grant")
		return nil
	}
}
