package daemon

import (
	"context"
	"log/slog"
	"net/netip"
	"slices"
	"sync"
	"time"

	"github.com/nfsrdma/nfsrdma/oncrpc"
)

// relayListeners take what other servers send to this host's lockd and rpc.statd, on
// the addresses that --listen leaves out. The port mapper gives this server's port for
// those too. Only one goroutine may use them.
type relayListeners struct {
	log   *slog.Logger
	bound []netip.AddrPort // where the server itself listens
	mux   *oncrpc.Mux
	open  map[netip.AddrPort]func() // each closes its address
}

func newRelayListeners(log *slog.Logger, bound []netip.AddrPort, programs ...oncrpc.Program) *relayListeners {
	mux := oncrpc.MuxConfig{Logger: log, CacheEntries: 1}.NewMux(programs...)
	return &relayListeners{log: log, bound: bound, mux: mux, open: make(map[netip.AddrPort]func())}
}

// listenOn listens on those of addrs that need it, and no longer on any other.
func (r *relayListeners) listenOn(addrs []hostAddress) (failures []error) {
	var wanted []netip.AddrPort
	for _, a := range addrs {
		if addr := a.network.Addr(); r.needs(addr) {
			wanted = append(wanted, netip.AddrPortFrom(addr, r.bound[0].Port()))
		}
	}
	for at, stop := range r.open {
		if !slices.Contains(wanted, at) {
			stop()
			delete(r.open, at)
		}
	}
	for _, at := range wanted {
		if r.open[at] == nil {
			if err := r.serve(at); err != nil {
				failures = append(failures, err)
			}
		}
	}
	return failures
}

// needs is false for a family that the server does not listen on, and so has no entries for.
func (r *relayListeners) needs(addr netip.Addr) bool {
	sameFamily := func(b netip.AddrPort) bool { return b.Addr().Is4() == addr.Is4() }
	return !addr.IsLinkLocalUnicast() && slices.ContainsFunc(r.bound, sameFamily) && !covers(r.bound, addr)
}

func (r *relayListeners) serve(at netip.AddrPort) error {
	stream, _, err := listenTCP(at)
	if err != nil {
		return err
	}
	datagrams, _, err := listenUDP(at)
	if err != nil {
		stream.Close()
		return err
	}
	// Anyone may connect here, so each gets little.
	server := oncrpc.NewServer(r.mux, oncrpc.ServerConfig{
		Logger: r.log, MaxConns: 32, MaxConnsPerAddress: 4, MaxCalls: 16, MaxRecord: 8 << 10, BulkMemory: 4 << 20, IdleTimeout: 30 * time.Second,
	})
	var serving sync.WaitGroup
	serving.Go(func() { _ = server.Serve(stream) })
	serving.Go(func() { _ = server.ServeUDP(datagrams) })
	r.open[at] = func() {
		ctx, cancel := context.WithTimeout(context.Background(), time.Second)
		defer cancel()
		_ = server.Shutdown(ctx) // senders repeat what is cut off
		serving.Wait()
	}
	return nil
}

func (r *relayListeners) close() { r.listenOn(nil) }
