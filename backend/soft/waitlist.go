package soft

import (
	"container/list"
	"context"
	"errors"
	"sync"
)

var errDisplaced = errors.New("displaced by newer connections")

// A waitList bounds the goroutines that wait for peers. A new member cancels the
// oldest, so that slow peers never keep out a quick one.
type waitList struct {
	limit int

	mu      sync.Mutex
	members list.List // of context.CancelCauseFunc, oldest first
}

// makeRoom displaces members until one more is within the limit.
func (r *waitList) makeRoom() {
	r.mu.Lock()
	defer r.mu.Unlock()
	for r.members.Len() >= r.limit {
		r.members.Remove(r.members.Front()).(context.CancelCauseFunc)(errDisplaced)
	}
}

// join returns a context that ends with parent, or with the cause errDisplaced.
// The caller must call leave.
func (r *waitList) join(parent context.Context) (ctx context.Context, leave func()) {
	ctx, cancel := context.WithCancelCause(parent)
	r.mu.Lock()
	defer r.mu.Unlock()
	member := r.members.PushBack(cancel)
	return ctx, func() {
		cancel(nil)
		r.mu.Lock()
		defer r.mu.Unlock()
		r.members.Remove(member)
	}
}

func (r *waitList) empty() bool {
	r.mu.Lock()
	defer r.mu.Unlock()
	return r.members.Len() == 0
}
