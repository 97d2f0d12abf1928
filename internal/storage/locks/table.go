package locks

import (
	"cmp"
	"maps"
	"net/netip"
	"slices"
	"sync"
	"sync/atomic"
	"time"
)

// DefaultLimit is the default of [Config.Limit].
const DefaultLimit = 1 << 17

const defaultStall = 5 * time.Second

// Config is what New needs.
type Config struct {
	// Limit bounds the locks, waiters and shares of one address, taken together.
	Limit int
	// Descriptors bounds the pairs of owner and file of one address. The default is Limit.
	Descriptors int
	// Stall is how long [Table.Release] waits for a file. The default is five seconds.
	Stall time.Duration
}

// A Table holds locks. Its methods are safe for concurrent use.
type Table struct {
	limit, descriptors int
	paused             atomic.Bool
	stall              time.Duration
	polls, releases    sync.WaitGroup

	// mu is taken after a file's, and is never held across a system call, so a
	// filesystem that hangs holds up only its own files.
	mu      sync.Mutex
	byKey   map[Key]*file
	byInode map[inode]*file
	clients map[netip.Addr]*account
	waits   map[Owner][]*waiter
}

// An account is what one address has. It exists while it has a holding.
type account struct {
	items    int // spans, waiters and shares
	holdings map[*holding]struct{}
}

// A file is in the table while it has a holding or is entered. Its descriptors
// keep its inode number from being used again.
type file struct {
	inode inode
	keys  []Key // guarded by Table.mu
	// released is what the next to enter must clear first. Table.mu guards it.
	released    []*holding
	hasReleased atomic.Bool

	mu       sync.Mutex
	gone     bool // no longer in the table
	holdings map[Owner]*holding
	waiters  []*waiter   // oldest first
	poll     *time.Timer // set while it is due
	spent    []Descriptor
}

// A holding is all that one owner has of one file. The file's mutex guards it.
type holding struct {
	owner      Owner
	file       *file
	descriptor Descriptor
	writable   bool
	privileged bool // see File
	spans      spans
	share      *Share
	waiting    int
	grants     []*Grant // that the client has yet to accept
	// freed is set once it is released, and counts its items. Table.mu guards the pointer.
	freed *atomic.Int64
}

// New returns an empty table.
func New(cfg Config) *Table {
	return &Table{
		limit: cmp.Or(cfg.Limit, DefaultLimit), descriptors: cmp.Or(cfg.Descriptors, cfg.Limit, DefaultLimit),
		stall: cmp.Or(cfg.Stall, defaultStall),
		byKey: make(map[Key]*file), byInode: make(map[inode]*file),
		clients: make(map[netip.Addr]*account), waits: make(map[Owner][]*waiter),
	}
}

// A visit is one operation on a file, whose mutex it holds until leave.
type visit struct {
	*file
	table *Table
	// spare was opened to identify the file, and saves opening it again.
	spare         Descriptor
	spareWritable bool
	// culprit had the last conflict, and most likely has the next.
	culprit *holding
}

// find enters the file with a key, if the table has it.
func (t *Table) find(key Key) (visit, bool) {
	for {
		t.mu.Lock()
		f := t.byKey[key]
		t.mu.Unlock()
		if f == nil {
			return visit{}, false
		}
		if v, ok := t.enter(f); ok {
			return v, true
		}
	}
}

func (t *Table) enter(f *file) (visit, bool) {
	f.mu.Lock()
	if f.gone {
		f.mu.Unlock()
		return visit{}, false
	}
	v := visit{file: f, table: t}
	if f.hasReleased.Load() {
		v.clearReleased()
	}
	return v, true
}

// with runs do if the owner has anything of the file.
func (t *Table) with(key Key, owner Owner, do func(*visit, *holding)) {
	if v, ok := t.find(key); ok {
		defer v.leave()
		if h := v.holdings[owner]; h != nil {
			do(&v, h)
			v.tidy(h)
		}
	}
}

// open enters a file, and adds it to the table if need be.
func (t *Table) open(target File, write bool) (visit, error) {
	if v, ok := t.find(target.Key); ok {
		return v, nil
	}
	d, err := target.Open(write)
	if err != nil {
		return visit{}, err
	}
	id, err := inodeOf(d)
	if err != nil {
		d.Close()
		return visit{}, err
	}
	for {
		if v, ok := t.enter(t.add(target.Key, id)); ok {
			v.spare, v.spareWritable = d, write
			return v, nil
		}
	}
}

func (t *Table) add(key Key, id inode) *file {
	t.mu.Lock()
	defer t.mu.Unlock()
	if f := t.byKey[key]; f != nil {
		return f
	}
	f := t.byInode[id]
	if f == nil {
		f = &file{inode: id, holdings: make(map[Owner]*holding)}
		t.byInode[id] = f
	}
	t.byKey[key], f.keys = f, append(f.keys, key)
	return f
}

func (v *visit) leave() {
	if t := v.table; len(v.holdings) == 0 {
		v.gone = true
		t.mu.Lock()
		delete(t.byInode, v.inode)
		for _, key := range v.keys {
			delete(t.byKey, key)
		}
		t.mu.Unlock()
		if v.poll != nil && v.poll.Stop() {
			t.polls.Done()
		}
	}
	spent := v.spent
	v.spent = nil
	v.mu.Unlock()
	if v.spare != nil {
		v.spare.Close()
	}
	for _, d := range spent {
		d.Close()
	}
}

