package client

import (
	"context"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"os"
	"sync/atomic"
	"syscall"
	"time"

	"github.com/nfsrdma/nfsrdma/backend"
	"github.com/nfsrdma/nfsrdma/internal/client/rdma"
	"github.com/nfsrdma/nfsrdma/internal/nfs/portmap"
	"github.com/nfsrdma/nfsrdma/oncrpc"
)

// A connection is over RDMA or TCP: exactly one of rdma and tcp is set.
type connection struct {
	rdma *rdma.Conn
	tcp  *oncrpc.Client
	port uint16 // the TCP source port
	// silent says that the watchdog ended the connection.
	silent    atomic.Bool
	jukeboxes atomic.Uint64
}

func (l *connection) do(ctx context.Context, x *callState) error {
	if l.rdma != nil {
		return l.rdma.Do(ctx, &x.Request, &x.reply, x.maxResults)
	}
	return l.tcp.Do(ctx, &x.Request, &x.reply)
}

func (l *connection) close() {
	if l.rdma != nil {
		l.rdma.Close()
	} else {
		l.tcp.Close()
	}
}

// connectFirst tries each provider with each of the host's addresses, and keeps
// to the pair that works.
func (c *Client) connectFirst(parent context.Context) error {
	deadline := time.Now().Add(c.config.Timeout)
	ctx, cancel := context.WithDeadline(parent, deadline)
	defer cancel()
	addrs, err := Resolve(ctx, c.url.Host)
	if err != nil {
		return err
	}
	providers := []backend.Provider{nil}
	if c.url.Transport == oncrpc.RDMA {
		if providers = c.config.Providers; len(providers) == 0 {
			return errors.New("no RDMA backend is configured")
		}
	}
	var failure error
	left := len(providers) * len(addrs)
	for _, c.provider = range providers {
		for _, addr := range addrs {
			c.addr = netip.AddrPortFrom(addr, c.url.Port)
			attempt, cancel := context.WithTimeout(ctx, time.Until(deadline)/time.Duration(left))
			l, err := c.connect(attempt, 0)
			cancel()
			if err == nil {
				c.conn.Store(l)
				return nil
			}
			if parent.Err() != nil {
				return parent.Err()
			}
			if left--; failure == nil || errors.Is(failure, backend.ErrNoDevice) {
				failure = c.explainDial(err)
			}
		}
	}
	return failure
}

// Resolve returns the addresses of a host, in the order in which [Dial] tries them.
func Resolve(ctx context.Context, host string) ([]netip.Addr, error) {
	if addr, err := netip.ParseAddr(host); err == nil {
		return []netip.Addr{addr.Unmap()}, nil
	}
	addrs, err := net.DefaultResolver.LookupNetIP(ctx, "ip", host)
	if err != nil {
		return nil, fmt.Errorf("%w; check the host's name, or give its address", err)
	}
	for i := range addrs {
		addrs[i] = addrs[i].Unmap()
	}
	return addrs, nil
}

func (c *Client) explainDial(err error) error {
	way, advice := "tcp", "check that the server is running and serves TCP on that port"
	if c.provider != nil {
		way = "rdma with backend " + c.provider.Name()
		advice = "check that the server is running and serves RDMA on that port, or use nfs:// for TCP"
	}
	switch {
	case errors.Is(err, backend.ErrNoDevice):
		advice = "--backend soft needs no device, and reaches iWARP servers"
	case errors.Is(err, backend.ErrNoMemory):
		advice = "raise the limit on locked memory (ulimit -l)"
	case errors.Is(err, backend.ErrRejected):
		advice = "check that the server serves RDMA on that port and admits this host (--allow, or its exports)"
	}
	return fmt.Errorf("cannot connect to %v over %s: %w; %s", c.addr, way, plainNetError(err), advice)
}

// plainNetError drops the addresses and system calls that package net adds.
func plainNetError(err error) error {
	if errors.Is(err, context.DeadlineExceeded) || errors.Is(err, os.ErrDeadlineExceeded) {
		return syscall.ETIMEDOUT
	}
	if op, ok := errors.AsType[*net.OpError](err); ok {
		if errno, ok := errors.AsType[syscall.Errno](op); ok {
			return errno
		}
	}
	return err
}

// connect makes a connection. port is the TCP source port to try first, or zero.
func (c *Client) connect(ctx context.Context, port uint16) (*connection, error) {
	if c.provider != nil {
		conn, err := rdma.Dial(ctx, c.provider, c.addr, c.config.RDMA)
		if err != nil {
			return nil, err
		}
		return &connection{rdma: conn}, nil
	}
	conn, err := dialTCP(ctx, c.addr, port)
	if err != nil {
		return nil, err
	}
	return &connection{tcp: oncrpc.NewClient(conn, oncrpc.ClientConfig{}), port: conn.LocalAddr().(*net.TCPAddr).AddrPort().Port()}, nil
}

// dialTCP connects from the preferred port, since a server's duplicate request
// cache may know a client by it. Failing that it takes a privileged port, if the
// process may, and failing that any.
func dialTCP(ctx context.Context, addr netip.AddrPort, preferred uint16) (net.Conn, error) {
	if preferred != 0 {
		if conn, err := portmap.DialFrom(ctx, int(preferred), addr.String()); !portmap.PortTaken(err) {
			return conn, err
		}
	}
	if conn, err := portmap.DialReserved(ctx, addr.String()); !portmap.PortTaken(err) && !errors.Is(err, os.ErrPermission) {
		return conn, err
	}
	return portmap.DialFrom(ctx, 0, addr.String())
}
