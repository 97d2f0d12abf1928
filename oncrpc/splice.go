package oncrpc

import (
	"errors"
	"io"
	"math"
	"net"
	"os"
	"sync"
	"syscall"
	"time"

	"golang.org/x/sys/unix"

	"github.com/nfsrdma/nfsrdma/xdr"
)

// Bulk results that go from a file to a socket without a copy.
//
// The handler splices the file's pages into a pipe, and the sender splices them
// on. Unlike sendfile, this knows the length and any error before the reply
// begins, and does not hold the socket while it waits for a disk.

const (
	// pipeSize is the most that Linux grants by default.
	pipeSize = 1 << 20
	// maxPipes keeps to half of the memory that Linux allows for one user's
	// pipes, past which that user's other programs would get tiny ones.
	maxPipes = 32
	// minSplice is the size below which a copy costs less.
	minSplice = 32 << 10
	// pipeRest is how long unused pipes may stay open, and how long none is made
	// after that has failed.
	pipeRest = 5 * time.Second
)

// CanSplice reports whether [Reply.ReadFile] is likely to save a copy.
func (r *Reply) CanSplice() bool { return r.pipe != nil }

// ReadFile makes count bytes of the file fd, from offset, the bulk result, and
// returns their number, which is lower only at the end of the file. The handler
// then ends Results with that number, and leaves Bulk alone. count is cut to the
// capacity of Bulk. After an error there is no bulk result.
//
// ReadFile works on every transport, and may block. fd is not used after it
// returns. Over TCP the data may stay in the page cache until it is sent, so the
// caller can see a write that came later.
func (r *Reply) ReadFile(fd int, offset int64, count int) (int, error) {
	if r.pipe != nil && r.pipe.held > 0 {
		return 0, errors.New("oncrpc: the reply has a bulk result already")
	}
	r.Bulk = r.Bulk[:0]
	if offset < 0 || count < 0 {
		return 0, unix.EINVAL
	}
	count = int(min(int64(count), int64(cap(r.Bulk)), math.MaxInt64-offset))
	if r.pipe != nil && r.pipe.fill(fd, offset, count) {
		return r.pipe.held, nil
	}
	buf, filled := r.Bulk[:count], 0
	for filled < count {
		n, err := unix.Pread(fd, buf[filled:], offset+int64(filled))
		if errors.Is(err, unix.EINTR) {
			continue
		}
		if err != nil {
			return 0, err
		}
		if n == 0 {
			break
		}
		filled += n
	}
	r.Bulk = buf[:filled]
	return filled, nil
}

// A pipe holds the bulk result of one reply.
type pipe struct {
	out, in int
	held    int  // bytes of the result that are yet to be sent
	spoiled bool // it holds bytes that nobody wants
}

// fill reports whether p now holds the range, as far as the file goes.
func (p *pipe) fill(fd int, offset int64, count int) bool {
	if p.spoiled || int(offset%int64(os.Getpagesize()))+count > pipeSize {
		return false
	}
	for p.held < count {
		n, err := unix.Splice(fd, &offset, p.in, nil, count-p.held, unix.SPLICE_F_NONBLOCK)
		if err != nil {
			// If the file is at fault, reading it will tell.
			p.drop()
			return false
		}
		if n == 0 {
			break
		}
		p.held += int(n)
	}
	return true
}

func (p *pipe) drop() { p.spoiled, p.held = p.spoiled || p.held > 0, 0 }

func (p *pipe) close() {
	unix.Close(p.in)
	unix.Close(p.out)
}

func newPipe() (*pipe, error) {
	var fds [2]int
	if err := unix.Pipe2(fds[:], unix.O_CLOEXEC|unix.O_NONBLOCK); err != nil {
		return nil, err
	}
	p := &pipe{out: fds[0], in: fds[1]}
	if _, err := unix.FcntlInt(uintptr(p.in), unix.F_SETPIPE_SZ, pipeSize); err != nil {
		p.close()
		return nil, err
	}
	return p, nil
}

