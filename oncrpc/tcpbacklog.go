package oncrpc

import (
	"syscall"

	"golang.org/x/sys/unix"
)

const (
	// backlogPeriod is how many large calls there are to each look at the socket.
	backlogPeriod = 8
	// streamingDepth is the calls that a client is taken to have behind a large one, if it has any.
	streamingDepth = 8
)

// A backlog estimates how many calls have arrived behind the one that is being read. Small ones
// show in the reader's buffer. Large ones wait in the socket and in the client, where all that
// can be told is that the next is there before the last has been answered.
type backlog struct {
	socket     syscall.RawConn // nil if the connection has none
	ask        func(uintptr)   // kept, so that a look allocates nothing
	largeCalls uint
	streaming  bool
}

func (b *backlog) init(socket syscall.RawConn) {
	b.socket = socket
	b.ask = func(fd uintptr) {
		waiting, _ := unix.IoctlGetInt(int(fd), unix.SIOCINQ)
		b.streaming = waiting > 0
	}
}

// afterLargeCall runs once one has been read, and before it can be answered.
func (b *backlog) afterLargeCall() {
	if b.largeCalls++; b.largeCalls%backlogPeriod == 0 && b.socket != nil {
		_ = b.socket.Control(b.ask) // fails only on a closed socket, as the next read will
	}
}

// behind returns the estimate for a call of that size, with so many bytes in the reader's buffer.
func (b *backlog) behind(size, buffered int) int {
	if b.streaming {
		b.streaming = false
		return streamingDepth
	}
	return buffered / (markSize + size)
}
