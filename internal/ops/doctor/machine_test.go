package doctor

import (
	"bytes"
	"context"
	"encoding/json"
	"io/fs"
	"maps"
	"net/netip"
	"slices"
	"strings"
	"testing"
	"testing/fstest"
	"time"

	"github.com/nfsrdma/nfsrdma/backend"
	"github.com/nfsrdma/nfsrdma/backend/soft"
	"github.com/nfsrdma/nfsrdma/backend/verbs"
	"github.com/nfsrdma/nfsrdma/internal/storage/localfs"
)

const (
	// patience is for answers that are sure to come.
	patience = 2 * time.Minute

	card      = "sys/class/infiniband/card0/"
	moduleDep = "lib/modules/6.1.0/modules.dep"
)

// A fake is a made-up machine. It starts healthy: root, with one RoCE port on eth0.
type fake struct {
	*Machine
	t        *testing.T
	files    fstest.MapFS
	eth0     netInterface
	denied   map[string]error
	driven   []verbs.Device
	provider backend.Provider // stands for the device
	handles  localfs.HandleStrength
	children []localfs.LongHandles // of the filesystems beneath an export
}

type closable struct{ backend.Provider }

func (closable) Close() error { return nil }

func newFake(t *testing.T) *fake {
	f := &fake{
		t: t, files: fstest.MapFS{}, denied: map[string]error{}, driven: []verbs.Device{{Name: "card0"}}, provider: soft.New(soft.Config{}),
		eth0: netInterface{name: "eth0", mtu: 9000, up: true, addrs: []netip.Addr{netip.MustParseAddr("127.0.0.1")}},
	}
	// libibverbs would have the kernel load these.
	guard := func() {
		if f.files["sys/module/ib_uverbs/taint"] == nil || f.files["sys/module/rdma_ucm/taint"] == nil {
			t.Error("libibverbs is called while its modules are not loaded")
		}
	}
	f.Machine = &Machine{
		ModuleDir: "/lib/modules", root: f.files, verbsBuilt: true, deadline: context.WithTimeout,
		interfaces: func() []netInterface { return []netInterface{f.eth0} },
		mayOpen:    func(node string) error { return f.denied[node] },
		libraries:  func() ([]verbs.Device, error) { guard(); return f.driven, nil },
		openVerbs:  func() (deviceProvider, error) { guard(); return closable{f.provider}, nil },
		inspectExport: func(spec localfs.Export) (localfs.HandleStrength, error) {
			_, err := localfs.Inspect(spec)
			return f.handles, err
		},
		findLongHandles: func(_ localfs.Export, crossMounts bool) ([]localfs.LongHandles, error) {
			if !crossMounts {
				return nil, nil
			}
			return f.children, nil
		},
	}
	f.write(
		card+"node_type", "1: CA", card+"ports/1/state", "4: ACTIVE", card+"ports/1/link_layer", "Ethernet", card+"ports/1/gid_attrs/ndevs/0", "eth0",
		"sys/class/infiniband_verbs/uverbs0/ibdev", "card0",
		"sys/module/ib_core/taint", "", "sys/module/ib_uverbs/taint", "", "sys/module/rdma_ucm/taint", "",
		"proc/sys/kernel/osrelease", "6.1.0",
		moduleDep, "kernel/core/ib_core.ko.xz:\nkernel/core/ib_uverbs.ko.xz:\nkernel/core/rdma_ucm.ko.xz:\nkernel/net/rpcrdma.ko.xz: kernel/core/rdma_cm.ko.xz",
		"proc/self/status", "CapEff:\t000001ffffffffff", "proc/self/limits", limits("8388608"), "proc/self/mounts", "/dev/vda / ext4 rw 0 0",
		"sbin/mount.nfs", "",
	)
	return f
}

func limits(memlock string) string {
	return "Limit  Soft Limit  Hard Limit  Units\nMax open files  1024  4096  files\nMax locked memory  65536  " + memlock + "  bytes"
}

// write takes pairs of a name and a text.
func (f *fake) write(pairs ...string) {
	for pair := range slices.Chunk(pairs, 2) {
		f.files[pair[0]] = &fstest.MapFile{Data: []byte(pair[1] + "\n")}
	}
}

func (f *fake) add(name, line string) { f.write(name, f.read(name)+"\n"+line) }

func (f *fake) remove(prefix string) {
	maps.DeleteFunc(f.files, func(name string, _ *fstest.MapFile) bool { return strings.HasPrefix(name, prefix) })
}

func (f *fake) link(name, target string) {
	f.files[name] = &fstest.MapFile{Mode: fs.ModeSymlink, Data: []byte(target)}
}

func (f *fake) becomeUser() {
	f.uid = 1000
	f.write("proc/self/status", "CapEff:\t0000000000000000")
}

// expect wants exactly these findings, each written as "id" for a problem or as
// "id?" for a warning, and each of says somewhere in what people read.
func expect(t *testing.T, r *Report, findings string, says ...string) {
	t.Helper()
	var text bytes.Buffer
	p := Printer{Out: &text, Width: 1000}
	for _, c := range r.Checks {
		p.Check(c)
	}
	p.Conclude(r)
	var got []string
	status := OK
	for _, f := range r.Findings {
		got, status = append(got, string(f.ID)+map[Status]string{Warning: "?"}[f.Severity]), worse(status, f.Severity)
		if !strings.HasSuffix(f.Cause, ".") || len(f.Fixes) == 0 {
			t.Errorf("%s lacks a cause or a fix: %+v", f.ID, f)
		}
	}
	if strings.Join(got, " ") != findings || r.Status != status {
		t.Errorf("found %q with status %s, want %q:\n%s", got, r.Status, findings, &text)
	}
	for _, want := range says {
		if !strings.Contains(text.String(), want) {
			t.Errorf("%q is not in:\n%s", want, &text)
		}
	}
	encoded, err := json.Marshal(r)
	if err != nil || bytes.Contains(encoded, []byte(":null")) || bytes.Contains(encoded, []byte("%!")) {
		t.Errorf("the JSON is %s, %v", encoded, err)
	}
	if strings.ContainsFunc(strings.ReplaceAll(text.String(), "\n", ""), hidden) {
		t.Errorf("the text has control characters: %q", &text)
	}
}
