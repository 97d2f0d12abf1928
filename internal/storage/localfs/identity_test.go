package localfs

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/nfsrdma/nfsrdma/internal/testing/wait"
)

var (
	ann = user(1001, 2001)
	bob = user(1002, 2002)
)

func impersonating(t *testing.T) *site {
	s := newSite(t)
	if !s.Impersonates() {
		t.Skip("the server has one identity only")
	}
	return s
}

func (s *site) rights(c *Call, h *Handle) Rights {
	s.t.Helper()
	r, _, err := s.Access(c, h, ^Rights(0))
	must(s.t, err)
	return r
}

func TestTheKernelDecides(t *testing.T) {
	s := impersonating(t)
	f := s.create(ann, s.root, "f", 0o640)
	equal(t, [3]uint32{f.Attr.UID, f.Attr.GID, f.Attr.Mode}, [3]uint32{1001, 2001, 0o640})
	must(t, s.write(ann, &f.Handle, "ann's"))
	fails(t, second(s.read(bob, &f.Handle)), unix.EACCES)
	fails(t, s.chmod(bob, &f.Handle, 0o666), unix.EPERM)
	fails(t, second(s.SetAttr(ann, &f.Handle, &Change{Set: SetUID, UID: 1002}, nil)), unix.EPERM)

	colleague := user(1002, 2002)
	for g := range uint32(100) {
		colleague.Groups = append(colleague.Groups, 1902+g)
	}
	must(t, second(s.read(colleague, &f.Handle)))
	fails(t, s.write(colleague, &f.Handle, "x"), unix.EACCES)
	fails(t, second(s.read(bob, &f.Handle)), unix.EACCES)
	equal(t, [3]Rights{s.rights(ann, &f.Handle), s.rights(colleague, &f.Handle), s.rights(bob, &f.Handle)},
		[3]Rights{MayRead | MayModify | MayExtend, MayRead, 0})

	must(t, s.chmod(s.c, s.root, 0o1777))
	fails(t, second(s.Remove(bob, s.root, []byte("f"))), unix.EPERM)
	fails(t, third(s.Rename(bob, s.root, []byte("f"), s.root, []byte("g"))), unix.EPERM)
	fails(t, third(s.Mknod(bob, s.root, []byte("null"), CharDevice, Device{1, 3}, &Change{})), unix.EPERM)
	for _, c := range []*Call{user(noID, 1), user(1, noID), user(1, 1, noID)} {
		fails(t, third(s.Mkdir(c, s.root, []byte("d"), &Change{})), unix.EACCES)
	}
}

func TestDirectoryPermissions(t *testing.T) {
	s := impersonating(t)
	s.put("d/f", "", 0o644)
	d := s.find("d")
	must(t, second(s.SetAttr(s.c, d, &Change{Set: SetMode | SetGID, Mode: 0o2777, GID: 3000}, nil)))
	equal(t, s.stat("d").Mode&modeBits, 0o2777)
	given, _, err := s.Mkdir(ann, d, []byte("sub"), &Change{Set: SetMode | SetUID, Mode: 0o750, UID: 5})
	must(t, err)
	equal(t, [3]uint32{given.Attr.UID, given.Attr.GID, given.Attr.Mode}, [3]uint32{1001, 3000, 0o2750})

	must(t, s.chmod(s.c, d, 0o704))
	fails(t, third(s.Lookup(bob, d, []byte("f"))), unix.EACCES)
	fails(t, third(s.Create(bob, d, []byte("f"), &CreateHow{})), unix.EACCES)
	if e, ok := s.list(bob, d)["f"]; !ok || e.Handle.Valid() || e.Attr.Valid() {
		t.Errorf("who may list but not search gets %+v", e)
	}
	must(t, unix.Chmod(s.path("d"), 0o701))
	must(t, third(s.Lookup(bob, d, []byte("f"))))
	fails(t, third(s.ReadDir(bob, d, 0, 4096, false, func(*Entry) bool { return true })), unix.EACCES)
}

// owner returns a caller who is not root, even if the test is.
func (s *site) owner() *Call {
	if s.Impersonates() {
		return ann
	}
	return s.c
}

func TestTheOwnerMayWriteWhateverTheMode(t *testing.T) {
	eachWay(t, func(t *testing.T, s *site) {
		c := s.owner()
		for _, mode := range []uint32{0o444, 0} {
			name := fmt.Sprint(mode)
			h := new(s.create(c, s.root, name, mode).Handle)
			must(t, s.write(c, h, "first"))
			s.restart()
			s.is(h, nil)
			must(t, s.write(c, h, "second"))
			s.forget()
			must(t, second(s.SetAttr(c, h, &Change{Set: SetSize, Size: 3}, nil)))
			must(t, third(s.Commit(c, h)))
			got, err := s.read(c, h)
			must(t, err)
			equal(t, got, "sec")
			p, err := s.OpenPrivate(c, h, true)
			must(t, err)
			must(t, p.Close())
			equal(t, s.stat(name).Mode&modeBits, mode)
			equal(t, s.rights(c, h)&MayModify, 0)
		}
	})
}

