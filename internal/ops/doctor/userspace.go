package doctor

import (
	"errors"
	"io/fs"
	"path"
	"slices"
	"strings"

	"github.com/nfsrdma/nfsrdma/backend/verbs"
)

// What a process needs to use a device. The kernel's NFS client needs none of it.

func (h *Machine) checkBuild(s *step, severity Status, consequence string) {
	if h.verbsBuilt {
		s.say("has the verbs backend")
		return
	}
	s.say("built without the verbs backend")
	s.find(severity, noVerbs, "This nfsrdmad is built without verbs, so %s", consequence).
		fix("Install the .deb or .rpm, or build it so in its source directory",
			h.install("libibverbs-dev librdmacm-dev ibverbs-providers", "rdma-core-devel"), "CGO_ENABLED=1 go build -tags verbs ./cmd/nfsrdmad")
}

const managerNode = "/dev/infiniband/rdma_cm"

// checkAccess reports whether libibverbs can be called, and can drive a port.
func (h *Machine) checkAccess(s *step, severity Status, m *kernelModules, ports []rdmaPort) bool {
	var devices []string
	for _, p := range ports {
		devices = append(devices, p.device)
	}
	devices = slices.Compact(devices)
	ok := h.checkModules(s, severity, m) && h.checkNodes(s, severity, devices) && h.checkLibraries(s, severity, devices)
	if ok {
		s.say("the modules, device nodes and provider library are in place")
	}
	return ok
}

func (h *Machine) checkModules(s *step, severity Status, m *kernelModules) bool {
	wanted := slices.DeleteFunc([]string{"ib_uverbs", "rdma_ucm"}, m.loaded)
	if len(wanted) == 0 {
		return true
	}
	names := strings.Join(wanted, " ")
	if slices.ContainsFunc(wanted, m.missing) {
		s.say("not installed: %s", names)
		s.find(severity, moduleMissing, "Programs reach RDMA devices through %s, which Linux %s lacks here.", enumerate(wanted), m.release).
			fix("Install the kernel's modules", m.installCommand(), "modprobe -a "+names)
		return false
	}
	s.say("not loaded: %s", names)
	s.find(Warning, moduleNotLoaded, "Programs reach RDMA devices through %s, which the kernel has not loaded. It may do so on demand, but doctor loads nothing, and so cannot try the device.", enumerate(wanted)).
		fix("Load what is needed, now and at each boot", "modprobe -a "+names, `printf '%s\n' `+names+" >/etc/modules-load.d/nfsrdmad.conf")
	return false
}

func (h *Machine) checkNodes(s *step, severity Status, devices []string) bool {
	const class = "/sys/class/infiniband_verbs"
	nodes := []string{managerNode}
	for _, name := range h.list(class) {
		if slices.Contains(devices, h.read(path.Join(class, name, "ibdev"))) {
			nodes = append(nodes, "/dev/infiniband/"+name)
		}
	}
	var absent, denied []string
	for _, node := range nodes {
		if err := h.mayOpen(node); errors.Is(err, fs.ErrNotExist) {
			absent = append(absent, node)
		} else if err != nil {
			denied = append(denied, node)
		}
	}
	// A container is often given one device of many.
	if len(absent) < len(nodes)-1 && !slices.Contains(absent, managerNode) {
		absent = nil
	}
	if len(absent) > 0 {
		s.say("missing: %s", enumerate(absent))
		s.find(severity, deviceNodeAbsent, "The kernel has a device, but this process does not see %s.", enumerate(absent)).
			fix("Give a container the device nodes", "docker run --device /dev/infiniband --network host IMAGE").
			fix("Elsewhere, have them made", "udevadm trigger --action=add")
	}
	if len(denied) > 0 {
		s.say("permission denied: %s", enumerate(denied))
		s.find(severity, devicePermission, "User %d may not open %s.", h.uid, enumerate(denied)).
			fix("Open the nodes to all users, as the udev rules of rdma-core do at each boot", "chmod 666 "+strings.Join(denied, " "))
	}
	return len(absent)+len(denied) == 0
}

func (h *Machine) checkLibraries(s *step, severity Status, devices []string) bool {
	driven, _ := h.libraries() // one that fails drives none
	lacking := slices.DeleteFunc(slices.Clone(devices), func(name string) bool {
		return slices.ContainsFunc(driven, func(d verbs.Device) bool { return d.Name == name })
	})
	if len(lacking) < len(devices) {
		return true
	}
	s.say("no provider library for %s", enumerate(lacking))
	s.find(severity, providerMissing, "The kernel has %s, but libibverbs has no library that can drive it.", enumerate(lacking)).
		fix("Install the providers", h.install("ibverbs-providers", "libibverbs"))
	return false
}

func explainMemlock(f *Finding) {
	f.fix("For a shell", "ulimit -l unlimited").
		fix("For a systemd unit, set LimitMEMLOCK=infinity under [Service]", "systemctl edit nfsrdmad")
}
