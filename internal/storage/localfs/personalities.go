package localfs

import (
	"errors"
	"slices"
	"sync"

	"golang.org/x/sys/unix"
)

// Go's scheduler takes six futex calls or more to pass work to a locked thread and back.
// An io_uring can keep a copy of that thread's credentials, called a personality, and
// then makes a call with them for any thread, whose own credentials stay as they are.
// The kernel judges the call, and sets owner, group and quota, just as on that thread.

// maxPersonalities is how many callers a ring knows before it is replaced.
const maxPersonalities = 4096

// A ringPool lends a ring for each call. Where it has none, the call takes a thread.
type ringPool struct {
	threads *threadPool
	limit   int // 0 where io_uring is refused

	mu    sync.Mutex
	count int
	idle  []*callerRing // by the time of their last use
}

// A callerRing is a ring with its personalities.
type callerRing struct {
	*ring
	known map[string]personality // by Cred.key
	used  instant
}

// init tries a call that can change nothing, since a security module may allow rings and refuse their personalities.
func (p *ringPool) init(threads *threadPool, limit int) {
	p.threads, p.limit = threads, limit
	if _, ran, err := p.run(&Cred{UID: 1, GID: 1}, &entryChange{op: opUnlinkat, dir: -1, name: []byte("x")}); !ran || !errors.Is(err, unix.EBADF) {
		p.limit = 0
	}
	p.retire(forever)
}

// run makes the call as c, or reports that it has not.
func (p *ringPool) run(c *Cred, e *entryChange) (fd int, ran bool, err error) {
	r := p.take()
	if r == nil {
		return -1, false, nil
	}
	as, err := p.personalityOf(r, c)
	if err == nil {
		fd, err = r.run(as, e)
		ran = !errors.Is(err, errNotRun)
	}
	p.put(r, ran && len(r.known) < maxPersonalities)
	return fd, ran, err
}

func (p *ringPool) personalityOf(r *callerRing, c *Cred) (personality, error) {
	key := c.key(make([]byte, 0, keyRoom))
	if as, ok := r.known[string(key)]; ok {
		return as, nil
	}
	var as personality
	err := p.threads.run(c, func() (err error) {
		as, err = r.register()
		return err
	})
	if err == nil {
		r.known[string(key)] = as
	}
	return as, err
}

func (p *ringPool) take() *callerRing {
	p.mu.Lock()
	defer p.mu.Unlock()
	if last := len(p.idle) - 1; last >= 0 {
		r := p.idle[last]
		p.idle = p.idle[:last]
		return r
	}
	if p.count == p.limit {
		return nil
	}
	r, err := newRing()
	if err != nil {
		return nil
	}
	p.count++
	return &callerRing{ring: r, known: make(map[string]personality)}
}

func (p *ringPool) put(r *callerRing, keep bool) {
	p.mu.Lock()
	defer p.mu.Unlock()
	if r.used = now(); keep {
		p.idle = append(p.idle, r)
		return
	}
	r.close()
	p.count--
}

// retire closes the rings that were last used before the given time.
func (p *ringPool) retire(before instant) {
	p.mu.Lock()
	defer p.mu.Unlock()
	for len(p.idle) > 0 && p.idle[0].used < before {
		p.idle[0].close()
		p.idle = slices.Delete(p.idle, 0, 1)
		p.count--
	}
}
