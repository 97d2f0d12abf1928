package localfs

import (
	"bytes"
	"errors"
	"fmt"
	"math"
	"math/rand/v2"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/nfsrdma/nfsrdma/internal/testing/wait"
)

func TestDataMatchesAModel(t *testing.T) {
	s := newSite(t)
	c, random := s.owner(), rand.New(rand.NewPCG(1, 2))
	c = with(c, func(c *Call) { c.Async = true })
	h := new(s.create(c, s.root, "f", 0o600).Handle)
	var model []byte
	grow := func(size int) { model = append(model, make([]byte, max(size-len(model), 0))...) }
	for i := range 500 {
		off, buf := random.IntN(20000), bytes.Repeat([]byte{byte(i)}, 1+random.IntN(9000))
		switch random.IntN(4) {
		case 0:
			must(t, second(s.Write(c, h, uint64(off), buf, Unstable)))
			grow(off + len(buf))
			copy(model[off:], buf)
		case 1:
			must(t, second(s.SetAttr(c, h, &Change{Set: SetSize, Size: uint64(off)}, nil)))
			grow(off)
			model = model[:off]
		default:
			var err error
			n, eof, attr, cached := s.CachedRead(c, h, uint64(off), buf)
			if !cached {
				n, eof, attr, err = s.Read(c, h, uint64(off), buf)
			}
			want := model[min(off, len(model)):min(off+len(buf), len(model))]
			if err != nil || !bytes.Equal(buf[:n], want) || eof != (off+len(buf) >= len(model)) || attr.Size != uint64(len(model)) {
				t.Fatalf("step %d: %d bytes, eof %v, %v; want %d", i, n, eof, err, len(want))
			}
		}
	}
}

func TestExtremeOffsets(t *testing.T) {
	s := newSite(t)
	h, buf := s.file("f", "data", 0o644), make([]byte, 8)
	for _, off := range []uint64{math.MaxInt64 - 1, math.MaxInt64, math.MaxUint64} {
		if n, eof, _, err := s.Read(s.c, h, off, buf); n != 0 || !eof || err != nil {
			t.Errorf("at %d: %d, %v, %v", off, n, eof, err)
		}
		fails(t, second(s.Write(s.c, h, off, buf, Unstable)), unix.EFBIG)
	}
	fails(t, second(s.SetAttr(s.c, h, &Change{Set: SetSize, Size: 1 << 63}, nil)), unix.EFBIG)
	w, err := s.Write(s.c, h, 5<<30, buf, Unstable)
	must(t, err)
	equal(t, w.After.Size, 5<<30+8)
}

func TestCachedAnswersOpenNothing(t *testing.T) {
	s := newSite(t)
	h := s.file("f", "data", 0o644)
	answers := func() (attr, access, read bool) {
		_, attr = s.CachedAttr(s.c, h)
		_, _, access = s.CachedAccess(s.c, h, MayRead)
		_, _, _, read = s.CachedRead(s.c, h, 0, make([]byte, 8))
		return attr, access, read
	}
	s.forget()
	if attr, access, read := answers(); attr || access || read {
		t.Error("a file that is closed has an answer")
	}
	equal(t, s.Stats().Descriptors, 0)
	if s.traits().local {
		wait.Eventually(t, "a cached file needs no wait", func() bool {
			s.rights(s.c, h)
			attr, access, _ := answers()
			return attr && access
		})
	}
	s.holds(h, "data")
}

// openHere counts the process's descriptors within the site.
func (s *site) openHere() (count int) {
	fds, _ := filepath.Glob(procFDs + "/*")
	for _, fd := range fds {
		if path, _ := os.Readlink(fd); strings.HasPrefix(path, s.base) {
			count++
		}
	}
	return count
}

