package doctor

import (
	"errors"
	"fmt"
	"io/fs"
	"net"
	"net/netip"
	"os"
	"path/filepath"
	"syscall"
	"testing"
	"time"

	"github.com/nfsrdma/nfsrdma/backend"
	"github.com/nfsrdma/nfsrdma/internal/ops/admin"
	"github.com/nfsrdma/nfsrdma/internal/storage/localfs"
	"github.com/nfsrdma/nfsrdma/internal/storage/state"
	"github.com/nfsrdma/nfsrdma/internal/testing/servertest"
)

// A site is a fake that is to be a server.
type site struct {
	*fake
	Server
}

// noPort is in no table of the fake, and so is never connected to.
const noPort = 1

func newSite(t *testing.T) *site {
	s := &site{newFake(t), Server{
		StateDir: filepath.Join(t.TempDir(), "state"), Dir: t.TempDir(), RDMAPort: 20049, TCPPort: 2049, PortmapPort: noPort,
		LeastMemlock: 4 << 20, AmpleMemlock: 1 << 30, Limits: func() error { return nil }, Timeout: patience,
	}}
	s.provider = devicePorts{}
	return s
}

// devicePorts is a device on which listening fails, as the kernel's does if busy.
type devicePorts struct {
	backend.Provider
	busy bool
}

func (d devicePorts) Listen(netip.AddrPort) (backend.Listener, error) {
	if d.busy {
		return nil, syscall.EADDRNOTAVAIL
	}
	return nil, errors.ErrUnsupported
}

// listen enters a socket in /proc. Without a pid it is the kernel's.
func (s *site) listen(port uint16, pid, name string) {
	s.add("proc/net/tcp", fmt.Sprintf("0: 00000000:%04X 00000000:0000 0A 0:0 0:0 0 0 0 %[1]d", port))
	if pid != "" {
		s.write("proc/"+pid+"/comm", name, "proc/"+pid+"/cmdline", "/usr/bin/"+name+"\x00serve\x00", "proc/"+pid+"/status", "Uid:\t0\t0\t0\t0")
		s.link(fmt.Sprintf("proc/%s/fd/%d", pid, port), fmt.Sprintf("socket:[%d]", port))
	}
}

func (s *site) portmapper(reg registrations) {
	s.PortmapPort = startPortmapper(s.t, reg)
	s.listen(s.PortmapPort, "11", "rpcbind")
}

func (s *site) makeState() {
	dir, err := state.Open(s.StateDir)
	servertest.Must(s.t, err)
	dir.Close()
}

func (s *site) spoil(name, text string) {
	s.makeState()
	servertest.Must(s.t, os.WriteFile(filepath.Join(s.StateDir, name), []byte(text), 0o600))
}

// start makes it look as if a server ran, on ports other than doctor is told.
func (s *site) start(backend string, problems ...string) {
	s.makeState()
	status := admin.Status{PID: 7, Backend: backend, Problems: problems, Exports: []admin.Export{{Path: s.Dir}}, Listeners: []admin.Listener{
		{Transport: "tcp", Address: netip.MustParseAddrPort("0.0.0.0:3049")},
	}}
	control, err := admin.Listen(s.StateDir, admin.Actions{Status: func() admin.Status { return status }})
	servertest.Must(s.t, err)
	s.t.Cleanup(func() { control.Close() })
	s.Dir = ""
	s.listen(3049, "7", "nfsrdmad")
	s.portmapper(registrations{3049, 3049, 3049})
}

func (s *site) kernelServer() {
	s.write("proc/net/rpc/nfsd", "th 8 0", "proc/fs/nfsd/portlist", "rdma 20049\ntcp 2049")
	s.listen(2049, "", "")
}

func (s *site) exportsFile(text string) {
	s.ExportsFile, s.Dir = filepath.Join(s.Dir, "exports"), ""
	servertest.Must(s.t, os.WriteFile(s.ExportsFile, []byte(text), 0o644))
}

