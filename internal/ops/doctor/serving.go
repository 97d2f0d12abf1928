package doctor

import (
	"cmp"
	"context"
	"errors"
	"slices"
	"strconv"
	"strings"
	"time"

	"golang.org/x/sys/unix"

	"github.com/nfsrdma/nfsrdma/backend/verbs"
	"github.com/nfsrdma/nfsrdma/internal/ops/admin"
	"github.com/nfsrdma/nfsrdma/oncrpc"
)

// A Backend is a value of --backend.
type Backend string

// The backends that the checks treat apart. Any other needs a device.
const (
	backendSoft Backend = "soft"
	backendOff  Backend = "off"
)

// A Server describes the server that this host is to run. One that runs on
// StateDir already is asked for its own ports, backend and exports instead.
type Server struct {
	StateDir string
	// Dir and ExportsFile are what is served. At most one is set.
	Dir, ExportsFile  string
	Backend           Backend
	RDMAPort, TCPPort uint16
	// PortmapPort is zero if the server does without a port mapper.
	PortmapPort uint16
	// Keytab is empty for the host's default.
	Keytab string
	// OnlyNFS4 says that NFSv3 is not served, and Delegates that clients may get delegations.
	OnlyNFS4, Delegates bool
	// A server stops with less locked memory than LeastMemlock, and runs fewer
	// transfers at once with less than AmpleMemlock.
	LeastMemlock, AmpleMemlock uint64
	// Limits says why the limits of this process would stop a server, if they would.
	Limits  func() error
	Timeout time.Duration
}

// serving is a run of CheckServing.
type serving struct {
	*run
	Server
	listeners []listener
	// running is the server of ours that has the ports, and status what it says, if
	// it can be asked.
	running process
	status  *admin.Status
	// device says that libibverbs may be called, and can drive a device.
	device bool
	// kerberos says that an export lists one of its flavors.
	kerberos bool
}

// CheckServing checks this host as a server. It ends early if ctx does.
func (h *Machine) CheckServing(ctx context.Context, server Server) *Report {
	r := &serving{run: h.newRun(), Server: server, listeners: h.tcpListeners()}
	r.check("server", func(s *step) { r.findServer(ctx, s) })
	r.checkRDMA()
	if r.running == "" {
		r.check("limits", r.checkLimits)
	}
	r.check("ports", r.checkPorts)
	r.checkRegistrations(ctx)
	if r.Delegates {
		r.check("delegations", r.checkLeases)
	}
	r.check("exports", func(s *step) { r.checkExports(ctx, s) })
	if r.kerberos {
		r.check("Kerberos", func(s *step) { r.checkKerberos(ctx, s) })
	}
	r.check("state directory", r.checkState)
	return &r.report
}

func (r *serving) findServer(ctx context.Context, s *step) {
	asking, cancel := context.WithTimeout(ctx, r.Timeout)
	defer cancel()
	status, err := admin.ReadStatus(asking, r.StateDir)
	if err == nil {
		r.adopt(&status)
		s.say("nfsrdmad %s runs as pid %d, with backend %s", status.Version, status.PID, status.Backend)
		for _, problem := range status.Problems {
			if slices.ContainsFunc(status.Exports, func(e admin.Export) bool { return e.Problem == problem }) {
				continue // checkExports has more to say
			}
			s.find(Problem, serverDegraded, "The server says: %s.", problem).fix("If nothing else here explains it, read the log", "journalctl -u nfsrdmad -p warning")
		}
		return
	}
	if owner, taken := r.holder(r.TCPPort); taken && owner != "" && r.isOurServer(owner) {
		r.running = owner
	}
	switch {
	case errors.Is(asking.Err(), context.DeadlineExceeded):
		s.say("does not answer")
		s.find(Problem, serverSilent, "The server with its state in %s has not answered for %v. It is stopped, or hangs.", r.StateDir, r.Timeout).
			fix("State T is a stopped process, which SIGCONT wakes, and D one that waits for a disk", "ps -L -o pid,stat,wchan:32,comm -C nfsrdmad")
	case r.running != "":
		s.say("%s runs; to ask it, give its --state-dir and be root or its user", r.describe(r.running))
	default:
		s.say("none runs; checking whether one could")
	}
}

func (r *serving) adopt(status *admin.Status) {
	r.status, r.running = status, process(strconv.Itoa(status.PID))
	r.OnlyNFS4, r.Delegates = len(status.NFSVersions) > 0 && !slices.Contains(status.NFSVersions, "3"), status.Delegates
	r.Keytab = cmp.Or(status.Keytab, r.Keytab)
	for _, l := range status.Listeners {
		switch l.Transport {
		case oncrpc.RDMA.String():
			r.RDMAPort = l.Address.Port()
		case oncrpc.TCP.String():
			r.TCPPort = l.Address.Port()
		}
	}
	// soft may be only what auto fell back to, so it excuses no lack of a device.
	if running := Backend(status.Backend); running != backendSoft {
		r.Backend = running
	}
}

// runsSoft reports whether a server is running with the soft backend.
func (r *serving) runsSoft() bool {
	if r.status != nil {
		return Backend(r.status.Backend) == backendSoft
	}
	owner, _ := r.holder(r.RDMAPort)
	return owner != "" && owner == r.running
}

