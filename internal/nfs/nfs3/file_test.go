package nfs3

import (
	"errors"
	"math"
	"math/rand/v2"
	"os"
	"syscall"
	"testing"
	"time"

	"github.com/nfsrdma/nfsrdma/internal/export/exporttest"
	"github.com/nfsrdma/nfsrdma/internal/nfs/nfsproto"
	"github.com/nfsrdma/nfsrdma/oncrpc"
	"github.com/nfsrdma/nfsrdma/xdr"
)

func TestGetattrAndSetattr(t *testing.T) {
	c := setup(t)
	h := c.file("f", "content")
	c.expectAttr("f", nfsproto.TypeRegular, nfsproto.PostOpAttr{Present: true, Attr: c.getattr(h).Attr})

	before, atime, mtime := c.stat("f"), nfsproto.Time{Sec: 1000, Nsec: 1}, nfsproto.Time{Sec: 2000, Nsec: 999_999_999}
	res := c.setattr(h, nfsproto.SetAttr{
		Mode: nfsproto.Some[nfsproto.Mode](syscall.S_IFDIR | 0o1640), Size: nfsproto.Some[uint64](4),
		Atime: nfsproto.SetTime{How: nfsproto.ClientTime, Time: atime}, Mtime: nfsproto.SetTime{How: nfsproto.ClientTime, Time: mtime},
	})
	c.expect("SETATTR", res.Status, nfsproto.OK)
	c.expectWCC("f", nfsproto.TypeRegular, before, res.WCC)
	if a := res.WCC.After; a.Mode != 0o1640 || a.Size != 4 || a.Atime != atime || a.Mtime != mtime {
		t.Errorf("the file became %+v", a)
	}

	a := c.setattr(h, nfsproto.SetAttr{Mtime: nfsproto.SetTime{How: nfsproto.ServerTime}}).WCC.After
	if a.Atime != atime || time.Since(a.Mtime.Time()).Abs() > time.Hour || a.Mode != 0o1640 || a.Size != 4 {
		t.Errorf("after a touch the file is %+v", a)
	}
	bad := nfsproto.SetAttr{Atime: nfsproto.SetTime{How: nfsproto.ClientTime, Time: nfsproto.Time{Nsec: 1<<30 - 1}}}
	c.expect("nanoseconds that mean now to Linux", c.setattr(h, bad).Status, nfsproto.ErrInval)
	c.expect("a huge size", c.setattr(h, nfsproto.SetAttr{Size: nfsproto.Some[uint64](math.MaxUint64)}).Status, nfsproto.ErrFBig)
}

func TestSetattrGuard(t *testing.T) {
	c := setup(t)
	h := c.file("f", "")
	ctime := c.getattr(h).Attr.Ctime
	for _, tc := range []struct {
		guard nfsproto.Time
		want  nfsproto.Status
		mode  nfsproto.Mode
	}{{nfsproto.Time{Sec: ctime.Sec, Nsec: ctime.Nsec ^ 1}, nfsproto.ErrNotSync, 0o644}, {ctime, nfsproto.OK, 0o600}} {
		var res nfsproto.WCCResult
		c.Do(nfsproto.ProcSetattr, &nfsproto.SetattrArgs{File: h, Attr: withMode(0o600), Guard: nfsproto.Some(tc.guard)}, nil, &res)
		if res.Status != tc.want || res.WCC.After.Mode != tc.mode {
			t.Errorf("guard %v: %+v", tc.guard, res)
		}
	}
}

