package nfs4state

import (
	"fmt"
	"maps"
	"net/netip"
	"slices"
	"time"

	"github.com/nfsrdma/nfsrdma/internal/nfs/nfs4proto"
	"github.com/nfsrdma/nfsrdma/internal/storage/localfs"
	"github.com/nfsrdma/nfsrdma/internal/storage/state"
)

// After a restart, the clients on record have the grace period to reclaim their opens and
// locks. The RFC lets a server go on with whatever cannot conflict with a reclaim (8.4.2.1).
// So only these wait: new locks and deny modes, and the use of a file that a client who is
// not back yet had delegated, or had opened with a deny mode.

// awaitedFiles are those files. The table's mutex guards them.
type awaitedFiles struct {
	byClient map[clientTag][]awaitedFile
	// delegated and denied count the entries by inode number, or under anyFile.
	delegated, denied map[uint64]int
	// since is when the grace period began. Files that have changed since are nobody's.
	since time.Time
}

type awaitedFile struct {
	journalEntry
	note *note
}

func (a *awaitedFiles) add(e journalEntry, n *note) {
	if a.byClient == nil {
		a.byClient, a.delegated, a.denied = make(map[clientTag][]awaitedFile), make(map[uint64]int), make(map[uint64]int)
	}
	a.byClient[e.client] = append(a.byClient[e.client], awaitedFile{e, n})
	a.count(e, 1)
}

func (a *awaitedFiles) count(e journalEntry, by int) {
	a.delegated[e.inode] += ifSet(e.held&holdsDelegation != 0, by)
	a.denied[e.inode] += ifSet(e.held&holdsDenial != 0, by)
}

// rulesOut reports whether a use of a file must wait.
func (a *awaitedFiles) rulesOut(id localfs.Identity, ctime localfs.Time, want nfs4proto.Share) bool {
	if len(a.byClient) == 0 {
		return false
	}
	old := time.Unix(ctime.Sec, int64(ctime.Nsec)).Before(a.since)
	has := func(counts map[uint64]int) bool { return counts[id.Number()] > 0 || old && counts[anyFile] > 0 }
	return has(a.denied) || want.Access&nfs4proto.UseWrite != 0 && has(a.delegated)
}

// An embargo is a Table as what the storage asks before any change, also by NFSv3.
type embargo Table

func (e *embargo) Active() bool { return e.grace.Active() }

func (e *embargo) Holds(id localfs.Identity, ctime localfs.Time) bool {
	e.mu.Lock()
	defer e.mu.Unlock()
	return e.awaited.rulesOut(id, ctime, nfs4proto.Share{Access: nfs4proto.UseWrite})
}

// filesOf returns the journal's entries for some clients. If it cannot be trusted, any file may be theirs.
func filesOf(dir *state.Dir, clients map[recordKey]holdings) (entries []journalEntry) {
	tags := make(map[clientTag]bool)
	for key, held := range clients {
		if tags[key.tag()] = true; held != 0 {
			entries = append(entries, journalEntry{key.tag(), anyFile, held})
		}
	}
	if noted, whole := readJournal(dir); whole {
		return slices.DeleteFunc(noted, func(e journalEntry) bool { return !tags[e.client] })
	}
	return entries
}

// longestTick is how far the clock of time stamps may lag.
const longestTick = 10 * time.Millisecond

// recover reads the records of the last run.
func (t *Table) recover() error {
	list, err := loadClients(t.cfg.Store)
	if err != nil {
		return err
	}
	entries := filesOf(t.cfg.Store, list.clients)
	var notes []*note
	if t.journal, notes, err = createJournal(t.cfg.Store, entries); err != nil {
		return err
	}
	t.grace.Register((*graceRecord)(t))
	t.cfg.FS.SetEmbargo((*embargo)(t))
	if len(list.clients) > 0 {
		t.await(list, entries, notes)
		t.start = t.grace.Start
		time.Sleep(longestTick) // or a new file could have a ctime from before the grace period
		if list.lease < t.cfg.Lease {
			return t.save(t.records.generation) // with the longer lease, before a client learns of that
		}
	}
	return nil
}

// Start says that clients can reach the server, so that their time to reclaim runs.
func (t *Table) Start() {
	if t.start != nil {
		t.start()
	}
}

// await holds the grace period for some clients, and for at least the lease that they had.
func (t *Table) await(list clientList, entries []journalEntry, notes []*note) {
	t.grace.Hold()
	t.grace.Lengthen(list.lease)
	t.mu.Lock()
	defer t.mu.Unlock()
	t.records.generation++
	t.records.lease = max(t.records.lease, list.lease)
	for key, held := range list.clients {
		t.records.entries[key] = &entry{held: held, awaited: true, generation: t.records.generation}
	}
	t.awaited.since = time.Now()
	for i, e := range entries {
		t.awaited.add(e, notes[i])
	}
}

