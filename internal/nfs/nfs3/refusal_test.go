package nfs3

import (
	"bytes"
	"encoding/binary"
	"errors"
	"fmt"
	"os"
	"reflect"
	"slices"
	"strings"
	"testing"

	"github.com/nfsrdma/nfsrdma/internal/export/exporttest"
	"github.com/nfsrdma/nfsrdma/internal/nfs/nfsproto"
	"github.com/nfsrdma/nfsrdma/oncrpc"
	"github.com/nfsrdma/nfsrdma/xdr"
)

// A sample is a valid call of a procedure.
type sample struct {
	proc oncrpc.ProcedureNumber
	args xdr.Value
	bulk string
	res  xdr.Value
	// bare is how many words follow the status in a failure without attributes.
	bare    int
	changes bool
}

func (s *sample) encode() []byte { return append(xdr.Append(nil, s.args), s.bulk...) }

// samples returns a call of every procedure but NULL, on a file and a directory.
func samples(file, dir nfsproto.Handle, name string) []sample {
	op, one := at(dir, name), &nfsproto.HandleArgs{File: file}
	return []sample{
		{nfsproto.ProcGetattr, one, "", new(nfsproto.GetattrResult), 0, false},
		{nfsproto.ProcSetattr, &nfsproto.SetattrArgs{File: file, Attr: withMode(0o600)}, "", new(nfsproto.WCCResult), 2, true},
		{nfsproto.ProcLookup, &op, "", new(nfsproto.LookupResult), 1, false},
		{nfsproto.ProcAccess, &nfsproto.AccessArgs{File: file, Access: 0x3f}, "", new(nfsproto.AccessResult), 1, false},
		{nfsproto.ProcReadlink, one, "", new(nfsproto.ReadlinkResult), 1, false},
		{nfsproto.ProcRead, &nfsproto.RangeArgs{File: file, Count: 9}, "", new(nfsproto.ReadResult), 1, false},
		{nfsproto.ProcWrite, &nfsproto.WriteArgs{File: file, Count: 4}, "evil", new(nfsproto.WriteResult), 2, true},
		{nfsproto.ProcCreate, &nfsproto.CreateArgs{Where: at(dir, name+"1")}, "", new(nfsproto.CreateResult), 2, true},
		{nfsproto.ProcMkdir, &nfsproto.MkdirArgs{Where: at(dir, name+"2")}, "", new(nfsproto.CreateResult), 2, true},
		{nfsproto.ProcSymlink, &nfsproto.SymlinkArgs{Where: at(dir, name+"3"), TargetLen: 4}, "../b", new(nfsproto.CreateResult), 2, true},
		{nfsproto.ProcMknod, &nfsproto.MknodArgs{Where: at(dir, name+"4"), Type: nfsproto.TypeFIFO}, "", new(nfsproto.CreateResult), 2, true},
		{nfsproto.ProcRemove, &op, "", new(nfsproto.WCCResult), 2, true},
		{nfsproto.ProcRmdir, &op, "", new(nfsproto.WCCResult), 2, true},
		{nfsproto.ProcRename, &nfsproto.RenameArgs{From: op, To: at(dir, "to")}, "", new(nfsproto.RenameResult), 4, true},
		{nfsproto.ProcLink, &nfsproto.LinkArgs{File: file, Link: at(dir, name+"5")}, "", new(nfsproto.LinkResult), 3, true},
		{nfsproto.ProcReaddir, &nfsproto.ReaddirArgs{Dir: dir, Count: 512}, "", new(nfsproto.ReaddirResult), 1, false},
		{nfsproto.ProcReaddirplus, &nfsproto.ReaddirplusArgs{Dir: dir, MaxCount: 512}, "", new(nfsproto.ReaddirplusResult), 1, false},
		{nfsproto.ProcFsstat, one, "", new(nfsproto.FsstatResult), 1, false},
		{nfsproto.ProcFsinfo, one, "", new(nfsproto.FsinfoResult), 1, false},
		{nfsproto.ProcPathconf, one, "", new(nfsproto.PathconfResult), 1, false},
		{nfsproto.ProcCommit, &nfsproto.RangeArgs{File: file}, "", new(nfsproto.CommitResult), 2, false},
	}
}

// expectUntouched checks that the root holds only the file f, as it was made.
func (c *client) expectUntouched() {
	c.t.Helper()
	if names, err := os.ReadDir(c.path("")); err != nil || len(names) != 1 || c.content("f") != "data" || c.stat("f").Mode&0o777 != 0o644 {
		c.t.Errorf("the export has changed, and holds %v, %v", names, err)
	}
}

