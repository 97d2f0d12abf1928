// Package nsmtest plays the clients that a lock server calls, on loopback.
package nsmtest

import (
	"context"
	"net"
	"net/netip"
	"slices"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/nfsrdma/nfsrdma/internal/testing/wait"
	"github.com/nfsrdma/nfsrdma/oncrpc"
	"github.com/nfsrdma/nfsrdma/xdr"
)

// A Host has a port mapper, a status monitor and a lock manager, all on one port.
type Host struct {
	Addr netip.Addr
	// Hidden makes the port mapper deny the other two.
	Hidden atomic.Bool
	// Lookups counts the questions to the port mapper.
	Lookups atomic.Int64

	tb    testing.TB
	calls chan Call
}

// A Call is one that a host has received.
type Call struct {
	oncrpc.Origin
	Program   oncrpc.ProgramNumber
	Procedure oncrpc.ProcedureNumber
	Args      []byte

	results chan []byte
}

// Reply answers c. A call that gets no Reply stays unanswered.
func (c Call) Reply(results []byte) { c.results <- results }

// Hosts starts hosts at 127.0.0.2 and up, and returns them and their port.
func Hosts(tb testing.TB, n int) ([]*Host, uint16) {
	tb.Helper()
	for range 100 {
		if streams, datagrams, port := listen(n); port != 0 {
			hosts := make([]*Host, n)
			for i := range hosts {
				hosts[i] = &Host{Addr: address(i), tb: tb, calls: make(chan Call, 1024)}
				hosts[i].serve(streams[i], datagrams[i], port)
			}
			return hosts, port
		}
	}
	tb.Fatal("no port is free on every address")
	return nil, 0
}

func address(i int) netip.Addr { return netip.AddrFrom4([4]byte{127, 0, 0, byte(2 + i)}) }

func listen(n int) (streams []*net.TCPListener, datagrams []*net.UDPConn, port uint16) {
	for i := range n {
		l, err := net.ListenTCP("tcp", net.TCPAddrFromAddrPort(netip.AddrPortFrom(address(i), port)))
		if err != nil {
			break
		}
		streams, port = append(streams, l), l.Addr().(*net.TCPAddr).AddrPort().Port()
		u, err := net.ListenUDP("udp", net.UDPAddrFromAddrPort(netip.AddrPortFrom(address(i), port)))
		if err != nil {
			break
		}
		datagrams = append(datagrams, u)
	}
	if len(datagrams) == n {
		return streams, datagrams, port
	}
	for _, l := range streams {
		l.Close()
	}
	for _, u := range datagrams {
		u.Close()
	}
	return nil, nil, 0
}

func (h *Host) serve(l *net.TCPListener, u *net.UDPConn, port uint16) {
	over := make(chan struct{})
	record := oncrpc.Procedure{MaxResults: 2048, Handler: oncrpc.HandlerFunc(func(call *oncrpc.Call, reply *oncrpc.Reply) error {
		c := Call{call.Origin, call.Program, call.Procedure, slices.Clone(call.Args), make(chan []byte, 1)}
		h.calls <- c
		select {
		case results := <-c.results:
			reply.Results = append(reply.Results, results...)
			return nil
		case <-over:
			return oncrpc.ErrNoReply
		}
	})}
	getPort := oncrpc.Procedure{MaxResults: xdr.Unit, Handler: oncrpc.HandlerFunc(func(_ *oncrpc.Call, reply *oncrpc.Reply) error {
		answer := uint32(port)
		if h.Hidden.Load() {
			answer = 0
		}
		h.Lookups.Add(1)
		reply.Results = xdr.AppendUint32(reply.Results, answer)
		return nil
	})}
	server := oncrpc.NewServer(oncrpc.MuxConfig{CacheEntries: 1}.NewMux(
		oncrpc.Program{Name: "portmap", Number: 100000, Version: 2, Procedures: []oncrpc.Procedure{3: getPort}},
		oncrpc.Program{Name: "nlm", Number: 100021, Version: 4, Procedures: slices.Repeat([]oncrpc.Procedure{record}, 16)},
		oncrpc.Program{Name: "nsm", Number: 100024, Version: 1, Procedures: slices.Repeat([]oncrpc.Procedure{record}, 7)},
	), oncrpc.ServerConfig{})
	var serving sync.WaitGroup
	serving.Go(func() { _ = server.Serve(l) })
	serving.Go(func() { _ = server.ServeUDP(u) })
	h.tb.Cleanup(func() {
		close(over)
		_ = server.Shutdown(context.Background())
		serving.Wait()
	})
}

// Expect returns the next call, which must be to the given procedure.
func (h *Host) Expect(program oncrpc.ProgramNumber, procedure oncrpc.ProcedureNumber) Call {
	h.tb.Helper()
	select {
	case c := <-h.calls:
		if c.Program != program || c.Procedure != procedure {
			h.tb.Fatalf("%v got procedure %d of %d, want %d of %d", h.Addr, c.Procedure, c.Program, procedure, program)
		}
		return c
	case <-time.After(wait.Patience):
		h.tb.Fatalf("%v got no call to procedure %d of %d", h.Addr, procedure, program)
		return Call{}
	}
}

// Notified answers the next call, which must be SM_NOTIFY from server and about
// it, and returns the state.
func (h *Host) Notified(server netip.Addr) uint32 {
	h.tb.Helper()
	c := h.Expect(100024, 6)
	c.Reply(nil)
	d := xdr.NewDecoder(c.Args)
	name, state := string(d.Opaque(1024)), d.Uint32()
	if d.Err() != nil || len(d.Rest()) != 0 || name != server.String() || c.Peer.Addr() != server || state%2 != 1 {
		h.tb.Fatalf("%v is told by %v of %q in state %d, want %v and an odd state", h.Addr, c.Peer, name, state, server)
	}
	return state
}
