package nfs4acl

import (
	"errors"
	"fmt"
	"reflect"
	"slices"
	"strconv"
	"strings"
	"testing"

	"pgregory.net/rapid"

	"github.com/nfsrdma/nfsrdma/internal/nfs/nfs4proto"
	"github.com/nfsrdma/nfsrdma/internal/storage/localfs"
	"github.com/nfsrdma/nfsrdma/internal/testing/seeded"
)

func number(who string, _ bool) (uint32, error) {
	id, err := strconv.ParseUint(who, 10, 32)
	if err != nil {
		return 0, nfs4proto.ErrBadOwner
	}
	return uint32(id), nil
}

// A caller has one of few ids. The file belongs to user 0 and group 0, which are not special.
type caller struct {
	uid    uint32
	groups uint8 // one bit for each
}

const ids = 3

func everyCaller() (all []caller) {
	for uid := range uint32(ids + 1) {
		for groups := range uint8(1 << ids) {
			all = append(all, caller{uid, groups})
		}
	}
	return all
}

func (c caller) in(gid uint32) bool { return c.groups>>gid&1 != 0 }

// posix returns the permissions that acl(5) gives c, each asked for by itself.
func (c caller) posix(acl []localfs.ACLEntry) uint16 {
	mask := uint16(7)
	if i := slices.IndexFunc(acl, func(e localfs.ACLEntry) bool { return e.Tag == localfs.ACLMask }); i >= 0 {
		mask = acl[i].Perm
	}
	perm, member := uint16(0), false
	for _, e := range acl {
		switch {
		case e.Tag == localfs.ACLUserObj && c.uid == 0, e.Tag == localfs.ACLOther && !member:
			return e.Perm
		case e.Tag == localfs.ACLUser && c.uid == e.ID:
			return e.Perm & mask
		case (e.Tag == localfs.ACLGroupObj || e.Tag == localfs.ACLGroup) && c.in(e.ID):
			perm, member = perm|e.Perm&mask, true
		}
	}
	return perm
}

// linux differs from posix in that it ignores the named entries if the mask is empty.
func (c caller) linux(acl []localfs.ACLEntry) uint16 {
	if slices.Contains(acl, localfs.ACLEntry{Tag: localfs.ACLMask}) {
		acl = slices.DeleteFunc(slices.Clone(acl), func(e localfs.ACLEntry) bool { return e.Tag == localfs.ACLUser || e.Tag == localfs.ACLGroup })
	}
	return c.posix(acl)
}

// nfs4 returns the rights that RFC 5661, 6.2.1 gives c on the file, or on one that inherits from it.
func (c caller) nfs4(acl nfs4proto.ACL, inherited bool) (allowed nfs4proto.ACEMask) {
	var decided nfs4proto.ACEMask
	for _, e := range acl {
		id, err := number(e.Who, false)
		group := e.Flags&nfs4proto.ACEIsGroup != 0
		matches := e.Who == nfs4proto.WhoEveryone || e.Who == nfs4proto.WhoOwner && c.uid == 0 || e.Who == nfs4proto.WhoGroup && c.in(0) ||
			err == nil && (group && c.in(id) || !group && c.uid == id)
		if !matches || inherited && e.Flags&inheritable == 0 || !inherited && e.Flags&nfs4proto.ACEInheritOnly != 0 {
			continue
		}
		if e.Type == nfs4proto.ACEAllow {
			allowed |= e.Mask &^ decided
		}
		decided |= e.Mask
	}
	return allowed
}

func drawPOSIX(t *rapid.T) (acl []localfs.ACLEntry) {
	add := func(tag localfs.ACLTag, id uint32) {
		acl = append(acl, localfs.ACLEntry{Tag: tag, ID: id, Perm: rapid.Uint16Range(0, 7).Draw(t, "perm")})
	}
	for _, tags := range [][2]localfs.ACLTag{{localfs.ACLUserObj, localfs.ACLUser}, {localfs.ACLGroupObj, localfs.ACLGroup}} {
		add(tags[0], 0)
		for id := range uint32(ids) {
			if rapid.Bool().Draw(t, "named") {
				add(tags[1], id)
			}
		}
	}
	if len(acl) > 2 || rapid.Bool().Draw(t, "mask") {
		add(localfs.ACLMask, 0)
	}
	add(localfs.ACLOther, 0)
	return acl
}

