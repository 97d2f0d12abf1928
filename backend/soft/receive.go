package soft

import (
	"errors"
	"fmt"
	"io"
	"os"

	"golang.org/x/sys/unix"

	"github.com/nfsrdma/nfsrdma/backend"
	"github.com/nfsrdma/nfsrdma/backend/soft/internal/wire"
	"github.com/nfsrdma/nfsrdma/internal/rpc/spin"
)

const (
	bufferSize = 32 << 10
	// directSize is the FPDU size from which a system call of its own, straight
	// into the target, costs less than a copy out of the buffer.
	directSize = 16 << 10
	// lookahead is read beyond a large FPDU: its trailer, and a small message or
	// the next header. More would as a rule be payload, and need copying.
	lookahead = 512
)

var errTruncated = fmt.Errorf("the peer hung up in the middle of an FPDU: %w", io.ErrUnexpectedEOF)

// A receiver cuts the incoming stream into FPDUs. It belongs to the goroutine in
// Poll. A small FPDU is gathered in the buffer and checked before it has any
// effect; a large one is placed as it arrives.
type receiver struct {
	q           *queuePair
	buffer      []byte
	start, end  int // of what is read and not yet parsed
	sum         wire.Checksum
	pollsUnread int
	err         error
	waiter      spin.Waiter

	// Method values, made once since each would allocate.
	attempt func(uintptr) bool
	ready   func() bool

	// The current FPDU.
	header    wire.Header
	quote     []byte       // its start, for a Terminate
	streaming bool         // it is large, and its header is parsed
	bulk      bool         // it is large, and not the last of its message
	target    backend.Span // where the rest of its payload goes

	inbound
}

func (r *receiver) init(q *queuePair) {
	r.q, r.attempt, r.ready = q, r.await, r.fill
	r.buffer = make([]byte, bufferSize)
	r.quote = make([]byte, 0, wire.UntaggedSize+wire.ReadRequestSize)
}

// read waits for data or a completion, and handles what has come. q.mu is held,
// and is released meanwhile.
func (q *queuePair) read() {
	r := &q.rx
	q.mu.Unlock()
	err := q.sock.raw.Read(r.attempt)
	if err == nil || errors.Is(err, os.ErrDeadlineExceeded) {
		err = r.err
	}
	q.mu.Lock()
	if q.woken {
		q.sock.rearmReader()
	}
	q.asleep, q.woken = false, false
	if err == nil && r.start < r.end {
		q.stopNudging()
		q.mu.Unlock()
		err = r.parse()
		q.mu.Lock()
	}
	switch {
	case err == nil:
		q.advance()
	case !errors.Is(err, io.EOF) && !hungUp(err):
		q.fail(err, r.quote)
	case r.streaming || r.start < r.end:
		q.end(errTruncated, nil)
	default:
		q.end(nil, nil)
	}
}

// await returns false to wait for the socket.
func (r *receiver) await(uintptr) bool {
	if r.fill() {
		return true
	}
	idle, lone := r.q.idleState()
	return !idle || r.waiter.Wait(lone, r.ready) || !r.q.fallAsleep()
}

// idleState reports whether the reader has nothing to do, and whether that follows one
// Send each way, ours last.
func (q *queuePair) idleState() (idle, lone bool) {
	q.mu.Lock()
	defer q.mu.Unlock()
	if q.completions.len() > 0 || q.ended != nil {
		return false, false
	}
	return true, q.rhythm.Lone()
}

// fill makes one system call. It returns false if the socket had nothing.
func (r *receiver) fill() bool {
	r.end = copy(r.buffer, r.buffer[r.start:r.end])
	r.start = 0
	space := r.buffer[r.end:]
	if r.streaming || r.bulk && r.end < wire.UntaggedSize {
		space = space[:lookahead]
	}
	direct, held, err := r.resolve()
	if err != nil {
		r.err = err
		return true
	}
	n, errno := r.q.sock.receive(direct, space)
	if errno == 0 {
		placed := min(n, len(direct))
		r.sum.Add(direct[:placed])
		r.skip(placed)
		r.end += n - placed
		r.q.provider.count.bytesReceived.Add(uint64(n))
	}
	held.Release()

	switch {
	case errno == unix.EAGAIN:
		return false
	case errno != 0:
		r.err = errno
	case n == 0:
		r.err = io.EOF
	}
	return true
}

// fallAsleep reports whether the reader has nothing to do but wait.
func (q *queuePair) fallAsleep() bool {
	q.mu.Lock()
	defer q.mu.Unlock()
	q.asleep = q.completions.len() == 0 && q.ended == nil
	return q.asleep
}

// parse handles as much of the buffer as it can.
func (r *receiver) parse() error {
	for {
		var (
			used int
			err  error
		)
		switch b := r.buffer[r.start:r.end]; {
		case r.streaming:
			used, err = r.continueLarge(b)
		case len(b) < wire.LengthSize:
		case wire.FPDUSize(b) >= directSize:
			used, err = r.beginLarge(b)
		case wire.FPDUSize(b) <= len(b):
			used = wire.FPDUSize(b)
			err = r.small(b[:used])
		}
		if r.start += used; used == 0 || err != nil {
			return err
		}
	}
}

func (r *receiver) small(fpdu []byte) error {
	r.bulk = false
	if !r.sum.Verify(fpdu) {
		return wire.ErrCRC
	}
	if err := r.parseHeader(fpdu); err != nil {
		return err
	}
	payload := fpdu[r.header.Op.HeaderSize():][:r.header.Length]
	if r.header.Op == wire.Terminate {
		return errors.New("the peer terminated the connection: " + wire.DescribeTerminate(payload))
	}
	if err := r.beginSegment(); err != nil {
		return err
	}
	if r.header.Op == wire.ReadRequest {
		return r.serveRead(wire.ParseRead((*[wire.ReadRequestSize]byte)(payload)))
	}
	if err := r.place(payload); err != nil {
		return err
	}
	return r.endSegment()
}

func (r *receiver) beginLarge(b []byte) (used int, err error) {
	if len(b) < wire.UntaggedSize {
		return 0, nil
	}
	if err := r.parseHeader(b); err != nil {
		return 0, err
	}
	if err := r.beginSegment(); err != nil {
		return 0, err
	}
	r.streaming, r.bulk = true, !r.header.Last
	used = r.header.Op.HeaderSize()
	r.sum.Add(b[:used])
	return used, nil
}

func (r *receiver) continueLarge(b []byte) (used int, err error) {
	if r.target.Length > 0 {
		used = min(len(b), int(r.target.Length))
		r.sum.Add(b[:used])
		return used, r.place(b[:used])
	}
	if used = wire.TrailerSize(r.header.Length); len(b) < used {
		return 0, nil
	}
	if !r.sum.Verify(b[:used]) {
		return 0, wire.ErrCRC
	}
	r.streaming = false
	return used, r.endSegment()
}

func (r *receiver) parseHeader(b []byte) error {
	r.quote = append(r.quote[:0], b[:min(len(b), cap(r.quote))]...)
	return r.header.Parse(b)
}

// place copies the next bytes of the payload to their target.
func (r *receiver) place(b []byte) error {
	dst, held, err := r.resolve()
	if err != nil {
		return err
	}
	r.skip(copy(dst, b))
	held.Release()
	return nil
}

func (r *receiver) skip(n int) {
	r.target.Addr += uint64(n)
	r.target.Length -= uint32(n)
}
