package export

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"slices"

	"github.com/nfsrdma/nfsrdma/internal/export/exports"
	"github.com/nfsrdma/nfsrdma/internal/export/sockowner"
	"github.com/nfsrdma/nfsrdma/oncrpc"
)

// AUTH_SYS is only a claim. This file takes it from those who could be that user
// anyway: root on another host, which a privileged port stands for, and on this
// host whoever the kernel says has the socket.

// Only root can bind a port below this one.
const firstUnprivilegedPort = 1024

var (
	// ErrNotBelieved is wrapped by the reasons for which a caller's word is not taken.
	ErrNotBelieved = errors.New("the caller is not believed")

	errInsecurePort = notBelieved("the source port is not below 1024, so any user of that host could claim to be any other; " +
		"run the client as root, or believe them all with --insecure, or with the option insecure in an exports file")
	errOwnerUnknown = notBelieved("it is on this host, and neither an RDMA device nor a kernel without tcp_diag tells which user it is; " +
		"use TCP, or believe every user of this host by naming its address in --allow")
	// ErrSocketClosed concerns only the connection: the same call may pass on a new one.
	ErrSocketClosed = notBelieved("it is on this host, and its socket is closed or hidden, so nothing tells which user it is; keep the socket open until the reply")
)

func notBelieved(why string) error { return fmt.Errorf("%w: %s", ErrNotBelieved, why) }

// believe decides whether call, which e admits with some options, is taken at its word.
func (p *Policy) believe(e *exports.Export, options *exports.Options, call *oncrpc.Call, wait bool) error {
	if e.Local != exports.AsAnyHost {
		switch who, err := p.peerOf(call, wait); {
		case err != nil:
			return err
		case who != nil:
			return p.believeOwner(who, &call.Cred)
		case e.Local == exports.ByOwner:
			return errOwnerUnknown
		}
	}
	// RDMA has no privileged ports, and Linux's client always uses a high one.
	if options.Secure && call.Transport != oncrpc.RDMA && call.Peer.Port() >= firstUnprivilegedPort {
		return errInsecurePort
	}
	return nil
}

// MayAnnounceRestart reports whether call may say that its host has restarted, which frees
// all that host's locks. Any user of another host may, as with rpc.statd. Here the socket
// must be root's, as those of the kernel and sm-notify are, or the server's own user's.
func (p *Policy) MayAnnounceRestart(call *oncrpc.Call) bool {
	if who, err := p.peerOf(call, true); err != nil || who != nil {
		return err == nil && !who.closed && (who.uid == 0 || who.uid == p.uid)
	}
	return call.Peer.Port() < firstUnprivilegedPort || !exports.MayBeThisHost(call.Peer.Addr())
}

// A Principal is who makes a call that concerns no export, as far as that can be told.
type Principal struct {
	// Privileged says that only root or the kernel of the caller's host can have sent it,
	// or that it came by RDMA, where nothing tells.
	Privileged bool
	UID        uint32
	// Name is what Kerberos has proved, or empty.
	Name string
}

// nobody is the id that no user or group has.
const nobody = ^uint32(0)

// PrincipalOf may wait.
func (p *Policy) PrincipalOf(call *oncrpc.Call) (Principal, error) {
	claimed, name := nobody, call.Cred.Name()
	if call.Cred.HasUser() {
		claimed = uint32(call.Cred.UID)
	}
	switch who, err := p.peerOf(call, true); {
	case err != nil:
		return Principal{}, err
	case who == nil:
		return Principal{call.Transport == oncrpc.RDMA || call.Peer.Port() < firstUnprivilegedPort, claimed, name}, nil
	case who.closed:
		return Principal{}, ErrSocketClosed
	case who.uid == 0:
		return Principal{true, claimed, name}, nil
	default:
		return Principal{false, who.uid, name}, nil
	}
}

