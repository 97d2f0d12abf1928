package doctor

import (
	"fmt"
	"net/netip"
	"slices"
	"strconv"
	"strings"
)

// defaultRDMAPort is the one that a mount uses unless it is told another.
const defaultRDMAPort = 20049

// mountable reports whether the kernel's way to the server has been tried, and has no problem.
func (r *reaching) mountable() bool {
	return r.Backend != backendSoft && r.nfs != nil && r.report.Status != Problem
}

// mountCommand returns a mount command with the options that reach this server,
// followed by the given ones.
func (r *reaching) mountCommand(version, source, dir string, options ...string) string {
	family := r.family()
	way := []string{"vers=" + version, "proto=rdma" + family}
	if r.RDMAPort != defaultRDMAPort {
		way = append(way, fmt.Sprint("port=", r.RDMAPort))
	}
	if version == "3" && r.MountPort != r.registered.mount {
		way = append(way, "mountproto=tcp"+family, fmt.Sprint("mountport=", r.MountPort))
	}
	return fmt.Sprintf("mount -t nfs -o %s %s %s", Quote(strings.Join(append(way, options...), ",")), Quote(source), Quote(dir))
}

// firstMount returns the command for a directory that is not mounted yet, if one is known.
func (r *reaching) firstMount() string {
	switch {
	case r.needsKerberos():
		return r.kerberosMount()
	case r.nfs4.works() && (r.Path != "" || r.mounter == nil):
		return r.mountCommand(r.nfs4.version, r.source(r.nfs4.path), "/mnt")
	case r.Path == "", r.mounter == nil:
		return ""
	case r.MountPort != r.registered.mount || r.registered.locks == 0 || r.found(noLockManager):
		return r.mountCommand("3", r.source(r.Path), "/mnt", "nolock")
	}
	return r.mountCommand("3", r.source(r.Path), "/mnt")
}

// family is what the options proto and mountproto end with.
func (r *reaching) family() string {
	if r.addr.Is6() {
		return "6"
	}
	return ""
}

func (r *reaching) checkMounts(s *step) {
	var overRDMA, overTCP []string
	for _, m := range r.mounts() {
		ofServer := slices.ContainsFunc(r.addrs, func(a netip.Addr) bool { return a.WithZone("") == m.server() })
		switch proto := strings.TrimSuffix(m.option("proto"), "6"); {
		case !strings.HasPrefix(m.kind, "nfs") || !ofServer && !strings.HasPrefix(m.source, r.source("")):
		case proto == "rdma":
			overRDMA = append(overRDMA, m.dir)
		default:
			overTCP = append(overTCP, m.dir)
			r.fixMount(s.find(Warning, tcpMount, "%s is mounted from %s over %s, not RDMA.", m.dir, m.source, strings.ToUpper(proto)), m)
		}
	}
	switch {
	case len(overTCP) > 0:
		s.say("not over RDMA: %s", enumerate(overTCP))
	case len(overRDMA) > 0:
		s.say("over RDMA: %s", enumerate(overRDMA))
	default:
		s.say("none of this server")
	}
}

// fixMount proposes to unmount only what doctor has seen would mount again.
func (r *reaching) fixMount(f *Finding, m mountEntry) {
	port, _ := strconv.ParseUint(m.option("port"), 10, 16) // zero is the port mapper's choice
	switch untried := r.untried(m); {
	case untried != "":
		f.fix("It has "+untried+", which doctor does not try. If the server offers that over RDMA, mount it anew with proto=rdma and its other options", "findmnt --mountpoint "+Quote(m.dir))
	case !r.mountable():
		f.fix("Keep it for now. Once the kernel's way over RDMA is seen to work, this gives the commands", "nfsrdmad doctor "+Quote(r.Host))
	case m.server().IsValid() && m.server() != r.addr.WithZone(""):
		f.fix("It uses another address of the server. Check the way to that", "nfsrdmad doctor "+Quote(m.server().String()))
	case !slices.Contains([]uint16{0, r.TCPPort, r.registered.nfs}, uint16(port)):
		f.fix("It uses another port, and so perhaps another server. Check the way to that", fmt.Sprintf("nfsrdmad doctor --portmap off --rdma-port PORT --tcp-port %d %s", port, Quote(r.Host)))
	default:
		f.fix("Mount it anew, since a remount cannot change that, and correct /etc/fstab", "umount "+Quote(m.dir), r.mountCommand(m.option("vers"), m.source, m.dir, m.lastingOptions()...))
	}
}

// untried returns an option by which a mount differs from those that were tried, if it has one.
func (r *reaching) untried(m mountEntry) string {
	switch vers, sec, tls := m.option("vers"), m.option("sec"), m.option("xprtsec"); {
	case (vers != "3" || r.mounter == nil) && (vers != r.nfs4.version || !r.nfs4.works()):
		return "vers=" + vers
	case strings.Contains(sec, "krb5"):
		return "sec=" + sec
	case tls != "" && tls != "none":
		return "xprtsec=" + tls
	}
	return ""
}

// lastingOptions returns the options that do not depend on the transport or the port.
func (m mountEntry) lastingOptions() []string {
	// seclabel is the kernel's remark, and no option.
	dropped := []string{"vers", "proto", "port", "addr", "clientaddr", "mountvers", "mountproto", "mountport", "mountaddr", "mounthost", "seclabel"}
	return slices.DeleteFunc(slices.Clone(m.options), func(option string) bool {
		name, _, _ := strings.Cut(option, "=")
		return slices.Contains(dropped, name)
	})
}
