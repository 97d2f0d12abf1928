package soft

import "github.com/nfsrdma/nfsrdma/internal/prefetch"

const (
	// smallFPDU is about the size of a small call or reply.
	smallFPDU = 128
	// mostWarmed is about as many messages as a CPU can fetch memory for at once.
	mostWarmed = 8
)

// warm prefetches what it takes to receive so many bytes of small Sends, and to
// answer them. q.mu is held.
func (q *queuePair) warm(bytes int) {
	n := min(bytes/smallFPDU, mostWarmed, q.receives.len())
	if n < 2 {
		return
	}
	for i := range n {
		if q.depths.AnyRecv {
			i = q.receives.len() - 1 - i
		}
		buffer, _ := q.domain.local(q.receives.at(i).Local, 0) // placing reports a bad key
		prefetch.Head(buffer)
	}
	q.completions.warm(2 * n)
	q.outbox.warm(n)
	if !q.writing {
		q.tx.messages.warm(n)
		prefetch.Room(q.tx.batch.scratch, n*smallFPDU)
	}
}
