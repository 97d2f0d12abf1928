package gate

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"slices"

	"github.com/nfsrdma/nfsrdma/internal/exports"
	"github.com/nfsrdma/nfsrdma/internal/sockowner"
	"github.com/nfsrdma/nfsrdma/oncrpc"
)

// AUTH_SYS is only a claim. This file takes it from those who could be that user
// anyway: root on another host, which a privileged port stands for, and on this
// host whoever the kernel says has the socket.

// Only root can bind a port below this one.
const firstUnprivilegedPort = 1024

var (
	errNotBelieved = errors.New("the caller is not believed")

	errInsecurePort = notBelieved("the source port is not below 1024, so any user of that host could claim to be any other; " +
		"run the client as root, or believe them all with --insecure, or with the option insecure in an exports file")
	errOwnerUnknown = notBelieved("it is on this host, and neither an RDMA device nor a kernel without tcp_diag tells which user it is; " +
		"use TCP, or believe every user of this host by naming its address in --allow")
	errSocketClosed = notBelieved("it is on this host, and its socket is closed or hidden, so nothing tells which user it is; keep the socket open until the reply")
)

func notBelieved(why string) error { return fmt.Errorf("%w: %s", errNotBelieved, why) }

// believe decides whether call, whose address client admits, is taken at its word.
func (g *Gate) believe(e *exports.Export, client *exports.Client, call *oncrpc.Call) error {
	if e.Local != exports.AsAnyHost {
		switch p, err := g.peerOf(call); {
		case err != nil:
			return err
		case p.kind == localUser:
			return g.believeOwner(p.uid, &call.Cred)
		case p.kind == localClosed:
			return errSocketClosed
		case e.Local == exports.ByOwner:
			return errOwnerUnknown
		}
	}
	// RDMA has no privileged ports, and Linux's client always uses a high one.
	if client.Secure && call.Transport != oncrpc.RDMA && call.Peer.Port() >= firstUnprivilegedPort {
		return errInsecurePort
	}
	return nil
}

func (g *Gate) believeOwner(owner uint32, claim *oncrpc.Credential) error {
	switch {
	case owner == 0:
		return nil
	case !g.fs.Impersonates():
		if owner == g.uid {
			return nil
		}
		return notBelieved(fmt.Sprintf("uid %d of this host would get the access of the server's uid %d; run the client as that user, or the server as root", owner, g.uid))
	case claim.Flavor != oncrpc.AuthSys:
		return notBelieved(fmt.Sprintf("uid %d of this host would act as the anonymous user; make the client send AUTH_SYS", owner))
	case uint32(claim.UID) != owner:
		return notBelieved(fmt.Sprintf("uid %d of this host claims to be uid %d; run the client as that user, or as root", owner, claim.UID))
	}
	return nil
}

// groupsOf returns the groups that r claims, less those that an ordinary user of
// this host is not in. The anonymous group stands in for a false primary one.
func (g *Gate) groupsOf(r *Request) (oncrpc.GID, []oncrpc.GID, error) {
	gid, groups := r.rpc.Cred.GID, r.rpc.Cred.Groups
	if r.export.Local == exports.AsAnyHost {
		return gid, groups, nil
	}
	p, err := g.peerOf(r.rpc)
	if err != nil || !g.confines(p) {
		return gid, groups, err
	}
	foreign := func(gid oncrpc.GID) bool { return !slices.Contains(p.groups, uint32(gid)) }
	if !foreign(gid) && !slices.ContainsFunc(groups, foreign) {
		return gid, groups, nil
	}
	g.log.Log(slog.LevelWarn, r.rpc.Peer.Addr(), "a caller's group is ignored", slog.String("reason",
		fmt.Sprintf("uid %d of this host claims a group that none of its processes in /proc is in; run the client in that group, or as root", p.uid)))
	if foreign(gid) {
		gid = oncrpc.GID(r.Options.AnonGID)
	}
	return gid, slices.DeleteFunc(slices.Clone(groups), foreign), nil
}

func (g *Gate) confines(p *peer) bool {
	return p.kind == localUser && p.uid != 0 && g.fs.Impersonates()
}

// A peer is what this host's kernel knows of the other end of a connection.
type peer struct {
	kind   peerKind
	uid    uint32   // of a localUser
	groups []uint32 // if the gate confines it
}

type peerKind uint8

const (
	unknown     peerKind = iota // on another host, or there is no way to ask
	localUser                   // a process of this host has the socket, or the kernel has
	localClosed                 // the address is this host's, and nobody has the socket
)

// A connection differs by its context from a later one between the same ports.
type connection struct {
	ctx    context.Context
	origin oncrpc.Origin
}

// peerOf asks once for each connection.
func (g *Gate) peerOf(call *oncrpc.Call) (*peer, error) {
	if call.Transport == oncrpc.UDP {
		return g.examine(sockowner.UDP, &call.Origin)
	}
	conn := connection{call.Context(), call.Origin}
	if p, ok := g.peers.Load(conn); ok {
		return p.(*peer), nil
	}
	if call.NoWait {
		return nil, oncrpc.ErrWouldBlock
	}
	p, err := g.examine(sockowner.TCP, &call.Origin)
	if err == nil {
		g.peers.Store(conn, p)
		context.AfterFunc(conn.ctx, func() { g.peers.Delete(conn) })
	}
	return p, err
}

func (g *Gate) examine(protocol sockowner.Protocol, o *oncrpc.Origin) (*peer, error) {
	if o.Device != "" || !exports.MayBeThisHost(o.Peer.Addr()) {
		return &peer{kind: unknown}, nil
	}
	uid, err := sockowner.Of(protocol, o.Peer, o.Local)
	switch {
	case errors.Is(err, sockowner.ErrNoSocket):
		return &peer{kind: localClosed}, nil
	case errors.Is(err, sockowner.ErrUnsupported):
		return &peer{kind: unknown}, nil
	case err != nil:
		return nil, err
	}
	p := &peer{kind: localUser, uid: uid}
	if g.confines(p) {
		p.groups, err = sockowner.Groups(uid)
	}
	return p, err
}
