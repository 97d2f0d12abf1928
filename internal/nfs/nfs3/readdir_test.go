package nfs3

import (
	"bytes"
	"fmt"
	"math"
	"os"
	"slices"
	"strings"
	"testing"

	"github.com/nfsrdma/nfsrdma/internal/nfs/nfsproto"
	"github.com/nfsrdma/nfsrdma/xdr"
)

// page runs one READDIR or READDIRPLUS of the root, and checks its size.
func (c *client) page(plus bool, cookie nfsproto.Cookie, count uint32) (res nfsproto.ReaddirplusResult) {
	c.t.Helper()
	var size int
	if plus {
		c.Do(nfsproto.ProcReaddirplus, &nfsproto.ReaddirplusArgs{Dir: c.root, Cookie: cookie, Verifier: 7, DirCount: count, MaxCount: count}, nil, &res)
		size = len(xdr.Append(nil, &res))
	} else {
		var plain nfsproto.ReaddirResult
		c.Do(nfsproto.ProcReaddir, &nfsproto.ReaddirArgs{Dir: c.root, Cookie: cookie, Verifier: 7, Count: count}, nil, &plain)
		size, res.ListingHead, res.EOF = len(xdr.Append(nil, &plain)), plain.ListingHead, plain.EOF
		for _, e := range plain.Entries {
			res.Entries = append(res.Entries, nfsproto.EntryPlus{Entry: e})
		}
	}
	if res.Status == nfsproto.OK && (size > int(count) || len(res.Entries) == 0 && !res.EOF || res.Verifier != 7) {
		c.t.Fatalf("a count of %d gave %d bytes: %+v", count, size, res)
	}
	return res
}

// walk passes every entry of the root to visit.
func (c *client) walk(plus bool, count uint32, visit func(nfsproto.EntryPlus)) {
	c.t.Helper()
	for cookie, eof := nfsproto.Cookie(0), false; !eof; {
		res := c.page(plus, cookie, count)
		must(c.t, res.Status.Err())
		for _, e := range res.Entries {
			visit(e)
			cookie = e.Cookie
		}
		eof = res.EOF
	}
}

func (c *client) fill(n int) []string {
	names := []string{".", ".."}
	for i := range n {
		names = append(names, fmt.Sprint(i, strings.Repeat("x", i%250)))
		must(c.t, os.WriteFile(c.path(names[len(names)-1]), nil, 0o644))
	}
	slices.Sort(names)
	return names
}

func TestListingIsComplete(t *testing.T) {
	c := setup(t)
	want := c.fill(300)
	for _, plus := range []bool{false, true} {
		for _, count := range []uint32{544, 1001, 4096, 65536, math.MaxUint32} {
			var got []string
			c.walk(plus, count, func(e nfsproto.EntryPlus) { got = append(got, string(e.Name)) })
			if slices.Sort(got); !slices.Equal(got, want) {
				t.Errorf("plus %v, count %d: %d names, want %d", plus, count, len(got), len(want))
			}
		}
	}
}

func TestListingAgreesWithLookup(t *testing.T) {
	c := setup(t)
	c.fill(20)
	c.walk(true, 4096, func(e nfsproto.EntryPlus) {
		name := string(e.Name)
		if name == ".." {
			if e.File != nil && !bytes.Equal(e.File, c.root) {
				t.Errorf("the root's parent is shown: %+v", e)
			}
			return
		}
		found := c.lookup(c.root, name)
		if found.Attr.Atime = e.Attr.Atime; !bytes.Equal(e.File, found.File) || e.Attr != found.Attr || e.FileID != found.Attr.FileID {
			t.Errorf("listed %+v, found %+v", e, found)
		}
	})
}

func TestSmallCounts(t *testing.T) {
	c := setup(t)
	c.fill(3)
	for _, plus := range []bool{false, true} {
		all := c.page(plus, 0, 4096).Entries
		end := all[len(all)-1].Cookie
		first := all[0].Entry.Size()
		if plus {
			first = all[0].Size()
		}
		// 108 bytes hold a listing without entries.
		for cookie, least := range map[nfsproto.Cookie]int{0: 108 + first, end: 108} {
			for count := range least + 40 {
				want := nfsproto.OK
				if count < least {
					want = nfsproto.ErrTooSmall
				}
				c.expect(fmt.Sprint("count ", count), c.page(plus, cookie, uint32(count)).Status, want)
			}
		}
	}
}

func TestDirCount(t *testing.T) {
	c := setup(t)
	c.fill(3) // with the dots, five entries of 28 bytes
	for dirCount, want := range map[uint32]int{0: 5, 1: 1, 83: 2, 84: 3} {
		var res nfsproto.ReaddirplusResult
		c.Do(nfsproto.ProcReaddirplus, &nfsproto.ReaddirplusArgs{Dir: c.root, DirCount: dirCount, MaxCount: 4096}, nil, &res)
		if len(res.Entries) != want || res.EOF != (want == 5) {
			t.Errorf("dircount %d: %d entries, eof %v", dirCount, len(res.Entries), res.EOF)
		}
	}
}

func TestRemovingWhileListingSkipsNothing(t *testing.T) {
	c := setup(t)
	c.site.Reload("$D/a *(rw,async,no_root_squash)")
	c.fill(200)
	c.walk(false, 1024, func(e nfsproto.EntryPlus) {
		if e.Name[0] != '.' {
			c.expect("REMOVE", c.unlink(nfsproto.ProcRemove, string(e.Name)).Status, nfsproto.OK)
		}
	})
	if left, err := os.ReadDir(c.path("")); err != nil || len(left) != 0 {
		t.Errorf("%d names are left, %v", len(left), err)
	}
}

func TestListingFailures(t *testing.T) {
	c := setup(t)
	c.expect("a negative cookie", c.page(false, math.MaxUint64, 4096).Status, nfsproto.ErrBadCookie)
	c.site.Reload("$D/a *(rw,nordirplus,no_root_squash)")
	c.expect("READDIRPLUS under nordirplus", c.page(true, 0, 4096).Status, nfsproto.ErrNotSupp)
	c.expect("READDIR under nordirplus", c.page(false, 0, 4096).Status, nfsproto.OK)
	c.root = c.file("f", "")
	c.expect("of a file", c.page(false, 0, 4096).Status, nfsproto.ErrNotDir)
}
