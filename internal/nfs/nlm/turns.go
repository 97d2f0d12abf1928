package nlm

import (
	"container/list"
	"errors"
	"net/netip"
	"sync"
	"time"

	"github.com/nfsrdma/nfsrdma/internal/storage/localfs"
	"github.com/nfsrdma/nfsrdma/internal/storage/locks"
	"github.com/nfsrdma/nfsrdma/oncrpc"
)

var (
	errStalled = errors.New("the owner's earlier work does not end")
	errRunning = errors.New("the call itself is running, and does not end")
)

// turns lines up the work of each party. The zero value is ready for use.
type turns struct {
	mu    sync.Mutex
	lines map[party]*line
}

// A party is an owner on one export, so that a hung disk holds up none of its
// work on the others.
type party struct {
	owner  locks.Owner
	export localfs.ExportID
}

func partyOf(owner locks.Owner, handle string) party {
	h, _ := localfs.ParseHandle([]byte(handle)) // bad handles share a line
	return party{owner, h.Export()}
}

// A line exists while it has turns. The first is due.
type line struct {
	turns list.List
	moved time.Time // when the first became due
}

func (l *line) first() *turn { return l.turns.Front().Value.(*turn) }

// An arrival is a call that a transport has read and is about to run.
type arrival struct {
	peer  netip.AddrPort
	xid   oncrpc.XID
	party party
}

// A turn must be ended, whether or not it has become due.
type turn struct {
	turns *turns
	arrival
	line  *line
	place *list.Element
	due   chan struct{}
}

func (r *request) arrival() arrival {
	return arrival{r.call.Peer, r.call.XID, partyOf(r.who, r.handle)}
}

// take returns a new turn. A callback's arrival has only a party.
func (ts *turns) take(a arrival) *turn {
	ts.mu.Lock()
	defer ts.mu.Unlock()
	if ts.lines == nil {
		ts.lines = make(map[party]*line)
	}
	t := &turn{turns: ts, arrival: a, line: ts.lines[a.party], due: make(chan struct{})}
	if t.line == nil {
		t.line = &line{moved: time.Now()}
		ts.lines[a.party] = t.line
		close(t.due)
	}
	t.place = t.line.turns.PushBack(t)
	return t
}

// wait returns nil once t is due. It fails when one turn before it has lasted for
// stall, so at once if that is so already.
func (t *turn) wait(stall time.Duration) error {
	for {
		t.turns.mu.Lock()
		first, left := t.line.first(), stall-time.Since(t.line.moved)
		t.turns.mu.Unlock()
		switch {
		case first == t:
			return nil
		case left <= 0 && first.xid == t.xid && first.peer.IsValid():
			return errRunning
		case left <= 0:
			return errStalled
		}
		select {
		case <-t.due:
		case <-time.After(left):
		}
	}
}

func (t *turn) end() {
	t.turns.mu.Lock()
	defer t.turns.mu.Unlock()
	l := t.line
	wasDue := l.first() == t
	if l.turns.Remove(t.place); l.turns.Len() == 0 {
		delete(t.turns.lines, t.party)
	} else if wasDue {
		l.moved = time.Now()
		close(l.first().due)
	}
}
