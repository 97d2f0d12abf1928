package export

import (
	"context"
	"errors"
	"path"
	"slices"
	"sync"
	"time"

	"github.com/nfsrdma/nfsrdma/internal/export/exports"
)

// A path to mount may lead anywhere on this host, also to a dead NFS server or an
// automounter. A read that hangs there cannot be interrupted, and keeps its thread.
const (
	maxReadsPerDirectory = 16
	maxReads             = 256
)

var errLinkHangs = errors.New("the path's filesystem does not answer")

// A linkReader reads symbolic links for MNT. Calls share the read of one name, and
// none waits for a read that has run longer than patience.
type linkReader struct {
	read     exports.LinkReader
	patience time.Duration

	mu      sync.Mutex
	running []*linkRead // oldest first
}

type linkRead struct {
	name, dir string
	// prompt ends when the read does, or by its deadline.
	prompt context.Context

	// linkReader.mu guards these. err is errLinkHangs while the read runs.
	target string
	err    error
}

// resolve takes no longer than l.patience.
func (l *linkReader) resolve(ctx context.Context, table *exports.Table, name string) string {
	ctx, cancel := context.WithTimeout(ctx, l.patience)
	defer cancel()
	return table.Resolve(name, func(name string) (string, error) { return l.readlink(ctx, name) })
}

func (l *linkReader) readlink(ctx context.Context, name string) (string, error) {
	l.mu.Lock()
	defer l.mu.Unlock()
	for ctx.Err() == nil {
		r := l.join(name)
		if r.prompt.Err() != nil {
			break
		}
		l.mu.Unlock()
		select {
		case <-r.prompt.Done():
		case <-ctx.Done():
		}
		if l.mu.Lock(); r.name == name {
			return r.target, r.err
		}
	}
	return "", errLinkHangs
}

// join returns the read of name, which it may start. If there is no room for that, it
// returns the newest of those that fill it. l.mu is held.
func (l *linkReader) join(name string) *linkRead {
	dir := path.Dir(name)
	var neighbours []*linkRead
	for _, r := range l.running {
		if r.name == name {
			return r
		}
		if r.dir == dir {
			neighbours = append(neighbours, r)
		}
	}
	switch {
	case len(neighbours) == maxReadsPerDirectory:
		return neighbours[maxReadsPerDirectory-1]
	case len(l.running) == maxReads:
		return l.running[maxReads-1]
	}
	prompt, end := context.WithTimeout(context.Background(), l.patience)
	r := &linkRead{name: name, dir: dir, prompt: prompt, err: errLinkHangs}
	l.running = append(l.running, r)
	go func() {
		defer end()
		target, err := l.read(name)
		l.mu.Lock()
		defer l.mu.Unlock()
		r.target, r.err = target, err
		l.running = slices.DeleteFunc(l.running, func(other *linkRead) bool { return other == r })
	}()
	return r
}
