package daemon

import (
	"context"
	"log/slog"
	"net/netip"
	"slices"
	"time"

	"github.com/nfsrdma/nfsrdma/internal/nfs/portmap"
	"github.com/nfsrdma/nfsrdma/oncrpc"
)

// relayListeners take what other servers send to this host's lockd and rpc.statd, on
// the addresses that --listen leaves out. The port mapper gives this server's port for
// those too. Only one goroutine may use them.
type relayListeners struct {
	log   *slog.Logger
	bound []netip.AddrPort // where the server itself listens
	mux   *oncrpc.Mux
	open  map[netip.AddrPort]func(context.Context) error // each closes its address
}

func newRelayListeners(log *slog.Logger, bound []netip.AddrPort, programs ...oncrpc.Program) *relayListeners {
	mux := oncrpc.MuxConfig{Logger: log, CacheEntries: 1}.NewMux(programs...)
	return &relayListeners{log: log, bound: bound, mux: mux, open: make(map[netip.AddrPort]func(context.Context) error)}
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
			ctx, cancel := context.WithTimeout(context.Background(), time.Second)
			_ = stop(ctx) // senders repeat what is cut off
			cancel()
			delete(r.open, at)
		}
	}
	// Anyone may connect here, so each gets little.
	cfg := oncrpc.ServerConfig{Logger: r.log, MaxConns: 32, MaxConnsPerAddress: 4, MaxCalls: 16, MaxRecord: 8 << 10, BulkMemory: 4 << 20, IdleTimeout: 30 * time.Second}
	for _, at := range wanted {
		if r.open[at] != nil {
			continue
		}
		if stop, err := portmap.Serve(r.mux, cfg, func(error) {}, at); err != nil {
			failures = append(failures, err)
		} else {
			r.open[at] = stop
		}
	}
	return failures
}

// needs is false for a family that the server does not listen on, and so has no entries for.
func (r *relayListeners) needs(addr netip.Addr) bool {
	sameFamily := func(b netip.AddrPort) bool { return b.Addr().Is4() == addr.Is4() }
	return !addr.IsLinkLocalUnicast() && slices.ContainsFunc(r.bound, sameFamily) && !covers(r.bound, addr)
}

func (r *relayListeners) close() { r.listenOn(nil) }
