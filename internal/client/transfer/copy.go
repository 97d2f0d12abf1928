package transfer

import (
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"io/fs"
	"path"
	"strings"
	"sync"
	"syscall"
	"time"

	"github.com/nfsrdma/nfsrdma/internal/client"
	"github.com/nfsrdma/nfsrdma/internal/nfs/nfsproto"
	"github.com/nfsrdma/nfsrdma/oncrpc"
)

const (
	// parallelFiles is how many files are copied at once. With small files, that
	// overlaps the waits for the server's syncs.
	parallelFiles = 8
	// maxDepth stops the copy of an endless tree, which a faulty server could list.
	maxDepth = 512
	// cleanupTime is how long the removal of a temporary file may take.
	cleanupTime = 3 * time.Second
	tempPrefix  = ".nfsrdmad-"
)

// Options says how to copy.
type Options struct {
	// Recursive allows directories, and copies symlinks as symlinks.
	Recursive bool
	// Preserve copies permissions exactly, and modification times. Without it a new
	// file gets the source's permissions less Umask, and a replaced one keeps its own.
	Preserve bool
	Umask    fs.FileMode
	// IntoDirectory requires the target to be an existing directory.
	IntoDirectory bool
	// Progress, if set, costs a walk of the source before the copy.
	Progress Progress
	// Report, if set, is given each failure but the last, which is returned. A copy
	// goes on after a failure that concerns only one file.
	Report func(error)
}

// Progress follows a copy.
type Progress interface {
	// Start gives the bytes expected, or -1 if they are not known.
	Start(total int64)
	// Advance is called concurrently, as bytes are copied.
	Advance(n int64)
}

// Upload copies the local source to target, an absolute path on v's server. If
// target is a directory, the copy goes into it.
func Upload(ctx context.Context, source string, v *client.Volume, target string, opts Options) error {
	return run(ctx, localSide{}, source, remoteSide{v}, target, opts)
}

// Download copies source, an absolute path on v's server, to the local target. If
// target is a directory, the copy goes into it.
func Download(ctx context.Context, v *client.Volume, source, target string, opts Options) error {
	return run(ctx, remoteSide{v}, source, localSide{}, target, opts)
}

type copier struct {
	Options
	abort context.CancelFunc
	slots chan struct{} // holds a token for each file being copied
	top   node          // the target's outermost directory

	mu       sync.Mutex
	failures int
	last     error
}

func run(parent context.Context, from side, sourcePath string, to side, targetPath string, opts Options) error {
	source, err := findSource(parent, from, sourcePath, opts)
	if err != nil {
		return fmt.Errorf("%s: %w", from.name(sourcePath), err)
	}
	defer source.dir.close()
	target, err := findTarget(parent, to, targetPath, source, baseName(sourcePath), opts)
	if err != nil {
		return fmt.Errorf("%s: %w", to.name(targetPath), client.Advise(err))
	}
	defer target.dir.close()

	ctx, abort := context.WithCancel(parent)
	defer abort()
	c := &copier{Options: opts, abort: abort, slots: make(chan struct{}, parallelFiles)}
	if c.Progress != nil {
		c.Progress.Start(measure(ctx, source, 0))
	}
	c.copy(ctx, source, target, 0)
	switch {
	case parent.Err() != nil:
		return parent.Err()
	case c.failures > 1:
		return fmt.Errorf("%w (the last of %d failures)", c.last, c.failures)
	}
	return c.last
}

// baseName is the name that a source takes within a target directory. As with cp,
// "dir/." stands for the contents of dir.
func baseName(source string) string {
	if name := path.Base(source); name != "/" && name != ".." {
		return name
	}
	return "."
}

func namesDirectory(path string) bool { return strings.HasSuffix(path, "/") || baseName(path) == "." }

func findSource(ctx context.Context, from side, path string, opts Options) (node, error) {
	dir, e, err := from.locate(ctx, path, !opts.Recursive || namesDirectory(path))
	if err != nil {
		return node{}, err
	}
	switch {
	case !e.exists:
		err = syscall.ENOENT
	case !e.mode.IsDir() && namesDirectory(path):
		err = syscall.ENOTDIR
	case e.mode.IsDir() && !opts.Recursive:
		err = errors.New("is a directory; add -r to copy it")
	default:
		return node{dir, e}, nil
	}
	dir.close()
	return node{}, err
}

func findTarget(ctx context.Context, to side, path string, source node, base string, opts Options) (node, error) {
	dir, e, err := to.locate(ctx, path, true)
	if err != nil {
		return node{}, err
	}
	needsDirectory := opts.IntoDirectory || namesDirectory(path) && (e.exists || !source.mode.IsDir())
	if !e.mode.IsDir() && !needsDirectory {
		return node{dir, e}, nil
	}
	defer dir.close()
	if !e.exists {
		return node{}, errors.New("no such directory; create it first")
	}
	if !e.mode.IsDir() {
		return node{}, syscall.ENOTDIR
	}
	inner, err := dir.enter(e)
	if err != nil {
		return node{}, err
	}
	if e, err = inner.lookup(ctx, base); err != nil {
		inner.close()
		return node{}, err
	}
	e.implied = true
	return node{inner, e}, nil
}

