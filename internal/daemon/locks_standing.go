package daemon

import (
	"context"
	"fmt"
	"slices"
	"time"

	"github.com/nfsrdma/nfsrdma/internal/nfs/lockd"
	"github.com/nfsrdma/nfsrdma/internal/nfs/nlm"
	"github.com/nfsrdma/nfsrdma/internal/nfs/nsm"
	"github.com/nfsrdma/nfsrdma/internal/nfs/portmap"
)

const standingInterval = 3 * time.Second

// announce lists the daemon's services in the port mapper, and starts the locks
// that depend on it. It returns nil with --portmap off, and without NFSv3, since no
// client of NFSv4 asks a port mapper.
func (d *Server) announce(ctx context.Context) *portmap.Announcer {
	s := d.locks
	context.AfterFunc(ctx, s.manager.Stop)
	if s.cluster != nil {
		s.cluster.checkFilesystem(d.policy.Table())
		defer s.cluster.start(ctx, s, d.disconnectReleased)
	}
	// Clients are told to reclaim last, when they can find the lock manager.
	defer s.monitor.Start()
	if !d.cfg.Versions.Has(NFS3) {
		return nil
	}
	if d.cfg.Portmap != PortmapAuto {
		s.update(lockStanding{unavailable: "they find the lock manager only through the port mapper; leave out --portmap off", expected: true})
		return nil
	}
	for i := range d.services {
		switch service := &d.services[i]; service.Program {
		case nlm.ProgramNumber:
			service.OnTCP, service.OnUDP, service.InUse = portmap.Displaces, portmap.Displaces, s.monitor.HasHolders
		case nsm.ProgramNumber:
			service.OnTCP, service.OnUDP = portmap.Yields, portmap.Displaces // see nsm.Statd
		}
	}
	announcer := portmap.Announce(ctx, d.services, d.log)
	relays := newRelayListeners(d.log, d.sockets.main.tcp, s.manager.HostProgram(), s.statd.Program())
	look := func() {
		if now := d.lookAtLocks(ctx, announcer.Status(), relays); ctx.Err() == nil {
			s.update(now)
		}
	}
	look()
	s.watching.Go(func() {
		defer relays.close()
		repeat(ctx, standingInterval, look)
	})
	return announcer
}

// A lockStanding is how well the file locks of NFSv3 work, for clients and for this host's
// mounts. Those of NFSv4 depend on nothing outside the server.
type lockStanding struct {
	// unavailable is why clients cannot find the lock manager, and how to put that right.
	unavailable string
	// expected says that the server was started in a way that rules locks out.
	expected bool
	// flaws are what falls short although clients can lock.
	flaws []string
}

// standingOf says what the port mapper's entries mean for clients.
func standingOf(status portmap.Status) lockStanding {
	const only = "they find the lock manager only through the port mapper, "
	switch {
	case status.Unprivileged:
		return lockStanding{unavailable: only + "and none runs; run as root or start rpcbind", expected: true}
	case status.Mode == portmap.Unannounced:
		return lockStanding{unavailable: only + "which does not list this server; start rpcbind, and stop any other NFS server"}
	case slices.Contains(status.Unlisted, nlm.ProgramNumber):
		return lockStanding{unavailable: only + "where this host's own has the entry; run the server as root, or make this host's NFSv3 mounts with nolock"}
	case slices.Contains(status.Unlisted, nsm.ProgramNumber):
		return lockStanding{flaws: []string{"this host's rpc.statd gets the clients' restart notices, so an NFSv3 client that crashes keeps its locks until it locks again; " +
			"run the server as root, or free such locks with 'nfsrdmad locks release'"}}
	}
	return lockStanding{}
}

// lookAtLocks also does what sharing the host with the kernel's lockd takes.
func (d *Server) lookAtLocks(ctx context.Context, status portmap.Status, relays *relayListeners) lockStanding {
	ctx, cancel := context.WithTimeout(ctx, standingInterval)
	defer cancel()
	now, kernel := standingOf(status), d.locks.lockd
	if now.unavailable != "" || !kernel.Runs(ctx) {
		relays.listenOn(nil)
		return now
	}
	if !lockd.MayForward() {
		now.flaws = append(now.flaws, "a program of this host that waits for a lock on another server gets it up to 30 s late; give the server CAP_NET_ADMIN")
	}
	for _, err := range relays.listenOn(hostAddresses()) {
		now.flaws = append(now.flaws, fmt.Sprintf("servers that this host mounts cannot call it back about its locks: %v", err))
	}
	strays, err := kernel.Disconnect(ctx, d.policy.Admits)
	if err != nil {
		d.log.Debug("cannot list the connections of the kernel's lockd", "reason", err.Error())
	}
	for _, stray := range strays {
		if stray.Err == nil {
			d.log.Info("a client had found the kernel's lockd in the port mapper, and is made to ask again", "peer", stray.Addr.String())
			continue
		}
		now.flaws = append(now.flaws, fmt.Sprintf("%v is connected to the kernel's lockd, where a client's lock calls hang, and cannot be disconnected (%v); "+
			"give the server CAP_NET_ADMIN, or unmount this host's NFSv3 mounts for a moment", stray.Addr, stray.Err))
	}
	slices.Sort(now.flaws)
	now.flaws = slices.Compact(now.flaws)
	return now
}

// update logs what has changed.
func (s *lockService) update(now lockStanding) {
	before := s.current()
	s.standing.Store(&now)
	if now.unavailable != "" && now.unavailable != before.unavailable {
		s.log.Warn("NFSv3 clients cannot take file locks, and must mount with nolock", "reason", now.unavailable)
	}
	for _, flaw := range now.flaws {
		if !slices.Contains(before.flaws, flaw) {
			s.log.Warn("file locks work only in part", "reason", flaw)
		}
	}
	if now.isPerfect() && !before.isPerfect() {
		s.log.Info("file locks are fully available again")
	}
}

func (l lockStanding) isPerfect() bool { return l.unavailable == "" && len(l.flaws) == 0 }

func (s *lockService) current() lockStanding {
	if now := s.standing.Load(); now != nil {
		return *now
	}
	return lockStanding{}
}

// available reports whether clients can find the lock manager.
func (s *lockService) available() bool { return s.current().unavailable == "" }

const cannotLock = "NFSv3 clients cannot take file locks: "

// problems is for a server whose locks should work, and do not.
func (s *lockService) problems() (problems []string) {
	if now := s.current(); now.unavailable != "" && !now.expected {
		problems = append(problems, cannotLock+now.unavailable)
	}
	if problem := s.inCluster().problem; problem != "" {
		problems = append(problems, problem)
	}
	return problems
}

// notes is what else there is to say about locks.
func (s *lockService) notes() []string {
	now := s.current()
	notes := append([]string{}, now.flaws...)
	if now.expected {
		notes = append(notes, cannotLock+now.unavailable)
	}
	if note := s.inCluster().note; note != "" {
		notes = append(notes, note)
	}
	return notes
}

func (s *lockService) inCluster() clusterStanding {
	if s.cluster == nil {
		return clusterStanding{}
	}
	return *s.cluster.standing.Load()
}
