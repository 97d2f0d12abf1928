package localfs

import (
	"bytes"
	"errors"
	"log/slog"
	"math"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/nfsrdma/nfsrdma/internal/testing/wait"
)

// A site is an FS that exports one temporary directory.
type site struct {
	*FS
	t       testing.TB
	cfg     Config
	deny    error // what name_to_handle_at answers after the next start
	base    string
	exports []Export
	c       *Call // the user who runs the test
	root    *Handle
	logged  logBuffer
}

type logBuffer struct {
	mu sync.Mutex
	b  bytes.Buffer
}

func (l *logBuffer) Write(p []byte) (int, error) {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.b.Write(p)
}

func (l *logBuffer) has(text string) bool {
	l.mu.Lock()
	defer l.mu.Unlock()
	return strings.Contains(l.b.String(), text)
}

func newSite(t testing.TB, options ...func(*site)) *site {
	t.Helper()
	base, err := filepath.EvalSymlinks(t.TempDir())
	must(t, err)
	s := &site{t: t, base: base, c: user(uint32(os.Geteuid()), uint32(os.Getegid()))}
	s.cfg = Config{Key: [32]byte{1}, Logger: slog.New(slog.NewTextHandler(&s.logged, nil))}
	s.exports = []Export{{Path: s.path("")}}
	s.mkdirAll("")
	must(t, os.Chmod(s.path(""), 0o777))
	for _, option := range options {
		option(s)
	}
	s.start()
	t.Cleanup(s.stop)
	s.root = s.mount(0)
	return s
}

// byHints makes a server find files by name even if it could open handles.
func byHints(s *site) { s.deny = unix.EPERM }

// eachWay runs a test with the kernel's handles, and with that call refused.
func eachWay(t *testing.T, test func(*testing.T, *site)) {
	t.Run("kernel handles", func(t *testing.T) { test(t, newSite(t)) })
	t.Run("refused", func(t *testing.T) { test(t, newSite(t, byHints)) })
}

func (s *site) start() {
	var err error
	s.FS, err = New(s.cfg)
	must(s.t, err)
	s.denyHandle = s.deny
	must(s.t, s.SetExports(s.exports))
}

func (s *site) stop() {
	must(s.t, s.Close())
	if left := s.Stats(); left.Descriptors != 0 || left.Threads != 0 {
		s.t.Errorf("after Close: %+v", left)
	}
	for _, e := range *s.FS.exports.Load() {
		if len(e.volumes) != 0 {
			s.t.Errorf("%s is still open", e.Path)
		}
	}
}

func (s *site) restart() {
	s.stop()
	s.start()
}

// forget closes what is idle, as two seconds would.
func (s *site) forget() {
	s.sweep(forever, false)
	wait.Eventually(s.t, "descriptors close", func() bool { return s.nodes.open.Load() == s.nodes.private.Load() })
}

func (s *site) mount(export int) *Handle {
	s.t.Helper()
	h, err := s.Mount(s.c, s.exports[export].ID(), "")
	must(s.t, err)
	return &h
}

func (s *site) path(name string) string { return filepath.Join(s.base, "export", name) }

func (s *site) mkdirAll(name string) { must(s.t, os.MkdirAll(s.path(name), 0o777)) }

// put makes a file behind the server's back.
func (s *site) put(name, content string, mode uint32) {
	s.t.Helper()
	s.mkdirAll(filepath.Dir(name))
	must(s.t, os.WriteFile(s.path(name), []byte(content), 0o600))
	must(s.t, unix.Chmod(s.path(name), mode))
}

func (s *site) file(name, content string, mode uint32) *Handle {
	s.t.Helper()
	s.put(name, content, mode)
	return s.find(name)
}

func (s *site) move(from, to string) { must(s.t, os.Rename(s.path(from), s.path(to))) }

func (s *site) find(path string) *Handle {
	s.t.Helper()
	h := *s.root
	for name := range strings.SplitSeq(path, "/") {
		o, _, err := s.Lookup(s.c, &h, []byte(name))
		must(s.t, err)
		h = o.Handle
	}
	return &h
}

func (s *site) create(c *Call, dir *Handle, name string, mode uint32) Object {
	s.t.Helper()
	o, _, err := s.Create(c, dir, []byte(name), &CreateHow{Mode: Guarded, Attr: Change{Set: SetMode, Mode: mode}})
	must(s.t, err)
	return o
}

// attr waits as a client does.
func (s *site) attr(h *Handle) (attr Attr, err error) {
	wait.Eventually(s.t, "the search ends", func() bool {
		attr, err = s.GetAttr(s.c, h)
		return !errors.Is(err, unix.EAGAIN)
	})
	return attr, err
}

func (s *site) is(h *Handle, want error) {
	s.t.Helper()
	_, err := s.attr(h)
	fails(s.t, err, want)
}

func (s *site) read(c *Call, h *Handle) (string, error) {
	buf := make([]byte, 100)
	n, _, _, err := s.Read(c, h, 0, buf)
	return string(buf[:n]), err
}

func (s *site) holds(h *Handle, want string) {
	s.t.Helper()
	s.is(h, nil)
	got, err := s.read(s.c, h)
	must(s.t, err)
	equal(s.t, got, want)
}

func (s *site) write(c *Call, h *Handle, data string) error {
	_, err := s.Write(c, h, 0, []byte(data), Unstable)
	return err
}

func (s *site) chmod(c *Call, h *Handle, mode uint32) error {
	_, err := s.SetAttr(c, h, &Change{Set: SetMode, Mode: mode}, nil)
	return err
}

func (s *site) stat(name string) (st unix.Stat_t) {
	s.t.Helper()
	must(s.t, unix.Lstat(s.path(name), &st))
	return st
}

func (s *site) list(c *Call, dir *Handle) map[string]Entry {
	s.t.Helper()
	entries := make(map[string]Entry)
	_, _, err := s.ReadDir(c, dir, 0, math.MaxInt32, true, func(e *Entry) bool {
		entries[string(e.Name)] = *e
		return true
	})
	must(s.t, err)
	return entries
}

// volume is good only for what never changes in it.
func (s *site) volume() *volume {
	root := s.open(s.root)
	defer root.Close()
	return root.vol
}

func (s *site) traits() traits {
	var st unix.Statfs_t
	must(s.t, unix.Statfs(s.path(""), &st))
	return traitsOf(&st)
}

func user(uid, gid uint32, groups ...uint32) *Call {
	return &Call{Cred: Cred{UID: uid, GID: gid, Groups: groups}}
}

func with(c *Call, change func(*Call)) *Call {
	changed := *c
	change(&changed)
	return &changed
}

func must(t testing.TB, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func fails(t testing.TB, err, want error) {
	t.Helper()
	if !errors.Is(err, want) {
		t.Errorf("got the error %v, want %v", err, want)
	}
}

func equal[T comparable](t testing.TB, got, want T) {
	t.Helper()
	if got != want {
		t.Errorf("got %+v, want %+v", got, want)
	}
}

func second[A any](_ A, err error) error        { return err }
func third[A, B any](_ A, _ B, err error) error { return err }
