package main

import (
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
	options *serveOptions
	log     *slog.Logger
	choice  backendChoice // never auto
	server  *svcrdma.Server
	// bulkLimit is --bulk-memory, or less if RLIMIT_MEMLOCK is low.
	bulkLimit int
	// bound is nil while nothing listens.
	bound atomic.Pointer[[]netip.AddrPort]

	// provider is nil while no device exists. After start, only run sets it.
	provider  backend.Provider
	device    *verbs.Provider
	listeners []backend.Listener
}

// newRDMAService chooses the backend, and listens if it can.
func newRDMAService(o *serveOptions, log *slog.Logger, mux *oncrpc.Mux, admit func(oncrpc.Origin) oncrpc.Admission) (*rdmaService, error) {
	r := &rdmaService{options: o, log: log, choice: o.backend}
	if err := r.choose(); err != nil {
		return nil, err
	}
	cfg := svcrdma.Config{
		Logger: log, Admit: admit, Credits: o.credits, InlineSize: o.inlineSize,
		MaxConns: o.maxConns, MaxConnsPerAddress: o.maxConnsPerAddress,
		Bulk: frmr.Config{Limit: o.bulkMiB * mebibyte}, ReceiveMemory: o.receiveMiB * mebibyte,
		StallTimeout: o.stallTimeout, IdleTimeout: o.idleTimeout,
	}
	var err error
	if r.choice == chooseVerbs {
		err = fitMemlock(&cfg, log)
	}
	if err == nil && r.provider != nil {
		err = r.listen()
	}
	if err != nil {
		r.close()
		return nil, err
	}
	r.server, r.bulkLimit = svcrdma.NewServer(mux, cfg), cfg.Bulk.Limit
	return r, nil
}

func (r *rdmaService) choose() error {
	if r.choice == chooseAuto || r.choice == chooseVerbs {
		err := r.openDevices()
		switch {
		case err == nil:
			r.choice = chooseVerbs
		case r.choice == chooseVerbs && verbs.Built && errors.Is(err, backend.ErrNoDevice):
			r.log.Warn("waiting for an RDMA device, and serving only TCP until one appears", "reason", err.Error())
		case r.choice == chooseVerbs:
			return fmt.Errorf("--backend verbs: %w", err)
		case !r.options.softIsSafe():
			r.choice = chooseOff
			if verbs.Built {
				r.choice = chooseVerbs // run takes a device when one appears
			}
			r.log.Warn("serving only TCP, for want of an RDMA device; --backend soft needs none, but lets every user of an admitted host claim to be any other",
				"reason", err.Error())
		default:
			r.choice = chooseSoft
			r.log.Info("using the soft backend, which iWARP and siw clients can reach", "reason", err.Error())
		}
	}
	if r.choice == chooseSoft {
		r.provider = soft.New(soft.Config{Logger: r.log, TOS: r.options.tos, OptionalCRC: r.options.optionalCRC, MaxHandshakes: r.options.maxConnsPerAddress})
	}
	return nil
}

// softIsSafe reports whether soft, which any socket can reach, gives nobody more than TCP does.
func (o *serveOptions) softIsSafe() bool {
	return !o.admitsOtherUsers() || o.exportsFile == "" && !o.impersonates
}

func (r *rdmaService) openDevices() error {
	p, err := verbs.New(verbs.Config{Logger: r.log, TOS: r.options.tos, StrictRegistration: r.options.strictRegistration})
	if err != nil {
		return err
	}
	r.provider, r.device = p, p
	devices, err := verbs.Devices()
	if err == nil && !r.options.softIsSafe() && slices.ContainsFunc(devices, func(d verbs.Device) bool { return d.Fabric == verbs.IWARP }) {
		r.log.Warn("an iWARP device takes connections from any TCP port, so every user of an admitted host can claim to be any other")
	}
	return nil
}

func (r *rdmaService) listen() (err error) {
	b := binding{addrs: r.options.listen, port: r.options.rdmaPort, what: "RDMA", flag: "--rdma-port"}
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
	for r.choice != chooseOff {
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
	for _, l := range r.listeners {
		l.Close()
	}
	r.listeners = nil
	r.bound.Store(nil)
}

// close releases the provider, once run has returned and the server has stopped.
func (r *rdmaService) close() {
	r.closeListeners()
	if r.device != nil {
		r.device.Close()
	}
	if p, ok := r.provider.(*soft.Provider); ok {
		p.Wait() // a client would repeat a call whose reply is lost, and the next server run it again
	}
}
