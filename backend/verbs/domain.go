//go:build verbs && cgo

package verbs

// #include "shim.h"
import "C"

import (
	"errors"
	"fmt"
	"math"
	"sync"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/nfsrdma/nfsrdma/backend"
	"github.com/nfsrdma/nfsrdma/backend/internal/keys"
	"github.com/nfsrdma/nfsrdma/backend/verbs/internal/workq"
	"github.com/nfsrdma/nfsrdma/internal/rpc/pages"
)

var errDomainEnded = fmt.Errorf("protection domain is %w", backend.ErrClosed)

// A domain implements [backend.Domain]. Its local keys are those of the key
// table; only a remote key is the device's own.
type domain struct {
	p     *Provider
	dev   *device
	users int // queue pairs; guarded by p.mu
	keys  keys.Table[workq.DeviceKey]

	life   sync.RWMutex // held for reading by Alloc and Free, and for writing to end
	pd     *C.struct_ibv_pd
	ended  bool
	memory sync.Map // local key to mapping
}

// A mapping lies outside the Go heap, since the device keeps its address.
type mapping struct {
	bytes []byte
	mr    *C.struct_ibv_mr
}

// acquireDomain returns a new domain, or the one that is shared on dev.
func (p *Provider) acquireDomain(dev *device, share bool) (*domain, error) {
	p.mu.Lock()
	defer p.mu.Unlock()
	if d := p.shared[dev]; share && d != nil {
		d.users++
		return d, nil
	}
	pd, errno := C.ibv_alloc_pd(dev.context)
	if pd == nil {
		return nil, fmt.Errorf("allocate protection domain: %w", orEIO(errno))
	}
	d := &domain{p: p, dev: dev, users: 1, pd: pd}
	if share {
		p.shared[dev] = d
	}
	p.domains.Add(1)
	return d, nil
}

// release is called once for each queue pair, after it is destroyed.
func (d *domain) release() (err error) {
	d.p.mu.Lock()
	d.users--
	last := d.users == 0
	if last && d.p.shared[d.dev] == d {
		delete(d.p.shared, d.dev)
	}
	d.p.mu.Unlock()
	if !last {
		return nil
	}

	d.life.Lock()
	defer d.life.Unlock()
	d.ended = true
	d.keys.Close()
	for _, m := range d.memory.Range {
		err = errors.Join(err, d.unmap(m.(mapping)))
	}
	d.memory.Clear()
	d.p.domains.Add(-1)
	result, errno := C.ibv_dealloc_pd(d.pd)
	if failed := releaseError(callError(result, errno)); failed != nil {
		err = errors.Join(err, fmt.Errorf("free protection domain: %w", failed))
	}
	return err
}

func (d *domain) Alloc(size int, access backend.Access) (backend.Memory, error) {
	if size <= 0 || size > math.MaxUint32 {
		return backend.Memory{}, fmt.Errorf("%w: cannot allocate %d bytes", backend.ErrInvalid, size)
	}
	mapPages := pages.Map
	if access&backend.HugePages != 0 {
		mapPages, access = pages.MapHuge, access&^backend.HugePages
	}
	if err := keys.CheckAccess(access); err != nil {
		return backend.Memory{}, err
	}
	d.life.RLock()
	defer d.life.RUnlock()
	if d.ended {
		return backend.Memory{}, errDomainEnded
	}

	bytes, err := mapPages(size)
	if err != nil {
		return backend.Memory{}, fmt.Errorf("%w: map %d bytes: %w", backend.ErrNoMemory, size, err)
	}
	m, addr := mapping{bytes: bytes}, uint64(uintptr(unsafe.Pointer(&bytes[0])))
	// After a fork, older kernels could move our side to pages that the device does not see.
	if err = unix.Madvise(bytes, unix.MADV_DONTFORK); err == nil {
		m.mr, err = d.register(addr, uint64(size), access)
	}
	var key backend.Key
	if err == nil {
		key, err = d.keys.AddMemory(addr, size, access, workq.DeviceKey(m.mr.lkey))
	}
	if err != nil {
		return backend.Memory{}, errors.Join(err, d.unmap(m))
	}
	d.memory.Store(key, m)
	memory := backend.Memory{Bytes: bytes, Addr: addr, LKey: key}
	if access.Remote() {
		memory.RKey = backend.Key(m.mr.rkey)
	}
	return memory, nil
}

func (d *domain) Free(memory backend.Memory) error {
	d.life.RLock()
	defer d.life.RUnlock()
	if d.ended {
		return errDomainEnded
	}
	m, ok := d.memory.LoadAndDelete(memory.LKey)
	if !ok {
		return fmt.Errorf("free memory: %w", keys.ErrKey)
	}
	_, err := d.keys.RemoveMemory(memory.LKey)
	return errors.Join(err, d.unmap(m.(mapping)))
}

// unmap is safe even if deregistering fails: the kernel keeps pinned pages.
func (d *domain) unmap(m mapping) (err error) {
	if m.mr != nil {
		err = d.deregister(m.mr)
	}
	return errors.Join(err, pages.Unmap(m.bytes))
}

func (d *domain) AllocRegion() (backend.Key, error) { return d.keys.AddRegion() }

func (d *domain) FreeRegion(key backend.Key) error { return d.keys.RemoveRegion(key) }

// register always asks for local write, so that the pages are pinned for
// writing and the device sees what we store. The key table checks that right.
func (d *domain) register(addr, length uint64, access backend.Access) (*C.struct_ibv_mr, error) {
	flags := C.uint(C.IBV_ACCESS_LOCAL_WRITE)
	if access&backend.RemoteRead != 0 {
		flags |= C.IBV_ACCESS_REMOTE_READ
	}
	if access&backend.RemoteWrite != 0 {
		flags |= C.IBV_ACCESS_REMOTE_WRITE
	}
	mr, errno := C.shim_reg_mr(d.pd, C.uintptr_t(addr), C.size_t(length), flags)
	if mr == nil {
		return nil, fmt.Errorf("register %d bytes on %s: %w", length, d.dev.name, pinError(orEIO(errno)))
	}
	d.p.registeredBytes.Add(int64(length))
	return mr, nil
}

func (d *domain) deregister(mr *C.struct_ibv_mr) error {
	length := int64(mr.length)
	result, errno := C.ibv_dereg_mr(mr)
	if err := releaseError(callError(result, errno)); err != nil {
		return fmt.Errorf("deregister %d bytes on %s: %w", length, d.dev.name, err)
	}
	d.p.registeredBytes.Add(-length)
	return nil
}
