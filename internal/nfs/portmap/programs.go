package portmap

import (
	"math"
	"net/netip"
	"slices"
	"time"

	"github.com/nfsrdma/nfsrdma/oncrpc"
	"github.com/nfsrdma/nfsrdma/xdr"
)

// reservedPorts is the first port that an ordinary user can bind.
const reservedPorts = 1024

// programs returns versions 2 to 4. They lack the procedures that forward calls,
// which would hide a caller's address from the program and multiply datagrams, as
// well as GETSTAT and the conversions to the host's own address format.
func (r *registry) programs() []oncrpc.Program {
	const maxBinding = 3*xdr.Unit + 3*(xdr.Unit+maxString)
	dumpSize := xdr.Unit + (len(r.own)+maxBindings)*maxBinding
	procedure := func(name string, size int, h oncrpc.HandlerFunc) oncrpc.Procedure {
		return oncrpc.Procedure{Name: name, MaxResults: size, Handler: h}
	}
	// These are mostly broadcast, and stay silent on failure (RFC 1833, 2.2.1).
	callIt := procedure("CALLIT", 0, func(call *oncrpc.Call, _ *oncrpc.Reply) error {
		if call.Transport == oncrpc.UDP {
			return oncrpc.ErrNoReply
		}
		return oncrpc.ProcUnavail
	})
	v2 := []oncrpc.Procedure{
		procNull:   oncrpc.Null(),
		procSet:    procedure("SET", xdr.Unit, change(r.setMapping)),
		procUnset:  procedure("UNSET", xdr.Unit, change(r.unsetMapping)),
		procGet:    procedure("GETPORT", xdr.Unit, answer(r.getPort)),
		procDump:   procedure("DUMP", xdr.Unit+(len(r.own)+maxBindings)*(xdr.Unit+mappingSize), long(r.dumpMappings)),
		procCallIt: callIt,
	}
	v4 := []oncrpc.Procedure{
		procNull:              oncrpc.Null(),
		procSet:               procedure("SET", xdr.Unit, change(r.setBinding)),
		procUnset:             procedure("UNSET", xdr.Unit, change(r.unsetBinding)),
		procGet:               procedure("GETADDR", xdr.OpaqueSize(maxString), r.getAddress(false)),
		procDump:              procedure("DUMP", dumpSize, long(r.dumpBindings)),
		procCallIt:            callIt,
		procGetTime:           procedure("GETTIME", xdr.Unit, getTime),
		procGetVersionAddress: procedure("GETVERSADDR", xdr.OpaqueSize(maxString), r.getAddress(true)),
		procGetAddressList:    procedure("GETADDRLIST", xdr.Unit+2*maxBinding, long(answer(r.getAddressList))),
	}
	return []oncrpc.Program{
		{Name: "portmap", Number: program, Version: version2, Procedures: v2},
		{Name: "rpcbind", Number: program, Version: version3, Procedures: slices.Clip(v4[:procGetVersionAddress])},
		{Name: "rpcbind", Number: program, Version: version4, Procedures: v4},
	}
}

// arguments is the pointer by which the arguments A are decoded.
type arguments[A any] interface {
	*A
	xdr.Value
}

// answer serves a procedure by f, which appends its results to out.
func answer[A any, P arguments[A]](f func(call *oncrpc.Call, args A, out []byte) []byte) oncrpc.HandlerFunc {
	return func(call *oncrpc.Call, reply *oncrpc.Reply) error {
		var args A
		if xdr.Parse(call.Args, P(&args)) != nil {
			return oncrpc.GarbageArgs
		}
		reply.Results = f(call, args, reply.Results)
		return nil
	}
}

// change serves SET or UNSET, for this host only.
func change[A any, P arguments[A]](apply func(args A, root bool) bool) oncrpc.HandlerFunc {
	return local(true, answer[A, P](func(call *oncrpc.Call, args A, out []byte) []byte {
		return xdr.AppendBool(out, apply(args, call.Peer.Port() < reservedPorts))
	}))
}

// long guards a procedure whose reply is much longer than its call. A datagram's
// source can be forged, so such a reply would let anyone flood a third party.
func long(h oncrpc.HandlerFunc) oncrpc.HandlerFunc { return local(false, h) }

