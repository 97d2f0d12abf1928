package nfsacl

import (
	"bytes"
	"encoding/binary"
	"errors"
	"math"
	"os"
	"slices"
	"syscall"
	"testing"

	"github.com/nfsrdma/nfsrdma/internal/export"
	"github.com/nfsrdma/nfsrdma/internal/export/exporttest"
	"github.com/nfsrdma/nfsrdma/internal/nfs/nfsproto"
	"github.com/nfsrdma/nfsrdma/internal/storage/localfs"
	"github.com/nfsrdma/nfsrdma/oncrpc"
	"github.com/nfsrdma/nfsrdma/xdr"
)

const (
	owner = nfsproto.ACLTagOwner
	user  = nfsproto.ACLTagUser
	group = nfsproto.ACLTagOwningGroup
	team  = nfsproto.ACLTagGroup
	mask  = nfsproto.ACLTagMask
	other = nfsproto.ACLTagOther
)

var (
	must     = exporttest.Must
	uid, gid = uint32(os.Geteuid()), uint32(os.Getegid())

	plain = []nfsproto.ACLEntry{entry(owner, uid, 7), entry(group, gid, 5), entry(mask, 0, 5), entry(other, 0, 0)}
	rich  = []nfsproto.ACLEntry{entry(owner, uid, 7), entry(user, uid, 6), entry(group, gid, 4), entry(team, gid, 1), entry(mask, 0, 6), entry(other, 0, 1)}
)

func entry(tag nfsproto.ACLTag, id, perm uint32) nfsproto.ACLEntry {
	return nfsproto.ACLEntry{Tag: tag, ID: id, Perm: perm}
}

func list(entries []nfsproto.ACLEntry) nfsproto.ACL {
	return nfsproto.ACL{Count: len(entries), Entries: entries}
}

// A client works on the directory a/d, which has mode 0750.
type client struct {
	*exporttest.Caller
	site *exporttest.Site
	path string
	file nfsproto.Handle
}

func setup(t *testing.T) *client {
	s, from := exporttest.NewSite(t, "$D/a 192.0.2.1(rw,no_root_squash) 192.0.2.2(ro)", export.Config{}), exporttest.From("192.0.2.1:700")
	must(t, os.Mkdir(s.Path("a/d"), 0o750))
	return &client{exporttest.NewCaller(t, Program(s.Policy), from), s, s.Path("a/d"), s.Mount(from, "a/d")}
}

// setupWithACLs skips the test only if the kernel itself has no ACLs there.
func setupWithACLs(t *testing.T) *client {
	c := setup(t)
	if _, err := syscall.Getxattr(c.path, "system.posix_acl_access", nil); errors.Is(err, syscall.EOPNOTSUPP) {
		t.Skip("the temporary directory's filesystem has no ACLs")
	}
	return c
}

// descend makes the client work on a new regular file in its directory.
func (c *client) descend(t *testing.T) {
	c.path += "/f"
	must(t, os.WriteFile(c.path, nil, 0o666))
	c.file = c.site.Lookup(&c.Call, c.file, "f")
}

func (c *client) get(mask nfsproto.ACLMask) (res nfsproto.GetACLResult) {
	c.Do(nfsproto.ACLProcGet, &nfsproto.GetACLArgs{File: c.file, Mask: mask}, nil, &res)
	return res
}

func (c *client) set(mask nfsproto.ACLMask, access, def []nfsproto.ACLEntry) (res nfsproto.SetACLResult) {
	c.Do(nfsproto.ACLProcSet, &nfsproto.SetACLArgs{File: c.file, ACLs: nfsproto.ACLs{Mask: mask, Access: list(access), Default: list(def)}}, nil, &res)
	return res
}

func (c *client) expect(t *testing.T, access, def []nfsproto.ACLEntry) {
	t.Helper()
	if res := c.get(nfsproto.ACLAll); !slices.Equal(res.Access.Entries, access) || !slices.Equal(res.Default.Entries, def) {
		t.Errorf("got %q %+v, want %v and %v", res.Status, res.ACLs, access, def)
	}
}

