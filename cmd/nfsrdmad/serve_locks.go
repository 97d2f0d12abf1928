package main

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"net/netip"
	"os"
	"path/filepath"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/spf13/cobra"

	"github.com/nfsrdma/nfsrdma/internal/admin"
	"github.com/nfsrdma/nfsrdma/internal/gate"
	"github.com/nfsrdma/nfsrdma/internal/locks"
	"github.com/nfsrdma/nfsrdma/internal/nlm"
	"github.com/nfsrdma/nfsrdma/internal/nsm"
	"github.com/nfsrdma/nfsrdma/internal/portmap"
	"github.com/nfsrdma/nfsrdma/internal/state"
	"github.com/nfsrdma/nfsrdma/oncrpc"
)

type lockOptions struct {
	limit       int
	grace       time.Duration
	portmapPort uint16
}

func (o *lockOptions) register(cmd *cobra.Command) {
	f := cmd.Flags()
	f.IntVar(&o.limit, "max-locks-per-address", locks.DefaultLimit, "at most `N` file locks and waiters from one address")
	f.DurationVar(&o.grace, "grace-period", nsm.DefaultGrace, "after a restart, give clients `TIME` to reclaim their file locks")
	f.Uint16Var(&o.portmapPort, "client-portmap-port", portmap.Port, "clients have their port mapper on `PORT`")
	f.Lookup("client-portmap-port").Hidden = true
}

func (o *lockOptions) check() error {
	switch {
	case o.limit < 1:
		return errors.New("--max-locks-per-address must be at least 1")
	case o.grace < time.Second:
		return errors.New("--grace-period must be at least 1s")
	}
	return nil
}

// A lockService is the daemon's file locks.
type lockService struct {
	log     *slog.Logger
	table   *locks.Table
	monitor *nsm.Monitor
	manager *nlm.Manager

	standing atomic.Pointer[lockStanding]
	watching sync.WaitGroup
}

func newLockService(o *lockOptions, g *gate.Gate, store *state.Dir, stateDir string, log *slog.Logger) (*lockService, error) {
	// Locks get half of the descriptors, and one client leaves a quarter of that to the others.
	descriptors := max(g.FS().Stats().MaxDescriptors*3/8, 1)
	s := &lockService{log: log, table: locks.New(locks.Config{Limit: o.limit, Descriptors: descriptors})}
	dialer := nsm.Dialer{PortmapPort: o.portmapPort}
	var err error
	if s.monitor, err = nsm.Open(nsm.Config{Store: store, Table: s.table, Dialer: dialer, Grace: o.grace, Logger: log}); err != nil {
		return nil, fmt.Errorf("state directory %s: %w", stateDir, err)
	}
	s.manager = nlm.New(nlm.Config{Gate: g, Table: s.table, Monitor: s.monitor, Dialer: dialer, Logger: log})
	s.standing.Store(new(lockStanding))
	return s, nil
}

func (s *lockService) programs() []oncrpc.Program {
	return []oncrpc.Program{s.manager.Program(), s.monitor.Program()}
}

// announce lists the daemon's services in the port mapper, and starts the locks
// that depend on it. It returns nil with --portmap off.
func (d *daemon) announce(ctx context.Context) (announcer *portmap.Announcer) {
	if d.options.portmap == portmapAuto {
		for i, s := range d.services {
			d.services[i].Yields = s.Program == nlm.ProgramNumber || s.Program == nsm.ProgramNumber
		}
		announcer = portmap.Announce(ctx, d.services, d.log)
	}
	d.locks.start(ctx, announcer, d.sockets.bound[0])
	return announcer
}

// A lockStanding is what the port mapper's entries mean for locks.
type lockStanding struct {
	// unavailable is why clients cannot find the lock manager, and how to put that right.
	unavailable string
	// deaf says that clients' notifications go to another status monitor.
	deaf bool
}

const standingInterval = 5 * time.Second

// standingOf asks this host's port mapper what a client would ask it. bound is
// where the server listens.
func standingOf(ctx context.Context, mode portmap.Mode, mapperPort uint16, bound netip.AddrPort) lockStanding {
	if mode == portmap.Unannounced {
		return lockStanding{unavailable: "they find the lock manager only through the port mapper, which does not list this server; " +
			"run as root or start rpcbind, and stop any other NFS server"}
	}
	host := bound.Addr()
	switch host {
	case netip.IPv4Unspecified():
		host = netip.AddrFrom4([4]byte{127, 0, 0, 1})
	case netip.IPv6Unspecified():
		host = netip.IPv6Loopback()
	}
	ctx, cancel := context.WithTimeout(ctx, standingInterval)
	defer cancel()
	// Without an entry, or an answer, the announcer is about to put things right or to complain.
	taken := func(program oncrpc.ProgramNumber, version oncrpc.Version) bool {
		port, err := portmap.GetPort(ctx, netip.AddrPortFrom(host, mapperPort), program, version, oncrpc.TCP)
		return err == nil && port != bound.Port()
	}
	if taken(nlm.ProgramNumber, nlm.Version) {
		return lockStanding{unavailable: "the port mapper lists only one lock manager, and this host's own has the entry; " +
			"make this host's NFSv3 mounts with nolock or by NFSv4, or give the server a network namespace of its own"}
	}
	return lockStanding{deaf: taken(nsm.ProgramNumber, nsm.Version)}
}