func TestIdleDescriptorsClose(t *testing.T) {
	t.Parallel()
	s := newSite(t)
	polled, idle := s.file("polled", "", 0o755), s.file("idle", "", 0o644)
	must(t, errors.Join(s.write(s.c, polled, "x"), s.write(s.c, idle, "x"), second(s.read(s.c, idle))))
	must(t, errors.Join(third(s.Commit(s.c, polled)), third(s.Commit(s.c, idle))))
	// A client that only asks for attributes must not keep a program from running.
	wait.Eventually(t, "only the polled file and the root are open", func() bool {
		s.is(polled, nil)
		return s.Stats().Descriptors == 1 && s.openHere() == 2
	})
}

func TestRemoveClosesAtOnce(t *testing.T) {
	s := newSite(t)
	h := s.file("f", "", 0o644)
	must(t, errors.Join(s.write(s.c, h, "x"), second(s.Remove(s.c, s.root, []byte("f")))))
	equal(t, s.Stats().Descriptors, 1)
	fails(t, s.write(s.c, h, "x"), unix.ESTALE)
	equal(t, s.Stats().Syncs <= 1, true)
}

func TestADescriptorInUseOutlastsItsName(t *testing.T) {
	s := newSite(t)
	f := s.open(s.file("f", "data", 0o644))
	d, err := f.Reader(s.c)
	must(t, err)
	defer f.Close()
	defer d.Release()
	must(t, second(s.Remove(s.c, s.root, []byte("f"))))
	s.sweep(forever, false)
	buf := make([]byte, 4)
	must(t, second(unix.Pread(d.Fd(), buf, 0)))
	equal(t, string(buf), "data")
}

func TestPinnedFileOutlastsIdlenessAndItsName(t *testing.T) {
	eachWay(t, func(t *testing.T, s *site) {
		h := s.file("f", "data", 0o644)
		f := s.open(h)
		pin := f.Pin(false)
		f.Close()
		s.sweep(forever, false)
		must(t, second(s.Remove(s.c, s.root, []byte("f"))))
		must(t, second(f.Write(s.c, 4, []byte("base"), FileSync)))
		s.holds(h, "database")
		pin.Release()
		s.is(h, unix.ESTALE)
		s.forget()
		equal(t, s.openHere(), 0)
	})
}

func TestPrivateDescriptors(t *testing.T) {
	s := newSite(t, func(s *site) { s.cfg.MaxDescriptors = 4 })
	h := s.file("f", "", 0o644)
	for _, want := range []error{nil, unix.EAGAIN} {
		p, err := s.OpenPrivate(s.c, h, true)
		must(t, err)
		defer p.Close()
		fails(t, unix.FcntlFlock(uintptr(p.Fd()), unix.F_OFD_SETLK, &unix.Flock_t{Type: unix.F_WRLCK}), want)
		s.forget()
	}
	fails(t, second(s.OpenPrivate(s.c, h, false)), unix.ENOLCK)
	fails(t, s.MayLock(s.c, s.root, false), unix.EINVAL)
	if s.Impersonates() {
		must(t, s.MayLock(bob, h, false))
		fails(t, second(s.OpenPrivate(bob, h, true)), unix.EACCES)
	}
}

func TestCookiesOutlastChangesAndRestarts(t *testing.T) {
	s := newSite(t)
	if s.traits().layered || s.traits().memory {
		t.Skip("this filesystem's cookies may be positions in a list")
	}
	const count = 600
	for i := range count {
		s.put(fmt.Sprint("f", i), "", 0o644)
	}
	seen := make(map[string]int)
	for cookie, eof := uint64(0), false; !eof; s.restart() {
		var page []string
		var err error
		eof, _, err = s.ReadDir(s.c, s.root, cookie, 1024, false, func(e *Entry) bool {
			if len(page) == 70 {
				return false
			}
			page, cookie = append(page, string(e.Name)), e.Cookie
			return true
		})
		must(t, err)
		for i, name := range page {
			if name[0] != 'f' {
				continue
			}
			if seen[name]++; i%2 == 0 {
				must(t, os.Remove(s.path(name)))
				s.put("new"+name, "", 0o644)
			}
		}
	}
	equal(t, len(seen), count)
	for _, times := range seen {
		equal(t, times, 1)
	}
}

