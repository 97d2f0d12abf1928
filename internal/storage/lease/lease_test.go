package lease

import (
	"errors"
	"os"
	"os/exec"
	"os/signal"
	"path/filepath"
	"strconv"
	"strings"
	"sync/atomic"
	"testing"

	"go.uber.org/goleak"
	"golang.org/x/sys/unix"

	"github.com/nfsrdma/nfsrdma/internal/testing/wait"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func newWatcher(t *testing.T) *Watcher {
	w, err := NewWatcher()
	must(t, err)
	t.Cleanup(func() { must(t, w.Close()) })
	return w
}

// A leased is a file named f in a directory of its own.
type leased struct {
	*Lease
	t      *testing.T
	path   string
	breaks atomic.Int32
}

func open(t *testing.T, path string, flags int) int {
	fd, err := unix.Open(path, flags|unix.O_CLOEXEC, 0o644)
	must(t, err)
	t.Cleanup(func() { unix.Close(fd) })
	return fd
}

func newFile(t *testing.T) (path string, fd int) {
	path = filepath.Join(t.TempDir(), "f")
	fd = open(t, path, unix.O_RDONLY|unix.O_CREAT)
	if !worksFor(t, fd) {
		t.Skip("the temporary directory's filesystem gets no leases")
	}
	return path, fd
}

func worksFor(t *testing.T, fd int) bool {
	var s unix.Statfs_t
	must(t, unix.Fstatfs(fd, &s))
	return Works(&s)
}

func take(t *testing.T, w *Watcher) *leased {
	path, fd := newFile(t)
	f := &leased{t: t, path: path}
	var err error
	f.Lease, err = w.Take(fd, func() { f.breaks.Add(1) })
	must(t, err)
	t.Cleanup(f.Release)
	return f
}

func (f *leased) shell(script string) *exec.Cmd {
	cmd := exec.CommandContext(f.t.Context(), "sh", "-ec", script)
	cmd.Dir = filepath.Dir(f.path)
	return cmd
}

// contest begins a break, and does not wait for its end.
func (f *leased) contest() {
	if _, err := unix.Open(f.path, unix.O_WRONLY|unix.O_NONBLOCK, 0); !errors.Is(err, unix.EAGAIN) {
		f.t.Fatalf("an open for writing gave %v", err)
	}
}

func (f *leased) awaitBreak() {
	wait.Eventually(f.t, "the lease breaks", func() bool { return f.breaks.Load() > 0 })
}

// hasBreaks first waits until both queues have passed on all earlier events.
func (f *leased) hasBreaks(want int32) {
	f.t.Helper()
	signalled, watched := take(f.t, f.w), take(f.t, f.w)
	signalled.contest()
	must(f.t, os.Remove(watched.path))
	signalled.awaitBreak()
	watched.awaitBreak()
	if got := f.breaks.Load(); got != want {
		f.t.Errorf("%d breaks, want %d", got, want)
	}
}

func TestAWriterWaitsForTheRelease(t *testing.T) {
	for _, script := range []string{"echo x >> f", "echo x > f"} {
		f, bystander := take(t, newWatcher(t)), take(t, newWatcher(t))
		cmd := f.shell(script)
		must(t, cmd.Start())
		f.awaitBreak()
		f.hasBreaks(1)
		if info, err := os.Stat(f.path); err != nil || info.Size() != 0 {
			t.Errorf("the writer did not wait: %v, %v", info, err)
		}
		f.Release()
		must(t, cmd.Wait())
		bystander.hasBreaks(0)
	}
}

func TestOtherChangesBreakOnce(t *testing.T) {
	w := newWatcher(t)
	for _, script := range []string{
		"chmod 600 f; chmod 640 f", "chown $(id -u) f", "touch -c -h f", "touch -c -h -m f", "ln f g", "rm f", "mv f g", "echo > g; mv g f",
	} {
		t.Run(script, func(t *testing.T) {
			f := take(t, w)
			must(t, f.shell(script).Run())
			f.hasBreaks(1)
		})
	}
	t.Run("setxattr", func(t *testing.T) {
		f := take(t, w)
		if err := unix.Setxattr(f.path, "user.k", nil, 0); err != nil {
			t.Skip(err)
		}
		f.contest()
		f.hasBreaks(1)
	})
}

func TestReadsBreakNothing(t *testing.T) {
	f := take(t, newWatcher(t))
	must(t, f.shell("cat f; ls -l; touch -c -h -a f; echo > g").Run())
	f.hasBreaks(0)
}

func TestALateSignalSparesTheNextLease(t *testing.T) {
	w := newWatcher(t)
	f := take(t, w)
	w.mu.Lock()
	f.contest()
	f.remove()
	w.mu.Unlock()
	var err error
	f.Lease, err = w.Take(f.fd, func() { f.breaks.Add(1) })
	must(t, err)
	f.hasBreaks(0)
	f.Release()
	must(t, f.shell("echo > f; rm f").Run())
	f.hasBreaks(0)
}

func TestRefusals(t *testing.T) {
	w := newWatcher(t)
	refuses := func(fd int, want error) {
		t.Helper()
		if _, err := w.Take(fd, func() {}); !errors.Is(err, want) {
			t.Errorf("got %v, want %v", err, want)
		}
	}
	path, fd := newFile(t)
	open(t, path, unix.O_WRONLY)
	refuses(fd, unix.EAGAIN)
	if worksFor(t, open(t, "/proc/self/status", unix.O_RDONLY)) {
		t.Error("leases are said to work in /proc")
	}
	f := take(t, w)
	refuses(open(t, f.path, unix.O_RDONLY), unix.EEXIST)
	f.hasBreaks(0)

	must(t, w.Close())
	f.awaitBreak()
	open(t, f.path, unix.O_WRONLY|unix.O_NONBLOCK)
	refuses(fd, os.ErrClosed)
}

func TestAFullSignalQueueLosesNoBreak(t *testing.T) {
	w := newWatcher(t)
	first, second, bystander := take(t, w), take(t, w), take(t, w)
	var limit unix.Rlimit
	must(t, unix.Getrlimit(unix.RLIMIT_SIGPENDING, &limit))
	must(t, unix.Setrlimit(unix.RLIMIT_SIGPENDING, &unix.Rlimit{Max: limit.Max}))
	defer func() { must(t, unix.Setrlimit(unix.RLIMIT_SIGPENDING, &limit)) }()
	first.contest()
	second.contest()
	first.awaitBreak()
	second.awaitBreak()
	bystander.hasBreaks(0)
}

func TestAFullEventQueueBreaksEveryLease(t *testing.T) {
	text, err := os.ReadFile("/proc/sys/fs/inotify/max_queued_events")
	must(t, err)
	size, err := strconv.Atoi(strings.TrimSpace(string(text)))
	if err != nil || size > 1<<17 {
		t.Skip("the queue is too long to fill")
	}
	w := newWatcher(t)
	f, other := take(t, w), t.TempDir()
	func() {
		w.mu.Lock() // the Watcher stalls after one read
		defer w.mu.Unlock()
		for range size + 2000 {
			watch, err := unix.InotifyAddWatch(w.inotify, other, unix.IN_ATTRIB)
			must(t, err)
			_, err = unix.InotifyRmWatch(w.inotify, uint32(watch))
			must(t, err)
		}
	}()
	f.awaitBreak()
}

func TestSignalsOfOthersAreLeftAlone(t *testing.T) {
	got := make(chan os.Signal, 1)
	signal.Notify(got, unix.SIGIO, breakSignal)
	defer signal.Stop(got)
	f := take(t, newWatcher(t))
	f.contest()
	f.hasBreaks(1)
	if len(got) > 0 {
		t.Fatalf("os/signal saw %v", <-got)
	}
	arrives := func() {
		wait.Eventually(t, "os/signal sees the signal", func() bool { return len(got) > 0 })
		<-got
	}
	for range 20 {
		must(t, unix.Kill(os.Getpid(), unix.SIGIO))
		arrives()
	}
	must(t, unix.Tgkill(os.Getpid(), f.w.thread, breakSignal)) // as if the signalfd had come first
	arrives()
	f.hasBreaks(1)
}