func TestServing(t *testing.T) {
	infiniBand := func(s *site) { s.remove(card + "ports/1/gid"); s.write(card+"ports/1/link_layer", "InfiniBand") }
	for _, c := range []struct {
		name           string
		fault          func(*site)
		findings, says string
	}{
		{"healthy", func(*site) {}, "", "card0 (RoCE) at 127.0.0.1 on eth0, MTU 9000"},
		{"static build", func(s *site) { s.verbsBuilt = false }, "no-verbs", "-tags verbs"},
		{"no device", func(s *site) { s.remove(card) }, "no-device", "rdma link add rxe0 type rxe netdev eth0"},
		{"card without its driver", func(s *site) { s.remove(card); s.write("sys/module/mlx5_core/taint", "") }, "no-device", "modprobe mlx5_ib"},
		{"no device wanted", func(s *site) { s.remove(card); s.verbsBuilt, s.Backend = false, "off" }, "", "backend off needs none"},
		{"soft beside a card", func(s *site) { s.Backend = "soft" }, "soft-beside-device?", "--backend verbs"},
		{"interface off", func(s *site) { s.write(card+"ports/1/state", "1: DOWN"); s.eth0.up = false }, "port-down", "ip link set eth0 up"},
		{"no cable", func(s *site) { s.write(card+"ports/1/state", "1: DOWN") }, "port-down", "rdma link show card0/1"},
		{"no address", func(s *site) { s.eth0.addrs = nil }, "port-no-address", "dev eth0"},
		{"unused second port", func(s *site) { s.write(card+"ports/2/state", "1: DOWN") }, "", "card0 port 2 (InfiniBand) is down"},
		{"no subnet manager", func(s *site) { infiniBand(s); s.write(card+"ports/1/state", "2: INIT") }, "no-subnet-manager", "opensm"},
		{"no IPoIB", infiniBand, "port-no-address", "modprobe ib_ipoib"},
		{"bonded IPoIB", func(s *site) {
			infiniBand(s)
			s.write(card+"device/net/ib0/dev_port", "0", "sys/class/net/ib0/upper_eth0", "")
		}, "", "(InfiniBand) at 127.0.0.1"},
		{"module not loaded", func(s *site) { s.remove("sys/module/rdma_ucm") }, "module-not-loaded?", "modprobe -a rdma_ucm"},
		{"module not installed", func(s *site) {
			s.remove("sys/module/ib_uverbs")
			s.write(moduleDep, "kernel/other.ko:", "etc/os-release", "ID=ubuntu")
		}, "module-missing", "apt-get install linux-modules-extra-6.1.0"},
		{"no provider", func(s *site) { s.driven = nil; s.write("etc/redhat-release", "") }, "provider-missing", "dnf install libibverbs"},
		{"container", func(s *site) { s.denied[managerNode] = fs.ErrNotExist }, "device-node-missing", "--device /dev/infiniband"},
		{"closed node", func(s *site) { s.denied["/dev/infiniband/uverbs0"] = fs.ErrPermission }, "device-permission", "chmod 666 /dev/infiniband/uverbs0"},
		{"user", (*site).becomeUser, "memlock-low? portmap-absent?", "only 8 MiB"},
		{"tiny memlock", func(s *site) {
			s.becomeUser()
			s.write("proc/self/limits", limits("65536"))
			s.PortmapPort = 0
		}, "memlock-low", "ulimit -l unlimited"},
		{"few descriptors", func(s *site) { s.Limits = func() error { return errors.New("too few") } }, "limit-low", "too few"},

		{"kernel's server", func(s *site) {
			s.kernelServer()
			s.portmapper(registrations{nfs: 2049})
		}, "kernel-server", "TCP port 2049 and RDMA port 20049"},
		{"kernel's server without portlist", func(s *site) { s.kernelServer(); s.remove("proc/fs") }, "kernel-server", "disable --now nfs-server"},
		{"kernel's server elsewhere", func(s *site) {
			s.kernelServer()
			s.portmapper(registrations{nfs: 2049})
			s.TCPPort, s.RDMAPort = 2050, 20050
		}, "portmap-clash", "the kernel's NFS server"},
		{"kernel's server stopped", func(s *site) { s.write("proc/net/rpc/nfsd", "th 0 0") }, "", "free: TCP 2049 and RDMA 20049"},
		{"another server", func(s *site) { s.listen(2049, "9", "ganesha\x1b[2J") }, "port-in-use", `ganesha\x1b[2J (pid 9)`},
		{"RDMA port taken", func(s *site) { s.provider = devicePorts{busy: true} }, "port-in-use", "rdma resource show cm_id"},
		{"entries of a dead server", func(s *site) { s.portmapper(registrations{5, 5, 5}) }, "", "will register"},
		{"mountd left over", func(s *site) { s.portmapper(registrations{mount: 5}); s.listen(5, "9", "rpc.mountd") }, "portmap-clash", "rpc.mountd (pid 9)"},
		{"no port mapper on its port", func(s *site) { s.PortmapPort = closedPort(s.t); s.listen(s.PortmapPort, "9", "web") }, "portmap-clash", "web (pid 9)"},
		{"lockd", func(s *site) { s.portmapper(registrations{locks: 5}); s.listen(5, "", "") }, "", "will take its entry"},
		{"lockd and no root", func(s *site) {
			s.becomeUser()
			s.portmapper(registrations{locks: 5})
			s.listen(5, "", "")
			s.add("proc/self/mounts", `nas:/a /my\040home nfs rw,vers=3,proto=tcp 0 0`)
		}, "memlock-low? lockd-clash", "umount '/my home'"},
		{"lockd beside a running server", func(s *site) {
			s.start("verbs")
			s.portmapper(registrations{3049, 3049, 5})
			s.listen(5, "", "")
		}, "lockd-clash", "as root"},
		{"statd", func(s *site) { s.portmapper(registrations{}); s.listen(statdPort, "9", "rpc.statd") }, "", "is in the way"},
		{"statd beside a running server", func(s *site) { s.start("verbs"); s.listen(statdPort, "9", "rpc.statd") }, "statd-clash?", "rpc-statd"},

		{"running", func(s *site) { s.start("verbs"); s.provider = devicePorts{busy: true} }, "", "the server has TCP 3049"},
		{"running with other state", func(s *site) { s.listen(2049, "7", "nfsrdmad"); s.PortmapPort = 0 }, "", "nfsrdmad (pid 7) runs"},
		{"running as another user", func(s *site) {
			s.listen(2049, "7", "nfsrdmad")
			s.remove("proc/7/fd")
			s.PortmapPort = 0
		}, "", "nfsrdmad (pid 7) runs"},
		{"running with little memory", func(s *site) { s.start("verbs"); s.write("proc/7/limits", limits("8388608")) }, "memlock-low?", "The server may lock"},
		{"running unannounced", func(s *site) { s.start("verbs"); s.portmapper(registrations{}) }, "portmap-absent?", "does not list the server"},
		{"old entries for MOUNT", func(s *site) { s.start("verbs"); s.portmapper(registrations{}) }, "portmap-absent?", "rpcinfo -d 100005 1"},
		{"running without locks", func(s *site) { s.start("verbs"); s.portmapper(registrations{mount: 3049}) }, "no-lock-manager?", "lists no lock manager"},
		{"fallen back to soft", func(s *site) { s.start("soft"); s.remove(card) }, "no-device?", "cannot reach"},
		{"waiting for a device", func(s *site) { s.start("verbs", "not listening"); s.remove(card) }, "server-degraded no-device", "not listening"},
		{"stopped by a signal", func(s *site) {
			s.StateDir = shortDir(s.t)
			l, err := net.Listen("unix", filepath.Join(s.StateDir, "control.sock"))
			servertest.Must(s.t, err)
			s.t.Cleanup(func() { l.Close() })
			s.Dir, s.Timeout = "", 10*time.Millisecond
		}, "server-silent", "SIGCONT"},

		{"no directory", func(s *site) { s.Dir += "/absent" }, "export-missing", "mkdir -p"},
		{"kernel's files", func(s *site) { s.Dir = "/proc" }, "export-unusable", "findmnt -T /proc"},
		{"overlay", func(s *site) { s.handles = localfs.WeakOverlayHandles }, "weak-handles?", "nfs_export=on"},
		{"weak filesystem", func(s *site) { s.handles = localfs.WeakHandles }, "weak-handles?", "name_to_handle_at"},
		{"long handles", func(s *site) {
			s.exportsFile(s.Dir + " 192.0.2.1(rw,crossmnt)\n")
			s.children = []localfs.LongHandles{{Dir: s.Dir + "/child", Remedy: "export it"}}
		}, "long-handles?", "export it"},
		{"bad exports", func(s *site) { s.exportsFile(s.Dir + " *(rw,bogus)\n") }, "exports-file", "bogus"},
		{"no exports file", func(s *site) { s.ExportsFile = s.Dir + "/absent" }, "exports-file", "cannot be read"},
		{"damaged state", func(s *site) { s.spoil("key", "x") }, "state-damaged", ".damaged"},
		{"newer state", func(s *site) { s.spoil("format", "nfsrdmad state 99\n") }, "state-newer", "format 99"},
		{"open key", func(s *site) {
			s.makeState()
			servertest.Must(s.t, os.Chmod(s.StateDir+"/key", 0o644))
		}, "state-unusable", "chmod 600"},
		{"state in memory", func(s *site) { s.add("proc/self/mounts", "none "+s.StateDir+" tmpfs rw 0 0") }, "state-volatile?", "tmpfs"},
	} {
		t.Run(c.name, func(t *testing.T) {
			s := newSite(t)
			c.fault(s)
			_, before := os.Stat(s.StateDir)
			expect(t, s.CheckServing(t.Context(), s.Server), c.findings, c.says)
			if _, after := os.Stat(s.StateDir); before != nil && after == nil {
				t.Error("the state directory was made")
			}
		})
	}
}

// shortDir returns a name for a new directory that fits the address of a socket.
func shortDir(t *testing.T) string {
	dir, err := os.Open(t.TempDir())
	servertest.Must(t, err)
	t.Cleanup(func() { dir.Close() })
	return fmt.Sprintf("/proc/self/fd/%d", dir.Fd())
}

// Inspect reads what Open does, in code of its own.
func TestStateIsJudgedAsTheServerDoes(t *testing.T) {
	for _, spoilt := range [][2]string{{"other", ""}, {"key", "x"}, {"key", fmt.Sprintf("%064d\n", 1)}, {"format", "x"}, {"format", "nfsrdmad state 2\n"}} {
		s := newSite(t)
		s.spoil(spoilt[0], spoilt[1])
		_, inspected := state.Inspect(s.StateDir)
		dir, opened := state.Open(s.StateDir)
		if opened == nil {
			dir.Close()
		}
		if fmt.Sprint(inspected) != fmt.Sprint(errors.Unwrap(opened)) {
			t.Errorf("with %q, Inspect gives %v and Open %v", spoilt, inspected, opened)
		}
	}
}
