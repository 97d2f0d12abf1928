package nfs4

import (
	"errors"
	"fmt"
	"os"
	"slices"
	"strings"
	"syscall"
	"testing"

	"golang.org/x/sys/unix"

	p "github.com/nfsrdma/nfsrdma/internal/nfs/nfs4proto"
	"github.com/nfsrdma/nfsrdma/xdr"
)

func (s *site) stat(name string) (st syscall.Stat_t) {
	must(s.tb, syscall.Lstat(s.path(name), &st))
	return st
}

// needs skips a test if the filesystem of the temporary directory lacks a feature.
func needs(t *testing.T, err error) {
	t.Helper()
	if errors.Is(err, p.ErrNotSupp) || errors.Is(err, p.ErrAttrNotSupp) {
		t.Skipf("the filesystem of %s: %v", os.TempDir(), err)
	}
	must(t, err)
}

func TestOperationsGoOnBehindBulkItems(t *testing.T) {
	s := plainSite(t)
	s.put("f", "")
	o := s.mount("1").open("f", writing)
	var size p.Attrs
	var first, again p.ReadResult
	var target p.Bytes
	o.must(at(o.file), op(p.OpWrite, &p.WriteArgs{Data: []byte("odd")}), op(p.OpWrite, &p.WriteArgs{Offset: 3, Data: []byte("ities")}),
		p.Op{Code: p.OpGetattr, Args: new(p.BitmapOf(p.AttrSize)), Result: &size}, p.Op{Code: p.OpRead, Args: &p.ReadArgs{Count: 5}, Result: &first})
	equal(t, string(size.Values), string(xdr.AppendUint64(nil, uint64(8))))
	equal(t, fmt.Sprint(string(first.Data), first.EOF), "odditfalse")

	o.must(at(o.dir), op(p.OpCreate, &p.CreateArgs{Type: p.TypeSymlink, Target: []byte("f"), Name: p.Name("link")}))
	o.must(at(o.file), p.Op{Code: p.OpRead, Args: &p.ReadArgs{Count: 3}, Result: &first}, p.Op{Code: p.OpRead, Args: &p.ReadArgs{Offset: 3, Count: 99}, Result: &again},
		at(o.dir), named(p.OpLookup, "link"), p.Op{Code: p.OpReadlink, Result: &target})
	equal(t, fmt.Sprintf("%s %v %s %v %s", first.Data, first.EOF, again.Data, again.EOF, target), "odd false ities true f")
}

func TestEveryChangeMovesTheChangeAttribute(t *testing.T) {
	s := plainSite(t)
	s.put("f", "")
	o := s.mount("1").open("f", writing)
	seen := make(map[uint64]bool)
	for range 500 {
		must(t, o.write(0, "x"))
		change := o.attr(o.file, p.AttrChange).Uint64()
		equal(t, seen[change], false)
		equal(t, o.attr(o.file, p.AttrChange).Uint64(), change)
		seen[change] = true
	}
	for i, last := 0, o.attr(o.dir, p.AttrChange).Uint64(); i < 20; i++ {
		var res p.CreateResult
		o.must(at(o.dir), p.Op{Code: p.OpCreate, Args: &p.CreateArgs{Type: p.TypeFIFO, Name: p.Name(fmt.Sprint(i))}, Result: &res})
		if !res.Dir.Atomic || res.Dir.Before != last || res.Dir.After == last {
			t.Fatalf("%+v after %d", res.Dir, last)
		}
		last = res.Dir.After
	}
}

func TestListingHasEachNameOnce(t *testing.T) {
	s := plainSite(t)
	c := s.mount("1")
	var want []string
	for i := range 300 {
		want = append(want, fmt.Sprintf("%03d%s", i, strings.Repeat("x", i%50)))
		s.put(want[i], want[i])
	}
	for _, count := range []uint32{200, 1 << 20} {
		var got []string
		for _, e := range c.list(c.dir, count, p.AttrSize, p.AttrHandle, p.AttrSpaceTotal) {
			values := xdr.NewDecoder(e.Attrs.Values)
			equal(t, values.Uint64(), uint64(len(e.Name)))
			equal(t, string(values.Opaque(p.MaxHandle)), string(c.handle(string(e.Name))))
			equal(t, values.Uint64() > 0 && e.Cookie > 2, true)
			got = append(got, string(e.Name))
		}
		if slices.Sort(got); !slices.Equal(got, want) {
			t.Errorf("with a count of %d: %v", count, got)
		}
	}
	fails(t, c.do(at(c.dir), op(p.OpReaddir, &p.ReaddirArgs{MaxCount: 20})), p.ErrTooSmall)
	fails(t, c.do(at(c.dir), op(p.OpReaddir, &p.ReaddirArgs{Cookie: 2, MaxCount: 4096})), p.ErrBadCookie)
}