// start notifies the holders on record, and watches the port mapper's entries
// until ctx ends. announcer may be nil.
func (s *lockService) start(ctx context.Context, announcer *portmap.Announcer, bound netip.AddrPort) {
	s.monitor.Start()
	context.AfterFunc(ctx, s.manager.Stop)
	if announcer == nil {
		s.update(lockStanding{unavailable: "they find the lock manager only through the port mapper; leave out --portmap off"})
		return
	}
	look := func() {
		if now := standingOf(ctx, announcer.Status().Mode, portmap.Port, bound); ctx.Err() == nil {
			s.update(now)
		}
	}
	look()
	s.watching.Go(func() {
		for {
			select {
			case <-ctx.Done():
				return
			case <-time.After(standingInterval):
				look()
			}
		}
	})
}

func (s *lockService) update(now lockStanding) {
	switch {
	case *s.standing.Swap(&now) == now:
	case now.unavailable != "":
		s.log.Warn("clients cannot take file locks, and must mount with nolock", "reason", now.unavailable)
	case now.deaf:
		s.log.Warn("this host's rpc.statd gets the clients' restart notices, so a client that crashes keeps its locks until it locks again; " +
			"stop rpc.statd if this host mounts no NFSv3, or free such locks with 'nfsrdmad locks release'")
	default:
		s.log.Info("file locks are fully available again")
	}
}

// available reports whether clients can find the lock manager.
func (s *lockService) available() bool { return s.standing.Load().unavailable == "" }

// close needs the transports stopped, and the context of start ended. Clients
// with locks stay on record.
func (s *lockService) close() error {
	s.watching.Wait()
	s.manager.Close()
	err := s.monitor.Close()
	s.table.Close()
	return err
}

func (s *lockService) List() admin.LockReport {
	left, awaited := s.monitor.Grace()
	r := admin.LockReport{
		Unavailable: s.standing.Load().unavailable, GraceSeconds: left.Seconds(), Locks: []admin.Lock{},
		Reclaiming: addressesOf(awaited, func(p nsm.Peer) netip.Addr { return p.Client }),
	}
	for _, e := range s.table.List() {
		l := admin.Lock{
			Path: e.Path, Inode: e.Inode, Client: e.Addr, Name: e.Name, Process: e.Process,
			Waiting: e.Waiting, Mode: e.Mode.String(), Offset: e.First, Length: e.Length(),
		}
		if e.Share != nil {
			l.Mode, l.Access, l.Deny = "reservation", e.Share.Access.String(), e.Share.Deny.String()
		}
		r.Locks = append(r.Locks, l)
	}
	return r
}

func addressesOf(peers []nsm.Peer, side func(nsm.Peer) netip.Addr) []netip.Addr {
	addrs := make([]netip.Addr, len(peers))
	for i, p := range peers {
		addrs[i] = side(p)
	}
	slices.SortFunc(addrs, netip.Addr.Compare)
	return slices.Compact(addrs)
}

func (s *lockService) Release(client netip.Addr) (int, error) {
	items, known, err := s.monitor.Release(client)
	if !known {
		return 0, fmt.Errorf("%v has no locks; 'nfsrdmad locks' lists who has", client)
	}
	s.log.Warn("a client's locks are released on request", "peer", client.String(), "locks", items)
	return items, err
}

func (s *lockService) Adopt(stateDir string) (admin.Adoption, error) {
	// Opening would make a state directory of any other.
	if _, err := os.Stat(filepath.Join(stateDir, "format")); err != nil {
		return admin.Adoption{}, fmt.Errorf("%s is not a server's state directory: %w", stateDir, err)
	}
	dead, err := state.Open(stateDir)
	if errors.Is(err, state.ErrLocked) {
		return admin.Adoption{}, fmt.Errorf("the server of %s is still running; stop it first", stateDir)
	} else if err != nil {
		return admin.Adoption{}, err
	}
	defer dead.Close()
	adopted, left, err := s.monitor.Adopt(dead)
	if err != nil {
		err = fmt.Errorf("adopting from %s: %w", stateDir, err)
	}
	grace, _ := s.monitor.Grace()
	return admin.Adoption{
		Clients:      len(addressesOf(adopted, func(p nsm.Peer) netip.Addr { return p.Client })),
		GraceSeconds: grace.Seconds(),
		Missing:      addressesOf(left, func(p nsm.Peer) netip.Addr { return p.Server }),
	}, err
}