// A pipePool lends empty pipes. A call that gets none copies its result.
type pipePool struct {
	limit int

	mu      sync.Mutex
	idle    []*pipe
	open    int
	failed  bool        // since the last trim
	trimmer *time.Timer // set while a trim is due
}

// pipeLimit lets pipes take a thirty-second of the process's descriptors.
func pipeLimit() int {
	var descriptors unix.Rlimit
	if unix.Getrlimit(unix.RLIMIT_NOFILE, &descriptors) != nil {
		return 0
	}
	return int(min(descriptors.Cur/64, maxPipes))
}

func (pp *pipePool) get() *pipe {
	pp.mu.Lock()
	defer pp.mu.Unlock()
	if last := len(pp.idle) - 1; last >= 0 {
		p := pp.idle[last]
		pp.idle = pp.idle[:last]
		return p
	}
	if pp.open >= pp.limit || pp.failed {
		return nil
	}
	p, err := newPipe()
	if err != nil {
		pp.failed = true
		pp.scheduleTrim()
		return nil
	}
	pp.open++
	return p
}

func (pp *pipePool) put(p *pipe) {
	if p.drop(); p.spoiled {
		p.close()
	}
	pp.mu.Lock()
	defer pp.mu.Unlock()
	if p.spoiled {
		pp.open--
		return
	}
	pp.idle = append(pp.idle, p)
	pp.scheduleTrim()
}

func (pp *pipePool) scheduleTrim() {
	if pp.trimmer == nil {
		pp.trimmer = time.AfterFunc(pipeRest, pp.trim)
	}
}

// trim closes the pipes that are not on loan.
func (pp *pipePool) trim() {
	pp.mu.Lock()
	defer pp.mu.Unlock()
	for _, p := range pp.idle {
		p.close()
	}
	if pp.trimmer != nil {
		pp.trimmer.Stop()
	}
	pp.open -= len(pp.idle)
	pp.idle, pp.failed, pp.trimmer = nil, false, nil
}

// A splicer sends one record at a time: a head, a pipe's contents, and their padding with a tail.
type splicer struct {
	socket syscall.RawConn    // nil if the connection cannot splice
	step   func(uintptr) bool // kept, so that a write allocates nothing

	head, end []byte
	endBuffer []byte
	pipe      *pipe
	err       error
}

// init leaves out wrapped connections, whose Write may do more than write.
func (s *splicer) init(conn net.Conn) {
	if tcp, ok := conn.(*net.TCPConn); ok {
		if socket, err := tcp.SyscallConn(); err == nil {
			s.socket, s.step = socket, s.advance
		}
	}
}

func (s *splicer) load(head []byte, p *pipe, tail []byte) {
	s.endBuffer = append(xdr.AppendPad(s.endBuffer[:0], p.held), tail...)
	s.head, s.pipe, s.end, s.err = head, p, s.endBuffer, nil
}

// push sends what is left of the record. After a timeout it can be called again.
func (s *splicer) push() error {
	if err := s.socket.Write(s.step); err != nil {
		return err
	}
	return s.err
}

// advance returns false to wait for room in the socket.
func (s *splicer) advance(socket uintptr) bool {
	for len(s.head)+s.pipe.held+len(s.end) > 0 {
		switch err := s.move(int(socket)); {
		case err == nil, errors.Is(err, unix.EINTR):
		case errors.Is(err, unix.EAGAIN):
			return false
		default:
			s.err = err
			return true
		}
	}
	return true
}

func (s *splicer) move(socket int) error {
	part, flags := &s.head, unix.MSG_MORE
	if len(s.head) == 0 && s.pipe.held > 0 {
		n, err := unix.Splice(s.pipe.out, nil, socket, nil, s.pipe.held, unix.SPLICE_F_NONBLOCK)
		if err != nil {
			return err
		}
		if s.pipe.held -= int(n); n == 0 {
			return io.ErrShortWrite
		}
		return nil
	}
	if len(s.head) == 0 {
		part, flags = &s.end, 0
	}
	n, err := unix.SendmsgN(socket, *part, nil, nil, flags|unix.MSG_NOSIGNAL)
	if err == nil {
		*part = (*part)[n:]
	}
	return err
}