func (v *visit) openDescriptor(target File, write bool) (d Descriptor, writable bool, err error) {
	if d = v.spare; d != nil && (v.spareWritable || !write) {
		v.spare = nil
		return d, v.spareWritable, nil
	}
	d, err = target.Open(write)
	return d, write, err
}

// hold returns the owner's holding, with a descriptor that allows an exclusive
// lock if write is set. The caller ends with tidy.
func (v *visit) hold(target File, owner Owner, write bool) (*holding, error) {
	h := v.holdings[owner]
	if h != nil {
		h.privileged = h.privileged || target.Privileged
		if h.writable || !write {
			return h, nil
		}
	}
	d, writable, err := v.openDescriptor(target, write)
	if err != nil {
		return nil, err
	}
	if h != nil {
		return h, v.move(h, d)
	}
	h = &holding{owner: owner, file: v.file, descriptor: d, writable: writable, privileged: target.Privileged}
	if !v.table.enrol(h) {
		v.spent = append(v.spent, d)
		return nil, ErrLimit
	}
	v.holdings[owner] = h
	return h, nil
}

// enrol fails if h's address has all the descriptors that it may have.
func (t *Table) enrol(h *holding) bool {
	t.mu.Lock()
	defer t.mu.Unlock()
	a := t.clients[h.owner.Addr]
	if a == nil {
		a = &account{holdings: make(map[*holding]struct{})}
		t.clients[h.owner.Addr] = a
	} else if len(a.holdings) >= t.descriptors {
		return false
	}
	a.holdings[h] = struct{}{}
	return true
}

// move takes a reader's locks over to a descriptor that can write. They are all
// shared, so both can have them, and they are never let go. Opening for writing
// from the start would make a program that is merely read "text file busy".
func (v *visit) move(h *holding, to Descriptor) error {
	for _, held := range h.spans {
		if err := setLock(to, held); err != nil {
			v.retire(to)
			return err
		}
	}
	v.retire(h.descriptor)
	h.descriptor, h.writable = to, true
	return nil
}

// retire unlocks d now, and closes it on leaving, which is also the remedy if
// unlocking fails.
func (v *visit) retire(d Descriptor) {
	_ = setLock(d, everything)
	v.spent = append(v.spent, d)
}

// tidy ends a holding that has nothing left.
func (v *visit) tidy(h *holding) {
	if len(h.spans) > 0 || h.waiting > 0 || h.share != nil || v.holdings[h.owner] != h {
		return
	}
	for len(h.grants) > 0 {
		h.grants[0].settle()
	}
	delete(v.holdings, h.owner)
	v.spent = append(v.spent, h.descriptor)
	t := v.table
	t.mu.Lock()
	defer t.mu.Unlock()
	a := t.clients[h.owner.Addr]
	if delete(a.holdings, h); len(a.holdings) == 0 {
		delete(t.clients, h.owner.Addr)
	}
}

// charge counts items against the limit of h's address. Unless forced, it fails
// if they would pass it.
func (t *Table) charge(h *holding, items int, forced bool) error {
	if items == 0 {
		return nil
	}
	t.mu.Lock()
	defer t.mu.Unlock()
	a := t.clients[h.owner.Addr]
	if items > 0 && a.items+items > t.limit && !forced {
		return ErrLimit
	}
	a.items += items
	return nil
}

func (t *Table) refund(h *holding, items int) { _ = t.charge(h, -items, true) }

// Uses reports whether addr holds or waits for anything.
func (t *Table) Uses(addr netip.Addr) bool {
	t.mu.Lock()
	defer t.mu.Unlock()
	return t.clients[addr] != nil
}

// Unprivileged reports whether the owner has anything of a file, and got none of
// it by a privileged call.
func (t *Table) Unprivileged(key Key, owner Owner) (is bool) {
	t.with(key, owner, func(_ *visit, h *holding) { is = !h.privileged })
	return is
}

// Clients returns those at addr that hold or wait for anything.
func (t *Table) Clients(addr netip.Addr) []Client {
	t.mu.Lock()
	defer t.mu.Unlock()
	clients := make(map[Client]struct{})
	if a := t.clients[addr]; a != nil {
		for h := range a.holdings {
			clients[h.owner.Client] = struct{}{}
		}
	}
	return slices.Collect(maps.Keys(clients))
}

func (v *visit) clear(h *holding) (items int) {
	if v.holdings[h.owner] != h {
		return 0
	}
	held := len(h.spans)
	if h.share != nil {
		held++
	}
	items = held + h.waiting
	v.dequeue(func(w *waiter) bool { return w.holding == h })
	_ = setLock(h.descriptor, everything) // closing it is the remedy
	v.table.refund(h, held)
	h.spans, h.share = nil, nil
	v.tidy(h)
	return items
}

// each enters every file in turn.
func (t *Table) each(do func(*visit)) {
	t.mu.Lock()
	files := make([]*file, 0, len(t.byInode))
	for _, f := range t.byInode {
		files = append(files, f)
	}
	t.mu.Unlock()
	for _, f := range files {
		if v, ok := t.enter(f); ok {
			do(&v)
			v.leave()
		}
	}
}

// Close drops everything, and grants nothing. No other call may run or follow,
// except those of a [Grant].
func (t *Table) Close() {
	t.Pause()
	t.each(func(v *visit) {
		for _, h := range v.holdings {
			v.clear(h)
		}
	})
	t.releases.Wait()
	t.polls.Wait()
}
