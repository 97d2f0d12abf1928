package daemon

import (
	"context"
	"errors"
	"slices"
	"sync/atomic"
	"time"

	"golang.org/x/sys/unix"

	"github.com/nfsrdma/nfsrdma/oncrpc"
)

// etabInterval is how often the table of exportfs is looked at. A mount does not wait for that.
const etabInterval = 100 * time.Millisecond

// After one of passingErrors, the table is read again in etabRetry although it has not changed.
const etabRetry = time.Second

var passingErrors = []unix.Errno{unix.EMFILE, unix.ENFILE, unix.ENOMEM, unix.EIO, unix.ESTALE}

// An etabFollower notices when exportfs has replaced its table. It is an [export.Source].
type etabFollower struct {
	file string
	// asks takes a channel, which is closed once the file has been looked at.
	asks chan chan struct{}
	last atomic.Pointer[etabOutcome]
}

// An etabOutcome is a version of the file that was read, and why it was rejected, if it was.
type etabOutcome struct {
	version  fileVersion
	rejected error
	retry    time.Time // when to read it again, if the failure was not the file's
}

// A fileVersion changes with a file. It is zero if there is none.
type fileVersion struct {
	inode   uint64
	size    int64
	changed unix.Timespec
}

func versionOf(file string) fileVersion {
	var st unix.Stat_t
	if unix.Stat(file, &st) != nil {
		return fileVersion{}
	}
	return fileVersion{st.Ino, st.Size, st.Ctim}
}

// newEtabFollower comes before the file is first read.
func newEtabFollower(file string) *etabFollower {
	f := &etabFollower{file: file, asks: make(chan chan struct{})}
	f.last.Store(&etabOutcome{version: versionOf(file)})
	return f
}

func (f *etabFollower) Changed() bool {
	last := f.last.Load()
	return versionOf(f.file) != last.version || !last.retry.IsZero() && time.Now().After(last.retry)
}

func (f *etabFollower) CatchUp(ctx context.Context) {
	ctx, cancel := context.WithTimeout(ctx, oncrpc.DefaultHungAfter)
	defer cancel()
	done := make(chan struct{})
	select {
	case f.asks <- done:
	case <-ctx.Done():
	}
	select {
	case <-done:
	case <-ctx.Done():
	}
}

// read runs apply, which reads the file, and records its outcome.
func (f *etabFollower) read(apply func() error) error {
	outcome := &etabOutcome{version: versionOf(f.file)}
	outcome.rejected = apply()
	if errno, ok := errors.AsType[unix.Errno](outcome.rejected); ok && slices.Contains(passingErrors, errno) {
		outcome.retry = time.Now().Add(etabRetry)
	}
	f.last.Store(outcome)
	return outcome.rejected
}

// follow calls changed whenever the file has, until ctx ends.
func (f *etabFollower) follow(ctx context.Context, changed func()) {
	for ticks := time.Tick(etabInterval); ; {
		var done chan struct{}
		select {
		case <-ctx.Done():
			return
		case done = <-f.asks:
		case <-ticks:
		}
		if f.Changed() {
			changed()
		}
		if done != nil {
			close(done)
		}
	}
}
