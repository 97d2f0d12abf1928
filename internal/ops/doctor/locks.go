package doctor

import (
	"context"
	"errors"
	"net"
	"net/netip"
	"slices"

	"github.com/nfsrdma/nfsrdma/internal/nfs/nlm"
	"github.com/nfsrdma/nfsrdma/internal/nfs/nsm"
	"github.com/nfsrdma/nfsrdma/internal/nfs/portmap"
	"github.com/nfsrdma/nfsrdma/oncrpc"
)

// checkLocks looks at this host's own lockd and rpc.statd, whose entries in the port
// mapper a server takes if it is root.
func (r *serving) checkLocks(ctx context.Context, s *step, reg registrations) {
	_, lockd := r.otherListener(reg.locks)
	switch willTake := r.running == "" && r.uid == 0; {
	case lockd && willTake:
		s.say("the kernel's lockd runs; the server will take its entry, and pass its calls on")
	case lockd:
		s.say("the kernel's lockd has the entry")
		f := s.find(Problem, lockdClash, "The port mapper lists one lock manager, and that is this host's own lockd, so NFSv3 clients cannot take file locks. "+
			"The kernel runs it while it has an NFSv3 mount with locks, and only a server that runs as root can take the entry.").
			fix("Run the server as root", "nfsrdmad serve "+r.served())
		for _, m := range r.mounts() {
			if m.kind == "nfs" && !slices.Contains(m.options, "nolock") {
				f.fix("Or unmount "+m.dir+". It needs no lockd if it is mounted by NFSv4, or with nolock, which hides its locks from other hosts", "umount "+Quote(m.dir))
			}
		}
	case r.running != "" && reg.locks == 0:
		s.say("the port mapper lists no lock manager")
		s.find(Warning, noLockManager, "The port mapper lists no lock manager, so an NFSv3 client's first file lock hangs. The server registers again soon after the kernel's lockd has left.").
			fix("If this lasts, read why", "journalctl -u nfsrdmad -g 'not registered'")
	case !willTake && r.statdGetsNotices(ctx):
		s.say("rpc.statd has the status monitor's entry")
		s.find(Warning, statdClash, "This host's rpc.statd gets the clients' restart notices, so an NFSv3 client that crashes keeps its locks until it locks again.").
			fix("Run the server as root, which shares them with rpc.statd", "nfsrdmad serve "+r.served()).
			fix("Or, if this host mounts no NFSv3, stop rpc.statd", "systemctl mask --now rpc-statd")
	default:
		s.say("no other lock manager or status monitor is in the way")
	}
}

// statdGetsNotices reports whether another status monitor runs and has the entry for
// UDP, on which restarts are announced.
func (r *serving) statdGetsNotices(ctx context.Context) bool {
	ctx, cancel := context.WithTimeout(ctx, r.Timeout)
	defer cancel()
	port := func(transport oncrpc.Transport) uint16 {
		mapper := netip.AddrPortFrom(netip.AddrFrom4([4]byte{127, 0, 0, 1}), r.PortmapPort)
		port, _ := portmap.GetPort(ctx, mapper, nsm.ProgramNumber, nsm.Version, transport) // zero if there is none
		return port
	}
	_, runs := r.otherListener(port(oncrpc.TCP))
	return runs && (r.running == "" || port(oncrpc.UDP) != r.TCPPort)
}

// checkLockManager makes a lock call, since the entry may be that of a lockd which
// only serves the mounts of the server's host. That one answers NULL, and nothing else.
func (r *reaching) checkLockManager(ctx context.Context, s *step) {
	port := r.registered.locks
	err := r.probeLocks(ctx, r.at(port).String())
	// A server may refuse an ordinary user what it grants to a kernel.
	if err == nil || errors.Is(err, oncrpc.AuthTooWeak) {
		s.say("the lock manager answers on TCP port %d", port)
		return
	}
	s.say("TCP port %d: %v", port, reason(err))
	s.find(Warning, noLockManager, "The lock manager that the server's port mapper lists, on TCP port %d, does not serve this host (%v). "+
		"It may be the kernel's, for the server's own NFS mounts, or behind a firewall. Unless an NFSv3 mount has nolock, file locks hang or fail.", port, reason(err)).
		fix(askServer, "nfsrdmad doctor")
}

func (r *reaching) probeLocks(ctx context.Context, address string) error {
	ctx, cancel := context.WithTimeout(ctx, r.Timeout)
	defer cancel()
	conn, err := portmap.DialReserved(ctx, address)
	if err != nil {
		conn, err = new(net.Dialer).DialContext(ctx, "tcp", address)
	}
	if err != nil {
		return err
	}
	c := oncrpc.NewClient(conn, oncrpc.ClientConfig{MaxReply: 8 << 10})
	defer c.Close()
	return nlm.Probe(ctx, c, r.root)
}
