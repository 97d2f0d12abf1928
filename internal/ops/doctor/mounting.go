package doctor

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net/netip"
	"path"
	"slices"
	"syscall"

	"github.com/nfsrdma/nfsrdma/internal/client"
	"github.com/nfsrdma/nfsrdma/internal/nfs/nfsproto"
	"github.com/nfsrdma/nfsrdma/oncrpc"
)

// The steps of an NFSv3 mount that go over TCP, also beside RDMA.

const (
	askServer   = "On the server, ask why"
	onlyForNFS3 = "only NFSv3 needs it, which is not served"
)

func (r *reaching) checkPortmapper(ctx context.Context, s *step) {
	if r.PortmapPort == 0 {
		s.skip("--portmap is off")
		return
	}
	var err error
	r.registered, err = askPortmapper(ctx, r.at(r.PortmapPort), r.Timeout)
	switch reg := r.registered; {
	case err != nil:
		s.say("port %d: %v", r.PortmapPort, reason(err))
		s.find(Warning, noPortmapper, "No port mapper answers on TCP port %d (%v), so %s.", r.PortmapPort, reason(err), withoutPortmapper).
			fix("On the server, let that port through the firewall, and run nfsrdmad as root or start rpcbind", "systemctl enable --now rpcbind")
	case reg.mount == 0:
		s.say("does not list MOUNT")
		s.find(Warning, noPortmapper, "The server's port mapper lists no MOUNT service, so %s.", withoutPortmapper).fix(askServer, "nfsrdmad doctor")
	case reg.locks == 0:
		s.say("lists MOUNT on port %d, and no lock manager", reg.mount)
		s.find(Warning, noLockManager, "The server's port mapper lists no lock manager. Unless an NFSv3 mount has nolock, a program's first file lock hangs.").fix(askServer, "nfsrdmad doctor")
	default:
		s.say("lists MOUNT on port %d, and a lock manager on %d", reg.mount, reg.locks)
	}
}

// checkMountService looks where a mount would. nfsrdmad also has MOUNT on its TCP port.
func (r *reaching) checkMountService(ctx context.Context, s *step) {
	r.MountPort = cmp.Or(r.MountPort, r.registered.mount, r.TCPPort)
	var err error
	if r.mounter, err = client.DialMount(ctx, r.at(r.MountPort), client.Config{Timeout: r.Timeout}); err == nil {
		s.say("answers on TCP port %d", r.MountPort)
		return
	}
	s.say("TCP port %d: %v", r.MountPort, reason(err))
	if r.nfs4.offered() {
		s.find(Warning, noMountService, "No MOUNT service answers on TCP port %d (%v), so NFSv3 cannot mount. NFSv4 needs neither that nor a port mapper.", r.MountPort, reason(err)).
			fix("For NFSv3, let that port through the firewall. On the server, this names it", "rpcinfo -p")
		return
	}
	s.find(Problem, noMountService, "No MOUNT service answers on TCP port %d (%v). An NFSv3 mount over RDMA needs that too. The server is not running, has another port, or is behind a firewall.", r.MountPort, reason(err)).
		fix(askServer, "nfsrdmad doctor").
		fix("If it runs on other ports, name them", "nfsrdmad doctor --tcp-port PORT --rdma-port PORT "+Quote(r.Host))
}

func (r *reaching) checkExports(ctx context.Context, s *step) {
	// The server logs each refusal, so only some are tried.
	const mostTries = 8
	exports, err := r.mounter.Exports(ctx)
	var listed, candidates []string
	for _, e := range exports {
		if listed = append(listed, client.Printable(e.Path)); r.mayAdmit(e) && len(candidates) < mostTries {
			candidates = append(candidates, e.Path)
		}
	}
	switch {
	case r.Path != "":
		candidates = []string{r.Path}
	case err != nil:
		s.say("the list is not given: %v", reason(err))
		s.find(Warning, noExports, "The server does not give its list of exports (%v).", reason(err)).fix("Name the directory", "nfsrdmad doctor "+Quote(r.source("/DIRECTORY")))
		return
	case len(exports) == 0:
		s.say("none")
		s.find(Problem, noExports, "The server exports nothing.").fix("On the server, add a line to the exports file, and apply it", "nfsrdmad reload")
		return
	case len(candidates) == 0:
		candidates = []string{exports[0].Path}
	}
	var refusal error
	for _, dir := range candidates {
		if r.root, err = r.mount(ctx, dir); err == nil {
			r.Path = dir
			if s.say("%s admits this host", client.Printable(dir)); len(listed) > 1 {
				s.say("%s; the list has %s", s.Detail, enumerate(listed))
			}
			return
		}
		refusal = cmp.Or(refusal, err)
	}
	if r.Path != "" && r.nfs4.works() {
		s.skip("%s is a path of NFSv4 alone; the list has %s", client.Printable(r.Path), cmp.Or(enumerate(listed), "nothing"))
		return
	}
	r.explainRefusal(s, candidates[0], refusal, exports, listed)
}

