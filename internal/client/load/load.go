// Package load measures an NFS server. It keeps a fixed number of calls in progress
// on each of some connections, and counts and times them.
//
// The loop allocates nothing, reads the clock once for each call, and shares no
// memory between connections.
package load

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/nfsrdma/nfsrdma/internal/client"
	"github.com/nfsrdma/nfsrdma/internal/nfs/nfsproto"
)

// An Operation is the procedure that a run calls.
type Operation string

// The operations.
const (
	Null    Operation = "null"
	Getattr Operation = "getattr"
	Read    Operation = "read"
	Write   Operation = "write"
)

// MovesData reports whether Size, FileSize and Random matter.
func (op Operation) MovesData() bool { return op == Read || op == Write }

// Config describes a run. Its numbers must be more than zero.
type Config struct {
	Operation Operation
	// File, if set, is an existing file that takes the place of the scratch file.
	File nfsproto.Handle
	// Size is the bytes of each call, and FileSize, which is no less, those of the file.
	Size     int
	FileSize int64
	// Random picks offsets at random. Otherwise each connection goes through the file in order.
	Random bool
	// Sync makes each WRITE stable. Otherwise none is ever committed.
	Sync bool
	// Depth is the calls in progress on each connection.
	Depth, Connections int
	Duration           time.Duration
	// Progress, if set, is given the totals so far, by default a few times a second.
	Progress      func(Totals)
	ProgressEvery time.Duration
}

// Totals is the work that was done in some time.
type Totals struct {
	Elapsed      time.Duration
	Calls, Bytes uint64
}

// A Result is what a run measured.
type Result struct {
	Totals
	Latency Latency
	// PerConnection has the calls of each connection.
	PerConnection []uint64
	Reconnects    uint64
}

// Run measures v's server on connections of its own. Unless the operation is Null or cfg has a File,
// it works in a scratch file in the directory dir, which it removes whatever happens.
// With an error, the result covers the calls that were made before it.
func Run(ctx context.Context, v *client.Volume, dir string, cfg Config) (res Result, err error) {
	if !cfg.Operation.MovesData() {
		cfg.Size, cfg.FileSize = 0, 0
	}
	if err := checkSize(ctx, v, &cfg); err != nil {
		return res, err
	}
	r := &run{Config: cfg}
	if cfg.Operation != Null && cfg.File == nil {
		file, placeErr := newScratch(ctx, v, dir)
		if placeErr != nil {
			return res, placeErr
		}
		defer func() { err = also(err, file.remove(ctx)) }()
		if err := file.create(ctx, cfg.FileSize); err != nil {
			return res, err
		}
		r.File = file.handle
	}
	defer r.close()
	if err := r.connect(ctx, v.Client); err != nil {
		return res, err
	}
	err = r.measure(ctx)
	return r.result(), err
}

// also joins two errors on one line. The second must not get lost in an interrupt.
func also(first, second error) error {
	switch {
	case second == nil:
		return first
	case first == nil, errors.Is(first, context.Canceled):
		return second
	}
	return fmt.Errorf("%w; also, %w", first, second)
}

func checkSize(ctx context.Context, v *client.Volume, cfg *Config) error {
	if cfg.Size == 0 {
		return nil
	}
	info, err := v.Fsinfo(ctx, v.Root.Handle)
	if err != nil {
		return err
	}
	limit := info.Read.Max
	if cfg.Operation == Write {
		limit = info.Write.Max
	}
	if limit = min(limit, nfsproto.MaxTransfer); cfg.Size > int(limit) {
		return fmt.Errorf("a %s of this server moves at most %d bytes; lower --size", cfg.Operation, limit)
	}
	return nil
}
