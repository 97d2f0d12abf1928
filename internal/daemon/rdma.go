package daemon

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"net/netip"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/nfsrdma/nfsrdma/backend"
	"github.com/nfsrdma/nfsrdma/backend/soft"
	"github.com/nfsrdma/nfsrdma/backend/verbs"
	"github.com/nfsrdma/nfsrdma/frmr"
	"github.com/nfsrdma/nfsrdma/oncrpc"
	"github.com/nfsrdma/nfsrdma/svcrdma"
)

// devicePoll is how often a server without a device looks for one.
const devicePoll = time.Second

// An rdmaService is the RDMA side of the daemon: a provider, and the server on it.
type rdmaService struct {
	cfg    *Config
	log    *slog.Logger
	choice Backend // never auto
	server *svcrdma.Server
	// bulkLimit is --bulk-memory, or less if RLIMIT_MEMLOCK is low.
	bulkLimit int
	// bound is nil while nothing listens.
	bound atomic.Pointer[[]netip.AddrPort]

	// provider is nil while no device exists. After open, only run sets it.
	provider  backend.Provider
	listeners []backend.Listener
}

// open chooses the backend, and listens if it can.
func (r *rdmaService) open(mux *oncrpc.Mux, admit func(oncrpc.Origin) oncrpc.Admission) error {
	c := r.cfg
	if err := r.choose(); err != nil {
		return err
	}
	cfg := svcrdma.Config{
		Logger: r.log, Admit: admit, Credits: c.Credits, InlineSize: c.InlineSize,
		MaxConns: min(c.MaxConns, c.maxRDMAConns), MaxConnsPerAddress: c.MaxConnsPerAddress, Descriptors: c.connDescriptors,
		Bulk: frmr.Config{Limit: c.BulkMiB * mebibyte}, ReceiveMemory: c.ReceiveMiB * mebibyte,
		StallTimeout: c.StallTimeout, IdleTimeout: c.IdleTimeout,
	}
	if r.choice == BackendVerbs {
		if err := fitMemlock(&cfg, r.log); err != nil {
			return err
		}
	}
	r.server, r.bulkLimit = svcrdma.NewServer(mux, cfg), cfg.Bulk.Limit
	if r.provider == nil {
		return nil
	}
	return r.listen()
}

func (r *rdmaService) choose() error {
	if r.choice == BackendAuto || r.choice == BackendVerbs {
		err := r.openDevices()
		switch {
		case err == nil:
			r.choice = BackendVerbs
		case r.choice == BackendVerbs && verbs.Built && errors.Is(err, backend.ErrNoDevice):
			r.log.Warn("waiting for an RDMA device, and serving only TCP until one appears", "reason", err.Error())
		case r.choice == BackendVerbs:
			return fmt.Errorf("--backend verbs: %w", err)
		case !r.cfg.softIsSafe():
			r.choice = BackendOff
			if verbs.Built {
				r.choice = BackendVerbs // run takes a device when one appears
			}
			r.log.Warn("serving only TCP, for want of an RDMA device; --backend soft needs none, but lets every user of an admitted host claim to be any other",
				"reason", err.Error())
		default:
			r.choice = BackendSoft
			r.log.Info("using the soft backend, which iWARP and siw clients can reach", "reason", err.Error())
		}
	}
	if r.choice == BackendSoft {
		cfg := soft.Config{Logger: r.log, TOS: r.cfg.TOS, OptionalCRC: r.cfg.OptionalCRC, MaxHandshakes: r.cfg.MaxConnsPerAddress}
		r.provider = cmp.Or[backend.Provider](r.cfg.Provider, soft.New(cfg))
	}
	return nil
}

// softIsSafe reports whether soft, which any socket can reach, gives nobody more than TCP does.
func (c *Config) softIsSafe() bool {
	return !c.admitsOtherUsers() || c.ExportsFile == "" && !c.impersonates
}

func (r *rdmaService) openDevices() error {
	p, err := verbs.New(verbs.Config{Logger: r.log, TOS: r.cfg.TOS, StrictRegistration: r.cfg.StrictRegistration})
	if err != nil {
		return err
	}
	r.provider = p
	devices, err := verbs.Devices()
	if err == nil && !r.cfg.softIsSafe() && slices.ContainsFunc(devices, func(d verbs.Device) bool { return d.Fabric == verbs.IWARP }) {
		r.log.Warn("an iWARP device takes connections from any TCP port, so every user of an admitted host can claim to be any other")
	}
	return nil
}

func (r *rdmaService) listen() (err error) {
	b := binding{addrs: r.cfg.Listen, port: r.cfg.RDMAPort, what: "RDMA", flag: "--rdma-port"}
	var bound []netip.AddrPort
	r.listeners, bound, err = bind(b, func(addr netip.AddrPort) (backend.Listener, netip.AddrPort, error) {
		l, err := r.provider.Listen(addr)
		if err != nil {
			return nil, addr, err
		}
		return l, l.Addr(), nil
	})
	if err == nil {
		r.bound.Store(&bound)
	}
	return err
}

// addresses returns where the service listens now.
func (r *rdmaService) addresses() []netip.AddrPort {
	if bound := r.bound.Load(); bound != nil {
		return *bound
	}
	return nil
}

// run serves until the server is shut down. While there is no device, and after
// a listener has failed, it keeps trying until ctx ends.
func (r *rdmaService) run(ctx context.Context) {
	var reported string
	for r.choice != BackendOff {
		if len(r.listeners) > 0 {
			err := r.serve()
			if errors.Is(err, svcrdma.ErrServerClosed) {
				return
			}
			r.log.Warn("an RDMA listener failed, and will be opened again", "reason", err.Error())
		}
		select {
		case <-ctx.Done():
			return
		case <-time.After(devicePoll):
		}
		if r.provider == nil && r.openDevices() != nil {
			continue
		}
		if err := r.listen(); err == nil {
			r.log.Info("listening for RDMA", "address", r.addresses()[0].String())
		} else if err.Error() != reported {
			reported = err.Error()
			r.log.Warn("cannot listen for RDMA yet", "reason", reported)
		}
	}
}

// serve runs the listeners until one ends, and then closes the others.
func (r *rdmaService) serve() error {
	ended := make(chan error, len(r.listeners))
	var serving sync.WaitGroup
	for _, l := range r.listeners {
		serving.Go(func() { ended <- r.server.Serve(l) })
	}
	err := <-ended
	r.closeListeners()
	serving.Wait()
	return err
}

func (r *rdmaService) closeListeners() {
	closeAll(r.listeners)
	r.listeners = nil
	r.bound.Store(nil)
}

// close releases the provider, once run has returned and the server has stopped.
func (r *rdmaService) close() {
	r.closeListeners()
	switch p := r.provider.(type) {
	case *verbs.Provider:
		p.Close()
	case *soft.Provider:
		p.Wait() // a client would repeat a call whose reply is lost, and the next server run it again
	}
}