// Each change's Before must be some other change's After, or a client would miss one.
func TestWCCFormsAChain(t *testing.T) {
	s := newSite(t)
	s.c.Async = true
	var mu sync.Mutex
	var calls sync.WaitGroup
	h, next := s.file("f", "", 0o644), make(map[uint64]uint64)
	for i := range uint64(32) {
		calls.Go(func() {
			wcc, err := s.SetAttr(s.c, h, &Change{Set: SetSize, Size: i + 1}, nil)
			fails(t, err, nil)
			equal(t, wcc.After.Size, i+1)
			mu.Lock()
			defer mu.Unlock()
			next[wcc.Before.Size] = wcc.After.Size
		})
	}
	calls.Wait()
	equal(t, len(next), 32)
}

func TestCallsAtOnceLeakNothing(t *testing.T) {
	for _, way := range []func(*site){func(*site) {}, byHints} {
		s := newSite(t, way, func(s *site) { s.cfg.MaxDescriptors = 6 })
		s.mkdirAll("a/b")
		dirs, c := []*Handle{s.root, s.find("a"), s.find("a/b")}, with(s.owner(), func(c *Call) { c.Async = true })
		var calls sync.WaitGroup
		for seed := range uint64(8) {
			calls.Go(func() {
				random := rand.New(rand.NewPCG(seed, 0))
				pick := func() (*Handle, []byte) { return dirs[random.IntN(3)], fmt.Append(nil, random.IntN(4)) }
				for range 100 {
					dir, name := pick()
					other, otherName := pick()
					o, _, err := s.Create(c, dir, name, &CreateHow{Attr: Change{Set: SetSize | SetMode, Mode: 0o444}})
					errs := []error{err}
					if err == nil {
						errs = append(errs, s.write(c, &o.Handle, "x"), second(s.read(c, &o.Handle)), third(s.Link(c, &o.Handle, other, otherName)))
					}
					errs = append(errs, third(s.Rename(c, dir, name, other, otherName)), second(s.Remove(c, other, name)))
					for _, err := range errs {
						// Opening a handle can give ENOMEM while its inode number passes to a new file.
						again := errors.Is(err, unix.EAGAIN) || errors.Is(err, unix.ENOMEM)
						if err != nil && !missed(err) && !errors.Is(err, unix.ESTALE) && !errors.Is(err, unix.EEXIST) && !errors.Is(err, unix.EPERM) && !again {
							t.Error(err)
						}
					}
					if random.IntN(20) == 0 {
						s.sweep(forever, false)
					}
				}
			})
		}
		calls.Wait()
		s.stop()
		equal(t, s.openHere(), 0)
	}
}

func TestAttributesFromOpeningServeOnce(t *testing.T) {
	s := newSite(t)
	h := s.file("f", "", 0o644)
	modeFor := func(f File, c *Call) uint32 {
		attr, err := f.AttrFor(c)
		must(t, err)
		return attr.Mode
	}
	openOnce := func() (File, *Call) {
		s.forget()
		c := with(s.c, func(*Call) {})
		f, err := s.OpenOnce(c, h)
		must(t, err)
		return f, c
	}

	f, c := openOnce()
	first, err := f.AttrFor(c)
	must(t, err)
	plain, err := f.GetAttr()
	must(t, err)
	equal(t, first, plain)
	must(t, unix.Chmod(s.path("f"), 0o640))
	equal(t, modeFor(f, c), 0o640)
	f.Close()

	f, c = openOnce()
	defer f.Close()
	must(t, s.chmod(s.c, h, 0o600))
	equal(t, modeFor(f, c), 0o600) // or rights that were just withdrawn would be kept
}
