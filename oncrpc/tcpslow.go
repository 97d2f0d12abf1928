package oncrpc

import (
	"sync"
	"sync/atomic"
	"syscall"
	"time"

	"golang.org/x/sys/unix"

	"github.com/nfsrdma/nfsrdma/internal/rpc/bufpool"
)

// A large reply holds bulk memory until the peer has read it, so a few slow readers could
// hold it all. A connection counts as slow until it has shown otherwise. The large replies
// of all slow connections share a small part of the memory. Past that part a connection
// gets one at a time, which stops counting as bulk memory once it waits only for the peer.

const (
	// A fast peer reads fastBytes within fastPeriod. That is more than socket buffers take in.
	fastBytes  = 16 << 20
	fastPeriod = time.Second
	// slowShare divides the bulk memory. The result is half of what one address may have of a volume.
	slowShare = 8
	// maxUnsent is what a slow connection may queue in its socket, beyond what the peer has room for.
	// Linux would take megabytes, and throttles all of the host's TCP when it holds too much.
	maxUnsent = 128 << 10
)

// A drainMeter tells whether a connection's peer has lately read fast.
type drainMeter struct {
	socket syscall.RawConn // nil if the connection has none

	mu        sync.Mutex
	began     time.Time // of the period in which bytes were sent
	bytes     int
	fastUntil time.Time
	limited   bool // the socket takes only maxUnsent
}

func (m *drainMeter) sent(bytes int) {
	now := time.Now()
	m.mu.Lock()
	defer m.mu.Unlock()
	if now.Sub(m.began) > fastPeriod {
		m.began, m.bytes = now, 0
	}
	if m.bytes += bytes; m.bytes >= fastBytes {
		m.began, m.bytes, m.fastUntil = now, 0, now.Add(2*fastPeriod)
	}
}

// limitIfSlow gives the socket of a slow peer the limit of maxUnsent, and lifts it for a fast one.
func (m *drainMeter) limitIfSlow() (fast bool) {
	m.mu.Lock()
	defer m.mu.Unlock()
	fast = time.Now().Before(m.fastUntil)
	if m.limited == fast && m.socket != nil {
		m.limited = !fast
		_ = m.socket.Control(m.applyLimit) // fails only on a closed socket
	}
	return fast
}

func (m *drainMeter) applyLimit(fd uintptr) {
	bytes := 0 // the host's default
	if m.limited {
		bytes = maxUnsent
	}
	_ = unix.SetsockoptInt(int(fd), unix.IPPROTO_TCP, unix.TCP_NOTSENT_LOWAT, bytes) // a socket of another kind has no such limit
}

// A budget is a number of bytes, for which nobody waits.
type budget struct {
	limit int
	used  atomic.Int64
}

func (b *budget) take(bytes int) bool {
	if b.used.Add(int64(bytes)) <= int64(b.limit) {
		return true
	}
	b.give(bytes)
	return false
}

func (b *budget) give(bytes int) { b.used.Add(-int64(bytes)) }

// slowReaders has the budgets of a server's slow connections.
type slowReaders struct {
	shared  budget // for calls that run side by side
	unread  budget // for replies that no longer count as bulk memory
	splices budget // for the pipes that the shared calls hold
}

func (s *slowReaders) init(bulkMemory, pipes int) {
	s.shared.limit, s.unread.limit, s.splices.limit = bulkMemory/slowShare, bulkMemory, pipes/2*pipeSize
}

// A replyClass is how a call's large reply is accounted for.
type replyClass uint8

const (
	ordinaryReply replyClass = iota // small, or to a fast peer
	splicedReply                    // in slowReaders.shared and splices
	sharedReply                     // in slowReaders.shared
	singleReply                     // one at a time
	unreadReply                     // the same, and now in slowReaders.unread
)

func (r replyClass) maySplice() bool { return r <= splicedReply }

// classify runs before a call with a large result claims t.size bytes.
func (t *tcpCall) classify() {
	switch slow := &t.conn.server.slow; {
	case t.conn.drain.limitIfSlow():
	case !slow.shared.take(bufpool.SizeOf(t.size)):
		t.class = singleReply
	case slow.splices.take(pipeSize):
		t.class = splicedReply
	default:
		t.class = sharedReply
	}
}

// leaveToPeer runs before a reply is written. The call keeps its credit and its place as
// the connection's one, so that the next does not take memory only to wait behind it.
func (t *tcpCall) leaveToPeer() {
	if t.class == singleReply && t.loan != nil && t.conn.server.slow.unread.take(bufpool.SizeOf(t.size)) {
		t.class = unreadReply
		t.loan.Detach()
		t.exchange.ticket.ReleaseMemory()
	}
}

// declassify runs when the call ends.
func (t *tcpCall) declassify() {
	switch slow := &t.conn.server.slow; t.class {
	case splicedReply:
		slow.splices.give(pipeSize)
		fallthrough
	case sharedReply:
		slow.shared.give(bufpool.SizeOf(t.size))
	case unreadReply:
		slow.unread.give(bufpool.SizeOf(t.size))
	case ordinaryReply, singleReply:
	}
	t.class = ordinaryReply
}
