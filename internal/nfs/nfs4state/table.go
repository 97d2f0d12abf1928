// Package nfs4state keeps what an NFSv4 server knows of its clients: their sessions and
// leases, their opens, locks and delegations, and the records by which they get those
// back after a restart (RFC 5661, 2.10 and 8 to 10). It does not parse or run COMPOUNDs.
//
// Methods fail with an [nfs4proto.Status], or with an error of the storage.
//
// One mutex, the table's, guards every change. It is never held across a system call, nor
// while the grace period is asked to do anything. SEQUENCE takes only its session's mutex,
// and the check of a READ or WRITE only its client's.
package nfs4state

import (
	"cmp"
	"context"
	"crypto/hmac"
	"crypto/sha256"
	"fmt"
	"log/slog"
	"math/rand/v2"
	"sync"
	"sync/atomic"
	"time"

	"github.com/hashicorp/golang-lru/v2/simplelru"

	"github.com/nfsrdma/nfsrdma/internal/nfs/nfs4proto"
	"github.com/nfsrdma/nfsrdma/internal/rpc/lograte"
	"github.com/nfsrdma/nfsrdma/internal/storage/localfs"
	"github.com/nfsrdma/nfsrdma/internal/storage/locks"
	"github.com/nfsrdma/nfsrdma/internal/storage/state"
)

// DefaultLease is how long a silent client is sure to keep its state.
const DefaultLease = locks.DefaultGrace

// Config is what Open needs.
type Config struct {
	FS    *localfs.FS
	Locks *locks.Table
	Store *state.Dir
	// Key is that of the file handles. Servers that share it can take over each other's clients.
	Key [state.KeySize]byte
	// Cluster is nil for a server on its own.
	Cluster Cluster
	// Lease is a whole number of seconds.
	Lease time.Duration
	// NoDelegations keeps clients from getting any.
	NoDelegations bool
	// Limits apply to each address. Zero selects [DefaultLimits].
	Limits Limits
	Logger *slog.Logger
}

// A Table holds the state of all clients. Its methods are safe for concurrent use.
type Table struct {
	cfg      Config
	log      *lograte.Logger
	grace    *locks.Grace
	born     time.Time
	sessions sync.Map     // by SessionID
	denials  atomic.Int64 // opens with a deny mode
	journal  *journal
	start    func() // of the grace period, if Open has held it

	ctx     context.Context // ends with Close
	stop    context.CancelFunc
	running sync.WaitGroup

	mu                     sync.Mutex
	clients                map[nfs4proto.ClientID]*Client
	confirmed, unconfirmed map[identity]*Client
	accounts               map[host]*account
	files                  map[localfs.Identity]*file
	recalling              map[*delegation]struct{}
	contended              *simplelru.LRU[localfs.Handle, time.Time] // when each file was last recalled
	watches                map[watch]time.Time                       // when each ends
	records                records
	awaited                awaitedFiles
	counts                 Stats
}

// Open reads the records of the last run. If clients may reclaim, it holds the grace
// period until [Table.Start].
func Open(cfg Config) (*Table, error) {
	cfg.Lease, cfg.Limits = cmp.Or(cfg.Lease, DefaultLease), cmp.Or(cfg.Limits, DefaultLimits)
	cfg.Logger = cmp.Or(cfg.Logger, slog.New(slog.DiscardHandler))
	t := &Table{
		cfg: cfg, log: lograte.New(cfg.Logger), grace: cfg.Locks.Grace(), born: time.Now(),
		clients: make(map[nfs4proto.ClientID]*Client), confirmed: make(map[identity]*Client), unconfirmed: make(map[identity]*Client),
		accounts: make(map[host]*account), files: make(map[localfs.Identity]*file),
		recalling: make(map[*delegation]struct{}), watches: make(map[watch]time.Time),
		records: records{entries: make(map[recordKey]*entry)},
	}
	t.contended, _ = simplelru.NewLRU[localfs.Handle, time.Time](contendedFiles, nil) // the size is positive
	if err := t.recover(); err != nil {
		return nil, err
	}
	t.ctx, t.stop = context.WithCancel(context.Background())
	t.running.Go(t.expireUntilClosed)
	return t, nil
}

// Close lets go of all files, and leaves the clients on record for the next start. No
// call may be running. The locks stay in their table.
func (t *Table) Close() error {
	t.mu.Lock()
	t.stop() // under the mutex, so that background starts nothing later
	t.mu.Unlock()
	t.running.Wait()
	err := t.journal.close() // first, so that it still lists what is released below
	var after cleanup
	t.mu.Lock()
	for _, c := range t.clients {
		c.dropState(&after)
	}
	t.mu.Unlock()
	after.run()
	return err
}

// Lease returns the length of a lease.
func (t *Table) Lease() time.Duration { return t.cfg.Lease }

// background runs f on a goroutine that Close waits for. The caller holds t.mu.
func (t *Table) background(f func()) {
	if t.ctx.Err() == nil {
		t.running.Go(f)
	}
}

// A cleanup is work that may block, and so waits until the table's mutex is free.
type cleanup []func()

func (c *cleanup) add(f func()) { *c = append(*c, f) }

func (c *cleanup) run() {
	for _, f := range *c {
		f()
	}
}

// derive returns a name that is the same on all servers with this key, and tells nothing about it.
func (t *Table) derive(label string) []byte {
	mac := hmac.New(sha256.New, t.cfg.Key[:])
	mac.Write([]byte(label))
	return fmt.Appendf(nil, "nfsrdmad-%x", mac.Sum(nil)[:16])
}

// secret returns a number that no peer can guess, and that no other run or server repeats.
// Go's generator is ChaCha8, seeded by the kernel.
func secret() uint64 { return rand.Uint64()>>1 | 1 }
