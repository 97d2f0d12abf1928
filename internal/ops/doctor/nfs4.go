package doctor

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"

	"github.com/nfsrdma/nfsrdma/internal/client"
	"github.com/nfsrdma/nfsrdma/internal/nfs/nfs4proto"
	"github.com/nfsrdma/nfsrdma/oncrpc"
)

// NFSv4 is tried twice. The first trial, over TCP, tells how much the port mapper and
// MOUNT matter. The second comes last, over RDMA if that works, and has the findings.

// A trial is the outcome of what an NFSv4 mount does.
type trial struct {
	transport oncrpc.Transport
	path      string
	// version is that of the session, as vers spells it. It is empty if there was none.
	version string
	err     error
}

func (t trial) works() bool { return t.version != "" && t.err == nil }

// offered reports whether the server answered as one of 4.1 or 4.2, be it with a refusal.
func (t trial) offered() bool {
	_, status := errors.AsType[nfs4proto.Status](t.err)
	return t.version != "" || t.denied() || status && !t.absent()
}

func (t trial) absent() bool {
	_, mismatch := errors.AsType[oncrpc.MismatchError](t.err)
	return mismatch || errors.Is(t.err, nfs4proto.ErrMinorVersMismatch)
}

func (t trial) is(statuses ...nfs4proto.Status) bool {
	status, _ := errors.AsType[nfs4proto.Status](t.err)
	return slices.Contains(statuses, status)
}

func (t trial) denied() bool {
	_, weak := errors.AsType[oncrpc.AuthStat](t.err)
	return weak || t.is(nfs4proto.ErrAccess, nfs4proto.ErrPerm, nfs4proto.ErrWrongSec)
}

// tryNFS4 makes a session, walks to the path or else to the root, and leaves nothing on the server.
func (r *reaching) tryNFS4(ctx context.Context, c *client.Client) trial {
	t := trial{transport: c.Route().Transport, path: cmp.Or(r.Path, "/")}
	walking, cancel := context.WithTimeout(ctx, r.Timeout)
	defer cancel()
	session, err := c.NewSession(walking)
	if err != nil {
		t.err = err
		return t
	}
	t.version = fmt.Sprint("4.", session.Minor)
	var found nfs4proto.FileType
	switch _, found, t.err = session.Walk(walking, t.path); {
	case t.err != nil, found == nfs4proto.TypeDirectory:
	case found == nfs4proto.TypeSymlink:
		t.err = nfs4proto.ErrSymlink
	default:
		t.err = nfs4proto.ErrNotDir
	}
	leaving, cancel := context.WithTimeout(ctx, r.Timeout)
	defer cancel()
	t.err = cmp.Or(t.err, session.Destroy(leaving))
	return t
}

func (r *reaching) checkVersions(ctx context.Context, s *step) {
	dialing, cancel := context.WithTimeout(ctx, r.Timeout)
	defer cancel()
	var err error
	if r.tcp, err = client.Dial(dialing, client.URL{Transport: oncrpc.TCP, Host: r.addr.String(), Port: r.TCPPort}, client.Config{Timeout: 4 * r.Timeout}); err != nil {
		s.skip("TCP port %d: %v", r.TCPPort, reason(err))
		return
	}
	if r.nfs4 = r.tryNFS4(ctx, r.tcp); r.nfs4.offered() {
		asking, cancel := r.deadline(ctx, r.Timeout)
		defer cancel()
		r.onlyNFS4 = client.OnlyNFS4(r.tcp.Null(asking))
	}
	switch {
	case r.onlyNFS4:
		s.say("%s and no NFSv3, on TCP port %d", cmp.Or(r.nfs4.version, "NFSv4"), r.TCPPort)
	case r.nfs4.offered():
		s.say("up to %s, on TCP port %d", cmp.Or(r.nfs4.version, "NFSv4"), r.TCPPort)
	case r.nfs4.absent():
		s.say("neither 4.1 nor 4.2, on TCP port %d", r.TCPPort)
	default:
		s.skip("TCP port %d: %v", r.TCPPort, reason(r.nfs4.err))
	}
}

