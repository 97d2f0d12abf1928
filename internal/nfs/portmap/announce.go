package portmap

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"os"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/nfsrdma/nfsrdma/oncrpc"
)

const (
	rpcbindSocket = "/run/rpcbind.sock"
	// pollInterval is how often rpcbind's table is read. An entry that was lost comes
	// back within two polls.
	pollInterval = time.Second
	// pollsPerProbe is how often an unchanged table is checked for servers that have died.
	pollsPerProbe = 15
	// sessionTimeout bounds one session with rpcbind.
	sessionTimeout = 10 * time.Second
)

// A Mode is the way in which services are announced.
type Mode uint8

// The modes.
const (
	// Unannounced means that clients must be told the ports.
	Unannounced Mode = iota
	// Registered means that the host's rpcbind knows every exclusive service.
	Registered
	// Serving means that this process is the host's port mapper.
	Serving
)

// Status describes an [Announcer].
type Status struct {
	Mode Mode
	// Problems says what is not announced, and why.
	Problems []string
	// Unlisted has the programs that failed to displace another.
	Unlisted []oncrpc.ProgramNumber
	// Unprivileged says that no port mapper runs, and that this process may not be one.
	Unprivileged bool
}

// An Announcer keeps services known to clients.
type Announcer struct {
	host          host
	registrations []registration
	log           *slog.Logger
	status        atomic.Pointer[Status]

	stopBuiltin func(context.Context) error // if it is nil, a goroutine rechecks until stop is called
	stop        context.CancelFunc
	rechecking  sync.WaitGroup
}

// Announce registers services with the host's rpcbind. If there is none, it serves
// [Port] itself, on the services' addresses and on loopback. It logs the outcome.
// Failure is only a [Status], since clients can do without a port mapper.
//
// A registration of another server is replaced if that server is gone, or if the
// service's [Claim] says so. Unless it is serving, the Announcer keeps checking, and
// so registers again once rpcbind has restarted, or an entry was taken or removed.
func Announce(ctx context.Context, services []Service, log *slog.Logger) *Announcer {
	return host{rpcbindSocket, Port}.announce(ctx, services, log, pollInterval)
}

func (h host) announce(ctx context.Context, services []Service, log *slog.Logger, interval time.Duration) *Announcer {
	log = cmp.Or(log, slog.New(slog.DiscardHandler))
	services = slices.Clone(services)
	a := &Announcer{host: h, registrations: registrationsOf(services), log: log}
	status, err := a.register(ctx, func(table) bool { return true })
	if errors.Is(err, errAbsent) {
		a.stopBuiltin, err = startBuiltin(services, h.port, log)
		switch {
		case err == nil:
			a.report(Status{Mode: Serving})
			return a
		case errors.Is(err, os.ErrPermission):
			status.Unprivileged = true
			status.Problems = []string{fmt.Sprintf("no rpcbind is running, and port %d needs root or CAP_NET_BIND_SERVICE", h.port)}
		default:
			status.Problems = []string{fmt.Sprintf("no rpcbind is running, and its port cannot be served: %v", err)}
		}
	}
	a.report(status)
	ctx, a.stop = context.WithCancel(context.WithoutCancel(ctx))
	a.rechecking.Go(func() { a.recheck(ctx, interval) })
	return a
}

// Status says how things stand now.
func (a *Announcer) Status() Status { return *a.status.Load() }

// register connects to rpcbind. It changes nothing unless due approves of the table.
func (a *Announcer) register(ctx context.Context, due func(table) bool) (Status, error) {
	ctx, cancel := context.WithTimeout(ctx, sessionTimeout)
	defer cancel()
	c, err := a.host.dial(ctx)
	if err != nil {
		return Status{Problems: []string{err.Error()}, Unprivileged: errors.Is(err, errAbsent) && os.Geteuid() != 0}, err
	}
	defer c.Close()
	current, err := c.dump(ctx)
	if err == nil && !due(current) {
		return a.Status(), nil
	}
	var status Status
	if err == nil {
		status, err = c.register(ctx, current, a.registrations)
	}
	if err != nil {
		status = Status{Problems: []string{fmt.Sprintf("the program on port %d does not answer as rpcbind", a.host.port)}}
	}
	return status, err
}

// recheck never takes the port over, which would keep rpcbind from restarting.
func (a *Announcer) recheck(ctx context.Context, interval time.Duration) {
	changes := changeWatch{registrations: a.registrations}
	for {
		select {
		case <-ctx.Done():
			return
		case <-time.After(interval):
		}
		status, err := a.register(ctx, changes.due)
		if ctx.Err() != nil {
			return
		}
		if err != nil {
			changes = changeWatch{registrations: a.registrations}
		}
		if err == nil || a.Status().Mode != Unannounced {
			a.report(status)
		}
	}
}

// A changeWatch tells from successive polls of the table when to register.
type changeWatch struct {
	registrations []registration
	last          []binding // what the table had for each registration
	steady        int       // the polls since that changed
}

// due waits until a change is over. The kernel and rpc.statd start by removing
// their program's entries and then set them one by one, and would fail at one that
// this server had set in between.
func (w *changeWatch) due(current table) bool {
	var now []binding
	for _, reg := range w.registrations {
		now = append(now, current[reg.key])
	}
	if w.steady++; !slices.Equal(now, w.last) {
		w.last, w.steady = now, 0
	}
	return w.steady%pollsPerProbe == 1
}

// report logs changes.
func (a *Announcer) report(s Status) {
	if old := a.status.Swap(&s); old != nil && old.Mode == s.Mode && slices.Equal(old.Problems, s.Problems) {
		return
	}
	switch s.Mode {
	case Serving:
		a.log.Info("no rpcbind is running, so this server is the port mapper", "port", a.host.port)
	case Registered:
		a.log.Info("registered with rpcbind")
		for _, p := range s.Problems {
			a.log.Warn("a service is not registered", "reason", p)
		}
	case Unannounced:
		for _, p := range s.Problems {
			a.log.Warn("not announced by a port mapper, so mounts need port options and nolock", "reason", p)
		}
	}
}

// Shutdown withdraws the services, or stops serving the port.
func (a *Announcer) Shutdown(ctx context.Context) error {
	if a.stopBuiltin != nil {
		return a.stopBuiltin(ctx)
	}
	a.stop()
	a.rechecking.Wait()
	ctx, cancel := context.WithTimeout(ctx, sessionTimeout)
	defer cancel()
	c, err := a.host.dial(ctx)
	var staying []*Service
	if err == nil {
		defer c.Close()
		staying, err = c.unregister(ctx, a.registrations)
	}
	for _, s := range staying {
		a.log.Warn("a service stays registered, since its clients must not reach this host's own instead; that one gets no calls until the server is back",
			"service", s.Name, "remedy", fmt.Sprintf("if the server is stopped for good, run 'rpcinfo -d %d %d'", s.Program, s.Version))
	}
	if err != nil && !errors.Is(err, errAbsent) {
		return fmt.Errorf("unregister from rpcbind: %w", err)
	}
	return nil
}
