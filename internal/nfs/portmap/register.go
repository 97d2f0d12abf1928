package portmap

import (
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"net"
	"net/netip"
	"slices"
	"syscall"
	"time"

	"golang.org/x/sys/unix"

	"github.com/nfsrdma/nfsrdma/oncrpc"
)

// probeTimeout is how long a registered server has to answer. One that stays
// silent is busy, not dead.
const probeTimeout = time.Second

// errAbsent says that nothing listens on the port mapper's port.
var errAbsent = errors.New("no rpcbind is running")

// A host says where this host's port mapper is.
type host struct {
	socket string
	port   uint16
}

// dial prefers the Unix socket, on which rpcbind knows the caller's user. It tries
// the port first all the same: if that is closed, the socket belongs to the
// rpcbind of another network namespace, whose clients cannot reach this server.
func (h host) dial(ctx context.Context) (client, error) {
	conn, err := h.dialPort(ctx)
	if err != nil {
		return client{}, err
	}
	better, err := new(net.Dialer).DialContext(ctx, "unix", h.socket)
	if err != nil {
		if better, err = DialReserved(ctx, conn.RemoteAddr().String()); err == nil {
			// A reset leaves no TIME_WAIT behind, which would use up these few ports.
			_ = better.(*net.TCPConn).SetLinger(0)
		}
	}
	if err == nil {
		conn.Close()
		conn = better
	}
	return newClient(conn), nil
}

func (h host) dialPort(ctx context.Context) (net.Conn, error) {
	conn, err := new(net.Dialer).DialContext(ctx, "tcp", netip.AddrPortFrom(loopback4, h.port).String())
	if errors.Is(err, unix.ECONNREFUSED) || errors.Is(err, unix.ENETUNREACH) {
		err = errAbsent
	}
	return conn, err
}

// lowestReservedPort keeps clear of well-known services, as the kernel does.
const lowestReservedPort = 665

// DialReserved connects by TCP from a port that only root can bind.
func DialReserved(ctx context.Context, address string) (conn net.Conn, err error) {
	const ports = reservedPorts - lowestReservedPort
	for i, start := 0, rand.N(ports); i < ports; i++ {
		if conn, err = DialFrom(ctx, lowestReservedPort+(start+i)%ports, address); !PortTaken(err) {
			break
		}
	}
	return conn, err
}

// PortTaken reports whether a dial has failed because its source port is in use.
func PortTaken(err error) bool {
	return errors.Is(err, unix.EADDRINUSE) || errors.Is(err, unix.EADDRNOTAVAIL)
}

// DialFrom connects by TCP from a port, even if that is in TIME_WAIT, as all the
// reserved ones are for a minute after a burst of NFS connections from this host.
func DialFrom(ctx context.Context, port int, address string) (net.Conn, error) {
	d := net.Dialer{LocalAddr: &net.TCPAddr{Port: port}, Control: func(_, _ string, raw syscall.RawConn) (err error) {
		controlErr := raw.Control(func(fd uintptr) { err = unix.SetsockoptInt(int(fd), unix.SOL_SOCKET, unix.SO_REUSEADDR, 1) })
		return errors.Join(controlErr, err)
	}}
	return d.DialContext(ctx, "tcp", address)
}

// register brings the port mapper, which has current, up to date with registrations. If
// another server holds an exclusive service, nothing is registered: a client would
// get a handle from one server and take it to the other.
func (c client) register(ctx context.Context, current table, registrations []registration) (Status, error) {
	var wanted []registration
	displaced := make(table)
	for _, reg := range registrations {
		switch b, taken := current[reg.key]; {
		case reg.isListed(current):
		case !taken || !reg.heldByLiveServer(ctx, b.address):
			wanted = append(wanted, reg)
		case reg.claim == Displaces:
			wanted, displaced[reg.key] = append(wanted, reg), b
		case reg.claim == Exclusive:
			a, _ := parseUniversal(b.address)
			problem := fmt.Sprintf("%s belongs to another running server, on port %d; stop that server, or mount with port options", reg, a.Port())
			// That server's clients need the programs that go with it.
			return Status{Problems: []string{problem}}, unlessDeclined(c.giveBack(ctx, current, registrations))
		}
	}
	status := Status{Mode: Registered}
	for _, reg := range wanted {
		err := c.replace(ctx, current, reg.binding())
		b, live := displaced[reg.key]
		if err == nil && live {
			err = unlessDeclined(c.replace(ctx, current, binding{backupKey(reg.key), b.address, b.owner}))
		}
		if err == nil {
			continue
		}
		if unlessDeclined(err) != nil {
			return Status{}, err
		}
		problem := fmt.Sprintf(`%s was declined; as root, remove an old entry with "rpcinfo -d %d %d"`, reg.service.Name, reg.program, reg.version)
		if live {
			problem = reg.service.Name + " is registered by another program of this host, whose entry only root can take"
		}
		status.Problems = append(status.Problems, problem)
		switch reg.claim {
		case Exclusive:
			status.Mode = Unannounced
		case Displaces:
			status.Unlisted = append(status.Unlisted, reg.program)
		}
	}
	status.Problems, status.Unlisted = slices.Compact(status.Problems), slices.Compact(status.Unlisted)
	return status, unlessDeclined(c.removeStaleBackups(ctx, current, registrations, displaced))
}

