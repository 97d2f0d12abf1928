package mount

import (
	"bytes"
	"errors"
	"fmt"
	"os"
	"reflect"
	"slices"
	"strings"
	"testing"

	"github.com/nfsrdma/nfsrdma/internal/export"
	"github.com/nfsrdma/nfsrdma/internal/export/exporttest"
	"github.com/nfsrdma/nfsrdma/internal/nfs/nfsproto"
	"github.com/nfsrdma/nfsrdma/oncrpc"
	"github.com/nfsrdma/nfsrdma/xdr"
)

type client struct{ *exporttest.Caller }

func setup(tb testing.TB) (*exporttest.Site, func(peer string) client) {
	s := exporttest.NewSite(tb, "$D/a 192.0.2.1(rw) 192.0.2.0/24(ro)\n$D/b 192.0.2.2(rw) 127.0.0.1", export.Config{})
	program := Program(s.Policy)
	return s, func(peer string) client { return client{exporttest.NewCaller(tb, program, exporttest.From(peer))} }
}

func (c client) mount(path string) (res nfsproto.MountResult) {
	c.Do(nfsproto.MountProcMnt, &nfsproto.MountArgs{Path: path}, nil, &res)
	return res
}

func (c client) dump() []nfsproto.Mount {
	var res nfsproto.DumpResult
	c.Do(nfsproto.MountProcDump, nil, nil, &res)
	return res.Mounts
}

func TestMnt(t *testing.T) {
	s, dial := setup(t)
	exporttest.Must(t, os.Mkdir(s.Path("a/home"), 0o700))
	c := dial("192.0.2.1:700")
	c.Do(nfsproto.MountProcNull, nil, nil, nil)
	for _, name := range []string{"a", "a/home"} {
		res := c.mount(s.Path(name))
		if res.Status != nfsproto.OK || !bytes.Equal(res.Root, s.Mount(&c.Call, name)) || !slices.Equal(res.Flavors, []oncrpc.Flavor{1}) {
			t.Errorf("%s: %+v", name, res)
		}
	}
	for _, path := range []string{s.Path("b"), "", "a", "/"} {
		if res := c.mount(path); res.Status != nfsproto.ErrAccess {
			t.Errorf("%q: %+v", path, res)
		}
	}
	long := xdr.Append(nil, &nfsproto.MountArgs{Path: strings.Repeat("/", 1025)})
	for _, proc := range []oncrpc.ProcedureNumber{nfsproto.MountProcMnt, nfsproto.MountProcUmnt} {
		for _, args := range [][]byte{nil, long} {
			if _, _, err := c.Raw(proc, args); !errors.Is(err, oncrpc.GarbageArgs) {
				t.Errorf("procedure %d with %d bad bytes: %v", proc, len(args), err)
			}
		}
	}
}

func TestDumpFollowsMounts(t *testing.T) {
	s, dial := setup(t)
	one, two := dial("192.0.2.1:700"), dial("192.0.2.2:700")
	expect := func(want string) {
		t.Helper()
		if got := strings.ReplaceAll(fmt.Sprint(one.dump()), s.Dir, ""); got != want {
			t.Errorf("the list is %s, want %s", got, want)
		}
	}
	expect("[]")
	one.mount(s.Path("a"))
	one.mount(s.Path("a") + "/")
	one.mount(s.Path("b")) // refused
	two.mount(s.Path("a"))
	two.mount(s.Path("b"))
	expect("[{192.0.2.1 /a} {192.0.2.2 /a} {192.0.2.2 /b}]")
	if got := dial("198.51.100.1:700").dump(); len(got) != 0 {
		t.Errorf("a stranger sees %v", got)
	}
	two.Do(nfsproto.MountProcUmnt, &nfsproto.MountArgs{Path: s.Path("a")}, nil, nil)
	expect("[{192.0.2.1 /a} {192.0.2.2 /b}]")
	two.Do(nfsproto.MountProcUmntAll, nil, nil, nil)
	expect("[{192.0.2.1 /a}]")
}

