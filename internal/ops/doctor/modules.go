package doctor

import (
	"path"
	"slices"
	"strings"
)

// kernelModules is what the running kernel has loaded, and what it could load.
type kernelModules struct {
	host    *Machine
	release string
	// installed is empty if the modules are out of sight, as in a container.
	installed map[string]moduleFile
}

type moduleFile struct {
	path    string // beneath the release's directory
	builtIn bool
	needs   []string
}

// foreign reports whether the module came with something other than the kernel.
func (f moduleFile) foreign() bool { return f.path != "" && !strings.HasPrefix(f.path, "kernel/") }

func moduleName(file string) string {
	name, _, _ := strings.Cut(path.Base(file), ".ko")
	return strings.ReplaceAll(name, "-", "_")
}

func (h *Machine) modules() *kernelModules {
	m := &kernelModules{host: h, release: h.read("/proc/sys/kernel/osrelease"), installed: map[string]moduleFile{}}
	dir := path.Join(h.ModuleDir, m.release)
	for _, row := range h.table(dir+"/modules.dep", 1) {
		f := moduleFile{path: strings.TrimSuffix(row[0], ":")}
		for _, need := range row[1:] {
			f.needs = append(f.needs, moduleName(need))
		}
		m.installed[moduleName(f.path)] = f
	}
	for _, row := range h.table(dir+"/modules.builtin", 1) {
		m.installed[moduleName(row[0])] = moduleFile{path: row[0], builtIn: true}
	}
	return m
}

func (m *kernelModules) loaded(name string) bool {
	return m.host.exists("/sys/module/"+name) || m.installed[name].builtIn
}

// missing is true only if the module is known not to be installed.
func (m *kernelModules) missing(name string) bool {
	return len(m.installed) > 0 && m.installed[name].path == "" && !m.loaded(name)
}

// vendorStack reports whether the kernel's RDMA core has been replaced.
func (m *kernelModules) vendorStack() bool {
	if m.host.exists("/sys/module/ib_core/taint") {
		return strings.Contains(m.host.read("/sys/module/ib_core/taint"), "O")
	}
	return m.installed["ib_core"].foreign()
}

// blocked returns the file that keeps modprobe from loading a module on demand.
func (m *kernelModules) blocked(name string) string {
	for _, dir := range []string{"/etc/modprobe.d", "/run/modprobe.d", "/usr/lib/modprobe.d"} {
		for _, file := range m.host.list(dir) {
			blocks := func(row []string) bool {
				stub := row[0] == "install" && len(row) == 3 && slices.Contains([]string{"true", "false"}, path.Base(row[2]))
				return row[1] == name && (row[0] == "blacklist" || stub)
			}
			if file = path.Join(dir, file); path.Ext(file) == ".conf" && slices.ContainsFunc(m.host.table(file, 2), blocks) {
				return file
			}
		}
	}
	return ""
}

// installCommand installs the modules that a distribution packs apart from its kernel.
func (m *kernelModules) installCommand() string {
	debian := "--reinstall " + Quote("linux-image-"+m.release)
	if slices.ContainsFunc(m.host.table("/etc/os-release", 1), func(row []string) bool { return row[0] == "ID=ubuntu" }) {
		debian = Quote("linux-modules-extra-" + m.release)
	}
	return m.host.install(debian, Quote("kernel-modules-"+m.release))
}

// checkRPCRDMA looks at the module by which the kernel mounts over RDMA.
func (m *kernelModules) checkRPCRDMA(s *step) {
	const name = "rpcrdma"
	file, loaded := m.installed[name], m.loaded(name)
	// A vendor's stack may bring a placeholder, which loads and does nothing.
	placeholder := file.foreign() && !slices.Contains(file.needs, "rdma_cm") && !m.installed["rdma_cm"].builtIn
	mismatch := func(cause string) {
		s.say("does not match the vendor's RDMA drivers")
		s.find(Problem, rpcrdmaMismatch, "A vendor's drivers have replaced the kernel's RDMA stack, and %s", cause).
			fix("Install the vendor's build of rpcrdma; for NVIDIA's drivers", m.host.install("mlnx-nfsrdma-dkms", "kmod-mlnx-nfsrdma"), "modprobe -r rpcrdma; modprobe rpcrdma")
	}
	switch blocker := m.blocked(name); {
	case placeholder:
		mismatch("their " + file.path + " is only a placeholder, which does not use RDMA.")
	case loaded:
		s.say("loaded")
	case len(m.installed) == 0:
		s.say("not loaded")
		s.find(Warning, moduleNotLoaded, "rpcrdma is not loaded, and %s does not say whether it is installed. A mount over RDMA needs it.", path.Join(m.host.ModuleDir, m.release)).
			fix("Load it; from a container, do so on the host", "modprobe rpcrdma")
	case m.vendorStack() && !file.foreign():
		mismatch("no rpcrdma that was built for them is installed. The kernel's own cannot load beside them.")
	case m.missing(name):
		s.say("not installed")
		s.find(Problem, rpcrdmaMissing, "Linux %s has no module rpcrdma, so it cannot mount over RDMA.", m.release).
			fix("Install it, or boot a kernel that has CONFIG_SUNRPC_XPRT_RDMA", m.installCommand())
	case blocker != "":
		s.say("blocked by %s", blocker)
		s.find(Problem, rpcrdmaBlocked, "%s keeps a mount from loading rpcrdma.", blocker).
			fix("Take that line out", `sed -i -E '/^\s*(blacklist|install)\s+rpcrdma\b/d' `+Quote(blocker))
	default:
		s.say("installed; the first mount loads it")
	}
}