func TestAllSupportedAttributesCanBeRead(t *testing.T) {
	s := plainSite(t)
	c := s.mount("1")
	for _, c.minor = range []p.Minor{1, 2} {
		for _, h := range []p.Handle{c.dir, c.walk("/")} {
			var supported p.Bitmap
			must(t, xdr.Parse(c.attr(h, p.AttrSupported).Rest(), &supported))
			equal(t, supported.Has(p.AttrXattrSupport), c.minor == 2)
			var all p.Attrs
			c.must(at(h), p.Op{Code: p.OpGetattr, Args: new(p.Bitmap{^uint32(0), ^uint32(0), ^uint32(0), 1}.Without(writeOnly)), Result: &all})
			equal(t, all.Mask, supported.Without(writeOnly))
		}
	}
	equal(t, string(c.attr(c.dir, p.AttrOwner).Opaque(10)), fmt.Sprint(os.Geteuid()))
	mode := attrs(p.AttrMode, 0o777)
	c.must(at(c.dir), op(p.OpVerify, &mode))
	fails(t, c.do(at(c.dir), op(p.OpNVerify, &mode)), p.ErrSame)
	fails(t, c.do(at(c.dir), op(p.OpVerify, new(attrs(p.AttrMode, 0)))), p.ErrNotSame)
}

func TestInvalidAttributesChangeNothing(t *testing.T) {
	s := plainSite(t)
	s.put("f", "data")
	c := s.mount("1")
	f, before := c.handle("f"), s.stat("f")
	truncating := func(a p.Attrs) p.Attrs {
		a.Mask.Add(p.AttrSize)
		a.Values = append(make([]byte, 8), a.Values...)
		return a
	}
	for want, cases := range map[p.Status][]p.Attrs{
		p.ErrAttrNotSupp: {attrs(14, 1), attrs(96, 1)},
		p.ErrInval:       {attrs(p.AttrNumLinks, 1), attrs(p.AttrSetMtime, 1, 0, 0, 1e9), attrs(p.AttrModeUmask, 0o600, 0o22), attrs(p.AttrOwner, 0)},
		p.ErrBadXDR:      {attrs(p.AttrMode), attrs(p.AttrMode, 0o600, 0)},
		p.ErrBadOwner:    {{Mask: p.BitmapOf(p.AttrGroup), Values: xdr.AppendOpaque(nil, "no such group@example")}},
	} {
		for _, a := range cases {
			fails(t, c.do(at(f), setAttrs(truncating(a))), want)
			equal(t, s.stat("f"), before)
		}
	}
	c.must(at(f), setAttrs(truncating(attrs(p.AttrSetMtime, 1, 1, 5, 6))))
	equal(t, s.stat("f").Mtim, syscall.Timespec{Sec: 1<<32 + 5, Nsec: 6})
	equal(t, s.content("f"), "")
}

func TestDefaultACLReplacesTheUmask(t *testing.T) {
	s := plainSite(t)
	c := s.mount("1")
	create := func(name string, mode p.CreateMode) uint32 {
		must(t, second(c.tryOpen(c.dir, p.OpenArgs{Name: p.Name(name), Share: writing, Create: true, Mode: mode, Attrs: attrs(p.AttrModeUmask, 0o666, 0o077)})))
		return s.stat(name).Mode & 0o7777
	}
	equal(t, create("plain", p.Unchecked), 0o600)

	const all, inherited = p.ACEReadData | p.ACEWriteData | p.ACEAppendData | p.ACEExecute | p.ACEDeleteChild, p.ACEFileInherit | p.ACEDirectoryInherit
	acl := p.ACL{{Flags: inherited, Mask: all, Who: p.WhoOwner}, {Flags: inherited | p.ACEIsGroup, Mask: all, Who: "4321"}, {Flags: inherited, Mask: p.ACEReadData, Who: p.WhoEveryone}}
	needs(t, c.do(at(c.dir), setAttrs(p.Attrs{Mask: p.BitmapOf(p.AttrACL), Values: xdr.Append(nil, &acl)})))
	for _, mode := range []p.CreateMode{p.Unchecked, p.Guarded, p.ExclusiveWithAttrs} {
		equal(t, create(fmt.Sprint(mode), mode), 0o664)
		var got p.ACL
		must(t, xdr.Parse(c.attr(c.handle(fmt.Sprint(mode)), p.AttrACL).Rest(), &got))
		equal(t, slices.ContainsFunc(got, func(e p.ACE) bool { return e.Who == "4321" && e.Type == p.ACEAllow && e.Mask&p.ACEWriteData != 0 }), true)
	}
}