func TestPOSIXKeepsItsRightsThereAndBack(t *testing.T) {
	seeded.Check(t, func(t *rapid.T) {
		acls, directory := localfs.ACLs{Access: drawPOSIX(t)}, rapid.Bool().Draw(t, "directory")
		if directory && rapid.Bool().Draw(t, "default") {
			acls.Default = drawPOSIX(t)
		}
		acl := FromPOSIX(acls, directory)
		back, err := ToPOSIX(acl, directory, number)
		if err != nil || (back.Default != nil) != directory {
			t.Fatal(back, err)
		}
		for _, c := range everyCaller() {
			for inherited, lists := range map[bool][2][]localfs.ACLEntry{false: {acls.Access, back.Access}, true: {acls.Default, back.Default}} {
				want := c.posix(lists[0])
				if got := c.nfs4(acl, inherited) & rightsOf(7, directory); got != rightsOf(want, directory) {
					t.Fatalf("%+v has %#x by %v, and %o by %v", c, got, acl, want, lists[0])
				}
				if got := c.linux(lists[1]); got != want {
					t.Fatalf("%+v has %o by %v, and %o by %v", c, got, lists[1], want, lists[0])
				}
			}
		}
	})
}

func TestToPOSIXGrantsNoMore(t *testing.T) {
	names := []string{nfs4proto.WhoOwner, nfs4proto.WhoGroup, nfs4proto.WhoEveryone, "0", "1", "2"}
	ace := rapid.Custom(func(t *rapid.T) nfs4proto.ACE {
		return nfs4proto.ACE{
			Type: nfs4proto.ACEType(rapid.IntRange(0, 1).Draw(t, "type")),
			Flags: rapid.SampledFrom([]nfs4proto.ACEFlags{0, nfs4proto.ACEIsGroup}).Draw(t, "group") |
				rapid.SampledFrom([]nfs4proto.ACEFlags{0, inheritable, inheritable | nfs4proto.ACEInheritOnly}).Draw(t, "inheritance"),
			Mask: rightsOf(rapid.Uint16Range(0, 7).Draw(t, "perm"), true) ^
				rapid.SampledFrom([]nfs4proto.ACEMask{0, 0, nfs4proto.ACEAppendData, nfs4proto.ACEDeleteChild}).Draw(t, "part"),
			Who: rapid.SampledFrom(names).Draw(t, "who"),
		}
	})
	seeded.Check(t, func(t *rapid.T) {
		acl := nfs4proto.ACL(rapid.SliceOfN(ace, 4, 16).Draw(t, "acl"))
		for _, who := range names[:3] { // so that the default ACL takes nothing from the directory
			acl = append(acl, nfs4proto.ACE{Flags: inheritable, Who: who})
		}
		acls, err := ToPOSIX(acl, true, number)
		if err != nil {
			t.Fatal(err)
		}
		for _, c := range everyCaller() {
			for inherited, list := range map[bool][]localfs.ACLEntry{false: acls.Access, true: acls.Default} {
				if extra := rightsOf(c.linux(list), true) &^ c.nfs4(acl, inherited); extra != 0 {
					t.Fatalf("%+v gains %#x by %v", c, extra, list)
				}
			}
		}
	})
}

// parse reads entries as nfs4_getfacl prints them.
func parse(text string) (acl nfs4proto.ACL) {
	bits := func(letters, order string) (set uint32) {
		for _, letter := range letters {
			set |= 1 << strings.IndexRune(order, letter)
		}
		return set
	}
	for entry := range strings.FieldsSeq(text) {
		f := strings.Split(entry, ":")
		acl = append(acl, nfs4proto.ACE{
			Type: nfs4proto.ACEType(strings.Index("ADUL", f[0])), Flags: nfs4proto.ACEFlags(bits(f[1], "fdniSFgI")),
			Who: f[2], Mask: nfs4proto.ACEMask(bits(f[3], "rwanNxDtT.......dcCoy")),
		})
	}
	return acl
}