func (r *serving) checkRDMA() {
	ports := r.rdmaPorts()
	if r.Backend == backendOff || r.Backend == backendSoft {
		r.check("RDMA device", func(s *step) {
			s.skip("backend %s needs none", r.Backend)
			r.checkSoftBeside(s, ports)
		})
		return
	}
	severity, modules := Problem, r.modules()
	if r.runsSoft() {
		severity = Warning
	}
	built := r.check("program", func(s *step) {
		r.checkBuild(s, severity, "it cannot use an RDMA device. Its soft backend is iWARP, which RoCE and InfiniBand clients cannot reach.")
	}) && r.verbsBuilt
	r.check("RDMA device", func(s *step) {
		r.checkDevices(s, severity, modules, ports)
		r.checkSoftBeside(s, ports)
	})
	r.checkIf(built && len(ports) > 0, "needs verbs and a device", "device access", func(s *step) {
		r.device = r.checkAccess(s, severity, modules, ports)
	})
	r.checkIf(built && len(ports) > 0, "needs verbs and a device", "locked memory", func(s *step) { r.checkMemlock(s, severity) })
}

func (r *serving) checkDevices(s *step, severity Status, modules *kernelModules, ports []rdmaPort) {
	if len(ports) == 0 {
		s.say("none")
		on := "INTERFACE"
		for _, i := range slices.Backward(r.interfaces()) {
			if !i.loopback && len(i.addrs) > 0 {
				on = i.name
			}
		}
		if f := explainNoDevice(s, severity, modules, verbs.RoCE, on); r.runsSoft() {
			f.Cause += " The server speaks iWARP in software, which RoCE and InfiniBand clients cannot reach."
			f.fix("If that is all you want, tell doctor", "nfsrdmad doctor --backend soft")
		} else {
			f.fix("Or serve iWARP clients only, which needs no device", "nfsrdmad serve --backend soft "+r.served())
		}
		return
	}
	working := slices.ContainsFunc(ports, func(p rdmaPort) bool { return p.usable() })
	var described []string
	for _, p := range ports {
		described = append(described, p.String())
		// Beside a port that works, one without an address is simply not in use.
		if addr, _ := p.address(); !working {
			p.explain(s, severity)
		} else if !p.usable() && addr.IsValid() {
			p.explain(s, Warning)
		}
	}
	s.say("%s", strings.Join(described, "; "))
}

func (r *serving) checkSoftBeside(s *step, ports []rdmaPort) {
	i := slices.IndexFunc(ports, func(p rdmaPort) bool { return p.usable() && p.fabric != verbs.IWARP })
	if i >= 0 && (r.runsSoft() || r.Backend == backendSoft) {
		s.find(Warning, softBesideDevice, "The soft backend speaks iWARP, so the %s clients that could reach this host through %s cannot mount over RDMA.", ports[i].fabric, ports[i].name()).
			fix("Serve on the device instead", "nfsrdmad serve --backend verbs "+r.served())
	}
}

// served returns the arguments of serve that say what to serve.
func (r *serving) served() string {
	switch {
	case r.ExportsFile != "":
		return "--exports " + Quote(r.ExportsFile)
	case r.Dir != "":
		return Quote(r.Dir)
	}
	return "DIR"
}

func (r *serving) checkMemlock(s *step, severity Status) {
	p, whose := thisProcess, "A server that is started from here"
	if r.running != "" {
		p, whose = r.running, "The server"
	}
	limit, limited := r.memlock(p)
	if !limited {
		s.say("no limit")
		return
	}
	s.say("%v", limit)
	if limit < size(r.LeastMemlock) {
		explainMemlock(s.find(severity, memlockLow, "%s may lock only %v of memory (RLIMIT_MEMLOCK), and needs %v to use a device at all.", whose, limit, size(r.LeastMemlock)))
	} else if limit < size(r.AmpleMemlock) {
		explainMemlock(s.find(Warning, memlockLow, "%s may lock only %v of memory (RLIMIT_MEMLOCK), so it serves fewer connections and transfers at once than with %v.", whose, limit, size(r.AmpleMemlock)))
	}
}

// checkLimits has no finding for a limit that is only lowered, as most hosts have one.
func (r *serving) checkLimits(s *step) {
	s.say("enough descriptors and memory")
	if err := r.Limits(); err != nil {
		s.say("too few descriptors, or too little memory")
		s.find(Problem, limitLow, "A server that is started from here would stop: %v.", err).
			fix("Start it with more", "systemd-run -p LimitNOFILE=65536 -p MemoryMax=infinity nfsrdmad serve "+r.served())
	}
}

// checkLeases has no finding for a server that acts only as itself, and so mostly serves its own files.
func (r *serving) checkLeases(s *step) {
	p := cmp.Or(r.running, thisProcess)
	if r.capable(p, unix.CAP_LEASE) {
		s.say("of any user's files")
		return
	}
	if s.say("only of the server's own files"); r.capable(p, unix.CAP_SETUID) {
		s.find(Warning, noLeases, "Without CAP_LEASE the server cannot delegate other users' files, so NFSv4 clients ask about each one whenever they open it.").
			fix("In a container, add the capability", "docker run --cap-add LEASE IMAGE").
			fix("Under systemd, see what takes it away", "systemctl cat nfsrdmad")
	}
}
