package oncrpc

import (
	"io"
	"syscall"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/nfsrdma/nfsrdma/internal/rpc/spin"
)

// A poller looks for a connection's next call without sleeping.
type poller struct {
	socket syscall.RawConn // nil if the connection cannot be polled
	waiter spin.Waiter

	// Method values, made once since each would allocate.
	ready   func() bool
	attempt func(uintptr) bool

	buf []byte
	n   int
	err error
}

func (p *poller) init(socket syscall.RawConn) {
	p.socket, p.attempt = socket, p.receive
	// A deadline or a closed socket ends the polling, and the next read reports it.
	p.ready = func() bool { return p.socket.Read(p.attempt) != nil || p.n > 0 || p.err != nil }
}

// read returns 0 and no error if the caller has to wait. For lone, see [spin.Waiter.Wait].
func (p *poller) read(buf []byte, lone bool) (int, error) {
	p.buf, p.n, p.err = buf, 0, nil
	p.waiter.Wait(lone && p.socket != nil, p.ready)
	p.buf = nil
	return p.n, p.err
}

func (p *poller) receive(fd uintptr) bool {
	n, _, errno := unix.RawSyscall6(unix.SYS_RECVFROM, fd, uintptr(unsafe.Pointer(&p.buf[0])), uintptr(len(p.buf)), unix.MSG_DONTWAIT, 0, 0)
	switch {
	case errno == unix.EAGAIN:
	case errno != 0:
		p.err = errno
	case n == 0:
		p.err = io.EOF
	default:
		p.n = int(n)
	}
	return true
}
