package soft

import (
	"fmt"

	"github.com/nfsrdma/nfsrdma/backend"
	"github.com/nfsrdma/nfsrdma/backend/internal/keys"
	"github.com/nfsrdma/nfsrdma/backend/soft/internal/wire"
)

// maxDirectWrites is how many batches a caller writes before it leaves the rest
// to a goroutine. Others may keep adding, and it has its own work to go back to.
const maxDirectWrites = 16

// A message is an RDMAP message on its way out.
type message struct {
	header  wire.Header // of its first segment
	data    []byte      // for a Read Response, valid only while pinned
	read    wire.Read   // of a Read Request, or the one that a Response answers
	request *request    // done once the message is written; may be nil
	framed  int         // bytes of data
	end     int64       // position in the stream, once all is framed
}

// A transmitter turns messages into FPDUs and writes them. It belongs to the
// goroutine that has set queuePair.writing.
type transmitter struct {
	q        *queuePair
	messages fifo[message]
	framed   int // how many of them are wholly in the batch, or written
	batch    batch
	pins     []pin
	err      error

	// Method values, made once since each would allocate.
	background func()
	attempt    func(uintptr) bool
	mss        func() int
}

func (t *transmitter) init(q *queuePair) {
	t.q, t.background, t.mss = q, q.writeInBackground, q.sock.mss
	t.attempt = func(uintptr) bool { return t.write() }
}

// transmit writes what it can without waiting. q.mu is held, and is released
// meanwhile.
func (q *queuePair) transmit() {
	if q.writing || q.sendBlocked || q.ended != nil || q.outbox.len() == 0 {
		return
	}
	q.writing = true
	for writes, room := 0, true; q.exchange(); writes++ {
		if !room || writes == maxDirectWrites {
			go q.tx.background()
			return
		}
		q.mu.Unlock()
		room = q.tx.write()
		q.mu.Lock()
	}
	q.stopWriting()
}

func (q *queuePair) writeInBackground() {
	q.mu.Lock()
	defer q.mu.Unlock()
	for q.exchange() {
		q.mu.Unlock()
		err := q.sock.raw.Write(q.tx.attempt)
		q.mu.Lock()
		if err != nil {
			q.end(err, nil) // as a rule the deadline, set because it has ended
		}
	}
	q.stopWriting()
}

// exchange completes the messages that are written, takes on the new ones, and
// reports whether there is more to write. q.mu is held.
func (q *queuePair) exchange() bool {
	t := &q.tx
	for t.framed > 0 && t.messages.at(0).end <= t.batch.written {
		t.framed--
		if r := t.messages.pop().request; r != nil {
			q.finish(r)
		}
	}
	if q.completions.len() > 0 {
		q.wakeReader()
	}
	if t.err != nil {
		if hungUp(t.err) {
			q.sendBlocked = true // the reader ends it, after what the peer sent last
		} else {
			q.fail(t.err, nil)
		}
		return false
	}
	for q.outbox.len() > 0 {
		t.messages.push(q.outbox.pop())
	}
	return q.ended == nil && t.messages.len() > 0
}

// write makes one system call. It returns false if the socket took nothing.
func (t *transmitter) write() (progress bool) {
	defer t.unpin()
	if t.batch.empty() {
		t.err = t.fill()
	} else {
		t.err = t.repin()
	}
	if t.err != nil {
		return true
	}
	var n int
	n, t.err = t.q.sock.send(t.batch.unsent())
	t.batch.consume(n)
	count := &t.q.provider.count
	count.writes.Add(1)
	if n == 0 && t.err == nil {
		count.stalls.Add(1)
		return false
	}
	return true
}

// fill makes the next batch.
func (t *transmitter) fill() error {
	b := &t.batch
	b.reset()
	measured := false
	for ; t.framed < t.messages.len() && !b.full(); t.framed++ {
		m := t.messages.at(t.framed)
		if err := t.pin(m); err != nil {
			return err
		}
		// Asking costs a system call, which small messages are spared.
		if !measured && (b.mss == 0 || len(m.data) > min(b.mss/2, directSize)) {
			b.setMSS(t.mss())
			measured = true
		}
		if !t.frame(m) {
			break
		}
		if m.header.Op == wire.ReadResponse {
			// The peer may ask again as soon as it has the last byte.
			t.q.served.Add(-1)
		}
	}
	return nil
}

// frame adds m's next segments to the batch, and reports whether that was all.
func (t *transmitter) frame(m *message) bool {
	b, h, data := &t.batch, m.header, m.data
	if h.Op == wire.ReadRequest {
		data = b.encodeRead(m.read)
	}
	for most := b.maxPayload(h.Op); !b.full(); {
		h.Offset = m.header.Offset + uint64(m.framed)
		payload := data[m.framed:min(len(data), m.framed+most)]
		m.framed += len(payload)
		h.Length, h.Last = len(payload), m.framed == len(data)
		b.add(&h, payload)
		if h.Last {
			m.end = b.added
			return true
		}
	}
	return false
}

// pin holds the source of a Read Response until unpin. No pin is kept while the
// socket is full, or a peer that stopped reading could block an invalidate.
func (t *transmitter) pin(m *message) error {
	if m.header.Op != wire.ReadResponse || m.read.Length == 0 {
		return nil
	}
	data, p, err := t.q.domain.remote(source(m.read), backend.RemoteRead, t.q.owner)
	if err == nil {
		t.pins = append(t.pins, p)
		if m.data == nil || &m.data[0] == &data[0] {
			m.data = data
			return nil
		}
		err = keys.ErrKey // the key has since been given to other memory
	}
	return fmt.Errorf("%w, during its response", sourceFault(err))
}

func source(r wire.Read) backend.Span {
	return backend.Span{Key: r.SourceKey, Addr: r.SourceAddr, Length: r.Length}
}

// repin pins what the unsent part of the batch refers to.
func (t *transmitter) repin() error {
	for i := range min(t.framed+1, t.messages.len()) {
		if m := t.messages.at(i); m.framed > 0 {
			if err := t.pin(m); err != nil {
				return err
			}
		}
	}
	return nil
}

func (t *transmitter) unpin() {
	for _, p := range t.pins {
		p.Release()
	}
	t.pins = t.pins[:0]
}

// restOfFrame returns a copy of what is missing from a half-written FPDU. It
// fails if that is no longer ours to send.
func (t *transmitter) restOfFrame() ([]byte, bool) {
	n := t.batch.missing()
	if n == 0 {
		return nil, true
	}
	defer t.unpin()
	if t.pin(t.messages.at(0)) != nil {
		return nil, false
	}
	return t.batch.peek(n), true
}