func TestWhoMayExecuteMayRead(t *testing.T) {
	s := impersonating(t)
	h := s.file("program", "code", 0o711)
	must(t, second(s.read(bob, h)))
	equal(t, s.rights(bob, h), MayExecute)
	fails(t, s.write(bob, h, "x"), unix.EACCES)
}

func TestWritesClearSetuidUnlessByRoot(t *testing.T) {
	s := impersonating(t)
	for name, change := range map[string]func(*Call, *Handle) error{
		"write":    func(c *Call, h *Handle) error { return s.write(c, h, "x") },
		"truncate": func(c *Call, h *Handle) error { return second(s.SetAttr(c, h, &Change{Set: SetSize}, nil)) },
	} {
		o, _, err := s.Create(s.c, s.root, []byte(name), &CreateHow{Attr: Change{Set: SetMode | setOwners, Mode: 0o6777, UID: 7, GID: 8}})
		must(t, err)
		equal(t, [3]uint32{o.Attr.UID, o.Attr.GID, o.Attr.Mode}, [3]uint32{7, 8, 0o6777})
		must(t, change(s.c, &o.Handle))
		equal(t, s.stat(name).Mode&modeBits, 0o6777)
		must(t, change(bob, &o.Handle))
		equal(t, s.stat(name).Mode&modeBits, 0o777)

		// The bit appears behind the back of a descriptor that is trusted.
		must(t, change(bob, &o.Handle))
		must(t, unix.Chmod(s.path(name), 0o4777))
		must(t, change(bob, &o.Handle))
		equal(t, s.stat(name).Mode&modeBits, 0o777)
	}
}

// Each of these drops setgid if the caller is outside a group, unless it has CAP_FSETID.
func TestRootKeepsSetgidAsItWouldLocally(t *testing.T) {
	s := impersonating(t)
	for i, tc := range []struct {
		gid, mode, want uint32
		change          Change
	}{
		{8, 0o2666, 0o2666, Change{Set: SetUID, UID: 9}},
		{8, 0o2666, 0o2666, Change{Set: SetGID, GID: 9}},
		{8, 0o6666, 0o2666, Change{Set: SetGID, GID: 9}},
		{0, 0o6666, 0o2666, Change{Set: SetGID, GID: 9}},
		{8, 0o6676, 0o0676, Change{Set: SetGID, GID: 9}},
	} {
		name := fmt.Sprint(i)
		h := s.file(name, "", 0)
		must(t, errors.Join(unix.Chown(s.path(name), 7, int(tc.gid)), s.chmod(s.c, h, tc.mode)))
		if wcc, err := s.SetAttr(s.c, h, &tc.change, nil); err != nil || wcc.After.Mode != tc.want {
			t.Errorf("%o of group %d, after %+v: %o, %v", tc.mode, tc.gid, tc.change, wcc.After.Mode, err)
		}
	}
	must(t, errors.Join(unix.Chown(s.path(""), 7, 8), s.chmod(s.c, s.root, 0o2777)))
	for name, attr := range map[string]Change{"fifo": {Set: SetMode, Mode: 0o2775}, "given": {Set: SetMode | SetUID, Mode: 0o2775, UID: 9}} {
		o, _, err := s.Mknod(s.c, s.root, []byte(name), FIFO, Device{}, &attr)
		must(t, err)
		equal(t, [2]uint32{o.Attr.GID, o.Attr.Mode}, [2]uint32{8, 0o2775})
	}
}

func TestWhoMayWriteMaySetThePresentTime(t *testing.T) {
	s := impersonating(t)
	open, closed := s.file("open", "", 0o666), s.file("closed", "", 0o644)
	for _, set := range []Field{SetMtimeNow, SetMtimeNow | SetAtimeNow, SetMtimeNow | SetSize, SetSize} {
		must(t, second(s.SetAttr(s.c, open, &Change{Set: SetMtime, Mtime: Time{Sec: 5}}, nil)))
		wcc, err := s.SetAttr(bob, open, &Change{Set: set}, nil)
		if err != nil || wcc.After.Mtime.Sec == 5 {
			t.Errorf("%b: %v, %v", set, wcc.After.Mtime, err)
		}
		fails(t, second(s.SetAttr(bob, closed, &Change{Set: set}, nil)), unix.EACCES)
	}
	fails(t, second(s.SetAttr(bob, open, &Change{Set: SetMtime}, nil)), unix.EPERM)
	fails(t, second(s.SetAttr(bob, open, &Change{Set: SetAtime | SetMtimeNow}, nil)), unix.EPERM)
}

