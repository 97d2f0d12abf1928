package lease

import (
	"cmp"
	"encoding/binary"
	"errors"
	"os"
	"runtime"
	"unsafe"

	"golang.org/x/sys/unix"
)

// The kernel announces the break of a lease by a signal. os/signal would merge signals and
// drop the descriptor's number. So they are aimed at one thread, which blocks them and reads
// them from a signalfd. No handler runs for them, and no other thread's mask changes.

// breakSignal is a real-time signal, since those are queued. C libraries and Go use the
// first three. When the queue is full, the kernel sends SIGIO instead.
const breakSignal = unix.Signal(50)

func watchedSignals() *unix.Sigset_t { return signalSet(breakSignal, unix.SIGIO) }

func signalSet(signals ...unix.Signal) *unix.Sigset_t {
	var set unix.Sigset_t
	const width = 8 * unsafe.Sizeof(set.Val[0])
	for _, s := range signals {
		bit := uintptr(s - 1)
		set.Val[bit/width] |= 1 << (bit % width)
	}
	return &set
}

// run is the Watcher's goroutine. It sends on started once signals can be aimed at it.
func (w *Watcher) run(started chan<- error) {
	defer close(w.stopped)
	runtime.LockOSThread()
	defer runtime.UnlockOSThread()
	var mask unix.Sigset_t
	if err := unix.PthreadSigmask(unix.SIG_BLOCK, watchedSignals(), &mask); err != nil {
		started <- os.NewSyscallError("sigprocmask", err)
		return
	}
	// Go's handler ignores both signals, if one should still come.
	defer func() { _ = unix.PthreadSigmask(unix.SIG_SETMASK, &mask, nil) }()
	w.thread = unix.Gettid()
	started <- nil

	if err := w.poll(); err != nil {
		w.mu.Lock()
		defer w.mu.Unlock()
		w.err = cmp.Or(w.err, err)
		w.notifyAll()
	}
}

// poll cannot use Go's poller, because a signalfd shows the signals of the thread that asks.
func (w *Watcher) poll() error {
	fds := []unix.PollFd{{Fd: int32(w.signals), Events: unix.POLLIN}, {Fd: int32(w.inotify), Events: unix.POLLIN}, {Fd: int32(w.stop), Events: unix.POLLIN}}
	buf := make([]byte, 16<<10)
	for {
		_, err := unix.Poll(fds, -1)
		switch {
		case err != nil:
		case fds[0].Revents|fds[1].Revents == 0:
			return nil
		default:
			err = errors.Join(w.read(fds[0], buf, w.handleSignal), w.read(fds[1], buf, w.handleEvent))
		}
		if err != nil && !errors.Is(err, unix.EINTR) {
			return err
		}
	}
}

// read passes what a descriptor has ready to handle, which takes one record and returns the rest.
func (w *Watcher) read(fd unix.PollFd, buf []byte, handle func([]byte) []byte) error {
	if fd.Revents == 0 {
		return nil
	}
	n, err := unix.Read(int(fd.Fd), buf)
	if errors.Is(err, unix.EAGAIN) {
		return nil
	} else if err != nil {
		return err
	}
	w.mu.Lock()
	defer w.mu.Unlock()
	for records := buf[:n]; len(records) > 0; {
		records = handle(records)
	}
	return nil
}

func (w *Watcher) handleSignal(records []byte) []byte {
	var info unix.SignalfdSiginfo
	field := func(offset uintptr) int { return int(int32(binary.NativeEndian.Uint32(records[offset:]))) }
	signal := unix.Signal(field(unsafe.Offsetof(info.Signo)))
	fromProgram := field(unsafe.Offsetof(info.Code)) <= 0
	if fromProgram {
		w.passOn(signal)
	}
	if fromProgram || signal == unix.SIGIO {
		for _, l := range w.byFD {
			l.notifyIfContested()
		}
	} else if l := w.byFD[field(unsafe.Offsetof(info.Fd))]; l != nil {
		l.notifyIfContested()
	}
	return records[unsafe.Sizeof(info):]
}

// passOn gives Go's handler a signal that a program sent to the whole process, and that the
// signalfd took first. The handler may get those of leases with it, so the caller checks every lease.
func (w *Watcher) passOn(signal unix.Signal) {
	_ = unix.PthreadSigmask(unix.SIG_UNBLOCK, signalSet(signal), nil)
	_ = unix.Tgkill(unix.Getpid(), w.thread, signal)
	_ = unix.PthreadSigmask(unix.SIG_BLOCK, signalSet(signal), nil)
}

func (w *Watcher) handleEvent(records []byte) []byte {
	var event unix.InotifyEvent
	field := func(offset uintptr) uint32 { return binary.NativeEndian.Uint32(records[offset:]) }
	if field(unsafe.Offsetof(event.Mask))&unix.IN_Q_OVERFLOW != 0 {
		w.notifyAll()
	} else if l := w.byWatch[int(field(unsafe.Offsetof(event.Wd)))]; l != nil {
		l.notify()
	}
	return records[unix.SizeofInotifyEvent+field(unsafe.Offsetof(event.Len)):]
}

// notifyAll is for when events were lost. The caller holds mu.
func (w *Watcher) notifyAll() {
	for _, l := range w.byFD {
		l.notify()
	}
}
