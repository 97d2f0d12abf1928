package localfs

import (
	"os/exec"
	"testing"

	"golang.org/x/sys/unix"
)

// A copy of the disk's image is what a power cut would leave.
func TestMountedNewFilesAreStableAfterOneFlush(t *testing.T) {
	name, verifier := []byte("new"), [8]byte{3: 9, 7: 5}
	for kind, create := range map[string]func(s *site, dir *Handle) (Object, WCC, error){
		"file": func(s *site, dir *Handle) (Object, WCC, error) {
			return s.Create(s.c, dir, name, &CreateHow{Attr: Change{Set: SetMode | SetUID | SetMtime, Mode: 0o640, UID: 7, Mtime: Time{Sec: 9}}})
		},
		"exclusive": func(s *site, dir *Handle) (Object, WCC, error) {
			return s.Create(s.c, dir, name, &CreateHow{Mode: Exclusive, Verifier: verifier})
		},
		"directory": func(s *site, dir *Handle) (Object, WCC, error) {
			return s.Mkdir(s.c, dir, name, &Change{Set: SetMode | SetUID | SetMtime, Mode: 0o750, UID: 7, Mtime: Time{Sec: 9}})
		},
	} {
		t.Run(kind, func(t *testing.T) {
			eachDisk(t, func(t *testing.T, s *site, attach func(int)) {
				s.c.CrossMounts = true
				attach(0)
				dir := s.find("disk")
				must(t, s.chmod(s.c, dir, 0o777))
				before := s.Stats().Syncs
				made, _, err := create(s, dir)
				must(t, err)
				equal(t, s.Stats().Syncs, before+1)
				must(t, exec.CommandContext(t.Context(), "cp", "--sparse=always", s.base+"/0", s.base+"/1").Run())
				s.unmount("disk")
				attach(1)
				if got := s.stat("disk/new"); got.Uid != made.Attr.UID || got.Mode&modeBits != made.Attr.Mode || got.Mtim != (unix.Timespec{Sec: 9}) {
					t.Errorf("the disk has the owner %d, the mode %o and the time %v, and not %+v", got.Uid, got.Mode, got.Mtim, made.Attr)
				}
			})
		})
	}
}
