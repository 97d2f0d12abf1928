package nfs4state

import (
	"crypto/sha256"
	"encoding/binary"
	"log/slog"
	"sync"
	"sync/atomic"
	"time"
)

// holdings are the kinds of state that others must wait for after a restart.
type holdings uint8

const (
	holdsDelegation holdings = 1 << iota
	holdsDenial
)

// A recordKey is who may reclaim.
type recordKey struct {
	identity
	uid       uint32
	principal string
}

// A clientTag stands for a recordKey in the journal.
type clientTag uint64

func (k recordKey) tag() clientTag {
	sum := sha256.Sum256(k.appendText(nil))
	return clientTag(binary.BigEndian.Uint64(sum[:]))
}

func (c *Client) recordKey() recordKey { return recordKey{c.who, c.user.UID, c.user.Name} }

// An entry is a client that may reclaim after the next restart.
type entry struct {
	held holdings // that it has ever had
	// awaited says that it is from before this restart, and has yet to finish reclaiming.
	awaited bool
	// generation is that of the records in which the entry first was as it is.
	generation uint64
}

// records is the durable list of clients. The table's mutex guards it.
type records struct {
	entries map[recordKey]*entry
	// lease is the longest that an awaited client believes it has.
	lease      time.Duration
	generation uint64 // counts changes

	writing sync.Mutex // taken before the table's mutex
	written atomic.Uint64
}

// record returns once the client is on stable storage, with what it is about to hold.
// A client that has lost a delegation, and does not know yet, stays off the record.
func (c *Client) record(held holdings) error {
	t, key := c.table, c.recordKey()
	t.mu.Lock()
	if c.forgotten || c.revoked.Load() > 0 {
		t.mu.Unlock()
		return nil
	}
	e := t.records.entries[key]
	if e == nil || e.held&held != held {
		if e == nil {
			e = new(entry)
		}
		t.records.generation++
		e.held, e.generation, t.records.entries[key] = e.held|held, t.records.generation, e
	}
	generation := e.generation
	t.mu.Unlock()
	return t.save(generation)
}

// recordIfStateful puts a client back on the record, with all that it holds.
func (c *Client) recordIfStateful() {
	var held holdings
	c.table.mu.Lock()
	stateful := len(c.states) > 0
	for _, s := range c.states {
		switch s := s.(type) {
		case *delegation:
			held |= holdsDelegation
		case *open:
			held |= ifSet(s.share.Deny != 0, holdsDenial)
		}
	}
	c.table.mu.Unlock()
	if stateful {
		_ = c.record(held) // it is logged, and the client's next lock tries again
	}
}

// dropRecord leaves an entry that is awaited. The client may be back in time to reclaim.
func (c *Client) dropRecord(after *cleanup) {
	if e := c.table.records.entries[c.recordKey()]; e == nil || !e.awaited {
		c.table.unrecord(c.recordKey(), after)
	}
}

// unrecord waits for the records even if the entry is gone, which may not be durable yet.
func (t *Table) unrecord(key recordKey, after *cleanup) {
	if e := t.records.entries[key]; e != nil {
		delete(t.records.entries, key)
		t.records.generation++
		t.stopAwaiting(key, e, after)
	}
	generation := t.records.generation
	after.add(func() { _ = t.save(generation) }) // it is logged, and holding up everyone else would be worse
}

// listed returns the records as they are now. The caller holds the table's mutex.
func (t *Table) listed() clientList {
	r := &t.records
	list := clientList{lease: max(t.cfg.Lease, r.lease), clients: make(map[recordKey]holdings, len(r.entries))}
	for key, e := range r.entries {
		list.clients[key] = e.held
	}
	return list
}

// save returns once the records of a generation, or later ones, are on stable storage.
// Calls that wait together share one write.
func (t *Table) save(generation uint64) error {
	r := &t.records
	if r.written.Load() >= generation {
		return nil
	}
	r.writing.Lock()
	defer r.writing.Unlock()
	if r.written.Load() >= generation {
		return nil
	}
	t.mu.Lock()
	list := t.listed()
	generation = r.generation
	t.mu.Unlock()
	if err := t.cfg.Store.Write(RecordName, list.format()); err != nil {
		t.log.Log(slog.LevelError, noPeer, "cannot record NFSv4 clients in the state directory, so new ones get no locks", slog.String("reason", err.Error()))
		return err
	}
	r.written.Store(generation)
	return nil
}