func TestDeclarations(t *testing.T) {
	c := setup(t)
	procs := Program(c.site.Policy).Procedures
	all := samples(c.root, c.root, "f")
	if len(procs) != 22 || len(all) != 21 {
		t.Fatalf("%d procedures and %d samples", len(procs), len(all))
	}
	for _, s := range all {
		p, call := procs[s.proc], c.Call
		call.Args = xdr.Append(nil, s.args)
		plan, err := p.NewTask().Plan(&call)
		if wantAt := min(len(s.bulk), 1) * len(call.Args); err != nil || p.Cached != s.changes || plan.BulkAt != wantAt || plan.Volume == 0 {
			t.Errorf("%s is declared as %+v, and planned as %+v: %v", p.Name, p, plan, err)
		}
	}
	c.Do(nfsproto.ProcNull, nil, nil, nil)
}

func TestRefusalsSayNothingElse(t *testing.T) {
	c := setup(t)
	file := c.file("f", "data")
	forge := func(h nfsproto.Handle) nfsproto.Handle { return append(slices.Clone(h[:len(h)-1]), h[len(h)-1]^1) }
	for what, tc := range map[string]struct {
		peer      string
		file, dir nfsproto.Handle
		want      nfsproto.Status
	}{
		"a stranger":         {"198.51.100.1:700", file, c.root, nfsproto.ErrAccess},
		"an insecure port":   {"192.0.2.1:1024", file, c.root, nfsproto.ErrPerm},
		"a forged handle":    {"192.0.2.1:700", forge(file), forge(c.root), nfsproto.ErrStale},
		"a malformed handle": {"192.0.2.1:700", file[:7], c.root[:7], nfsproto.ErrBadHandle},
	} {
		c.Origin = exporttest.From(tc.peer).Origin
		for _, s := range samples(tc.file, tc.dir, "f") {
			want := append(binary.BigEndian.AppendUint32(nil, uint32(tc.want)), make([]byte, 4*s.bare)...)
			if got, bulk, err := c.Raw(s.proc, s.encode()); err != nil || !bytes.Equal(got, want) || len(bulk) != 0 {
				t.Errorf("procedure %d with %s: %x, %v; want %x", s.proc, what, got, err, want)
			}
		}
	}
	c.expectUntouched()
}

func TestEveryBitOfAHandleCounts(t *testing.T) {
	c := setup(t)
	file := c.file("f", "data")
	for bit := range 8 * len(file) {
		h := slices.Clone(file)
		h[bit/8] ^= 1 << (bit % 8)
		if res, _ := c.read(h, 0, 9); res.Status != nfsproto.ErrStale && res.Status != nfsproto.ErrBadHandle {
			t.Errorf("with bit %d flipped: %q", bit, res.Status)
		}
	}
}

func TestReadOnlyExport(t *testing.T) {
	c := setup(t)
	file := c.file("f", "data")
	c.Origin = exporttest.From("192.0.2.2:700").Origin
	for _, s := range samples(file, c.root, "f") {
		got, _, err := c.Raw(s.proc, s.encode())
		must(t, err)
		if status := nfsproto.Status(binary.BigEndian.Uint32(got)); (status == nfsproto.ErrROFS) != s.changes && s.proc != nfsproto.ProcCommit {
			t.Errorf("procedure %d: %q", s.proc, status)
		}
	}
	c.expectUntouched()
}

func TestTwoExportsInOneCall(t *testing.T) {
	c := setup(t)
	file, b := c.file("f", "data"), c.site.Mount(&c.Call, "b")
	// The caller may now write b, and has kept handles of a.
	c.site.Reload("$D/a 192.0.2.9(rw)\n$D/b 192.0.2.1(rw,no_root_squash)")
	must(t, os.WriteFile(c.site.Path("b/g"), nil, 0o644))
	if res := c.link(file, at(b, "stolen")); res != (nfsproto.LinkResult{Status: nfsproto.ErrXDev}) {
		t.Errorf("LINK out of a: %+v", res)
	}
	if res := c.rename(at(b, "g"), at(c.root, "f")); res != (nfsproto.RenameResult{Status: nfsproto.ErrXDev}) {
		t.Errorf("RENAME into a: %+v", res)
	}
	c.expect("LINK into a", c.link(c.lookup(b, "g").File, at(c.root, "g")).Status, nfsproto.ErrAccess)
	c.expect("RENAME out of a", c.rename(at(c.root, "f"), at(b, "stolen")).Status, nfsproto.ErrAccess)
	c.expect("RENAME to a malformed handle", c.rename(at(b, "g"), at(b[:5], "x")).Status, nfsproto.ErrBadHandle)
	c.site.Reload("$D/b 192.0.2.1(rw,no_root_squash)")
	c.expect("LINK out of a withdrawn export", c.link(file, at(b, "stolen")).Status, nfsproto.ErrStale)
	c.expectUntouched()
}

