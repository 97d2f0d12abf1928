package doctor

import (
	"context"
	"fmt"
	"net/netip"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/nfsrdma/nfsrdma/internal/daemon"
	"github.com/nfsrdma/nfsrdma/internal/testing/servertest"
)

// serveVersions leads the way to a server of some versions, which no port mapper lists.
// In exports, $R is a directory that holds home.
func (w *way) serveVersions(versions, exports string) (server *daemon.Server, root string) {
	t := w.t
	root, err := filepath.EvalSymlinks(t.TempDir())
	servertest.Must(t, err)
	cfg := daemon.Defaults()
	cfg.ExportsFile, cfg.StateDir = filepath.Join(t.TempDir(), "exports"), t.TempDir()
	servertest.Must(t, os.Mkdir(root+"/home", 0o755))
	servertest.Must(t, os.WriteFile(cfg.ExportsFile, []byte(strings.ReplaceAll(exports, "$R", root)), 0o644))
	cfg.Listen, cfg.RDMAPort, cfg.TCPPort = []netip.Addr{netip.MustParseAddr(w.Host)}, 0, 0
	cfg.Backend, cfg.Portmap = daemon.BackendSoft, daemon.PortmapOff
	cfg.Versions, err = daemon.ParseVersions(versions)
	servertest.Must(t, err)
	server, err = daemon.Start(context.Background(), cfg)
	servertest.Must(t, err)
	t.Cleanup(func() { servertest.Must(t, server.Shutdown()) })
	w.RDMAPort, w.TCPPort, w.PortmapPort = server.Reach().RDMA.Port(), server.Reach().TCP.Port(), 0
	return server, root
}

func TestNFS4(t *testing.T) {
	const plain, rooted = "$R 127.0.0.1(insecure,no_root_squash)", "$R 127.0.0.1(insecure,no_root_squash,fsid=0)"
	closeMount := func(w *way) { w.PortmapPort, w.MountPort = closedPort(w.t), closedPort(w.t) }
	for _, c := range []struct {
		name, versions, exports, path string
		fault                         func(*way)
		findings, says, mount         string
	}{
		{"all versions", "3,4", plain, "$R/home", nil, "", "4.2 reaches $R/home over rdma", "vers=4.2,proto=rdma,port=$P 127.0.0.1:$R/home"},
		{"4.1", "3,4.1", plain, "", nil, "", "up to 4.1", "vers=4.1,proto=rdma,port=$P 127.0.0.1:$R "},
		{"only 3", "3", plain, "", nil, "", "falls back to NFSv3", "vers=3,"},
		{"only 4", "4", plain, "", closeMount, "", "no NFSv3", "vers=4.2,proto=rdma,port=$P 127.0.0.1:/ "},
		{"only 4, wrong path", "4", plain, "/elsewhere", nil, "not-exported", "exports check", ""},
		{"only 4, not admitted", "4", "$R 192.0.2.7", "$R", nil, "mount-refused", "comes from 127.0.0.1", ""},
		{"MOUNT is closed", "3,4", plain, "$R", closeMount, "no-portmapper? no-mount-service?", "NFSv4 needs", "vers=4.2,"},
		{"only the TCP port is open", "4", plain, "$R", func(w *way) { w.Backend, w.RDMAPort = backendSoft, closedPort(w.t) }, "rdma-not-listening", "vers=4.2,proto=tcp,port=", ""},
		{"NFSv4 path", "3,4", rooted, "/home", nil, "", "4.2 reaches /home", "127.0.0.1:/home "},
		{"NFSv3 path", "3,4", rooted, "$R/home", nil, "nfs3-fallback?", "fsid=0", "vers=3,"},
	} {
		t.Run(c.name, func(t *testing.T) {
			t.Parallel()
			w := newWay(t)
			server, root := w.serveVersions(c.versions, c.exports)
			expand := strings.NewReplacer("$R", root, "$P", fmt.Sprint(w.RDMAPort)).Replace
			if w.Path = expand(c.path); c.fault != nil {
				c.fault(w)
			}
			report := w.check()
			expect(t, report, c.findings, expand(c.says))
			if !strings.Contains(strings.ReplaceAll(report.Mount, "'", ""), expand(c.mount)) || (report.Mount == "") != (c.mount == "") {
				t.Errorf("the command is %q, want %q", report.Mount, expand(c.mount))
			}
			if n := server.Snapshot().NFS4.Clients; n != 0 {
				t.Errorf("doctor has left %d clients", n)
			}
		})
	}
}

func TestRemountKeepsVersion(t *testing.T) {
	w := newWay(t)
	w.add("proc/self/mounts", "nas:/a /mnt nfs4 ro,vers=4.2,proto=tcp,clientaddr=127.0.0.1,addr=127.0.0.1 0 0")
	expect(t, w.check(), "tcp-mount?", fmt.Sprintf("mount -t nfs -o vers=4.2,proto=rdma,port=%d,ro nas:/a /mnt", w.RDMAPort))
}

func TestServingWithoutLeases(t *testing.T) {
	s := newSite(t)
	s.write("proc/self/status", "CapEff:\t00000000a80465fb") // a container's, and CAP_IPC_LOCK
	expect(t, s.CheckServing(t.Context(), s.Server), "")
	s.Delegates = true
	expect(t, s.CheckServing(t.Context(), s.Server), "no-lease-capability?", "CAP_LEASE")
}

func TestServingWithoutNFS3NeedsNoPortmapper(t *testing.T) {
	s := newSite(t)
	s.becomeUser()
	s.write("proc/self/limits", limits("unlimited"))
	s.OnlyNFS4 = true
	expect(t, s.CheckServing(t.Context(), s.Server), "", "only NFSv3 needs")
}
