package localfs

import (
	"errors"
	"math/rand/v2"
	"os"
	"testing"

	"golang.org/x/sys/unix"
)

func judging(t *testing.T) *site {
	s := impersonating(t)
	if !s.volume().judges {
		t.Skip("the kernel is asked here")
	}
	return s
}

func randomACL(random *rand.Rand, id func() uint32) []ACLEntry {
	perm := func() uint16 { return uint16(random.IntN(8)) }
	acl := []ACLEntry{{ACLUserObj, perm(), 0}, {ACLGroupObj, perm(), 0}, {ACLOther, perm(), 0}}
	if random.IntN(3) == 0 {
		return acl // only a mode
	}
	first := id()
	return append(acl, ACLEntry{ACLMask, perm(), 0}, ACLEntry{ACLUser, perm(), id()}, ACLEntry{ACLGroup, perm(), first}, ACLEntry{ACLGroup, perm(), first + 1})
}

// The kernel is the judge of the rules, of what ACCESS says, and of who may read and write.
func TestRulesAgreeWithTheKernel(t *testing.T) {
	s := judging(t)
	s.c.Async = true
	s.mkdirAll("d")
	random := rand.New(rand.NewPCG(1, 2))
	id := func() uint32 { return random.Uint32N(5) }
	for name, h := range map[string]*Handle{"f": s.file("f", "data", 0), "d": s.find("d")} {
		f := s.open(h)
		for range 300 {
			acl := randomACL(random, id)
			must(t, os.Chown(s.path(name), int(id()), int(id())))
			attr, err := s.SetACL(s.c, h, ACLs{Access: acl})
			if errors.Is(err, unix.EOPNOTSUPP) {
				t.Skip("the filesystem has no ACLs")
			}
			must(t, err)
			for range 8 {
				c := user(id(), id(), []uint32{id(), id()}[:random.IntN(3)]...)
				c.Async = true
				kernel, err := f.askKernel(&c.Cred, cachedRights{ownership: ownershipOf(&attr)})
				must(t, err)
				got, want := [3]bool{s.rights(c, h) == rightsOf(kernel.allowed, attr.Type, false)}, [3]bool{true}
				if owner := c.UID == attr.UID; attr.Type == Regular {
					got[1], want[1] = second(s.read(c, h)) == nil, owner || kernel.allowed&(unix.R_OK|unix.X_OK) != 0
					got[2], want[2] = s.write(c, h, "x") == nil, owner || kernel.allowed&unix.W_OK != 0
				}
				if got != want {
					t.Fatalf("%+v on %s of %d:%d with %v, where the kernel allows %o: got %v, want %v", c.Cred, name, attr.UID, attr.GID, acl, kernel.allowed, got, want)
				}
			}
		}
		f.Close()
	}
}

func TestManyUsersShareAFileWithoutThreads(t *testing.T) {
	s := judging(t)
	h := s.file("f", "data", 0o666)
	before := s.Stats().Handoffs
	for id := range uint32(5000) {
		c := user(10_000+id, 10_000+id)
		must(t, errors.Join(third(s.Lookup(c, s.root, []byte("f"))), second(s.read(c, h)), third(s.Access(c, h, MayRead))))
		if s.self.plainWrites {
			must(t, s.write(c, h, "x"))
		}
	}
	if got := s.Stats(); got.Handoffs != before || got.Descriptors > 4 {
		t.Errorf("%+v", got)
	}
}

// A call may read the attributes before a chmod, and note the rights that follow from them after it.
func TestRightsFromBeforeAChmodOpenNoDescriptor(t *testing.T) {
	s := judging(t)
	h := s.file("f", "data", 0o644)
	f := s.open(h)
	defer f.Close()
	before, err := f.stat()
	must(t, errors.Join(err, s.chmod(s.c, h, 0o600), second(f.permitted(bob, &before, false)), second(s.read(s.c, h))))
	fails(t, second(s.read(bob, h)), unix.EACCES)
}