func TestDumpIsBounded(t *testing.T) {
	s, dial := setup(t)
	deep := s.Path("a" + strings.Repeat("/"+strings.Repeat("x", 200), 3))
	exporttest.Must(t, os.MkdirAll(deep+"/a", 0o755))
	for host := range 250 {
		c := dial(fmt.Sprintf("192.0.2.%d:700", host+1))
		c.mount(deep)
		c.mount(deep + "/a")
	}
	c := dial("127.0.0.1:700")
	for transport, limit := range map[oncrpc.Transport]int{oncrpc.TCP: maxMountBytes, oncrpc.UDP: maxDatagram} {
		c.Transport = transport
		list := c.dump()
		size := len(xdr.Append(nil, &nfsproto.DumpResult{Mounts: list}))
		if size > limit || size < limit-1024 || list[len(list)-1].Host != "192.0.2.250" {
			t.Errorf("over %v: %d mounts in %d bytes", transport, len(list), size)
		}
	}
}

func TestExport(t *testing.T) {
	s, dial := setup(t)
	c := dial("198.51.100.1:40000")
	var res nfsproto.ExportResult
	c.Do(nfsproto.MountProcExport, nil, nil, &res)
	want := []nfsproto.Export{{Path: s.Path("a"), Groups: []string{"192.0.2.1", "192.0.2.0/24"}}, {Path: s.Path("b"), Groups: []string{"192.0.2.2", "127.0.0.1"}}}
	if !reflect.DeepEqual(res.Exports, want) {
		t.Errorf("got %v, want %v", res.Exports, want)
	}

	var text strings.Builder
	for i := range 300 {
		fmt.Fprintf(&text, "$D/%d *(ro)\n", i)
	}
	s.Reload(text.String())
	if c.Do(nfsproto.MountProcExport, nil, nil, &res); len(res.Exports) != 300 {
		t.Errorf("after a reload there are %d exports", len(res.Exports))
	}
	c = dial("127.0.0.1:40000")
	c.Transport = oncrpc.UDP
	if _, _, err := c.Raw(nfsproto.MountProcExport, nil); !errors.Is(err, oncrpc.SystemErr) {
		t.Errorf("a list too long for a datagram: %v", err)
	}
}

func TestListsGoByDatagramOnlyToLoopback(t *testing.T) {
	s, dial := setup(t)
	for peer, want := range map[string]error{
		"192.0.2.1:700": oncrpc.AuthTooWeak, "198.51.100.1:700": oncrpc.AuthTooWeak, "127.0.0.1:700": nil, "[::1]:700": nil,
	} {
		c := dial(peer)
		c.Transport = oncrpc.UDP
		for _, proc := range []oncrpc.ProcedureNumber{nfsproto.MountProcDump, nfsproto.MountProcExport} {
			if _, _, err := c.Raw(proc, nil); !errors.Is(err, want) {
				t.Errorf("procedure %d from %s: %v, want %v", proc, peer, err, want)
			}
		}
	}
	c := dial("192.0.2.1:700")
	if c.Transport = oncrpc.UDP; c.mount(s.Path("a")).Status != nfsproto.OK {
		t.Error("MNT is refused over UDP")
	}
}

// FuzzMnt checks that no spelling of a path yields a handle from outside the export.
func FuzzMnt(f *testing.F) {
	s, _ := setup(f)
	exporttest.Must(f, errors.Join(os.Mkdir(s.Path("a/d"), 0o755), os.Symlink("..", s.Path("a/up")), os.Symlink("..", s.Path("a/d/up"))))
	from := exporttest.From("192.0.2.1:700")
	inside := []nfsproto.Handle{s.Mount(from, "a"), s.Mount(from, "a/d")}
	for _, seed := range []string{"", "/d", "/up", "/d/up/up", "/d/up/d", "/../b", "/up/b", "/d/../..", "\x00", "/d/up/../b"} {
		f.Add(seed)
	}
	f.Fuzz(func(t *testing.T, rest string) {
		path := s.Path("a") + rest
		res := client{exporttest.NewCaller(t, Program(s.Policy), from)}.mount(path[:min(len(path), nfsproto.MaxMountPath)])
		if res.Status == nfsproto.OK && !slices.ContainsFunc(inside, func(h nfsproto.Handle) bool { return bytes.Equal(h, res.Root) }) {
			t.Errorf("%q leads outside", rest)
		}
	})
}
