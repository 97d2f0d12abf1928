package doctor

import (
	"fmt"
	"slices"
	"strings"
	"testing"
	"testing/fstest"
)

// FuzzSystemFiles puts the same text in every file that doctor parses. Whatever it
// is, it must not hide or change the well-formed line that follows it, nor bring a
// control character into a report. Any name must come back from the kernel's escapes.
func FuzzSystemFiles(f *testing.F) {
	for _, text := range []string{
		"",
		"nas:/a /mnt/a\\040b nfs rw,vers=3,proto=tcp,port=99999,addr=fe80::1%eth0 0 0\nx /\\777\\ nfs4 , 0",
		"nas:/\\033 /\\012 nfs vers=3,sec=krb5\\033,proto=\\233 0 0",
		"  sl  local_address rem_address   st\n 0: 00000000:0801 00000000:0000 0A 0:0 0:0 0 0 0 17\n1: : : 0A . . . . . .",
		"kernel/net/rpcrdma.ko.xz: kernel/core/rdma_cm.ko.xz\nextra/\x1b/rpcrdma.ko:\n:\n.ko",
		limits("unlimited"), limits("65536"),
		"CapEff:\tffffffffffffffffff\nUid:", "th 8 0", "install rpcrdma /bin/true\nblacklist", "4: ACTIVE",
	} {
		f.Add(text, "/a b\\040\n\t\xff")
	}
	escape := strings.NewReplacer(" ", `\040`, "\t", `\011`, "\n", `\012`, `\`, `\134`).Replace
	f.Fuzz(func(t *testing.T, text, name string) {
		h := newFake(t)
		for _, file := range []string{
			"proc/self/status", "proc/self/limits", "proc/self/cmdline", "proc/net/tcp", "proc/net/rpc/nfsd",
			"etc/modprobe.d/a.conf", "etc/os-release", card + "ports/1/state", "sys/module/ib_core/taint",
		} {
			h.files[file] = &fstest.MapFile{Data: []byte(text)}
		}
		h.write(
			"proc/self/mounts", fmt.Sprintf("%s\nnas:%s /%[2]s nfs ro,vers=3,proto=tcp,addr=192.0.2.1 0 0", text, escape(name)),
			"proc/net/tcp6", text+"\n0: 00:0801 00:0000 0A 0:0 0:0 0 5 0 17",
			moduleDep, text+"\nkernel/last-one.ko.zst: kernel/a-b.ko.zst",
		)

		mounts, listeners, modules := h.mounts(), h.tcpListeners(), h.modules()
		if m := mounts[len(mounts)-1]; m.source != "nas:"+name || m.dir != "/"+name || !slices.Equal(m.lastingOptions(), []string{"ro"}) {
			t.Errorf("the last mount is %q", m)
		}
		if m := h.mountOf("/" + name); !within(m.dir, "/"+name) || len(m.dir) <= len(name) {
			t.Errorf("%q is said to be on %q", name, m)
		}
		if l := listeners[len(listeners)-1]; l != (listener{2049, "5", "17"}) {
			t.Errorf("the last listener is %v", l)
		}
		if m := modules.installed["last_one"]; m.foreign() || !slices.Equal(m.needs, []string{"a_b"}) {
			t.Errorf("the last module is %v", m)
		}

		h.isOurServer(thisProcess)
		h.kernelServes()
		r := &reaching{run: h.newRun(), Target: Target{Host: "nas"}}
		r.check("module", modules.checkRPCRDMA)
		r.check("mounts", r.checkMounts)
		s := &serving{run: r.run, Server: Server{LeastMemlock: 4 << 20}}
		s.checkRDMA()
		if report := fmt.Sprint(r.report); strings.ContainsFunc(report, hidden) {
			t.Errorf("the report has control characters: %q", report)
		}
	})
}