func TestRightsAreWithdrawn(t *testing.T) {
	t.Parallel()
	s := impersonating(t)
	h := s.file("f", "data", 0o666)
	must(t, errors.Join(second(s.read(bob, h)), s.write(bob, h, "x"), s.chmod(s.c, h, 0o644)))
	fails(t, s.write(bob, h, "x"), unix.EACCES)
	must(t, second(s.read(bob, h)))
	must(t, unix.Chmod(s.path("f"), 0o600))
	equal(t, s.rights(bob, h), 0)
	wait.Eventually(t, "a chmod on the server counts", func() bool { return errors.Is(second(s.read(bob, h)), unix.EACCES) })
}

func TestNoThreadKeepsACallersIdentity(t *testing.T) {
	s := impersonating(t)
	var calls sync.WaitGroup
	shared := s.file("shared", "", 0o666)
	for id := range uint32(64) {
		calls.Go(func() {
			c := user(5000+id, 6000+id)
			c.Async = true
			o, _, err := s.Mkdir(c, s.root, fmt.Append(nil, id), &Change{})
			if err = errors.Join(err, s.write(c, shared, "x")); err != nil || o.Attr.UID != c.UID || o.Attr.GID != c.GID {
				t.Errorf("%d made %+v: %v", c.UID, o.Attr, err)
			}
		})
	}
	calls.Wait()
	s.stop()
	wait.Eventually(t, "those threads end", func() bool {
		tasks, _ := filepath.Glob("/proc/self/task/*/status")
		for _, task := range tasks {
			if text, _ := os.ReadFile(task); strings.Contains(string(text), "Uid:\t0\t0\t0\t50") {
				return false
			}
		}
		return len(tasks) > 0
	})
}

func TestPanicOnAThreadReachesItsCall(t *testing.T) {
	s := impersonating(t)
	defer func() {
		if cause := fmt.Sprint(recover()); !strings.Contains(cause, "on purpose") {
			t.Errorf("the call recovered %q", cause)
		}
		if err := s.as(&ann.Cred, func() error { return nil }); err != nil {
			t.Errorf("the next call: %v", err)
		}
	}()
	_ = s.as(&ann.Cred, func() error { panic("on purpose") })
}

func TestACLs(t *testing.T) {
	s := newSite(t)
	s.mkdirAll("d")
	d := s.find("d")
	acl := []ACLEntry{{ACLOther, 0, 0}, {ACLMask, 7, 0}, {ACLGroupObj, 0, 0}, {ACLUserObj, 7, 0}, {ACLUser, 6, bob.UID}}
	for id := range uint32(40) {
		acl = append(acl, ACLEntry{ACLGroup, 4, 9000 - id})
	}
	_, err := s.SetACL(s.c, d, ACLs{Default: acl})
	if errors.Is(err, unix.EOPNOTSUPP) {
		t.Skip("the filesystem has no ACLs")
	}
	must(t, err)
	f := s.create(s.c, d, "f", 0o666)
	got, _, err := s.GetACL(s.c, &f.Handle)
	must(t, err)
	if len(got.Access) != len(acl) || got.Access[1] != acl[4] || got.Default != nil || f.Attr.Mode != 0o660 {
		t.Errorf("inherited %v, mode %o", got, f.Attr.Mode)
	}
	fails(t, second(s.SetACL(s.c, &f.Handle, ACLs{Default: acl})), unix.EACCES)
	fails(t, second(s.SetACL(s.c, &f.Handle, ACLs{Access: acl[:2]})), unix.EINVAL)
	must(t, s.write(bob, &f.Handle, "x"))
	must(t, second(s.SetACL(s.c, &f.Handle, ACLs{Access: []ACLEntry{}, Default: []ACLEntry{}})))
	got, _, err = s.GetACL(s.c, &f.Handle)
	must(t, err)
	equal(t, fmt.Sprint(got.Access), fmt.Sprint([]ACLEntry{{ACLUserObj, 6, 0}, {ACLGroupObj, 6, 0}, {ACLOther, 0, 0}}))
	if s.Impersonates() {
		fails(t, s.write(bob, &f.Handle, "x"), unix.EACCES)
		fails(t, second(s.SetACL(bob, &f.Handle, ACLs{Access: acl})), unix.EPERM)
	}
}

func FuzzParseACL(f *testing.F) {
	f.Add(formatACL([]ACLEntry{{ACLUserObj, 7, 0}, {ACLUser, 6, 5}}))
	f.Fuzz(func(t *testing.T, b []byte) {
		if acl, err := parseACL(b); err == nil {
			equal(t, len(formatACL(acl)), len(b))
		}
	})
}
