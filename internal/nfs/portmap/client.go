package portmap

import (
	"context"
	"errors"
	"fmt"
	"math"
	"net"
	"net/netip"

	"github.com/nfsrdma/nfsrdma/oncrpc"
	"github.com/nfsrdma/nfsrdma/xdr"
)

// ErrNotRegistered says that the port mapper answered, and does not know the program.
var ErrNotRegistered = errors.New("the program is not registered")

// GetPort asks the port mapper at server, usually on [Port], where a program
// listens on TCP or UDP. It asks over that same transport, until ctx ends. A port
// mapper that knows only another version of the program may give that one's port.
func GetPort(ctx context.Context, server netip.AddrPort, prog oncrpc.ProgramNumber, vers oncrpc.Version, transport oncrpc.Transport) (uint16, error) {
	port, err := getPort(ctx, server, key{prog, vers, netidOf(transport, server.Addr())})
	if err == nil && port == 0 {
		err = ErrNotRegistered
	}
	if err != nil {
		return 0, fmt.Errorf("ask the port mapper at %s for program %d version %d: %w", server, prog, vers, err)
	}
	return port, nil
}

func getPort(ctx context.Context, server netip.AddrPort, k key) (uint16, error) {
	conn, err := new(net.Dialer).DialContext(ctx, k.netid.network(), server.String())
	if err != nil {
		return 0, err
	}
	c := newClient(conn)
	defer c.Close()
	if p, ok := protocolFor[k.netid]; ok {
		return c.getPort(ctx, mapping{program: k.program, version: k.version, protocol: p})
	}
	return c.getAddress(ctx, k)
}

// RootPort asks this host's port mapper, on mapperPort, for the port that root or the
// kernel has registered for just that version, in the address family of addr.
// Without a port mapper, nothing is registered.
func RootPort(ctx context.Context, mapperPort uint16, prog oncrpc.ProgramNumber, vers oncrpc.Version, transport oncrpc.Transport, addr netip.Addr) (uint16, error) {
	conn, err := host{port: mapperPort}.dialPort(ctx)
	if errors.Is(err, errAbsent) {
		return 0, ErrNotRegistered
	} else if err != nil {
		return 0, err
	}
	c := newClient(conn)
	defer c.Close()
	all, err := c.dump(ctx)
	if err != nil {
		return 0, fmt.Errorf("list the port mapper's entries: %w", err)
	}
	b := all[key{prog, vers, netidOf(transport, addr)}]
	if a, ok := parseUniversal(b.address); ok && b.owner == ownerRoot {
		return a.Port(), nil
	}
	return 0, ErrNotRegistered
}

// A client talks to one port mapper. Beyond GETPORT it speaks version 3, which
// has all that is needed and which every rpcbind has.
type client struct{ *oncrpc.Client }

func newClient(conn net.Conn) client { return client{oncrpc.NewClient(conn, oncrpc.ClientConfig{})} }

func (c client) call(ctx context.Context, vers oncrpc.Version, proc oncrpc.ProcedureNumber, args []byte) (*xdr.Decoder, error) {
	req := oncrpc.Request{CallHeader: oncrpc.CallHeader{Program: program, Version: vers, Procedure: proc}, Args: args}
	var reply oncrpc.Reply
	if err := c.Do(ctx, &req, &reply); err != nil {
		return nil, err
	}
	d := xdr.NewDecoder(reply.Results)
	return &d, nil
}

func (c client) getPort(ctx context.Context, m mapping) (uint16, error) {
	d, err := c.call(ctx, version2, procGet, xdr.Append(nil, &m))
	if err != nil {
		return 0, err
	}
	port := d.Uint32()
	if port > math.MaxUint16 {
		return 0, xdr.ErrValue
	}
	return uint16(port), d.Err()
}

func (c client) getAddress(ctx context.Context, k key) (port uint16, err error) {
	d, err := c.call(ctx, version3, procGet, xdr.Append(nil, &binding{key: k}))
	if err != nil {
		return 0, err
	}
	text := string(d.Opaque(maxString))
	if text == "" {
		return 0, d.Err()
	}
	a, ok := parseUniversal(text)
	if !ok {
		return 0, fmt.Errorf("%q is not a universal address", text)
	}
	return a.Port(), nil
}

// errDeclined is the answer FALSE to SET or UNSET, which gives no reason.
var errDeclined = errors.New("the port mapper declined")

// change calls SET or UNSET.
func (c client) change(ctx context.Context, proc oncrpc.ProcedureNumber, b binding) error {
	d, err := c.call(ctx, version3, proc, xdr.Append(nil, &b))
	if err != nil {
		return err
	}
	if !d.Bool() {
		d.Fail(errDeclined)
	}
	return d.Err()
}

// A table is all of a port mapper's registrations.
type table map[key]binding

func (c client) dump(ctx context.Context) (table, error) {
	d, err := c.call(ctx, version3, procDump, nil)
	if err != nil {
		return nil, err
	}
	all, list := make(table), xdr.Decoding(d.Rest())
	for list.Decoder.Bool() {
		var b binding
		b.pass(&list, math.MaxInt32) // any user may have registered anything
		all[b.key] = b
	}
	return all, list.Decoder.Err()
}
