package oncrpc

import "sync"

// indexBits is the logarithm of the number of parts in an index.
const indexBits = 6

// An index finds the entries of one address. That may have many connections, so the
// index has parts, each with a lock.
type index [1 << indexBits]indexPart

// An indexPart is a hash table whose chains run through the entries. Its mutex also
// guards those, but for their places in a queue.
type indexPart struct {
	mu      sync.Mutex
	buckets []*entry // none, or a power of two
	len     int
}

// lock returns the part for a key. Consecutive XIDs share one, so that a connection stays
// in it for a while, and seldom meets another there.
func (x *index) lock(key *callKey) *indexPart {
	const golden = 0x9e3779b9 // 2³² divided by the golden ratio
	p := &x[uint32(key.xid)>>8*golden>>(32-indexBits)]
	p.mu.Lock()
	return p
}

func (p *indexPart) bucket(key *callKey) **entry {
	return &p.buckets[(key.hash^key.bulk)&uint64(len(p.buckets)-1)]
}

func (p *indexPart) find(key *callKey) *entry {
	if p.len == 0 {
		return nil
	}
	e := *p.bucket(key)
	for e != nil && e.key != *key {
		e = e.chain
	}
	return e
}

func (p *indexPart) add(e *entry) {
	if p.len == len(p.buckets) {
		old := p.buckets
		p.buckets = make([]*entry, max(2*len(old), 16))
		for _, moved := range old {
			for moved != nil {
				next := moved.chain
				p.link(moved)
				moved = next
			}
		}
	}
	p.link(e)
	p.len++
}

func (p *indexPart) link(e *entry) {
	first := p.bucket(&e.key)
	e.chain, *first = *first, e
}

func (p *indexPart) remove(e *entry) {
	at := p.bucket(&e.key)
	for *at != e {
		at = &(*at).chain
	}
	*at, e.chain = e.chain, nil
	p.len--
}

func (x *index) remove(e *entry) {
	p := x.lock(&e.key)
	defer p.mu.Unlock()
	p.remove(e)
}