// measure returns the bytes in a tree. What it cannot see, the copy will report.
func measure(ctx context.Context, n node, depth int) (total int64) {
	switch {
	case n.mode.IsRegular():
		return n.size
	case depth == 0 && isSpecial(n.mode):
		return -1
	case !n.mode.IsDir() || depth >= maxDepth || ctx.Err() != nil:
		return 0
	}
	dir, err := n.dir.enter(n.entry)
	if err != nil {
		return 0
	}
	defer dir.close()
	entries, _ := dir.list(ctx)
	for _, e := range entries {
		total += measure(ctx, node{dir, e}, depth+1)
	}
	return total
}

func isSpecial(mode fs.FileMode) bool { return mode.Type()&^(fs.ModeDir|fs.ModeSymlink) != 0 }

func (c *copier) advance(n int64) {
	if c.Progress != nil {
		c.Progress.Advance(n)
	}
}

// copy copies one entry of any type, and notes a failure.
func (c *copier) copy(ctx context.Context, source, target node, depth int) {
	_, local := source.dir.(*localDir)
	var err error
	switch {
	case source.mode.IsDir():
		err = c.copyDirectory(ctx, source, target, depth)
	case target.mode.IsDir():
		err = errors.New("the target is a directory; remove it, or choose another name")
	case isSpecial(source.mode) && (c.Recursive || !local):
		err = errors.New("only files, directories and symlinks can be copied")
	case isSpecial(target.mode) && (target.implied || !source.mode.IsRegular()):
		err = errors.New("the target is a device, FIFO or socket; remove it, or choose another name")
	case isSpecial(target.mode):
		err = c.copyToStream(ctx, source, target)
	default:
		err = c.replace(ctx, source, target)
	}
	c.fail(ctx, source, target, err)
}

// replace puts a file or a symlink in the target's place, in one step.
func (c *copier) replace(ctx context.Context, source, target node) (err error) {
	overwrites := target.exists && target.mode.IsRegular()
	if overwrites {
		if err := target.dir.writable(ctx, target.entry); err != nil {
			return err
		}
	}
	name := tempPrefix + rand.Text()
	defer func() {
		if err != nil {
			cleanup, cancel := context.WithTimeout(context.WithoutCancel(ctx), cleanupTime)
			defer cancel()
			_ = target.dir.remove(cleanup, name) // it may not have been made
		}
	}()

	var made entry
	var final changes
	if source.mode&fs.ModeSymlink != 0 {
		link, err := source.dir.readlink(ctx, source.entry)
		if err != nil {
			return err
		}
		if made, err = target.dir.symlink(ctx, name, link); err != nil {
			return err
		}
	} else {
		mode := source.mode.Perm() &^ c.Umask
		switch {
		case c.Preserve:
			mode, final.mtime = source.mode.Perm(), source.mtime
		case overwrites:
			mode = target.mode.Perm()
		}
		const working = 0o600
		initial := mode | working
		if overwrites {
			// The copy is private until it has the group of the file that it replaces.
			initial, final.owner = working, &target.entry
		}
		if initial != mode || c.Preserve || overwrites {
			final.mode = &mode
		}
		if made, err = c.copyData(ctx, source, target, name, initial); err != nil {
			return err
		}
	}
	if err := target.dir.change(ctx, made, final); err != nil {
		return err
	}
	if err := ctx.Err(); err != nil {
		return err
	}
	return target.dir.rename(ctx, made, target.name)
}

// fail notes err, if there is one, and ends the copy if every other file would fail too.
func (c *copier) fail(ctx context.Context, source, target node, err error) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if err == nil || ctx.Err() != nil {
		return
	}
	if c.last != nil && c.Report != nil {
		c.Report(c.last)
	}
	c.failures++
	c.last = fmt.Errorf("cannot copy %v to %v: %w", source, target, client.Advise(err))
	if IsFatal(err) {
		c.abort()
	}
}

// IsFatal reports whether a failure would happen to every other file too.
func IsFatal(err error) bool {
	for _, fatal := range []error{
		client.ErrUnavailable, oncrpc.ErrClientClosed, context.Canceled, context.DeadlineExceeded,
		nfsproto.ErrNoSpace, nfsproto.ErrDQuot, nfsproto.ErrROFS, syscall.ENOSPC, syscall.EDQUOT, syscall.EROFS,
	} {
		if errors.Is(err, fatal) {
			return true
		}
	}
	return false
}
