package localfs

import (
	"errors"
	"os"
	"testing"

	"golang.org/x/sys/unix"
)

// A server that found no state where it left it would make a new key, and serve the old one.
func TestTheWayToASecretStays(t *testing.T) {
	s := newSite(t)
	s.put("disk/local/state/key", "secret", 0o600)
	s.put("disk/local/notes", "", 0o644)
	s.mkdirAll("home")
	must(t, errors.Join(os.Symlink("../hop/local", s.path("home/local")), os.Symlink(s.path("disk"), s.path("hop"))))
	s.cfg.Secrets = []string{s.path("home/local/state"), s.path("home/local/state/key")}
	s.restart()
	s.is(s.root, nil)
	home, disk, local := s.find("home"), s.find("disk"), s.find("disk/local")
	for _, step := range []struct {
		dir  *Handle
		name string
	}{{home, "local"}, {disk, "local"}, {s.root, "hop"}, {s.root, "home"}, {s.root, "disk"}} {
		fails(t, third(s.Rename(s.c, step.dir, []byte(step.name), step.dir, []byte("away"))), unix.EACCES)
	}
	fails(t, second(s.Remove(s.c, home, []byte("local"))), unix.EACCES)
	fails(t, third(s.Rename(s.c, local, []byte("notes"), s.root, []byte("hop"))), unix.EACCES)
	must(t, third(s.Rename(s.c, local, []byte("notes"), home, []byte("notes"))))
	must(t, second(os.Stat(s.cfg.Secrets[1])))
}

func TestASecretMayBeAPipe(t *testing.T) {
	r, w, err := os.Pipe()
	must(t, err)
	defer r.Close()
	defer w.Close()
	s := newSite(t, func(s *site) { s.cfg.Secrets = []string{procPath(int(r.Fd()))} })
	s.is(s.root, nil)
}

func TestMountedKernelInterfacesAreNotServed(t *testing.T) {
	s := mounter(t)
	s.c.CrossMounts = true
	s.mountAt("chroot/proc", "/proc", "", unix.MS_BIND|unix.MS_REC, "")
	equal(t, s.find("chroot/proc").kind(), kindCovered)
	s.exports = append(s.exports, Export{Path: s.path("chroot/proc")})
	s.restart()
	fails(t, second(s.Mount(s.c, s.exports[1].ID(), "")), unix.EACCES)
	equal(t, s.logged.has("export is missing"), false)
}

func TestMountedNoExecObeysACLs(t *testing.T) {
	s := mounter(t)
	if !s.Impersonates() {
		t.Skip("the server has one identity only")
	}
	s.mountAt("plain", "none", "tmpfs", 0, "")
	s.mountAt("noexec", s.path("plain"), "", unix.MS_BIND, "")
	must(t, unix.Mount("", s.path("noexec"), "", unix.MS_REMOUNT|unix.MS_BIND|unix.MS_NOEXEC, ""))
	s.c.CrossMounts = true
	judge, h := s.file("plain/f", "code", 0o755), s.find("noexec/f")
	// Each bit lets one entry execute. The kernel judges the same file on the plain mount.
	for bits := range uint16(1 << 5) {
		x := func(i int) uint16 { return bits >> i & 1 }
		_, err := s.SetACL(s.c, h, ACLs{Access: []ACLEntry{
			{ACLUserObj, 7, 0}, {ACLUser, x(0), 1001}, {ACLGroupObj, x(1), 0}, {ACLGroup, x(2), 3000}, {ACLMask, x(3) | 2, 0}, {ACLOther, x(4), 0},
		}})
		if errors.Is(err, unix.EOPNOTSUPP) {
			t.Skip("tmpfs has no ACLs")
		}
		must(t, err)
		for _, c := range []*Call{user(1001, 3000), user(1002, 0), user(1002, 3000), user(1002, 3000, 0), user(1002, 2002)} {
			c.CrossMounts = true
			equal(t, s.rights(c, h), s.rights(c, judge))
			fails(t, second(s.read(c, h)), second(s.read(c, judge)))
		}
	}
}

func TestMountedExportTakesItsFilesAtOnce(t *testing.T) {
	s := mounter(t)
	s.c.CrossMounts = true
	s.mkdirAll("m/beneath")
	beneath := s.find("m/beneath")
	s.is(beneath, nil)
	s.tmpfs("m")
	h := s.file("m/f", "", 0o666)
	must(t, s.write(s.c, h, "x"))
	must(t, s.SetExports(append(s.exports, Export{Path: s.path("m")})))
	fails(t, s.write(s.c, h, "x"), unix.ESTALE)
	if o, _, err := s.Lookup(s.c, beneath, []byte("..")); err == nil {
		t.Errorf("the outer export leads into the inner one, to %v", &o.Handle)
	}
}

// A container's volume, or a path that systemd makes writable, is a mount point
// even while it shows only the bare directory.
func TestMountedLateBehindABindMount(t *testing.T) {
	s := mounter(t)
	s.tmpfs("disk")
	s.mkdirAll("bare")
	s.mountAt("volume", s.path("disk"), "", unix.MS_BIND, "")
	s.exports = []Export{{Path: s.path("volume")}}
	s.restart()
	s.root = s.mount(0)
	s.put("disk/f", "data", 0o644)
	h := s.find("f")
	s.unmount("volume")
	s.mountAt("volume", s.path("bare"), "", unix.MS_BIND, "")
	s.restart()
	fails(t, second(s.GetAttr(s.c, h)), unix.EAGAIN)
	s.born -= lateMountTime
	s.is(h, unix.ESTALE)
	s.mountAt("volume", s.path("disk"), "", unix.MS_BIND, "")
	s.holds(h, "data")
}

// An export's path may pass through a directory that clients of another can change.
func TestAnExportIsNotRedirectedByALink(t *testing.T) {
	s := newSite(t, func(s *site) {
		s.put("pub/f", "data", 0o644)
		s.exports = append(s.exports, Export{Path: s.path("pub")})
	})
	inner, pub, old := s.mount(1), []byte("pub"), []byte("old")
	must(t, third(s.Rename(s.c, s.root, pub, s.root, old)))
	must(t, third(s.Symlink(s.c, s.root, pub, []byte(s.base), &Change{})))
	fails(t, second(s.Mount(s.c, s.exports[1].ID(), "")), unix.EAGAIN)
	s.becomes("is missing")
	equal(t, s.logged.has("reload"), true)

	must(t, errors.Join(second(s.Remove(s.c, s.root, pub)), third(s.Rename(s.c, s.root, old, s.root, pub))))
	equal(t, *s.mount(1), *inner)

	// The administrator's word is enough.
	s.move("pub", "old")
	must(t, errors.Join(os.Symlink("old", s.path("pub")), s.SetExports(s.exports)))
	equal(t, *s.mount(1), *inner)
}