func (p *Policy) believeOwner(who *peer, claim *oncrpc.Credential) error {
	switch owner := who.uid; {
	case who.closed:
		return ErrSocketClosed
	case owner == 0:
		return nil
	case !p.fs.Impersonates():
		if owner == p.uid {
			return nil
		}
		return notBelieved(fmt.Sprintf("uid %d of this host would get the access of the server's uid %d; run the client as that user, or the server as root", owner, p.uid))
	case claim.Flavor != oncrpc.AuthSys:
		return notBelieved(fmt.Sprintf("uid %d of this host would act as the anonymous user; make the client send AUTH_SYS", owner))
	case uint32(claim.UID) != owner:
		return notBelieved(fmt.Sprintf("uid %d of this host claims to be uid %d; run the client as that user, or as root", owner, claim.UID))
	}
	return nil
}

// claimedGroups returns the groups that the call claims, less those that an ordinary user of
// this host is not in. The anonymous group stands in for a false primary one.
func (a *Access) claimedGroups(wait bool) (oncrpc.GID, []oncrpc.GID, error) {
	p, gid, groups := a.policy, a.rpc.Cred.GID, a.rpc.Cred.Groups
	if a.export.Local == exports.AsAnyHost {
		return gid, groups, nil
	}
	who, err := p.peerOf(a.rpc, wait)
	if err != nil || !p.confines(who) {
		return gid, groups, err
	}
	foreign := func(gid oncrpc.GID) bool { return !slices.Contains(who.groups, uint32(gid)) }
	if !foreign(gid) && !slices.ContainsFunc(groups, foreign) {
		return gid, groups, nil
	}
	p.log.Log(slog.LevelWarn, a.rpc.Peer.Addr(), "a caller's group is ignored", slog.String("reason",
		fmt.Sprintf("uid %d of this host claims a group that none of its processes in /proc is in; run the client in that group, or as root", who.uid)))
	if foreign(gid) {
		gid = oncrpc.GID(a.Options.AnonGID)
	}
	return gid, slices.DeleteFunc(slices.Clone(groups), foreign), nil
}

func (p *Policy) confines(who *peer) bool {
	return who != nil && who.uid != 0 && p.fs.Impersonates()
}

// A peer is what this host's kernel knows of the other end of a connection.
// It is nil for another host, or if there is no way to ask.
type peer struct {
	closed bool     // the address is this host's, and nobody has the socket
	uid    uint32   // of the process that has it; 0 for the kernel
	groups []uint32 // if the policy confines it
}

// A connection differs by its context from a later one between the same ports.
type connection struct {
	ctx    context.Context
	origin oncrpc.Origin
}

// peerOf asks the kernel once for each connection of this host, and for each datagram.
func (p *Policy) peerOf(call *oncrpc.Call, wait bool) (*peer, error) {
	if call.Device != "" || !exports.MayBeThisHost(call.Peer.Addr()) {
		return nil, nil
	}
	conn := connection{call.Context(), call.Origin}
	switch who, ok := p.peers.Load(conn); {
	case ok:
		return who.(*peer), nil
	case !wait:
		return nil, exports.ErrWouldBlock
	case call.Transport == oncrpc.UDP:
		return p.examine(sockowner.UDP, &call.Origin)
	}
	who, err := p.examine(sockowner.TCP, &call.Origin)
	if err == nil {
		p.peers.Store(conn, who)
		context.AfterFunc(conn.ctx, func() { p.peers.Delete(conn) })
	}
	return who, err
}

func (p *Policy) examine(protocol sockowner.Protocol, o *oncrpc.Origin) (*peer, error) {
	uid, err := sockowner.Of(protocol, o.Peer, o.Local)
	switch {
	case errors.Is(err, sockowner.ErrNoSocket):
		return &peer{closed: true}, nil
	case errors.Is(err, sockowner.ErrUnsupported):
		return nil, nil
	case err != nil:
		return nil, err
	}
	who := &peer{uid: uid}
	if p.confines(who) {
		who.groups, err = sockowner.Groups(uid)
	}
	return who, err
}
