package doctor

import (
	"context"
	"fmt"
	"net/netip"
	"os"
	"slices"
	"sync/atomic"
	"syscall"
	"testing"

	"github.com/nfsrdma/nfsrdma/backend"
	"github.com/nfsrdma/nfsrdma/internal/client"
	"github.com/nfsrdma/nfsrdma/internal/nfs/nfsproto"
	"github.com/nfsrdma/nfsrdma/internal/testing/servertest"
	"github.com/nfsrdma/nfsrdma/oncrpc"
)

// A way leads from a fake to a real server on loopback.
type way struct {
	*fake
	Target
	server *servertest.Server
}

func newWay(t *testing.T) *way {
	s := servertest.New(t, oncrpc.RDMA)
	servertest.Must(t, os.Mkdir(s.Path("runs"), 0o755))
	servertest.Must(t, os.WriteFile(s.Path("runs/large"), slices.Repeat([]byte("data"), 1<<19), 0o644))
	u := s.URL("")
	w := &way{newFake(t), Target{Host: u.Host, RDMAPort: u.Port, TCPPort: u.MountPort, Timeout: patience}, s}
	w.PortmapPort, w.rocePort = startPortmapper(t, registrations{u.MountPort, u.MountPort, startLockManager(t, lockGranted)}), closedPort(t)
	return w
}

func (w *way) check() *Report { return w.CheckReaching(w.t.Context(), w.Target) }

func (w *way) emptyDir() string {
	servertest.Must(w.t, os.Mkdir(w.server.Path("empty"), 0o755))
	return w.server.Path("empty")
}

func (w *way) listsLockManager(port uint16) {
	w.PortmapPort = startPortmapper(w.t, registrations{w.TCPPort, w.TCPPort, port})
}

// dialFails leaves the device no connection, and the server no iWARP.
func (w *way) dialFails(err error) { w.provider, w.RDMAPort = failing{err: err}, closedPort(w.t) }