// mayAdmit is false if the export names only addresses, and not this host's.
func (r *reaching) mayAdmit(e nfsproto.Export) bool {
	return len(e.Groups) == 0 || slices.ContainsFunc(e.Groups, func(group string) bool {
		if addr, err := netip.ParseAddr(group); err == nil {
			return addr == r.local
		}
		network, err := netip.ParsePrefix(group)
		return err != nil || network.Contains(r.local)
	})
}

// mount takes its own entry off the server's list of mounts. It leaves the list alone
// unless it has seen that entry appear, since UMNT would also strike a live mount.
func (r *reaching) mount(ctx context.Context, dir string) (nfsproto.Handle, error) {
	before, unlisted := r.mounter.Dump(ctx)
	res, err := r.mounter.Mount(ctx, dir)
	if err != nil {
		return nil, err
	}
	root := slices.Clone(res.Root)
	if r.flavors = res.Flavors; r.needsKerberos() {
		root = nil // doctor could not use it
	}
	if unlisted == nil {
		ctx := context.WithoutCancel(ctx)
		if after, err := r.mounter.Dump(ctx); err == nil && r.entered(dir, before, after) {
			_ = r.mounter.Unmount(ctx, dir) // the list is only advice
		}
	}
	return root, nil
}

// entered reports whether a list of mounts has gained an entry that can be this
// host's. A server may list it under any name, but not under another's address.
func (r *reaching) entered(dir string, before, after []nfsproto.Mount) bool {
	gained := false
	for _, m := range after {
		addr, err := netip.ParseAddr(m.Host)
		switch {
		case path.Clean(m.Path) != path.Clean(dir):
		case err != nil:
			gained = gained || !slices.Contains(before, m)
		case addr.Unmap().WithZone("") == r.local:
			return !slices.Contains(before, m)
		}
	}
	return gained
}

func (r *reaching) explainRefusal(s *step, dir string, err error, exports []nfsproto.Export, listed []string) {
	name := client.Printable(dir)
	covering := slices.DeleteFunc(slices.Clone(exports), func(e nfsproto.Export) bool { return !within(e.Path, dir) })
	_, weak := errors.AsType[oncrpc.AuthStat](err)
	denied := weak || errors.Is(err, nfsproto.ErrAccess) || errors.Is(err, nfsproto.ErrPerm)
	s.say("%s: %v", name, reason(err))
	switch {
	case len(covering) == 0 && len(exports) > 0:
		s.say("%s is in no export", name)
		s.find(Problem, notExported, "The server does not export %s. It exports %s.", name, enumerate(listed)).
			fix("Take a path within one of those", "nfsrdmad doctor "+Quote(r.source(exports[0].Path)))
	case errors.Is(err, nfsproto.ErrNoEnt), errors.Is(err, nfsproto.ErrNotDir):
		s.find(Problem, exportMissing, "The server has no directory %s, or its filesystem is not mounted yet.", name).
			fix("On the server, mount its filesystem, or make it", "mkdir -p -- "+Quote(dir))
	case errors.Is(reason(err), syscall.ETIMEDOUT) && len(exports) > 0:
		r.fixFilesystem(s.find(Problem, filesystemSlow, "The server lists its exports, but has not mounted %s in %v. Most likely its filesystem hangs, or else its look-up of this host's name.", name, r.Timeout))
	case !denied:
		s.find(Problem, callFailed, "The server failed to mount %s: %v.", name, reason(err)).fix(askServer, "nfsrdmad doctor")
	case r.uid != 0 && (len(covering) == 0 || slices.ContainsFunc(covering, r.mayAdmit)):
		s.find(Warning, mountNeedsRoot, "The server refuses %s to this process, which an export without the option insecure does to all but root. A real mount may well work.", name).
			fix("Ask again as root", "nfsrdmad doctor "+Quote(r.source(dir)))
	default:
		admitted := ""
		if len(covering) > 0 && len(covering[0].Groups) > 0 {
			admitted = fmt.Sprintf(" It is exported to %s.", enumerate(covering[0].Groups))
		}
		s.find(Problem, mountRefused, "The server refuses %s to this host, which comes from %v.%s", name, r.local, admitted).
			fix("If the server serves one directory, admit this address", fmt.Sprintf("nfsrdmad serve --allow %v -- %s", r.local, Quote(dir))).
			fix("If it serves an exports file, see there which entry is lacking", fmt.Sprintf("nfsrdmad exports explain -- /etc/exports %v %s", r.local, Quote(dir)))
	}
}