func TestRemoveTakesFilesAndDirectories(t *testing.T) {
	s := plainSite(t)
	c := s.mount("1")
	must(t, c.mkdir(c.dir, "d"))
	s.put("f", "")
	d := c.handle("d")
	c.must(at(c.handle("f")), op(p.OpSaveFH, nil), at(d), named(p.OpLink, "g"))
	fails(t, c.do(at(c.dir), named(p.OpRemove, "d")), p.ErrNotEmpty)
	c.must(at(d), op(p.OpSaveFH, nil), at(c.dir), op(p.OpRename, &p.RenameArgs{From: p.Name("g"), To: p.Name("h")}), named(p.OpRemove, "d"), named(p.OpRemove, "f"))
	equal(t, c.names(c.dir), "h")
}

func TestUserXattrs(t *testing.T) {
	s := plainSite(t)
	s.put("f", "")
	c := s.mount("1")
	f := c.handle("f")
	for _, key := range []string{"one", "two", "three"} {
		needs(t, c.do(at(f), op(p.OpSetXattr, &p.SetXattrArgs{Mode: p.XattrCreate, Key: p.Name(key), Value: p.Bytes(key + "'s")})))
	}
	local := make([]byte, 99)
	n, err := unix.Getxattr(s.path("f"), "user.one", local)
	must(t, err)
	var value p.Bytes
	c.must(at(f), p.Op{Code: p.OpGetXattr, Args: new(p.Name("one")), Result: &value}, named(p.OpRemoveXattr, "two"))
	equal(t, string(value), string(local[:n]))
	fails(t, c.do(at(f), named(p.OpGetXattr, "two")), p.ErrNoXattr)
	fails(t, c.do(at(f), op(p.OpSetXattr, &p.SetXattrArgs{Mode: p.XattrCreate, Key: p.Name("one")})), p.ErrExist)

	var keys []string
	for res := (p.ListXattrsResult{}); !res.EOF; keys = append(keys, res.Keys...) {
		c.must(at(f), p.Op{Code: p.OpListXattrs, Args: &p.ListXattrsArgs{Cookie: res.Cookie, MaxCount: 28}, Result: &res})
		equal(t, len(res.Keys), 1)
	}
	slices.Sort(keys)
	equal(t, strings.Join(keys, " "), "one three")
}

func TestHolesAndCopies(t *testing.T) {
	const far = 8 << 20
	s := plainSite(t)
	s.put("from", "")
	s.put("to", "")
	c := s.mount("1")
	from, to := c.open("from", writing), c.open("to", writing)
	must(t, from.write(0, strings.Repeat("x", 1<<16)))
	must(t, from.write(far, "end"))
	needs(t, c.do(at(from.file), op(p.OpDeallocate, &p.SpaceArgs{Stateid: from.Stateid, Length: 1 << 16})))
	var found p.SeekResult
	c.must(at(from.file), p.Op{Code: p.OpSeek, Args: &p.SeekArgs{Stateid: from.Stateid}, Result: &found})
	equal(t, found.Offset > 1<<16 && found.Offset <= far && !found.EOF, true)
	fails(t, c.do(at(from.file), op(p.OpSeek, &p.SeekArgs{Offset: 2 * far})), p.ErrNXIO)

	var copied p.CopyResult
	var committed p.Verifier
	c.must(at(from.file), op(p.OpSaveFH, nil), at(to.file), p.Op{Code: p.OpCopy, Args: &p.CopyArgs{CloneArgs: p.CloneArgs{From: from.Stateid, To: to.Stateid}}, Result: &copied},
		p.Op{Code: p.OpCommit, Args: new(p.CommitArgs), Result: &committed})
	equal(t, copied.Count, far+3)
	equal(t, copied.Verifier, committed)
	equal(t, s.content("to") == s.content("from"), true)

	c.must(at(to.file), op(p.OpAllocate, &p.SpaceArgs{Stateid: to.Stateid, Offset: far, Length: 4096}))
	equal(t, s.stat("to").Size, far+4096)
	s.put("read", "kept")
	read := c.open("read", reading)
	for _, change := range []p.Op{
		op(p.OpCopy, &p.CopyArgs{CloneArgs: p.CloneArgs{From: from.Stateid, To: read.Stateid}}), op(p.OpClone, &p.CloneArgs{From: from.Stateid, To: read.Stateid}),
		op(p.OpDeallocate, &p.SpaceArgs{Stateid: read.Stateid, Length: 4}),
	} {
		fails(t, c.do(at(from.file), op(p.OpSaveFH, nil), at(read.file), change), p.ErrOpenMode)
	}
}
