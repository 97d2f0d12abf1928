package soft

import (
	"context"
	"errors"
	"net"
	"os"
	"syscall"
	"time"
	"unsafe"

	"golang.org/x/sys/unix"
)

const (
	// lingerLimit bounds the wait for a peer to take our last bytes.
	lingerLimit = 10 * time.Second
	// maxLingering bounds the sockets of a provider that wait so. It is enforced when
	// a connection begins, so that all may linger in a shutdown.
	maxLingering = 64
	// The pause between two looks at such a socket doubles within these.
	leastLingerPause, mostLingerPause = time.Millisecond, 100 * time.Millisecond
)

// longAgo is a deadline that wakes whoever waits on a socket.
var longAgo = time.Unix(1, 0)

// A socket is a non-blocking TCP socket. It is an os.File and not a net.Conn,
// because a deadline is how Poll is woken, and package net allocates an error
// each time. The owner must not use fd after close.
type socket struct {
	file   *os.File
	raw    syscall.RawConn
	fd     int
	unsent []byte // what shutdown could not write
}

// newSocket takes over conn, also if it fails.
func newSocket(conn *net.TCPConn) (*socket, error) {
	defer conn.Close()
	file, err := conn.File()
	if err != nil {
		return nil, err
	}
	s := &socket{file: file}
	if s.raw, err = file.SyscallConn(); err == nil {
		// File.Fd would make the socket block.
		err = s.raw.Control(func(fd uintptr) { s.fd = int(fd) })
	}
	if err != nil {
		file.Close()
		return nil, err
	}
	return s, nil
}

// Setting a deadline fails only on a closed file, where nobody waits.

func (s *socket) wakeReader()  { _ = s.file.SetReadDeadline(longAgo) }
func (s *socket) rearmReader() { _ = s.file.SetReadDeadline(time.Time{}) }
func (s *socket) wakeWriter()  { _ = s.file.SetWriteDeadline(longAgo) }

// mss returns the size of the segments that TCP now sends. It grows with the
// peer's window, and shrinks with the path.
func (s *socket) mss() int {
	const least = 136 // holds the smallest MULPDU, 128 (RFC 5044, 4.5)
	mss, err := unix.GetsockoptInt(s.fd, unix.IPPROTO_TCP, unix.TCP_MAXSEG)
	if err != nil {
		return least
	}
	return max(mss, least)
}

// An mmsghdr is one record for sendmmsg(2).
type mmsghdr struct {
	unix.Msghdr
	sent uint32
}

func iovec(b []byte) unix.Iovec {
	v := unix.Iovec{Base: unsafe.SliceData(b)}
	v.SetLen(len(b))
	return v
}

// The next two calls never sleep, so they do without the scheduler, which would
// hand the processor to another thread in the middle of a large copy.

// send writes records until the socket is full, and returns the bytes taken.
// TCP starts a new segment after each record.
func (s *socket) send(records []mmsghdr) (int, error) {
	n, _, errno := unix.RawSyscall6(unix.SYS_SENDMMSG, uintptr(s.fd), uintptr(unsafe.Pointer(&records[0])), uintptr(len(records)),
		unix.MSG_DONTWAIT|unix.MSG_NOSIGNAL|unix.MSG_EOR, 0, 0)
	if errno == unix.EAGAIN {
		return 0, nil
	} else if errno != 0 {
		return 0, errno
	}
	total := 0
	for i := range records[:n] {
		total += int(records[i].sent)
	}
	return total, nil
}

// receive fills direct, which may be empty, and then buffer.
func (s *socket) receive(direct, buffer []byte) (int, syscall.Errno) {
	vectors := [...]unix.Iovec{iovec(direct), iovec(buffer)}
	msg := unix.Msghdr{Iov: &vectors[0], Iovlen: 2}
	n, _, errno := unix.RawSyscall(unix.SYS_RECVMSG, uintptr(s.fd), uintptr(unsafe.Pointer(&msg)), unix.MSG_DONTWAIT)
	return int(n), errno
}

// shutdown ends the outgoing stream with last, without waiting.
func (s *socket) shutdown(last []byte) {
	s.unsent = last
	if len(last) > 0 {
		n, err := unix.SendmsgN(s.fd, last, nil, nil, unix.MSG_DONTWAIT|unix.MSG_NOSIGNAL)
		if err == nil {
			s.unsent = last[n:]
		} else if !errors.Is(err, unix.EAGAIN) {
			s.unsent = nil
		}
	}
	if len(s.unsent) == 0 {
		_ = unix.Shutdown(s.fd, unix.SHUT_WR) // fails if the peer has gone
	}
}

// close follows shutdown. A closed socket answers incoming data with a reset
// and drops what it has not delivered, so one with a backlog lingers first.
func (s *socket) close(lingering *waitList) {
	if s.delivered() {
		s.file.Close()
		return
	}
	ctx, leave := lingering.join(context.Background())
	go func() {
		defer leave()
		defer s.file.Close()
		if !s.linger(ctx) {
			// A reset, or the kernel would keep the backlog for minutes more.
			_ = unix.SetsockoptLinger(s.fd, unix.SOL_SOCKET, unix.SO_LINGER, &unix.Linger{Onoff: 1})
		}
	}()
}

// linger returns false if it gives up on the peer.
func (s *socket) linger(ctx context.Context) bool {
	ctx, cancel := context.WithTimeout(ctx, lingerLimit)
	defer cancel()
	for pause := leastLingerPause; !s.delivered(); pause = min(2*pause, mostLingerPause) {
		select {
		case <-ctx.Done():
			return false
		case <-time.After(pause):
		}
		if len(s.unsent) > 0 {
			s.shutdown(s.unsent)
		}
	}
	return true
}

// delivered discards what has arrived, and reports whether the peer has
// acknowledged all our data or will never do so.
func (s *socket) delivered() bool {
	const everything = 1 << 30
	_, _, _ = unix.Syscall6(unix.SYS_RECVFROM, uintptr(s.fd), 0, everything, unix.MSG_DONTWAIT|unix.MSG_TRUNC, 0, 0)
	info, err := unix.GetsockoptTCPInfo(s.fd, unix.IPPROTO_TCP, unix.TCP_INFO)
	if err != nil || info.State == unix.BPF_TCP_CLOSE {
		return true
	}
	const fin = 1 // takes a sequence number
	backlog, err := unix.IoctlGetInt(s.fd, unix.SIOCOUTQ)
	return err != nil || len(s.unsent) == 0 && backlog <= fin
}

// hungUp reports whether err only says that the peer has closed its socket.
func hungUp(err error) bool {
	return errors.Is(err, unix.ECONNRESET) || errors.Is(err, unix.EPIPE)
}