func TestGarbageArguments(t *testing.T) {
	c := setup(t)
	file := c.file("f", "data")
	expect := func(what string, proc oncrpc.ProcedureNumber, args []byte) {
		t.Helper()
		if _, _, err := c.Raw(proc, args); !errors.Is(err, oncrpc.GarbageArgs) {
			t.Errorf("procedure %d with %s: %v", proc, what, err)
		}
	}
	for _, s := range samples(file, c.root, "f") {
		args := s.encode()
		for n := range args {
			expect(fmt.Sprint(n, " bytes"), s.proc, args[:n])
		}
	}
	for _, h := range []nfsproto.Handle{nil, make([]byte, 65)} {
		for _, s := range samples(h, h, "f") {
			expect(fmt.Sprint("a handle of ", len(h)), s.proc, s.encode())
		}
	}
	for _, name := range []string{"../b/x", "x\x00", strings.Repeat("x", 256)} {
		for _, s := range samples(file, c.root, name) {
			if args := s.encode(); bytes.Contains(args, []byte(name)) {
				expect("a bad name", s.proc, args)
			}
		}
	}
	c.expectUntouched()
}

// Only root can act as another user. Any other server acts as its own.
func TestCallersIdentity(t *testing.T) {
	c := setup(t)
	c.site.Reload("$D/a *(rw,anonuid=77,anongid=78)")
	secret := c.file("secret", "data")
	must(t, os.Chmod(c.path("secret"), 0o600))
	for name, tc := range map[string]struct {
		cred     oncrpc.Credential
		uid, gid int
	}{
		"user": {oncrpc.Credential{Flavor: oncrpc.AuthSys, UID: 1234, GID: 1235}, 1234, 1235},
		"root": {oncrpc.Credential{Flavor: oncrpc.AuthSys}, 77, 78},
		"none": {oncrpc.Credential{Flavor: oncrpc.AuthNone}, 77, 78},
	} {
		want := nfsproto.ErrAccess
		if !c.site.Policy.FS().Impersonates() {
			tc.uid, tc.gid, want = os.Geteuid(), os.Getegid(), nfsproto.OK
		}
		c.Cred = tc.cred
		c.expect(name+" creates", c.create(name, nfsproto.Guarded, withMode(0o644), 0).Status, nfsproto.OK)
		if st := c.stat(name); int(st.Uid) != tc.uid || int(st.Gid) != tc.gid {
			t.Errorf("the file of %s belongs to %d:%d", name, st.Uid, st.Gid)
		}
		res, _ := c.read(secret, 0, 9)
		c.expect(name+" reads a private file", res.Status, want)
	}
}

// FuzzProcedures sends any arguments after a real handle. Whatever they are, the
// reply is well formed and fits its room, and the other export stays empty.
func FuzzProcedures(f *testing.F) {
	placeholder := nfsproto.Handle("file")
	all := samples(placeholder, placeholder, "f")
	for i, s := range all {
		f.Add(uint8(i), false, s.encode()[8:])
		f.Add(uint8(i), true, s.encode()[8:])
	}
	f.Fuzz(func(t *testing.T, which uint8, onFile bool, rest []byte) {
		c, s := setup(t), all[int(which)%len(all)]
		c.site.Reload("$D/a *(rw,async,no_root_squash)")
		defer func() { must(t, os.Chmod(c.path(""), 0o777)) }()
		h := c.root
		if file := c.file("f", "data"); onFile {
			h = file
		}
		first := xdr.Append(nil, &nfsproto.HandleArgs{File: h})
		rest = bytes.ReplaceAll(rest, xdr.Append(nil, &nfsproto.HandleArgs{File: placeholder}), xdr.Append(nil, &nfsproto.HandleArgs{File: c.root}))
		results, _, err := c.Raw(s.proc, append(first, rest...))
		if errors.Is(err, oncrpc.GarbageArgs) {
			c.expectUntouched()
			return
		}
		must(t, err)
		reflect.ValueOf(s.res).Elem().SetZero()
		if err := xdr.Parse(results, s.res); err != nil || !bytes.Equal(xdr.Append(nil, s.res), results) {
			t.Errorf("results %x: %v", results, err)
		}
		if names, err := os.ReadDir(c.site.Path("b")); err != nil || len(names) != 0 {
			t.Errorf("the other export holds %v, %v", names, err)
		}
	})
}
