package localfs

import (
	"errors"
	"maps"
	"slices"
	"sync"
	"time"

	"golang.org/x/sys/unix"
)

const (
	// searchPatience is how long a call waits for a search. After EAGAIN a Linux client pauses for 5 s.
	searchPatience = 2 * time.Second
	// answerTime is how long an answer waits for a call that gave up to come again.
	answerTime = time.Minute
	// missTime is how long a search that found nothing counts.
	missTime = 30 * time.Second
	// leastRest is the shortest pause between two scans. Otherwise it is as long as the last one took.
	leastRest  = 20 * time.Millisecond
	maxQueries = 1 << 14
)

// A search looks for the files of one volume that hints do not lead to. One scan
// at a time serves all who ask.
type search struct {
	mu        sync.Mutex
	queries   map[Handle]*query   // open, or answered and not yet collected
	open      map[number][]*query // not answered
	running   bool
	indexed   bool // a scan has offered every name to the hints, or filled them
	restUntil instant
}

// A query is a handle that is looked for.
type query struct {
	handle Handle
	done   chan struct{}

	// These are set before done is closed.
	names    []string
	err      error
	answered instant
}

// search returns the file that h names, or ESTALE if it is nowhere in the volume.
func (v *volume) search(h *Handle) (file, error) {
	e := v.export
	e.mu.Lock()
	s := e.searches[v.scope.child]
	if s == nil {
		s = &search{queries: make(map[Handle]*query), open: make(map[number][]*query)}
		e.searches[v.scope.child] = s
	}
	e.mu.Unlock()
	patience := time.NewTimer(searchPatience)
	defer patience.Stop()
	for {
		w := s.join(v, h)
		if w == nil {
			return file{}, unix.EAGAIN
		}
		select {
		case <-w.done:
		case <-patience.C:
			return file{}, unix.EAGAIN
		}
		s.collect(w)
		if w.err != nil {
			return file{}, w.err
		}
		if f, err := v.openAt(nil, h, w.names); !errors.Is(err, unix.ENOENT) {
			return f, err
		}
	}
}

// join returns h's query, or nil if there are too many.
func (s *search) join(v *volume, h *Handle) *query {
	s.mu.Lock()
	defer s.mu.Unlock()
	if len(s.queries) >= maxQueries {
		s.forgetAnswers()
	}
	if w := s.queries[*h]; w != nil && !w.expired() {
		return w
	}
	if len(s.queries) >= maxQueries {
		return nil
	}
	w := &query{handle: *h, done: make(chan struct{})}
	s.queries[*h], s.open[h.number()] = w, append(s.open[h.number()], w)
	if !s.running {
		s.running = true
		v.hold()
		v.fs.background.Go(func() {
			defer v.release()
			s.run(v)
		})
	}
	return w
}

func (w *query) expired() bool { return w.answered != 0 && now()-w.answered > answerTime }

func (s *search) forgetAnswers() {
	maps.DeleteFunc(s.queries, func(_ Handle, w *query) bool { return w.expired() })
}

func (s *search) collect(w *query) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.queries[w.handle] == w {
		delete(s.queries, w.handle)
	}
}

// run scans until nothing is wanted. Only a query that was there for the whole of
// a scan can be called stale by it.
func (s *search) run(v *volume) {
	for {
		select {
		case <-time.After(s.restUntil - now()):
		case <-v.fs.ctx.Done():
		}
		s.mu.Lock()
		s.forgetAnswers()
		batch := slices.Concat(slices.Collect(maps.Values(s.open))...)
		s.mu.Unlock()

		began := now()
		v.fs.counts.scans.Add(1)
		err := newScan(v, s).run()
		if err == nil {
			err = unix.ESTALE
		}
		s.restUntil = now() + max(now()-began, leastRest)
		for _, w := range batch {
			s.answer(w, nil, err)
		}
		s.mu.Lock()
		s.running = len(s.open) > 0
		more := s.running
		s.mu.Unlock()
		if !more {
			return
		}
	}
}

// answer does nothing to a query that has its answer.
func (s *search) answer(w *query, names []string, err error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if w.answered != 0 {
		return
	}
	w.names, w.err, w.answered = names, err, now()
	close(w.done)
	num := w.handle.number()
	if s.open[num] = slices.DeleteFunc(s.open[num], func(o *query) bool { return o == w }); len(s.open[num]) == 0 {
		delete(s.open, num)
	}
}

func (s *search) queriesFor(num number) []*query {
	s.mu.Lock()
	defer s.mu.Unlock()
	return slices.Clone(s.open[num])
}

func (s *search) idle() bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	return len(s.open) == 0
}
