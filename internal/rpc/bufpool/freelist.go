package bufpool

import (
	"slices"
	"sync"
	"time"
)

// trimEvery bounds how long a buffer stays unused: between one and two periods.
const trimEvery = 5 * time.Second

// A class is a buffer size.
type class uint8

const classes = 19

// maxSize is the largest buffer that can be asked for.
const maxSize = 4096 << (classes - 1)

// size is a power of two from 4 KiB up. The larger ones have a margin, so that
// a transfer of such a size keeps its class when its headers are added.
func (c class) size() int {
	if c < 4 {
		return 4096 << c
	}
	return 4096<<c + 8192
}

// SizeOf returns what a loan of size bytes counts for.
func SizeOf(size int) int {
	if size == 0 || size > maxSize {
		return size
	}
	return classOf(size).size()
}

// classOf takes a size of at most maxSize.
func classOf(size int) class {
	var c class
	for c.size() < size {
		c++
	}
	return c
}

// A freeList keeps the unused buffers of one allocator, newest last. The pool's
// lock guards it.
type freeList[B any] struct {
	alloc    Allocator[B]
	accounts int
	idle     [classes][]*Loan[B]
	freeing  sync.WaitGroup // buffers taken off, but not yet freed
}

func (s *freeList[B]) put(l *Loan[B]) { s.idle[l.class] = append(s.idle[l.class], l) }

func (s *freeList[B]) take(c class) *Loan[B] {
	last := len(s.idle[c]) - 1
	if last < 0 {
		return nil
	}
	l := s.idle[c][last]
	s.idle[c][last] = nil
	s.idle[c] = s.idle[c][:last]
	return l
}

// A garbage list collects buffers under the pool's lock, to free them outside it.
type garbage[B any] []unused[B]

type unused[B any] struct {
	freeList *freeList[B]
	buffer   B
}

func (out garbage[B]) free() {
	for _, c := range out {
		c.freeList.alloc.Free(c.buffer)
		c.freeList.freeing.Done()
	}
}

// clear moves the buffers of s that are unwanted to out.
func (p *Pool[B]) clear(out *garbage[B], s *freeList[B], unwanted func(*Loan[B]) bool) {
	for c := range s.idle {
		s.idle[c] = slices.DeleteFunc(s.idle[c], func(l *Loan[B]) bool {
			if !unwanted(l) {
				return false
			}
			p.stats.Allocated -= l.class.size()
			s.freeing.Add(1)
			*out = append(*out, unused[B]{s, l.Buffer})
			return true
		})
	}
}

// shrink frees unused buffers until at most target bytes are allocated.
func (p *Pool[B]) shrink(target int) {
	var out garbage[B]
	p.mu.Lock()
	for _, s := range p.freeLists {
		if p.stats.Allocated <= target {
			break
		}
		p.clear(&out, s, func(*Loan[B]) bool { return p.stats.Allocated > target })
	}
	p.mu.Unlock()
	out.free()
}

// obtain finds or makes a buffer whose size is already reserved.
func (p *Pool[B]) obtain(s *freeList[B], c class) (*Loan[B], error) {
	p.mu.Lock()
	if l := s.take(c); l != nil {
		p.mu.Unlock()
		return l, nil
	}
	p.stats.Allocated += c.size()
	ceiling := p.ceiling
	p.mu.Unlock()

	p.shrink(ceiling)
	buf, err := s.alloc.Alloc(c.size())
	if err != nil {
		p.shrink(0)
		buf, err = s.alloc.Alloc(c.size())
	}
	if err != nil {
		p.mu.Lock()
		defer p.mu.Unlock()
		p.stats.Allocated -= c.size()
		return nil, err
	}
	return &Loan[B]{Buffer: buf, class: c}, nil
}

func (p *Pool[B]) scheduleTrim() {
	if p.trimmer == nil {
		p.trimmer = time.AfterFunc(trimEvery, p.trim)
	}
}

// trim frees what was not used since the last trim, and lets the pool try for
// its full limit again.
func (p *Pool[B]) trim() {
	var out garbage[B]
	p.mu.Lock()
	for _, s := range p.freeLists {
		p.clear(&out, s, func(l *Loan[B]) bool { return l.returned < p.trimming })
	}
	p.trimming++
	p.trimmer = nil
	if p.stats.Allocated > p.stats.OnLoan {
		p.scheduleTrim()
	}
	p.ceiling, p.exhausted = p.limit, false
	p.grant()
	p.mu.Unlock()
	out.free()
}