func TestReaching(t *testing.T) {
	const stock = "kernel/net/rpcrdma.ko: kernel/core/rdma_cm.ko\n"
	refuses := func(status nfsproto.Status, groups ...string) func(*way) {
		return func(w *way) { w.MountPort = startMount(w.t, status, nfsproto.Export{Path: "/data", Groups: groups}) }
	}
	refused := fmt.Errorf("%w: %w", backend.ErrRejected, syscall.ECONNREFUSED)
	for _, c := range []struct {
		name           string
		fault          func(*way)
		findings, says string
	}{
		{"healthy", func(*way) {}, "", "1 MiB, read from"},
		{"empty export", func(w *way) { w.Path = w.emptyDir() }, "", "doctor makes none"},
		{"empty export, smaller MTU", func(w *way) { w.Path, w.TCPPort = w.emptyDir(), portWithMTU(w.t, 1500) }, "mtu", "ip link set eth0 mtu 1500"},
		{"empty export, MTU enough", func(w *way) { w.Path, w.TCPPort = w.emptyDir(), portWithMTU(w.t, 4200) }, "", "doctor makes none"},
		{"own client", func(w *way) { w.remove("s"); w.Backend = "soft" }, "", "iWARP to port"},

		{"no rpcrdma", func(w *way) { w.write(moduleDep, "kernel/other.ko:") }, "rpcrdma-missing", "linux-image-6.1.0"},
		{"built in", func(w *way) { w.write(moduleDep, "", "lib/modules/6.1.0/modules.builtin", "kernel/net/rpcrdma.ko") }, "", "loaded"},
		{"modules out of sight", func(w *way) { w.remove("lib") }, "module-not-loaded?", "modprobe rpcrdma"},
		{"vendor's stack loaded", func(w *way) { w.write("sys/module/ib_core/taint", "OE") }, "rpcrdma-mismatch", "mlnx-nfsrdma-dkms"},
		{"vendor's stack installed", func(w *way) {
			w.remove("sys/module/ib_core")
			w.write(moduleDep, stock+"updates/dkms/ib_core.ko:")
		}, "rpcrdma-mismatch", "cannot load"},
		{"vendor's placeholder", func(w *way) {
			w.write("sys/module/rpcrdma/taint", "OE", moduleDep, "extra/rpcrdma.ko: extra/compat.ko")
		}, "rpcrdma-mismatch", "placeholder"},
		{"vendor's rpcrdma", func(w *way) {
			w.write("sys/module/ib_core/taint", "OE", moduleDep, "extra/rpcrdma.ko: extra/rdma_cm.ko")
		}, "", "the first mount loads it"},
		{"blacklisted", func(w *way) { w.write("etc/modprobe.d/a.conf", "install rpcrdma /bin/true") }, "rpcrdma-blocked", "/etc/modprobe.d/a.conf"},
		{"no mount.nfs", func(w *way) { w.remove("sbin") }, "mount-helper-missing", "nfs-common"},

		{"bad name", func(w *way) { w.Host = "no..name" }, "host-unknown", "getent hosts no..name"}, // no name server is asked for that
		{"no port mapper", func(w *way) { w.PortmapPort = closedPort(w.t) }, "no-portmapper?", "NFSv3 mounts need"},
		{"no lock manager", func(w *way) { w.PortmapPort = startPortmapper(w.t, registrations{mount: w.TCPPort}) }, "no-lock-manager?", "has nolock"},
		{"lock manager gone", func(w *way) { w.listsLockManager(closedPort(w.t)) }, "no-lock-manager?", "connection refused"},
		{"lock manager of no server", func(w *way) { w.listsLockManager(startLockManager(w.t, lockNoLocks)) }, "no-lock-manager?", "grants no locks"},
		{"lock manager of another server", func(w *way) { w.listsLockManager(startLockManager(w.t, lockStale)) }, "no-lock-manager?", "has nolock"},
		{"no MOUNT", func(w *way) { w.serveVersions("3", ""); w.MountPort = closedPort(w.t) }, "no-mount-service", "connection refused"},
		{"no port mapper for NFSv3", func(w *way) { w.serveVersions("3", "$R 127.0.0.1(insecure)"); w.PortmapPort = closedPort(w.t) }, "no-portmapper?", ",nolock 127.0.0.1:/"},
		{"no exports", func(w *way) { w.MountPort = startMount(w.t, nfsproto.ErrAccess) }, "no-exports", "exports nothing"},
		{"wrong path", func(w *way) { w.Path = "/elsewhere" }, "not-exported", "It exports /"},
		{"missing directory", func(w *way) { w.Path = w.server.Path("absent") }, "export-missing", "no directory"},
		{"not admitted", refuses(nfsproto.ErrAccess, "192.0.2.0/24"), "mount-refused", "--allow 127.0.0.1"},
		{"user not admitted", func(w *way) { w.becomeUser(); refuses(nfsproto.ErrAccess, "192.0.2.7")(w) }, "mount-refused", "exported to 192.0.2.7"},
		{"user and secure", func(w *way) { w.becomeUser(); refuses(nfsproto.ErrAccess, "127.0.0.0/8")(w) }, "mount-needs-root?", "32 KiB, as the padding"},
		{"MOUNT fails", refuses(nfsproto.ErrIO), "call-failed", "failed to mount"},
		{"another server's MOUNT", refuses(nfsproto.OK), "two-servers", "mountport=PORT"},

		{"no device", func(w *way) { w.remove(card) }, "no-device", "type siw netdev eth0"},
		{"no device for RoCE", func(w *way) { w.remove(card); w.RDMAPort = closedPort(w.t) }, "no-device", "type rxe netdev eth0"},
		{"device elsewhere", func(w *way) { w.write(card+"ports/1/gid_attrs/ndevs/0", "eth1") }, "route-no-device", "leaves by eth0"},
		{"port down", func(w *way) { w.write(card+"ports/1/state", "1: DOWN") }, "port-down", "card0 is down"},
		{"static build", func(w *way) { w.verbsBuilt, w.RDMAPort = false, closedPort(w.t) }, "no-verbs?", "doctor cannot use card0"},
		{"static build on iWARP", func(w *way) { w.verbsBuilt = false; w.write(card+"node_type", "4: RNIC") }, "", "in software"},
		{"no verbs module", func(w *way) { w.remove("sys/module/ib_uverbs"); w.RDMAPort = closedPort(w.t) }, "module-not-loaded?", "ib_uverbs"},
		{"RoCE to soft", func(w *way) { w.provider = failing{err: context.DeadlineExceeded} }, "fabric-mismatch", "This host speaks RoCE"},
		{"InfiniBand to soft", func(w *way) {
			w.provider = failing{err: refused}
			w.write(card+"ports/1/link_layer", "InfiniBand")
		}, "fabric-mismatch", "This host speaks InfiniBand"},
		{"iWARP to RoCE", func(w *way) {
			w.Backend, w.RDMAPort, w.rocePort = "soft", closedPort(w.t), openDatagramPort(w.t)
		}, "fabric-mismatch", "takes RoCE packets"},
		{"iWARP to nothing", func(w *way) { w.Backend, w.RDMAPort = "soft", closedPort(w.t) }, "rdma-not-listening", "portlist"},
		{"no listener", func(w *way) { w.dialFails(refused) }, "rdma-not-listening", "listens for RoCE"},
		{"rejected", func(w *way) { w.dialFails(backend.ErrRejected) }, "rdma-rejected", "turns this host away"},
		{"server without RoCE", func(w *way) { w.dialFails(context.DeadlineExceeded) }, "server-no-device", "is closed"},
		{"RoCE filtered", func(w *way) { w.dialFails(context.DeadlineExceeded); w.rocePort = openDatagramPort(w.t) }, "rdma-silent", "/udp"},
		{"no locked memory", func(w *way) { w.dialFails(backend.ErrNoMemory) }, "memlock-low?", "ulimit -l"},

		{"TCP mount", func(w *way) {
			w.add("proc/self/mounts", `nas:/a /mnt/a\040b nfs rw,vers=3,proto=tcp,addr=127.0.0.1 0 0`)
			w.add("proc/self/mounts", `nas:/b /mnt/fast nfs rw,proto=rdma,addr=127.0.0.1,mountproto=tcp 0 0`)
			w.add("proc/self/mounts", `other:/c /mnt/c nfs rw,proto=tcp,addr=192.0.2.9 0 0`)
		}, "tcp-mount?", "umount '/mnt/a b'"},
		{"control characters in names", func(w *way) {
			w.MountPort = startMount(w.t, nfsproto.ErrAccess, nfsproto.Export{Path: "/a\x1b]0;\n$(reboot)'\xff", Groups: []string{"\x9b2J\u202e"}})
		}, "mount-refused", `$'/a\033\1350\073\012\044\050reboot\051\047\377'`},
	} {
		t.Run(c.name, func(t *testing.T) {
			t.Parallel()
			w := newWay(t)
			c.fault(w)
			expect(t, w.check(), c.findings, c.says)
		})
	}
}