// stopAwaiting lets others have a client's files.
func (t *Table) stopAwaiting(key recordKey, e *entry, after *cleanup) {
	if !e.awaited {
		return
	}
	e.awaited = false
	tag := key.tag()
	for _, f := range t.awaited.byClient[tag] {
		t.awaited.count(f.journalEntry, -1)
		after.add(f.note.remove)
	}
	if delete(t.awaited.byClient, tag); len(t.awaited.byClient) == 0 {
		t.awaited = awaitedFiles{}
	}
}

// mayTake fails if the client may not have a new open or lock now. exclusive says that
// it could rule out what another client has yet to reclaim. The caller holds the table's mutex.
func (c *Client) mayTake(reclaim, exclusive bool) error {
	t := c.table
	switch e := t.records.entries[c.recordKey()]; {
	case reclaim && (c.reclaimed || e == nil || !e.awaited):
		return nfs4proto.ErrNoGrace
	case !reclaim && (!c.reclaimed || exclusive && t.grace.Active()):
		return nfs4proto.ErrGrace
	}
	return nil
}

// CompleteReclaim says that the client has all that it wants back, if anything.
func (c *Client) CompleteReclaim() error {
	var after cleanup
	t, key := c.table, c.recordKey()
	t.mu.Lock()
	if c.reclaimed {
		t.mu.Unlock()
		return nfs4proto.ErrCompleteAlready
	}
	c.reclaimed = true
	if e := t.records.entries[key]; e != nil && len(c.states) == 0 {
		t.unrecord(key, &after)
	} else if e != nil {
		t.stopAwaiting(key, e, &after)
	}
	t.mu.Unlock()
	after.run()
	c.recordIfStateful() // the grace period may have ended before it had finished
	t.grace.EndIfDue()
	return nil
}

// A graceRecord is a Table as a [locks.Record].
type graceRecord Table

func (g *graceRecord) Awaited() int { return len((*Table)(g).Awaited()) }

// EndGrace takes those who are not back off the record. Otherwise they could reclaim,
// after the next restart, what others have had in between (RFC 5661, 8.4.3).
func (g *graceRecord) EndGrace() {
	var after cleanup
	defer after.run()
	t := (*Table)(g)
	t.mu.Lock()
	defer t.mu.Unlock()
	t.records.lease = 0
	for key, e := range t.records.entries {
		if e.awaited {
			t.unrecord(key, &after)
		}
	}
}

// Awaited lists the address of each client that may still reclaim.
func (t *Table) Awaited() (addrs []netip.Addr) {
	t.mu.Lock()
	defer t.mu.Unlock()
	for key, e := range t.records.entries {
		if e.awaited {
			addrs = append(addrs, key.addr)
		}
	}
	return addrs
}

// hasStartedAnew reports whether a client came here before its record did, and was refused its reclaims.
func (t *Table) hasStartedAnew(key recordKey) bool {
	t.mu.Lock()
	defer t.mu.Unlock()
	c := t.confirmed[key.identity]
	return c != nil && c.reclaimed
}

// An Adoption is the outcome of [Table.Adopt].
type Adoption struct {
	// Clients are those that may now reclaim. Missing are the other server's addresses
	// that this host lacks, whose clients stay on its record.
	Clients, Missing []netip.Addr
}

// Adopt lets the clients of a dead server reclaim here, if isOwn holds for the address that
// they mounted. They reclaim as soon as they reach this server, so it must come before that.
func (t *Table) Adopt(dead *state.Dir, isOwn func(netip.Addr) bool) (a Adoption, err error) {
	left, err := loadClients(dead)
	if err != nil {
		return a, err
	}
	taken := clientList{left.lease, make(map[recordKey]holdings)}
	listed := len(left.clients)
	maps.DeleteFunc(left.clients, func(key recordKey, held holdings) bool {
		if !isOwn(key.server) {
			a.Missing = append(a.Missing, key.server)
			return false
		}
		if !t.hasStartedAnew(key) {
			a.Clients, taken.clients[key] = append(a.Clients, key.addr), held
		}
		return true
	})
	if len(left.clients) == listed {
		return a, nil
	}
	entries := filesOf(dead, taken.clients)
	notes := make([]*note, len(entries))
	for i, e := range entries {
		notes[i], _ = t.journal.add(e) // it matters only for a restart within the grace period
	}
	t.await(taken, entries, notes)
	defer t.grace.Start()
	t.mu.Lock()
	generation := t.records.generation
	t.mu.Unlock()
	if err := t.save(generation); err != nil {
		return a, err
	}
	// Back again, the other server would let them reclaim what they have long lost.
	if err := dead.Write(RecordName, left.format()); err != nil {
		return a, fmt.Errorf("%w; the clients are adopted, but remove the file %q there before that server starts again", err, RecordName)
	}
	return a, nil
}