// unlessDeclined returns nil if err is only the port mapper's refusal of a change.
func unlessDeclined(err error) error {
	if _, denied := errors.AsType[oncrpc.AuthStat](err); denied || errors.Is(err, errDeclined) {
		return nil
	}
	return err
}

// replace registers b in the place of whatever current has for its key.
func (c client) replace(ctx context.Context, current table, b binding) error {
	if _, taken := current[b.key]; taken {
		if err := c.change(ctx, procUnset, b); err != nil {
			return err
		}
	}
	return c.change(ctx, procSet, b)
}

// unregister removes the registrations that are still this server's, and gives back
// those that it has displaced. It returns the services that stay because they are in use.
func (c client) unregister(ctx context.Context, registrations []registration) (staying []*Service, err error) {
	current, err := c.dump(ctx)
	if err != nil {
		return nil, err
	}
	var leaving []registration
	for _, reg := range registrations {
		if reg.service.InUse != nil && reg.isListed(current) && reg.hasDisplaced(ctx, current) && reg.service.InUse() {
			staying = append(staying, reg.service)
		} else {
			leaving = append(leaving, reg)
		}
	}
	err = c.giveBack(ctx, current, leaving)
	for _, reg := range leaving {
		if reg.isListed(current) {
			if e := c.change(ctx, procUnset, reg.binding()); e != nil && err == nil {
				err = fmt.Errorf("%s: %w", reg, e)
			}
		}
	}
	return slices.Compact(staying), err
}

func (reg registration) isListed(current table) bool {
	return current[reg.key].address == reg.binding().address
}

// heldByLiveServer reports whether another server may be behind the address that
// is registered for reg's key. It asks only this host's own addresses.
func (reg registration) heldByLiveServer(ctx context.Context, address string) bool {
	registered, ok := parseUniversal(address)
	if !ok {
		return false
	}
	own, err := HostAddresses()
	if err != nil {
		return true
	}
	candidates := slices.DeleteFunc(own, func(a netip.Addr) bool {
		return a.IsLinkLocalUnicast() || a.Is6() != reg.netid.is6() || !covers(registered.Addr(), a)
	})
	if registered.Addr().IsLoopback() {
		candidates = []netip.Addr{registered.Addr()}
	}
	return slices.ContainsFunc(candidates, func(a netip.Addr) bool {
		at := netip.AddrPortFrom(a, registered.Port())
		return !reg.answersAt(at) && reg.mayAnswer(ctx, at)
	})
}

// HostAddresses lists the addresses of this host, loopback first, without their zones.
func HostAddresses() ([]netip.Addr, error) {
	all, err := net.InterfaceAddrs()
	var addrs []netip.Addr
	for _, a := range all {
		if p, err := netip.ParsePrefix(a.String()); err == nil {
			addrs = append(addrs, p.Addr())
		}
	}
	return addrs, err
}

// mayAnswer calls NULL. Only a closed port, or an answer that the program is not
// there, proves that a server is gone.
func (k key) mayAnswer(ctx context.Context, at netip.AddrPort) bool {
	ctx, cancel := context.WithTimeout(ctx, probeTimeout)
	defer cancel()
	conn, err := new(net.Dialer).DialContext(ctx, k.netid.network(), at.String())
	if err == nil {
		c := newClient(conn)
		defer c.Close()
		err = c.Do(ctx, &oncrpc.Request{CallHeader: oncrpc.CallHeader{Program: k.program, Version: k.version}}, new(oncrpc.Reply))
	}
	_, mismatch := errors.AsType[oncrpc.MismatchError](err)
	return !mismatch && !errors.Is(err, unix.ECONNREFUSED) && !errors.Is(err, oncrpc.ProgUnavail)
}
