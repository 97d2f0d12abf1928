package nsm

import (
	"net/netip"

	"github.com/nfsrdma/nfsrdma/oncrpc"
	"github.com/nfsrdma/nfsrdma/xdr"
)

// The program.
const (
	ProgramNumber oncrpc.ProgramNumber = 100024
	Version       oncrpc.Version       = 1
)

// The other procedures are for a lock manager on the same host, and ours needs none.
const (
	procNull   oncrpc.ProcedureNumber = 0
	procStat   oncrpc.ProcedureNumber = 1
	procNotify oncrpc.ProcedureNumber = 6
)

const (
	maxName       = 1024
	statSucceeded = uint32(0)
)

// Program returns the status monitor, as other hosts see it.
func (m *Monitor) Program() oncrpc.Program {
	return oncrpc.Program{Name: "nsm", Number: ProgramNumber, Version: Version, Procedures: []oncrpc.Procedure{
		procNull:   {Name: "NULL", Handler: oncrpc.HandlerFunc(m.cfg.Statd.null)},
		procStat:   {Name: "STAT", Handler: oncrpc.HandlerFunc(m.serveStat), MaxResults: 2 * xdr.Unit},
		procNotify: {Name: "NOTIFY", Handler: oncrpc.HandlerFunc(m.serveNotify)},
	}}
}

func (m *Monitor) serveStat(call *oncrpc.Call, reply *oncrpc.Reply) error {
	d := xdr.NewDecoder(call.Args)
	if d.Opaque(maxName); d.Err() != nil {
		return oncrpc.GarbageArgs
	}
	m.mu.Lock()
	defer m.mu.Unlock()
	reply.Results = xdr.AppendUint32(xdr.AppendUint32(reply.Results, statSucceeded), m.state)
	return nil
}

// serveNotify cannot tell a client's restart from that of a server which this host
// mounts, so both monitors hear of each.
func (m *Monitor) serveNotify(call *oncrpc.Call, reply *oncrpc.Reply) error {
	var n notice
	if xdr.Parse(call.Args, &n) == nil && (m.cfg.MayNotify == nil || m.cfg.MayNotify(call)) {
		m.notified(call.Peer.Addr(), n.name, n.state)
	}
	return m.cfg.Statd.notify(call, reply) // which also reports garbage
}

// A notice is the arguments of NOTIFY.
type notice struct {
	name  Hostname
	state State
}

// noticeFrom names a host by its address.
func noticeFrom(addr netip.Addr, s State) notice {
	return notice{Hostname(addr.WithZone("").String()), s}
}

func (n *notice) XDR(c *xdr.Codec) {
	xdr.Opaque(c, &n.name, maxName)
	xdr.Uint32(c, &n.state)
}

func (n notice) request() *oncrpc.Request {
	return &oncrpc.Request{
		CallHeader: oncrpc.CallHeader{Program: ProgramNumber, Version: Version, Procedure: procNotify},
		Args:       xdr.Append(nil, &n),
	}
}
