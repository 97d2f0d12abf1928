package oncrpc

import (
	"errors"
	"fmt"
	"net"
	"os"
	"runtime"
	"sync"
	"time"
)

// maxQueued bounds the replies that wait in a sender's own memory.
const maxQueued = 32 << 10

// A sender writes the records of many goroutines to one connection, and gives up
// on a peer who does not read. One goroutine has the turn to write. Others leave
// it their small records, which then share a system call and overtake the large
// ones that wait.
type sender struct {
	conn  net.Conn
	stall time.Duration
	fail  func(error) // must close conn, as nothing may follow a partial record
	drain func()      // endTurn, kept so that starting it allocates nothing

	mu      sync.Mutex
	busy    bool          // somebody has the turn; it is not given up with records queued
	queued  []byte        // whole records
	waiting int           // goroutines that want the turn
	turn    chan struct{} // passes it to one of them

	// These go with the turn.
	spare   []byte
	expired bool // the deadline has passed once during this write
	splicer splicer
}

func (s *sender) init(conn net.Conn, stall time.Duration, fail func(error)) {
	s.conn, s.stall, s.fail, s.drain, s.turn = conn, stall, fail, s.endTurn, make(chan struct{}, 1)
	s.splicer.init(conn)
}

// send writes whole records, or queues a copy. If company is set, other replies
// may be nearly ready, and get a moment to join.
func (s *sender) send(records []byte, company bool) {
	s.mu.Lock()
	if len(s.queued)+len(records) > maxQueued || !s.busy && !company {
		s.takeTurn()
		s.write(records)
		s.endTurn()
		return
	}
	s.queued = append(s.queued, records...)
	if s.busy {
		s.mu.Unlock()
		return
	}
	s.takeTurn()
	runtime.Gosched()
	s.endTurn()
}

// post is send for a goroutine that must not block. It reports false if there is no room.
func (s *sender) post(records []byte) bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	if len(s.queued)+len(records) > maxQueued {
		return false
	}
	if s.queued = append(s.queued, records...); !s.busy {
		s.busy = true
		go s.drain()
	}
	return true
}

// wait returns once all that is queued has been written.
func (s *sender) wait() {
	s.mu.Lock()
	s.takeTurn()
	s.endTurn()
}

// sendSpliced writes a record that starts with head, and ends with p's contents and tail.
func (s *sender) sendSpliced(head []byte, p *pipe, tail []byte) {
	s.mu.Lock()
	s.takeTurn()
	defer s.endTurn()
	s.splicer.load(head, p, tail)
	for s.expired = false; ; {
		if !s.mustRetry(s.splicer.push()) {
			return
		}
	}
}

// takeTurn is called with s.mu held, and unlocks it.
func (s *sender) takeTurn() {
	wait := s.busy
	if s.busy = true; wait {
		s.waiting++
	}
	s.mu.Unlock()
	if wait {
		<-s.turn
	}
}

// endTurn writes what is queued. It does so only once if another goroutine
// waits, so that a stream of small replies cannot starve the large ones.
func (s *sender) endTurn() {
	for first := true; ; first = false {
		s.mu.Lock()
		batch := s.queued
		if len(batch) == 0 || !first && s.waiting > 0 {
			break
		}
		s.queued, s.spare = s.spare[:0], batch
		s.mu.Unlock()
		s.write(batch)
	}
	if s.busy = s.waiting > 0; s.busy {
		s.waiting--
		s.turn <- struct{}{}
	}
	s.mu.Unlock()
}

func (s *sender) write(records []byte) {
	for s.expired = false; ; {
		n, err := s.conn.Write(records)
		if !s.mustRetry(err) {
			return
		}
		records = records[n:]
	}
}

// mustRetry renews the deadline the first time that a write meets it, as a
// receiver does. Any other error ends the connection.
func (s *sender) mustRetry(err error) bool {
	switch {
	case err == nil:
		return false
	case !errors.Is(err, os.ErrDeadlineExceeded):
	case s.expired:
		err = fmt.Errorf("a reply was not read within the stall timeout of %v", s.stall)
	default:
		s.expired = true
		if err = s.conn.SetWriteDeadline(time.Now().Add(s.stall / 2)); err == nil {
			return true
		}
	}
	s.fail(err)
	return false
}