const both = nfsproto.ACLAccess | nfsproto.ACLDefault

func TestWireFormat(t *testing.T) {
	c := setupWithACLs(t)
	words := func(dst []byte, words ...uint32) []byte {
		for _, w := range words {
			dst = binary.BigEndian.AppendUint32(dst, w)
		}
		return dst
	}
	acls := words(nil, 4, 4, 1, uid, 7, 4, gid, 5, 0x10, 0, 5, 0x20, 0, 0, 4, 4, 0x1001, uid, 6, 0x1004, gid, 4, 0x1010, 0, 4, 0x1020, 0, 1)
	head := words(xdr.Append(nil, &nfsproto.HandleArgs{File: c.file}), 5)
	if res, _, err := c.Raw(2, append(head, acls...)); err != nil || len(res) != 92 || !bytes.HasPrefix(res, words(nil, 0, 1)) {
		t.Fatalf("SETACL: %x, %v", res, err)
	}
	if res, _, err := c.Raw(1, head); err != nil || !bytes.Equal(res[92:], append(words(nil, 5), acls...)) {
		t.Errorf("GETACL: %x, %v", res, err)
	}
}

func TestModeStandsForAnACL(t *testing.T) {
	c := setup(t)
	c.expect(t, plain, nil)
	if res := c.get(nfsproto.ACLAccessCount); res.Mask != nfsproto.ACLAccessCount || res.Access.Count != 4 || res.Access.Entries != nil {
		t.Errorf("the count alone: %+v", res.ACLs)
	}
	if res := c.get(nfsproto.ACLDefault); res.Status != nfsproto.OK || res.Access.Count != 0 {
		t.Errorf("the default ACL alone: %+v", res)
	}
	if res := c.get(0x10); res.Status != nfsproto.ErrInval {
		t.Errorf("an unknown mask: %q", res.Status)
	}
}

func TestSetAndRemove(t *testing.T) {
	c := setupWithACLs(t)
	backwards := slices.Clone(rich)
	slices.Reverse(backwards)
	if res := c.set(nfsproto.ACLAccess, backwards, rich); res.Status != nfsproto.OK || res.Attr.Mode != 0o761 {
		t.Errorf("SETACL: %+v", res)
	}
	c.expect(t, rich, nil)
	c.set(nfsproto.ACLDefault, nil, rich)
	c.expect(t, rich, rich)

	c.set(both, plain, nil)
	c.expect(t, plain, nil)
	for _, name := range []string{"system.posix_acl_access", "system.posix_acl_default"} {
		if _, err := syscall.Getxattr(c.path, name, nil); !errors.Is(err, syscall.ENODATA) {
			t.Errorf("%s is left on the disk: %v", name, err)
		}
	}

	masked := []nfsproto.ACLEntry{plain[0], plain[1], entry(mask, 0, 4), plain[3]}
	c.set(both, masked, nil)
	c.expect(t, masked, nil)
}

func TestDefaultACLIsInherited(t *testing.T) {
	c := setupWithACLs(t)
	c.set(nfsproto.ACLDefault, nil, rich)
	c.descend(t)
	inherited := slices.Clone(rich)
	inherited[0].Perm, inherited[5].Perm = 6, 0
	c.expect(t, inherited, nil)
	if res := c.set(both, plain, nil); res.Status != nfsproto.OK {
		t.Errorf("a file, with an empty default ACL: %q", res.Status)
	}
	if res := c.set(nfsproto.ACLDefault, nil, rich); res.Status != nfsproto.ErrAccess {
		t.Errorf("a file, with a default ACL: %q", res.Status)
	}
}

