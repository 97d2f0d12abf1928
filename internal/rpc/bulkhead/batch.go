package bulkhead

import "slices"

// A call that finds the limiter's lock taken does not wait for it. It leaves a request,
// and one goroutine carries out all that have gathered. So a holder that loses its
// processor stops no connection from receiving, and the lock changes hands once for many calls.

// A request is an Enter or a Leave that has been put off.
type request struct {
	ticket  *Ticket
	volume  Volume // zero to leave
	claim   Claim
	earlier *request
}

// lockOrQueue takes the lock, or else queues r and reports false.
func (l *Limiter) lockOrQueue(r *request) bool {
	if l.mu.TryLock() {
		if l.requests.Load() == nil {
			return true
		}
		l.mu.Unlock() // the ticket's last call may be among them
	}
	for {
		earlier := l.requests.Load()
		if r.earlier = earlier; l.requests.CompareAndSwap(earlier, r) {
			if earlier == nil {
				go l.runBatch()
			}
			return false
		}
	}
}

// carryOut runs the queued requests, in their order.
func (l *Limiter) carryOut() {
	var decided queue
	l.mu.Lock()
	l.batch = l.batch[:0]
	for r := l.requests.Swap(nil); r != nil; r = r.earlier {
		l.batch = append(l.batch, r)
	}
	for _, r := range slices.Backward(l.batch) {
		if r.volume == 0 {
			r.ticket.leave(&decided)
		} else if r.ticket.enter(r.volume, r.claim) {
			decided.push(r.ticket)
		}
	}
	clear(l.batch)
	l.mu.Unlock()
	decided.resume()
}