func (r *reaching) checkNFS4(ctx context.Context, s *step) {
	switch {
	case slices.ContainsFunc([]ID{twoServers, linkDead, mtuFault, largeTransferLost}, r.found), r.found(filesystemSlow) && r.report.Status == Problem:
		s.skip("needs working transfers")
		r.nfs4 = trial{}
		return
	case r.nfs != nil && !r.found(callFailed):
		r.nfs4 = r.tryNFS4(ctx, r.nfs)
	case !r.nfs4.offered() && !r.nfs4.absent():
		s.skip("needs a connection")
		return
	case r.nfs4.path != cmp.Or(r.Path, "/"): // an export has been chosen since
		r.nfs4 = r.tryNFS4(ctx, r.tcp)
	}
	switch t, name := r.nfs4, client.Printable(r.nfs4.path); {
	case t.works():
		s.say("%s reaches %s over %v", t.version, name, t.transport)
	case t.is(nfs4proto.ErrWrongSec):
		s.say("%s asks for Kerberos on the way to %s", t.version, name)
	case errors.Is(t.err, nfs4proto.ErrMinorVersMismatch):
		s.say("not offered, so a mount without vers falls back to 4.0, or else to NFSv3")
	case t.absent():
		s.say("not offered, so a mount without vers falls back to NFSv3")
	case t.is(nfs4proto.ErrSymlink):
		s.skip("%s has a symbolic link, which a mount follows and doctor does not", name)
	case r.root != nil:
		s.say("%s: %v", name, reason(t.err))
		r.explainFallback(s, t, name)
	case r.mounter != nil, r.found(noMountService) && !t.offered(): // NFSv3 has failed, with a finding
		s.skip("fails too: %v", reason(t.err))
	default:
		s.say("%s: %v", name, reason(t.err))
		r.explainNFS4Failure(s, t, name)
	}
}

const showNFS4Paths = "On the server, see each export's NFSv4 path"

// explainFallback is for a path that NFSv3 mounts. The errors after which Linux's
// mount.nfs goes on to that are those of its nfs_autonegotiate.
func (r *reaching) explainFallback(s *step, t trial, name string) {
	const silently = "A mount without vers silently falls back to NFSv3, "
	switch {
	case t.is(nfs4proto.ErrNoEnt):
		s.find(Warning, nfs3Fallback, silently+"because NFSv4 has no %s. Where an export has fsid=0, paths are relative to it, and exports outside it are out of reach.", name).
			fix(showNFS4Paths, "nfsrdmad exports check /etc/exports")
	case t.denied(), t.is(nfs4proto.ErrClientIDInUse):
		s.find(Warning, nfs3Fallback, silently+"because NFSv4 refuses %s (%v). Unlike MOUNT, it needs the right to search each exported directory on the way, and root may be squashed.", name, t.err).
			fix("On the server, see the directories' modes", "namei -l -- "+Quote(t.path))
	default:
		s.find(Warning, callFailed, "NFSv3 works, but NFSv4 fails on %s (%v), so a mount needs vers=3.", name, reason(t.err)).fix(askServer, "nfsrdmad doctor")
	}
}

// explainNFS4Failure is for a server whose MOUNT cannot be asked.
func (r *reaching) explainNFS4Failure(s *step, t trial, name string) {
	switch {
	case t.is(nfs4proto.ErrNoEnt, nfs4proto.ErrNotDir):
		s.find(Problem, notExported, "NFSv4 shows this host no directory %s. It is not exported to %v, or has another path, as beneath an export with fsid=0.", name, r.local).
			fix(showNFS4Paths, "nfsrdmad exports check /etc/exports")
	case t.denied() && r.uid != 0:
		s.find(Warning, mountNeedsRoot, "The server refuses %s to this process, which an export without the option insecure does to all but root. A real mount may well work.", name).
			fix("Ask again as root", "nfsrdmad doctor "+Quote(r.source(t.path)))
	case t.denied():
		s.find(Problem, mountRefused, "The server refuses %s to this host, which comes from %v (%v).", name, r.local, t.err).
			fix("On the server, see which entry is lacking", fmt.Sprintf("nfsrdmad exports explain -- /etc/exports %v %s", r.local, Quote(t.path)))
	case lost(t.err), t.is(nfs4proto.ErrDelay):
		r.fixFilesystem(s.find(Problem, filesystemSlow, "The server has not reached %s in %v. Most likely its filesystem hangs, or is not mounted yet.", name, r.Timeout))
	default:
		s.find(Problem, callFailed, "The server failed to mount %s by NFSv4: %v.", name, reason(t.err)).fix(askServer, "nfsrdmad doctor")
	}
}

// null calls NULL with size bytes of padding, in a version that the server has.
func (r *reaching) null(ctx context.Context, size int) error {
	if r.onlyNFS4 {
		return r.nfs.PaddedNull4(ctx, size)
	}
	return r.nfs.PaddedNull(ctx, size)
}

func (r *reaching) ping(ctx context.Context) error { return r.null(ctx, 0) }