func TestInvalidACLChangesNothing(t *testing.T) {
	c := setup(t)
	for name, acl := range map[string][]nfsproto.ACLEntry{
		"no other":     plain[:3],
		"no mask":      {plain[0], plain[1], plain[3], entry(user, 5, 7)},
		"a user twice": append(slices.Clone(rich), entry(user, uid, 1)),
		"two owners":   append(slices.Clone(plain), entry(owner, 5, 1)),
		"unknown tag":  append(slices.Clone(plain), entry(0x10002, 5, 1)),
		"unknown bits": append(slices.Clone(plain), entry(user, 5, 0x10001)),
		"no such id":   append(slices.Clone(plain), entry(user, math.MaxUint32, 1)),
	} {
		if res := c.set(both, rich, acl); res.Status != nfsproto.ErrInval {
			t.Errorf("%s: %q", name, res.Status)
		}
	}
	for name, acls := range map[string]nfsproto.ACLs{
		"unknown mask": {Mask: 0x11, Access: list(rich)},
		"wrong count":  {Mask: both, Access: nfsproto.ACL{Count: 7, Entries: rich}},
		"too long":     {Mask: both, Access: list(make([]nfsproto.ACLEntry, 1025))},
	} {
		if _, _, err := c.Raw(nfsproto.ACLProcSet, xdr.Append(nil, &nfsproto.SetACLArgs{File: c.file, ACLs: acls})); !errors.Is(err, oncrpc.GarbageArgs) {
			t.Errorf("%s: %v", name, err)
		}
	}
	c.expect(t, plain, nil)
}

func TestRights(t *testing.T) {
	c := setup(t)
	if c.site.Policy.FS().Impersonates() {
		c.Cred.UID = 1234
		if res := c.set(both, rich, nil); res.Status != nfsproto.ErrPerm {
			t.Errorf("not the owner: %q", res.Status)
		}
	}
	c.Call = *exporttest.From("198.51.100.1:700")
	if get, set := c.get(nfsproto.ACLAll), c.set(both, rich, nil); get.Status != nfsproto.ErrAccess || set.Status != nfsproto.ErrAccess || get.Attr.Present {
		t.Errorf("a stranger: %+v, %+v", get, set)
	}
	c.Call = *exporttest.From("192.0.2.2:700")
	if res := c.set(both, rich, nil); res.Status != nfsproto.ErrROFS {
		t.Errorf("a read-only export: %q", res.Status)
	}
	c.expect(t, plain, nil)
}

func TestLongestReplyFitsItsRoom(t *testing.T) {
	longest := list(make([]nfsproto.ACLEntry, nfsproto.MaxACLEntries))
	res := nfsproto.GetACLResult{Attr: nfsproto.PostOpAttr{Present: true}, ACLs: nfsproto.ACLs{Access: longest, Default: longest}}
	args := nfsproto.GetACLArgs{File: nfsproto.Handle{1}, Mask: nfsproto.ACLAll}
	var plan oncrpc.Plan
	planGet(nil, &args, &plan)
	if got, want := plan.Room.Results, len(xdr.Append(nil, &res)); got != want {
		t.Errorf("room for %d bytes, want %d", got, want)
	}
}

// FuzzACL checks that an ACL that is accepted comes back with the same meaning.
func FuzzACL(f *testing.F) {
	for _, entries := range [][]nfsproto.ACLEntry{nil, plain, rich, plain[1:]} {
		f.Add(xdr.Append(nil, &nfsproto.SetACLArgs{File: nfsproto.Handle{1}, ACLs: nfsproto.ACLs{Mask: both, Access: list(entries)}}))
	}
	f.Fuzz(func(t *testing.T, msg []byte) {
		var args nfsproto.SetACLArgs
		if xdr.Parse(msg, &args) != nil {
			return
		}
		stored, err := fromWire(args.Access)
		if err != nil {
			return
		}
		sent := toWire(stored, &localfs.Attr{UID: 1, GID: 2}, true)
		if again, err := fromWire(sent); err != nil || !slices.Equal(again, stored) || sent.Count != 0 && sent.Count < 4 {
			t.Errorf("%v went out as %v, and came back as %v, %v", stored, sent, again, err)
		}
	})
}
