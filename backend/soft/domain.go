package soft

import (
	"fmt"
	"os"
	"sync/atomic"

	"github.com/nfsrdma/nfsrdma/backend"
	"github.com/nfsrdma/nfsrdma/backend/internal/keys"
	"github.com/nfsrdma/nfsrdma/internal/rpc/pages"
)

// firstAddr starts a domain's addresses. They are made up, so that peers learn
// nothing of the process's layout.
const firstAddr = 1 << 32

// A domain is a protection domain, whose memory is anonymous mappings.
type domain struct {
	provider *Provider
	keys     keys.Table[[]byte]
	spent    atomic.Uint64 // address space
	users    int           // queue pairs; under provider.mu
}

// joinDomain returns the domain for a new queue pair, which must leave it.
func (p *Provider) joinDomain(accepted bool) *domain {
	if !accepted {
		return &domain{provider: p, users: 1}
	}
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.shared == nil {
		p.shared = &domain{provider: p}
	}
	p.shared.users++
	return p.shared
}

func (d *domain) leave() {
	p := d.provider
	p.mu.Lock()
	d.users--
	last := d.users == 0
	if last && p.shared == d {
		p.shared = nil
	}
	p.mu.Unlock()
	if !last {
		return
	}
	for _, b := range d.keys.Close() {
		_ = d.unmap(b) // a whole mapping of our own is never refused
	}
}

func (d *domain) Alloc(size int, access backend.Access) (backend.Memory, error) {
	if size <= 0 {
		return backend.Memory{}, fmt.Errorf("%w: memory of %d bytes", backend.ErrInvalid, size)
	}
	mapPages := pages.Map
	if access&backend.HugePages != 0 {
		mapPages, access = pages.MapHuge, access&^backend.HugePages
	}
	b, err := mapPages(size)
	if err != nil {
		return backend.Memory{}, fmt.Errorf("%w: mapping %d bytes: %w", backend.ErrNoMemory, size, err)
	}
	d.provider.count.registeredBytes.Add(int64(size))
	page := os.Getpagesize()
	extent := uint64((size/page + 1) * page)
	m := backend.Memory{Bytes: b, Addr: firstAddr + d.spent.Add(extent) - extent}
	if m.LKey, err = d.keys.AddMemory(m.Addr, size, access, b); err != nil {
		_ = d.unmap(b) // as in leave
		return backend.Memory{}, err
	}
	if access.Remote() {
		m.RKey = m.LKey
	}
	return m, nil
}

func (d *domain) Free(m backend.Memory) error {
	b, err := d.keys.RemoveMemory(m.LKey)
	if err != nil {
		return err
	}
	return d.unmap(b)
}

func (d *domain) unmap(b []byte) error {
	d.provider.count.registeredBytes.Add(-int64(len(b)))
	return pages.Unmap(b)
}

func (d *domain) AllocRegion() (backend.Key, error) { return d.keys.AddRegion() }

func (d *domain) FreeRegion(k backend.Key) error { return d.keys.RemoveRegion(k) }

// local returns the bytes of a span that the consumer has posted.
func (d *domain) local(span backend.Span, need backend.Access) ([]byte, error) {
	if span.Length == 0 {
		return nil, nil
	}
	b, offset, err := d.keys.Lookup(span, need)
	if err != nil {
		return nil, err
	}
	return b[offset:][:span.Length], nil
}

// A pin keeps memory that a peer has named from being invalidated or freed.
// Its holder must neither wait nor take a queue pair's lock.
type pin = keys.Pin[[]byte]

// remote returns the bytes of a span that owner's peer has named.
func (d *domain) remote(span backend.Span, need backend.Access, owner keys.Owner) ([]byte, pin, error) {
	if span.Length == 0 {
		return nil, pin{}, nil
	}
	p, err := d.keys.Pin(span, need, owner)
	if err != nil {
		return nil, pin{}, err
	}
	return p.Payload[p.Offset:][:span.Length], p, nil
}
