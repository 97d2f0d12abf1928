package doctor

import (
	"fmt"
	"slices"
	"strings"
	"syscall"
	"testing"
)

func commands(r *Report, id ID) (all []string) {
	for _, f := range r.Findings {
		for _, fix := range f.Fixes {
			if f.ID == id {
				all = append(all, fix.Commands...)
			}
		}
	}
	return all
}

func TestRemountKeepsOptions(t *testing.T) {
	const kept = `ro,nosuid,context="u:r:t:s0:c1,c2",rsize=65536,soft,nconnect=4,sec=sys,local_lock=none`
	for _, announced := range []bool{true, false} {
		w := newWay(t)
		w.add("proc/self/mounts", fmt.Sprintf(`nas:/a /mnt/a\040b nfs %s,seclabel,vers=3,proto=tcp,port=%d,mountaddr=127.0.0.1,mountvers=3,mountport=7,mountproto=udp,addr=127.0.0.1 0 0`, kept, w.TCPPort))
		way := fmt.Sprint("vers=3,proto=rdma,port=", w.RDMAPort)
		if !announced {
			w.PortmapPort, way = 0, fmt.Sprint(way, ",mountproto=tcp,mountport=", w.TCPPort)
		}
		want := []string{"umount '/mnt/a b'", fmt.Sprintf("mount -t nfs -o '%s,%s' nas:/a '/mnt/a b'", way, kept)}
		if got := commands(w.check(), tcpMount); !slices.Equal(got, want) {
			t.Errorf("the commands are\n%q, want\n%q", got, want)
		}
	}
}

func TestNoRemountUnlessItCanWork(t *testing.T) {
	const plain = "nfs rw,vers=3,proto=tcp,sec=sys,addr=127.0.0.1"
	for _, c := range []struct {
		name, mount    string
		fault          func(*way)
		findings, says string
	}{
		{"NFS 4.0", "nfs4 rw,vers=4.0,proto=tcp,sec=sys,addr=127.0.0.1", nil, "tcp-mount?", "vers=4.0"},
		{"Kerberos", "nfs rw,vers=3,proto=tcp,sec=krb5p,addr=127.0.0.1", nil, "tcp-mount?", "sec=krb5p"},
		{"TLS", plain + ",xprtsec=tls", nil, "tcp-mount?", "xprtsec=tls"},
		{"another port", plain + ",port=7", nil, "tcp-mount?", "--tcp-port 7 127.0.0.1"},
		{"another address", "nfs rw,vers=3,proto=tcp,addr=192.0.2.9", nil, "tcp-mount?", "doctor 192.0.2.9"},
		{"RDMA fails", plain, func(w *way) { w.dialFails(syscall.ECONNREFUSED) }, "rdma-not-listening tcp-mount?", "Keep it"},
		{"no module", plain, func(w *way) { w.write(moduleDep, "kernel/other.ko:") }, "rpcrdma-missing tcp-mount?", "Keep it"},
		{"RDMA is not tried", plain, func(w *way) { w.verbsBuilt, w.RDMAPort = false, closedPort(w.t) }, "no-verbs? tcp-mount?", "Keep it"},
		{"the kernel's way is not tried", plain, func(w *way) { w.Backend = backendSoft }, "tcp-mount?", "Keep it"},
	} {
		t.Run(c.name, func(t *testing.T) {
			t.Parallel()
			w := newWay(t)
			if w.add("proc/self/mounts", "127.0.0.1:/a /mnt/a "+c.mount+" 0 0"); c.fault != nil {
				c.fault(w)
			}
			report := w.check()
			expect(t, report, c.findings, c.says)
			for _, command := range commands(report, tcpMount) {
				if strings.HasPrefix(strings.TrimPrefix(command, "u"), "mount ") {
					t.Errorf("doctor offers %q", command)
				}
			}
		})
	}
}

func TestLockdClashTakesNoOptionAway(t *testing.T) {
	s := newSite(t)
	s.becomeUser()
	s.portmapper(registrations{locks: 5})
	s.listen(5, "", "")
	s.add("proc/self/mounts", "nas:/a /home nfs ro,nosuid,vers=3,proto=tcp,sec=krb5p 0 0")
	offered := commands(s.CheckServing(t.Context(), s.Server), lockdClash)
	if !slices.Contains(offered, "umount /home") || slices.ContainsFunc(offered, func(c string) bool { return strings.HasPrefix(c, "mount ") }) {
		t.Errorf("doctor offers %q", offered)
	}
}