// local refuses the datagrams of other hosts and, if always is set, their other calls too.
func local(always bool, h oncrpc.HandlerFunc) oncrpc.HandlerFunc {
	return func(call *oncrpc.Call, reply *oncrpc.Reply) error {
		if (always || call.Transport == oncrpc.UDP) && !call.Peer.Addr().IsLoopback() {
			return oncrpc.AuthTooWeak
		}
		return h(call, reply)
	}
}

func (r *registry) setMapping(m mapping, root bool) bool {
	id, ok := netidFor[m.protocol]
	address := universal(netip.AddrPortFrom(netip.IPv4Unspecified(), uint16(m.port)))
	return ok && m.port <= math.MaxUint16 && r.set(binding{key: key{m.program, m.version, id}, address: address}, root)
}

func (r *registry) unsetMapping(m mapping, root bool) bool {
	tcp, udp := r.unset(key{m.program, m.version, tcp4}, root), r.unset(key{m.program, m.version, udp4}, root)
	return tcp && udp
}

func (r *registry) setBinding(b binding, root bool) bool {
	if a, ok := parseUniversal(b.address); b.netid.isIP() && (!ok || a.Addr().Is6() != b.netid.is6()) {
		return false
	}
	return b.netid != "" && b.address != "" && r.set(b, root)
}

func (r *registry) unsetBinding(b binding, root bool) bool { return r.unset(b.key, root) }

func (r *registry) getPort(_ *oncrpc.Call, m mapping, out []byte) []byte {
	a, _ := parseUniversal(r.find(key{m.program, m.version, netidFor[m.protocol]}, false)) // port 0 if there is none
	return xdr.AppendUint32(out, uint32(a.Port()))
}

// getAddress answers for the transport that the call came on, whichever it names.
func (r *registry) getAddress(exact bool) oncrpc.HandlerFunc {
	return answer(func(call *oncrpc.Call, b binding, out []byte) []byte {
		b.netid = netidOf(call.Transport, call.Peer.Addr())
		return xdr.AppendOpaque(out, reachable(r.find(b.key, exact), call))
	})
}

// reachable replaces "all addresses" by the one that the caller used.
func reachable(address string, call *oncrpc.Call) string {
	a, ok := parseUniversal(address)
	if !ok || !a.Addr().IsUnspecified() || !call.Local.IsValid() {
		return address
	}
	return universal(netip.AddrPortFrom(call.Local.Addr(), a.Port()))
}

// The semantics of a transport, in an rpcb_entry.
const (
	connectionless uint32 = 1
	orderedStream  uint32 = 3
)

func (r *registry) getAddressList(call *oncrpc.Call, b binding, out []byte) []byte {
	for _, t := range []oncrpc.Transport{oncrpc.TCP, oncrpc.UDP} {
		b.netid = netidOf(t, call.Peer.Addr())
		address := r.find(b.key, true)
		if address == "" {
			continue
		}
		semantics, family := orderedStream, "inet"
		if t == oncrpc.UDP {
			semantics = connectionless
		}
		if b.netid.is6() {
			family = "inet6"
		}
		out = xdr.AppendOpaque(xdr.AppendOpaque(xdr.AppendBool(out, true), reachable(address, call)), b.netid)
		out = xdr.AppendOpaque(xdr.AppendOpaque(xdr.AppendUint32(out, semantics), family), b.netid.network())
	}
	return xdr.AppendBool(out, false)
}

func (r *registry) dumpMappings(_ *oncrpc.Call, reply *oncrpc.Reply) error {
	for _, b := range r.list() {
		if p, ok := protocolFor[b.netid]; ok {
			a, _ := parseUniversal(b.address) // checked when it was set
			reply.Results = xdr.Append(xdr.AppendBool(reply.Results, true), &mapping{b.program, b.version, p, uint32(a.Port())})
		}
	}
	reply.Results = xdr.AppendBool(reply.Results, false)
	return nil
}

func (r *registry) dumpBindings(_ *oncrpc.Call, reply *oncrpc.Reply) error {
	for _, b := range r.list() {
		reply.Results = xdr.Append(xdr.AppendBool(reply.Results, true), &b)
	}
	reply.Results = xdr.AppendBool(reply.Results, false)
	return nil
}

func getTime(_ *oncrpc.Call, reply *oncrpc.Reply) error {
	reply.Results = xdr.AppendUint32(reply.Results, uint32(time.Now().Unix()))
	return nil
}
