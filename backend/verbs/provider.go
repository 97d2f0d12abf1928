//go:build verbs && cgo

package verbs

// #cgo LDFLAGS: -lrdmacm -libverbs
// #include "shim.h"
import "C"

import (
	"errors"
	"fmt"
	"sync"
	"sync/atomic"

	"github.com/nfsrdma/nfsrdma/backend"
	"github.com/nfsrdma/nfsrdma/internal/rpc/lograte"
)

// Built says whether this build can use RDMA devices.
const Built = true

// A Provider makes connections on all RDMA devices, including those that appear
// later. It implements [backend.Provider].
type Provider struct {
	cfg Config
	log *lograte.Logger
	cm  *manager

	mu     sync.Mutex // guards shared, and the users of every domain
	shared map[*device]*domain

	monitorsMu sync.Mutex // guards monitors; taken before openDevices and cm.mu
	monitors   map[*C.struct_ibv_context]*deviceMonitor

	// These counters let tests find leaks, and see what the device is given.
	queuePairs, domains, registeredBytes, waitingListeners atomic.Int64
	transfers, posts, sinks                                atomic.Uint64
}

// New returns a provider. If the machine has no RDMA device that the process
// may open, it fails with [backend.ErrNoDevice], and may be tried again.
//
// Registered memory counts against RLIMIT_MEMLOCK, so New raises the process's
// soft limit to its hard limit. Like [Devices], it takes
// RDMAV_ALLOW_DISASSOC_DESTROY and MLX4_DEVICE_FATAL_CLEANUP out of the environment.
func New(cfg Config) (*Provider, error) {
	raiseMemlock() // first, or libibverbs warns of the soft limit
	err := findDevice()
	if err != nil {
		return nil, err
	}
	p := &Provider{
		cfg: cfg, log: lograte.New(cfg.Logger),
		shared: make(map[*device]*domain), monitors: make(map[*C.struct_ibv_context]*deviceMonitor),
	}
	if p.cm, err = newManager(p.log); err != nil {
		return nil, err
	}
	return p, nil
}

// Name returns "verbs".
func (*Provider) Name() string { return "verbs" }

// Close closes the listeners and ends the connections that are left. Their
// owners must still reject the endpoints and close the queue pairs.
//
// librdmacm keeps the devices that were used open. Without a provider to close
// them, removing an rdma_rxe or siw device waits until the process exits.
func (p *Provider) Close() error {
	p.cm.close()
	return nil
}

// newID returns an identifier that has the provider's traffic class.
func (p *Provider) newID(h handler) (*cmID, error) {
	id, err := p.cm.newID(h)
	if err != nil || p.cfg.TOS == 0 {
		return id, err
	}
	if err := setOption(id, C.RDMA_OPTION_ID_TOS, C.uint8_t(p.cfg.TOS)); err != nil {
		id.destroy()
		return nil, fmt.Errorf("set traffic class %d: %w", p.cfg.TOS, err)
	}
	return id, nil
}

var errProviderClosed = fmt.Errorf("provider is %w", backend.ErrClosed)

var errDeviceRemoved = errors.New("the RDMA device was removed")
