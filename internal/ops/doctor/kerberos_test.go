package doctor

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"net/netip"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/nfsrdma/nfsrdma/internal/client"
	"github.com/nfsrdma/nfsrdma/internal/kerberos"
	"github.com/nfsrdma/nfsrdma/internal/nfs/nfsproto"
	"github.com/nfsrdma/nfsrdma/internal/testing/servertest"
	"github.com/nfsrdma/nfsrdma/oncrpc"
	"github.com/nfsrdma/nfsrdma/xdr"
)

// The library and a real KDC are met in package kerberos, and in e2e.

func (f *fake) hasKeys(principals ...string) {
	f.kerberosBuilt = true
	f.readKeytab = func(string) (kerberos.Keytab, error) {
		if len(principals) == 0 {
			return kerberos.Keytab{Name: "/etc/krb5.keytab"}, fs.ErrNotExist
		}
		return kerberos.Keytab{Name: "/etc/krb5.keytab", Principals: principals}, nil
	}
}

func (f *fake) kdcSays(err error) { f.askKDC = func(_, _, _ string) error { return err } }

func TestServingKerberos(t *testing.T) {
	for _, c := range []struct {
		name           string
		fault          func(*site)
		findings, says string
	}{
		{"healthy", func(*site) {}, "", "/etc/krb5.keytab has nfs/localhost@R"},
		{"no keytab", func(s *site) { s.hasKeys() }, "keytab-missing", "ktadd -k /etc/krb5.keytab nfs/nas.example.org"},
		{"not root", func(s *site) { s.hasKeys(); s.uid = 1000; s.write("etc/krb5.keytab", "") }, "", "only root can read"},
		{"another service", func(s *site) { s.hasKeys("host/localhost@R") }, "service-name", "no AES key of the service nfs"},
		{"another host", func(s *site) { s.hasKeys("nfs/no..name@R") }, "service-name?", "leads to an address of this host"},
		{"stale", func(s *site) { s.kdcSays(kerberos.ErrStaleKey) }, "keytab-stale", "voids the copies"},
		{"deleted", func(s *site) { s.kdcSays(kerberos.ErrUnknownKey) }, "keytab-stale?", "Active Directory"},
		{"skew", func(s *site) { s.hasKeys("nfs/localhost@R", "nfs/localhost@S"); s.kdcSays(kerberos.ErrSkew) }, "clock-skew", "set-ntp"},
		{"no KDC", func(s *site) { s.kdcSays(kerberos.ErrNoKDC) }, "", "are not checked"},
		{"refused", func(s *site) { s.kdcSays(errors.New("revoked")) }, "kdc-failed", "revoked"},
		{"another port", func(s *site) { s.TCPPort = 3049 }, "context-port-closed", "--tcp-port 2049"},
		{"another port without RDMA", func(s *site) { s.TCPPort, s.Backend = 3049, backendOff }, "", "nfs/localhost"},
		{"static build", func(s *site) { s.kerberosBuilt = false }, "exports-file", "gssapi"},
	} {
		t.Run(c.name, func(t *testing.T) {
			s := newSite(t)
			s.ExportsFile, s.contextPort = filepath.Join(t.TempDir(), "exports"), contextPort
			servertest.Must(t, os.WriteFile(s.ExportsFile, []byte(s.Dir+" 192.0.2.0/24(sec=krb5p)"), 0o644))
			s.write("proc/sys/kernel/hostname", "nas.example.org")
			s.hasKeys("host/localhost@R", "nfs/localhost@R")
			s.kdcSays(nil)
			c.fault(s)
			expect(t, s.CheckServing(t.Context(), s.Server), c.findings, c.says)
		})
	}
}

func TestSilentKDCIsGivenUp(t *testing.T) {
	f := newFake(t)
	f.askKDC = func(_, _, _ string) error { <-t.Context().Done(); return nil }
	if err := f.tryKey(context.Background(), time.Millisecond, "", "", ""); !errors.Is(err, kerberos.ErrNoKDC) {
		t.Error(err)
	}
}

// listsFlavors puts a MOUNT in front of the server that gives its real handle with these flavors.
func (w *way) listsFlavors(flavors ...oncrpc.Flavor) {
	w.Path = w.server.Path("")
	mounter, err := client.DialMount(w.t.Context(), netip.AddrPortFrom(netip.MustParseAddr(w.Host), w.TCPPort), client.Config{})
	servertest.Must(w.t, err)
	defer mounter.Close()
	mounted, err := mounter.Mount(w.t.Context(), w.Path)
	servertest.Must(w.t, err)
	result := xdr.Append(nil, &nfsproto.MountResult{Root: mounted.Root, Flavors: flavors})
	w.MountPort = serveTCP(w.t, oncrpc.Program{Name: "mount", Number: nfsproto.MountProgram, Version: nfsproto.MountVersion, Procedures: []oncrpc.Procedure{
		nfsproto.MountProcNull: oncrpc.Null(),
		nfsproto.MountProcMnt:  answering(func([]byte) []byte { return result }),
	}})
}

func TestReachingKerberos(t *testing.T) {
	for _, c := range []struct {
		name           string
		fault          func(*way)
		findings, says string
	}{
		{"healthy", func(*way) {}, "", "nfs/client@R gets one for nfs/localhost"},
		{"no rpc.gssd", func(w *way) { w.remove("proc/9") }, "no-gssd", "systemctl start rpc-gssd"},
		{"no rpc.gssd, and sys will do", func(w *way) { w.remove("proc/9"); w.listsFlavors(oncrpc.Krb5p, oncrpc.AuthSys) }, "no-gssd?", "1 MiB, read from"},
		{"closed port", func(w *way) { w.contextPort = closedPort(w.t) }, "context-port-closed", "connection refused"},
		{"no keytab", func(w *way) { w.hasKeys() }, "keytab-missing", "host/FULL-NAME"},
		{"no key of the host", func(w *way) { w.hasKeys("alice@R") }, "keytab-missing", "with which rpc.gssd could mount"},
		{"stale", func(w *way) { w.kdcSays(kerberos.ErrStaleKey) }, "keytab-stale", "nfs/client@R"},
		{"wrong name", func(w *way) { w.kdcSays(kerberos.ErrUnknownServer) }, "service-name", "addprinc -randkey nfs/localhost"},
		{"skew", func(w *way) { w.kdcSays(kerberos.ErrSkew) }, "clock-skew?", "set-ntp"},
		{"no KDC", func(w *way) { w.kdcSays(kerberos.ErrNoKDC) }, "kdc-failed", "no KDC answers"},
		{"static build", func(w *way) { w.kerberosBuilt = false }, "", "this build has no Kerberos"},
	} {
		t.Run(c.name, func(t *testing.T) {
			t.Parallel()
			w := newWay(t)
			w.listsFlavors(oncrpc.Krb5p, oncrpc.Krb5)
			w.contextPort = w.TCPPort
			w.write("proc/1/comm", "init", "proc/9/comm", "rpc.gssd")
			w.hasKeys("host/client@R", "nfs/client@R")
			w.kdcSays(nil)
			c.fault(w)
			report := w.check()
			expect(t, report, c.findings, c.says)
			if option := fmt.Sprint(",sec=", oncrpc.Krb5p); report.Status == OK && !strings.Contains(report.Mount, option) {
				t.Errorf("the command %q lacks %s", report.Mount, option)
			}
		})
	}
}