func TestReachingChangesNothing(t *testing.T) {
	w := newWay(t)
	var received atomic.Int64
	w.server.Hook(nfsproto.ProcNull, func(call *oncrpc.Call, _ *oncrpc.Reply, _ oncrpc.Handler) error {
		received.Store(max(received.Load(), int64(len(call.Args))))
		return nil
	})
	harmless := []oncrpc.ProcedureNumber{nfsproto.ProcNull, nfsproto.ProcFsinfo, nfsproto.ProcReaddirplus, nfsproto.ProcAccess, nfsproto.ProcRead}
	for proc := range nfsproto.ProcCommit + 1 {
		if !slices.Contains(harmless, proc) {
			w.server.After(proc, 1, func() { t.Errorf("procedure %d was called", proc) })
		}
	}
	m, err := client.DialMount(t.Context(), netip.AddrPortFrom(netip.MustParseAddr(w.Host), w.TCPPort), client.Config{})
	servertest.Must(t, err)
	defer m.Close()
	for mounts := range 2 {
		expect(t, w.check(), "")
		if list, err := m.Dump(t.Context()); err != nil || len(list) != mounts {
			t.Errorf("the server had %d mounts, and now lists %v, %v", mounts, list, err)
		}
		_, err := m.Mount(t.Context(), w.server.Dir)
		servertest.Must(t, err)
	}
	if received.Load() != 1<<20 {
		t.Errorf("the largest call had %d bytes", received.Load())
	}
}