func TestAccess(t *testing.T) {
	const write = nfsproto.AccessModify | nfsproto.AccessExtend
	c := setup(t)
	file := c.file("f", "")
	expect := func(what string, got, want nfsproto.Access) {
		t.Helper()
		if got != want {
			t.Errorf("%s: rights %#x, want %#x", what, got, want)
		}
	}
	expect("file", c.access(file, math.MaxUint32), nfsproto.AccessRead|write)
	expect("part", c.access(file, nfsproto.AccessModify), nfsproto.AccessModify)
	expect("directory", c.access(c.root, 0x3f), nfsproto.AccessRead|nfsproto.AccessLookup|write|nfsproto.AccessDelete)
	c.Origin = exporttest.From("192.0.2.2:700").Origin
	expect("read-only export", c.access(file, 0x3f), nfsproto.AccessRead)
}

func TestReadAndWrite(t *testing.T) {
	c := setup(t)
	random := make([]byte, nfsproto.MaxTransfer)
	_, _ = rand.NewChaCha8([32]byte{}).Read(random)
	var commit nfsproto.CommitResult
	for i, size := range []int{0, 1, 3, 4096, 4097, nfsproto.MaxTransfer - 1, nfsproto.MaxTransfer} {
		h, data, stable := c.file("f", "#"), string(random[:size]), nfsproto.Stability(i%3)
		w := c.write(h, 1, data, stable)
		if w.Status != nfsproto.OK || int(w.Count) != size || w.Committed < stable || c.content("f") != "#"+data {
			t.Fatalf("writing %d bytes at level %d: %+v", size, stable, w)
		}
		c.expectAttr("f", nfsproto.TypeRegular, w.WCC.After)
		c.Do(nfsproto.ProcCommit, &nfsproto.RangeArgs{File: h}, nil, &commit)
		if commit.Status != nfsproto.OK || commit.Verifier != w.Verifier || !commit.WCC.After.Present {
			t.Errorf("COMMIT after verifier %x: %+v", w.Verifier, commit)
		}
		if r, got := c.read(h, 1, uint32(size)); got != data || !r.EOF || int(r.Count) != size {
			t.Errorf("reading %d bytes: %+v", size, r)
		}
	}
	var other nfsproto.CommitResult
	restarted := setup(t)
	restarted.Do(nfsproto.ProcCommit, &nfsproto.RangeArgs{File: restarted.file("f", "")}, nil, &other)
	if other.Status != nfsproto.OK || other.Verifier == commit.Verifier {
		t.Errorf("another start of the server: %+v", other)
	}
	if r, got := c.read(c.handle("f"), 0, math.MaxUint32); len(got) != nfsproto.MaxTransfer || r.EOF {
		t.Errorf("a READ of everything: %+v", r)
	}
}

func TestReadAroundTheEnd(t *testing.T) {
	c := setup(t)
	h := c.file("f", "abcde")
	for _, tc := range []struct {
		offset uint64
		count  uint32
		want   string
		eof    bool
	}{
		{0, 4, "abcd", false}, {0, 5, "abcde", true}, {3, 9, "de", true}, {0, 0, "", false}, {5, 1, "", true},
		{math.MaxInt64 - 1, 9, "", true}, {math.MaxInt64 + 1, 9, "", true}, {math.MaxUint64, 9, "", true},
	} {
		res, got := c.read(h, tc.offset, tc.count)
		if res.Status != nfsproto.OK || got != tc.want || res.EOF != tc.eof {
			t.Errorf("%d bytes at %d: %q, %+v", tc.count, tc.offset, got, res)
		}
		if size := oncrpc.ReplyHeaderSize + len(xdr.Append(nil, &res)); size != 128 {
			t.Errorf("%d bytes at %d: the data starts at %d", tc.count, tc.offset, size)
		}
	}
}

