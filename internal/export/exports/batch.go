package exports

import (
	"context"
	"sync"
	"time"

	"github.com/nfsrdma/nfsrdma/oncrpc"
)

const (
	// maxBatches is how many questions a GroupSource gets at once, and maxBatch how many
	// users each may name. A name service answers those one after another.
	maxBatches, maxBatch = 32, 32
	// batchPatience is how long the next batch gathers while the last one runs.
	batchPatience = 20 * time.Millisecond
	// batchTimeout leaves the users of a batch that hangs the time to ask alone.
	batchTimeout = lookupTimeout / 3
)

// A batcher joins the look-ups that come while another runs, since asking costs
// processes, however many users it is for. A look-up that comes alone starts at once.
type batcher struct {
	source GroupSource
	slots  chan struct{} // one for each question that runs

	mu          sync.Mutex
	queue       []*batch // only the last has room
	dispatching bool
}

type batch struct {
	uids []oncrpc.UID
	done chan struct{} // closed after these are set:

	groups map[oncrpc.UID][]oncrpc.GID
	err    error
}

func (b *batcher) lookUp(ctx context.Context, uid oncrpc.UID) ([]oncrpc.GID, error) {
	joined := b.join(uid)
	<-joined.done // even past the deadline: while the look-up is pending it bounds the queue
	all, err := joined.groups, joined.err
	if err != nil && len(joined.uids) > 1 { // another user may be to blame
		select {
		case b.slots <- struct{}{}:
			all, err = b.source(ctx, []oncrpc.UID{uid})
			<-b.slots
		case <-ctx.Done():
		}
	}
	groups, known := all[uid]
	if err == nil && !known {
		err = ErrNoSuchName
	}
	return groups, err
}

func (b *batcher) join(uid oncrpc.UID) *batch {
	b.mu.Lock()
	defer b.mu.Unlock()
	if n := len(b.queue); n == 0 || len(b.queue[n-1].uids) == maxBatch {
		b.queue = append(b.queue, &batch{done: make(chan struct{})})
	}
	last := b.queue[len(b.queue)-1]
	last.uids = append(last.uids, uid)
	if !b.dispatching {
		b.dispatching = true
		go b.dispatch()
	}
	return last
}

func (b *batcher) dispatch() {
	for {
		b.slots <- struct{}{}
		next := b.take()
		if next == nil {
			<-b.slots
			return
		}
		go func() {
			ctx, cancel := context.WithTimeout(context.Background(), batchTimeout)
			defer cancel()
			next.groups, next.err = b.source(ctx, next.uids)
			<-b.slots
			close(next.done)
		}()
		select {
		case <-next.done:
		case <-time.After(batchPatience):
		}
	}
}

// take returns nil, and ends the dispatching, if nothing is queued.
func (b *batcher) take() *batch {
	b.mu.Lock()
	defer b.mu.Unlock()
	if len(b.queue) == 0 {
		b.queue, b.dispatching = nil, false
		return nil
	}
	next := b.queue[0]
	b.queue = b.queue[1:]
	return next
}