func format(acl []localfs.ACLEntry) string {
	var entries []string
	for _, e := range acl {
		who := map[localfs.ACLTag]string{
			localfs.ACLUserObj: "u", localfs.ACLUser: fmt.Sprint("u", e.ID), localfs.ACLGroupObj: "g",
			localfs.ACLGroup: fmt.Sprint("g", e.ID), localfs.ACLMask: "m", localfs.ACLOther: "o",
		}[e.Tag]
		entries = append(entries, fmt.Sprint(who, ":", e.Perm))
	}
	return strings.Join(entries, " ")
}

func TestKnownTranslations(t *testing.T) {
	for _, tt := range []struct {
		nfs4, access, defaults string
		directory, bothWays    bool
	}{
		{nfs4: "A::OWNER@:rwatTcCy A::GROUP@:rtcy A::EVERYONE@:rtcy", access: "u:6 g:4 o:4", bothWays: true},
		{
			nfs4:   "D::OWNER@:x A::OWNER@:rwatTcCy A::7:rxtcy A::GROUP@:tcy A:g:8:rwatcy D::GROUP@:r A::EVERYONE@:rtcy",
			access: "u:6 u7:5 g:0 g8:6 m:7 o:4",
		},
		{
			nfs4:   "A::OWNER@:rwaDxtTcCy A::GROUP@:rxtcy A::EVERYONE@:tcy A:fdi:OWNER@:rwaDxtTcCy A:fdi:GROUP@:tcy A:fdi:EVERYONE@:tcy",
			access: "u:7 g:5 o:0", defaults: "u:7 g:0 o:0", directory: true, bothWays: true,
		},
		{nfs4: "", access: "u:0 g:0 o:0"},
		{nfs4: "A::OWNER@:rw", access: "u:4 g:0 o:0"},
		{nfs4: "D::7:r D::GROUP@:r A::EVERYONE@:r", access: "u:0 u7:0 g:0 m:4 o:4"},
		{nfs4: "A:fd:7:rx A::OWNER@:rwaDx A:g:GROUP@:x", access: "u:7 u7:5 g:1 m:5 o:0", defaults: "u:7 u7:5 g:1 m:5 o:0", directory: true},
	} {
		acls, err := ToPOSIX(parse(tt.nfs4), tt.directory, number)
		if err != nil || format(acls.Access) != tt.access || format(acls.Default) != tt.defaults {
			t.Errorf("%s gave %q, %q, %v", tt.nfs4, format(acls.Access), format(acls.Default), err)
		}
		if got := FromPOSIX(acls, tt.directory); tt.bothWays && !reflect.DeepEqual(got, parse(tt.nfs4)) {
			t.Errorf("%s came back as %v", tt.nfs4, got)
		}
	}
}

func TestRefusals(t *testing.T) {
	refuses := func(text string, directory bool, want error) {
		if _, err := ToPOSIX(parse(text), directory, number); !errors.Is(err, want) {
			t.Errorf("%.40s gave %v, want %v", text, err, want)
		}
	}
	for _, text := range []string{"U:S:7:r", "L::7:r", "A:fdn:7:r", "A:i:7:r", "A:f:7:r", "A:d:7:r", "A:I:7:r"} {
		refuses(text, true, nfs4proto.ErrAttrNotSupp)
	}
	refuses("A:fd:7:r", false, nfs4proto.ErrAttrNotSupp)
	refuses("A::nobody:r", false, nfs4proto.ErrBadOwner)
	var many strings.Builder
	for id := range maxEntries - 4 {
		fmt.Fprintf(&many, "A::%d:r ", id)
	}
	refuses(many.String(), false, nil)
	refuses(many.String()+"A:g:1:r", false, nfs4proto.ErrFBig)
}
