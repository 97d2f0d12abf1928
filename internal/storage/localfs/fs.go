package localfs

import (
	"cmp"
	"context"
	"fmt"
	"log/slog"
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/sys/unix"

	"github.com/nfsrdma/nfsrdma/internal/storage/state"
)

const (
	// trustTime is how long the kernel's word on a caller's rights, or on where
	// an export's path leads, is taken without asking again.
	trustTime = time.Second
	// idleTime is how long a descriptor stays open without use.
	idleTime   = 2 * time.Second
	sweepEvery = idleTime / 4
	// commitTime is how much longer a file stays open if a client has yet to commit its
	// writes, and so is not done with it. By then the kernel has written them back anyway.
	commitTime = 35 * time.Second

	// DefaultMaxHints is the default of Config.MaxHints, at about 50 MiB.
	DefaultMaxHints = 1 << 18
	mostDescriptors = 1 << 14

	// descriptorsPerRing keeps the rings' descriptors few beside those of files.
	descriptorsPerRing = 64

	modeBits  = 0o7777
	setIDBits = unix.S_ISUID | unix.S_ISGID
)

// Config is what New needs.
type Config struct {
	Key            [32]byte   // authenticates handles
	Secrets        []string   // files and directories that are never served: state directory, key files
	State          *state.Dir // keeps the places of automounts across restarts; may be nil
	Logger         *slog.Logger
	MaxDescriptors int // to keep open between calls; 0: from RLIMIT_NOFILE
	MaxHints       int // names to remember where handles cannot be opened directly; 0: default
}

// FS serves a set of exports. Its methods are safe for concurrent use.
type FS struct {
	log    *slog.Logger
	signer *signer
	proc   procDir
	self   self
	born   instant

	reloading   sync.Mutex
	exports     atomic.Pointer[map[ExportID]*export]
	secrets     secrets
	examiner    examiner
	withdrawals withdrawals

	nodes        nodeTable
	inodes       inodeTable
	leases       leaseTable
	hints        *hints
	mounts       *mountLog
	uuidSuffixes sync.Map // by f_fsid, so that the owner of an export can undo a chmod 0
	threads      threadPool
	rings        ringPool

	verifiers sync.Map // by device
	deferred  deferredFlushes
	counts    struct{ syncs, failures, scans atomic.Uint64 }

	// Tests replace these, to meet a failing disk and a strict container.
	sync       func(fd int, how Stability) error
	syncAll    func(fd int) error
	denyHandle error

	ctx        context.Context // ends with Close
	stop       context.CancelFunc
	background sync.WaitGroup
}

// New returns an FS with no exports. It sets the process's umask to 0.
func New(cfg Config) (*FS, error) {
	proc, err := openProc()
	if err != nil {
		return nil, err
	}
	fs := &FS{
		log: cmp.Or(cfg.Logger, slog.New(slog.DiscardHandler)), signer: newSigner(cfg.Key), proc: proc, born: now(),
		hints: newHints(cmp.Or(cfg.MaxHints, DefaultMaxHints)), mounts: newMountLog(), sync: syncFile, syncAll: unix.Syncfs,
	}
	if err := fs.secrets.open(cfg.Secrets); err != nil {
		unix.Close(int(proc))
		return nil, err
	}
	unix.Umask(0)
	fs.exports.Store(new(map[ExportID]*export))
	fs.nodes.limit, fs.nodes.full = int64(cmp.Or(cfg.MaxDescriptors, descriptorShare())), make(chan struct{}, 1)
	fs.leases.init(&fs.nodes)
	fs.examiner.mounts.refresh() // so that an idle server has all its descriptors from the start
	fs.self = fs.threads.examineSelf()
	if fs.self.impersonates {
		fs.rings.init(&fs.threads, int(fs.nodes.limit/descriptorsPerRing))
	}
	fs.ctx, fs.stop = context.WithCancel(context.Background())
	fs.background.Go(fs.sweepUntilClosed)
	if cfg.State != nil {
		fs.keepMountLog(cfg.State)
	}
	return fs, nil
}

// openProc also finds out whether the kernel has what this package relies on.
func openProc() (procDir, error) {
	fd, err := unix.Open(procFDs, unix.O_PATH|unix.O_DIRECTORY|unix.O_CLOEXEC, 0)
	if err != nil {
		return -1, fmt.Errorf("serving files needs /proc to be mounted: %w", err)
	}
	if _, err = statusOf(fd); err == nil {
		err = mayAccess(fd, unix.F_OK)
	}
	if err != nil {
		unix.Close(fd)
		return -1, fmt.Errorf("serving files needs Linux 5.8 or later, or RHEL 8 with /proc/self/fdinfo readable, "+
			"and the calls statx and faccessat2 to be allowed: %w", err)
	}
	return procDir(fd), nil
}

// descriptorShare leaves half of the limit to connections and to running calls.
func descriptorShare() int {
	limit := unix.Rlimit{Cur: 1024}
	_ = unix.Getrlimit(unix.RLIMIT_NOFILE, &limit)
	return int(min(limit.Cur/2, mostDescriptors))
}

func (fs *FS) sweepUntilClosed() {
	tick := time.NewTicker(sweepEvery)
	defer tick.Stop()
	for {
		select {
		case <-fs.ctx.Done():
			return
		case <-tick.C:
			fs.sweep(now()-idleTime, false)
			fs.threads.retire(now() - threadIdleTime)
			fs.rings.retire(now() - threadIdleTime)
		case <-fs.nodes.full:
			fs.shed()
		}
	}
}

// Close releases everything. No call may be running. Uncommitted writes are left to the
// kernel: the next FS has other verifiers, so it vouches for none of them.
func (fs *FS) Close() error {
	if fs.ctx.Err() != nil {
		return nil
	}
	fs.stop()
	fs.background.Wait()
	fs.examiner.open.Lock()
	defer fs.examiner.open.Unlock()
	fs.sweep(forever, false)
	fs.background.Wait()
	fs.threads.close()
	fs.rings.retire(forever)
	fs.leases.close()
	fs.examiner.mounts.close()
	fs.secrets.close()
	return unix.Close(int(fs.proc))
}

// Impersonates reports whether calls act with their Cred, or else as the server's user.
func (fs *FS) Impersonates() bool { return fs.self.impersonates }

// CanImpersonate reports what [FS.Impersonates] will, before there is an FS.
func CanImpersonate() bool {
	var threads threadPool
	defer threads.close()
	return threads.examineSelf().impersonates
}

// Stats is what an FS holds now, and what it has done since New.
type Stats struct {
	Descriptors, MaxDescriptors int // open for files that calls have used
	Hints                       int // names that are remembered
	Threads                     int // that act as callers

	Handoffs uint64 // pieces of work given to those threads
	Scans    uint64 // searches of an export for files whose names were not known
	Syncs    uint64 // flushes, each of which may serve many calls
	Failures uint64 // writes and flushes that failed, and so changed a verifier
}

// Stats returns the current figures.
func (fs *FS) Stats() Stats {
	return Stats{
		Descriptors: int(fs.nodes.open.Load()), MaxDescriptors: int(fs.nodes.limit),
		Hints: fs.hints.len(), Threads: int(fs.threads.count.Load()),
		Handoffs: fs.threads.handoffs.Load(), Scans: fs.counts.scans.Load(),
		Syncs: fs.counts.syncs.Load(), Failures: fs.counts.failures.Load(),
	}
}
