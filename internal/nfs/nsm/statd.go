package nsm

import (
	"context"
	"errors"
	"net/netip"
	"syscall"
	"time"

	"github.com/nfsrdma/nfsrdma/internal/nfs/portmap"
	"github.com/nfsrdma/nfsrdma/oncrpc"
	"github.com/nfsrdma/nfsrdma/xdr"
)

const (
	// maxStatdCalls keeps a slow statd from holding up the server's other datagrams.
	maxStatdCalls = 4
	// statdTimeout allows for the DNS queries that statd makes for each notice.
	statdTimeout = 10 * time.Second
)

// relayAddress is the source of the notices that are passed on. statd takes a notice
// for the restart of its source too, so this must be an address that nobody mounts.
var relayAddress = netip.AddrFrom4([4]byte{127, 100, 0, 24})

var errNoStatd = errors.New("this host runs no rpc.statd")

// Statd is this host's rpc.statd, which its own NFS mounts need.
//
// The two monitors share the port mapper's entries. statd keeps TCP, which the kernel
// uses to say what it monitors. This server has UDP, which other hosts use to announce
// their restarts, and passes those notices on. It passes on nothing else: statd
// grants its other procedures to any caller on loopback.
//
// A nil Statd never runs.
type Statd struct {
	dialer Dialer
	calls  chan struct{}
}

// NewStatd finds statd, whenever it runs, through the port mapper on portmapPort.
func NewStatd(portmapPort uint16) *Statd {
	return &Statd{Dialer{portmapPort}, make(chan struct{}, maxStatdCalls)}
}

// Program returns only the procedures that reach statd.
func (s *Statd) Program() oncrpc.Program {
	return oncrpc.Program{Name: "nsm", Number: ProgramNumber, Version: Version, Procedures: []oncrpc.Procedure{
		procNull:   {Name: "NULL", Handler: oncrpc.HandlerFunc(s.null)},
		procNotify: {Name: "NOTIFY", Handler: oncrpc.HandlerFunc(s.notify)},
	}}
}

// null answers this host only in statd's place. That is how mount.nfs and rpc.statd
// learn whether one has to be started.
func (s *Statd) null(call *oncrpc.Call, _ *oncrpc.Reply) error {
	if call.Peer.Addr().IsLoopback() && errors.Is(s.forward(call), errNoStatd) {
		return oncrpc.ProgUnavail
	}
	return nil
}

// notify acknowledges a notice only when statd has it, so that its sender keeps trying.
func (s *Statd) notify(call *oncrpc.Call, _ *oncrpc.Reply) error {
	var n notice
	if xdr.Parse(call.Args, &n) != nil {
		return oncrpc.GarbageArgs
	}
	// statd knows a host by the name in a notice or by its source, which forwarding
	// hides. So the source goes as a second name. statd acts on each state only once.
	source := noticeFrom(call.Peer.Addr(), n.state)
	if err := s.forward(call, source, n); err != nil && !errors.Is(err, errNoStatd) {
		return oncrpc.ErrNoReply
	}
	return nil
}

// forward checks that statd runs, and sends it notices because of call.
func (s *Statd) forward(call *oncrpc.Call, notices ...notice) error {
	// A call on TCP comes here only while statd lacks that entry. It may be the call below.
	if s == nil || call.Transport != oncrpc.UDP {
		return errNoStatd
	}
	select {
	case s.calls <- struct{}{}:
		defer func() { <-s.calls }()
	default:
		return errors.New("rpc.statd is busy")
	}
	ctx, cancel := context.WithTimeout(call.Context(), statdTimeout)
	defer cancel()
	loopback := netip.AddrFrom4([4]byte{127, 0, 0, 1})
	c, err := s.dialer.Dial(ctx, Peer{Client: loopback, Server: relayAddress}, ProgramNumber, Version, oncrpc.TCP)
	if err == nil {
		defer c.Close()
		// Unlike statd, this server and any other nfsrdmad refuse NULL from loopback.
		err = c.Do(ctx, &oncrpc.Request{CallHeader: oncrpc.CallHeader{Program: ProgramNumber, Version: Version}}, new(oncrpc.Reply))
	}
	if errors.Is(err, portmap.ErrNotRegistered) || errors.Is(err, syscall.ECONNREFUSED) || errors.Is(err, oncrpc.ProgUnavail) {
		return errNoStatd
	}
	for _, n := range notices {
		if err == nil {
			err = c.Do(ctx, n.request(), new(oncrpc.Reply))
		}
	}
	return err
}