func TestOffsetsPast4GiB(t *testing.T) {
	const offset = 1<<32 + 5
	c := setup(t)
	h := c.file("f", "start of the file")
	if w := c.write(h, offset, "far", nfsproto.Unstable); w.WCC.After.Size != offset+3 || c.stat("f").Size != offset+3 {
		t.Fatalf("WRITE: %+v", w)
	}
	if _, got := c.read(h, offset-1, 9); got != "\x00far" {
		t.Errorf("read %q", got)
	}
	if _, got := c.read(h, 0, 9); got != "start of " {
		t.Errorf("the start became %q", got)
	}
	if c.setattr(h, nfsproto.SetAttr{Size: nfsproto.Some[uint64](offset)}); c.stat("f").Size != offset {
		t.Errorf("truncated to %d", c.stat("f").Size)
	}
	for _, offset := range []uint64{math.MaxInt64, math.MaxInt64 + 1, math.MaxUint64} {
		c.expect("WRITE beyond the largest offset", c.write(h, offset, "xx", nfsproto.Unstable).Status, nfsproto.ErrFBig)
	}
}

func TestDataCallsNeedARegularFile(t *testing.T) {
	c := setup(t)
	c.file("f", "secret")
	must(t, errors.Join(os.Symlink("f", c.path("link")), syscall.Mkfifo(c.path("fifo"), 0o666)))
	for name, want := range map[string]nfsproto.Status{".": nfsproto.ErrIsDir, "link": nfsproto.ErrInval, "fifo": nfsproto.ErrInval} {
		res, data := c.read(c.handle(name), 0, 100)
		if res.Status != want || data != "" {
			t.Errorf("READ of %s: %q, %+v", name, data, res)
		}
		c.expect("WRITE to "+name, c.write(c.handle(name), 0, "x", nfsproto.Unstable).Status, want)
	}
	var res nfsproto.ReadlinkResult
	c.Do(nfsproto.ProcReadlink, &nfsproto.HandleArgs{File: c.handle("f")}, nil, &res)
	c.expect("READLINK of a file", res.Status, nfsproto.ErrInval)
}

func TestShortWriteStoresNothing(t *testing.T) {
	c := setup(t)
	args := xdr.Append(nil, &nfsproto.WriteArgs{File: c.file("f", "old"), Count: 8})
	lying := append(append(args[:len(args)-1:len(args)-1], 4), "abcdefgh"...)
	for _, msg := range [][]byte{append(args, "abcd"...), lying} {
		if _, _, err := c.Raw(nfsproto.ProcWrite, msg); !errors.Is(err, oncrpc.GarbageArgs) || c.content("f") != "old" {
			t.Errorf("%v, and the file holds %q", err, c.content("f"))
		}
	}
}

func TestFilesystemInformation(t *testing.T) {
	c := setup(t)
	args := &nfsproto.HandleArgs{File: c.root}
	var disk syscall.Statfs_t
	must(t, syscall.Statfs(c.path(""), &disk))

	var stat nfsproto.FsstatResult
	c.Do(nfsproto.ProcFsstat, args, nil, &stat)
	if stat.TotalBytes != disk.Blocks*uint64(disk.Frsize) || stat.AvailBytes == 0 || stat.AvailBytes > stat.FreeBytes || stat.FreeBytes > stat.TotalBytes {
		t.Errorf("FSSTAT: %+v, the disk has %+v", stat, disk)
	}
	var info nfsproto.FsinfoResult
	c.Do(nfsproto.ProcFsinfo, args, nil, &info)
	if sizes := (nfsproto.TransferSizes{Max: 1 << 20, Preferred: 1 << 20, Multiple: 4096}); info.Read != sizes || info.Write != sizes ||
		info.MaxFileSize <= 1<<32 || info.Properties != 0x1b {
		t.Errorf("FSINFO: %+v", info)
	}
	var conf nfsproto.PathconfResult
	c.Do(nfsproto.ProcPathconf, args, nil, &conf)
	if conf.NameMax != 255 || conf.LinkMax < 8 || !conf.NoTrunc || !conf.ChownRestricted || conf.CaseInsensitive || !conf.CasePreserving {
		t.Errorf("PATHCONF: %+v", conf)
	}
	for _, attr := range []nfsproto.PostOpAttr{stat.Attr, info.Attr, conf.Attr} {
		c.expectAttr("", nfsproto.TypeDirectory, attr)
	}
}
