package localfs

import (
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"syscall"
	"testing"

	"golang.org/x/sys/unix"
)

// eachDisk runs a test for each type of filesystem that this machine can make and
// mount. attach mounts the disk of the given number at "disk".
func eachDisk(t *testing.T, test func(t *testing.T, s *site, attach func(disk int))) {
	for _, fstype := range []string{"btrfs", "ext4", "xfs"} {
		t.Run(fstype, func(t *testing.T) {
			s := mounter(t)
			test(t, s, func(disk int) { s.attach(fstype, disk, "disk") })
		})
	}
}

// attach mounts the disk of the given number at name, and makes it first if need be.
func (s *site) attach(fstype string, disk int, name string) {
	const script = `[ -e "$1" ] || { truncate -s 300M "$1"; mkfs.$2 -q "$1"; }; mount -o loop "$1" "$3"`
	if !inFirstUserNamespace() {
		s.t.Skip("only root can mount a disk")
	}
	s.mkdirAll(name)
	s.t.Cleanup(func() { _ = unix.Unmount(s.path(name), unix.MNT_DETACH) })
	if out, err := exec.CommandContext(s.t.Context(), "sh", "-ec", script, "-", fmt.Sprint(s.base, "/", disk), fstype, s.path(name)).CombinedOutput(); err != nil {
		s.t.Skipf("no such disk can be made here: %v: %s", err, out)
	}
}

func TestMountedDisksKeepTheirOwnHandles(t *testing.T) {
	eachDisk(t, func(t *testing.T, s *site, attach func(int)) {
		s.c.CrossMounts = true
		outer, own := s.exports, []Export{{Path: s.path("disk")}}
		serve := func(exports []Export) {
			s.exports = exports
			s.restart()
			s.root = s.mount(0)
		}
		attach(0)
		crossed := s.file("disk/f", "first", 0o644)
		serve(own)
		direct := s.find("f")
		equal(t, [2]kind{crossed.kind(), direct.kind()}, [2]kind{kindKernel, kindKernel})
		s.unmount("disk")

		attach(1)
		s.put("disk/f", "second", 0o644)
		s.is(direct, unix.ESTALE)
		serve(outer)
		s.is(crossed, unix.ESTALE)

		// The second disk stays mounted, so the first comes back under another device number.
		before := s.stat("disk/f").Dev
		busy, err := os.Open(s.path("disk"))
		must(t, err)
		defer busy.Close()
		s.stop()
		must(t, unix.Unmount(s.path("disk"), unix.MNT_DETACH))
		attach(0)
		equal(t, s.stat("disk/f").Dev != before, true)
		serve(outer)
		s.holds(crossed, "first")
		serve(own)
		s.holds(direct, "first")
		equal(t, *s.find("f"), *direct)
	})
}

func TestMountedDiskThatFailsLeavesOtherVerifiersAlone(t *testing.T) {
	eachDisk(t, func(t *testing.T, s *site, attach func(int)) {
		s.c.CrossMounts = true
		attach(0)
		verifiers := func(h *Handle) (w, c Verifier) {
			written, err := s.Write(s.c, h, 0, []byte("x"), Unstable)
			must(t, err)
			c, _, err = s.Commit(s.c, h)
			must(t, err)
			return written.Verifier, c
		}
		healthy, failing := s.file("f", "", 0o644), s.file("disk/f", "", 0o644)
		kept, _ := verifiers(healthy)
		lost, _ := verifiers(failing)
		s.sync = func(int, Stability) error { return unix.EIO }
		fails(t, third(s.Commit(s.c, failing)), unix.EIO)
		s.sync = syncFile
		s.forget()
		if w, c := verifiers(healthy); w != kept || c != kept {
			t.Errorf("the healthy disk's verifier went from %x to %x and %x", kept, w, c)
		}
		if w, c := verifiers(failing); w == lost || c != w {
			t.Errorf("the failed disk's verifier went from %x to %x and %x", lost, w, c)
		}
	})
}

// A copy of the disk's image is what a power cut would leave.
func TestMountedSpecialFilesAreStableWithoutOthersData(t *testing.T) {
	for _, fileType := range []Type{Symlink, FIFO, Socket} {
		eachDisk(t, func(t *testing.T, s *site, attach func(int)) {
			s.c.CrossMounts = true
			attach(0)
			path := s.path("disk/special")
			if fileType == Symlink {
				must(t, os.Symlink("nowhere", path))
			} else {
				must(t, unix.Mknod(path, typeBits[fileType], 0))
			}
			h := s.find("disk/special")
			must(t, second(s.SetAttr(s.c, s.find("disk"), &Change{Set: SetMode, Mode: 0o755}, nil)))
			s.syncAll = func(int) error { return errors.New("it waits for everyone's data") }
			closes := s.watchCloses("disk")
			must(t, second(s.SetAttr(s.c, h, &Change{Set: SetMtime | SetUID, Mtime: Time{5, 6}, UID: 7}, nil)))
			must(t, exec.CommandContext(t.Context(), "cp", "--sparse=always", s.base+"/0", s.base+"/1").Run())
			equal(t, closes(), 0)
			s.unmount("disk")
			attach(1)
			if got := s.stat("disk/special"); got.Uid != 7 || got.Mtim != (unix.Timespec{Sec: 5, Nsec: 6}) {
				t.Errorf("type %v: the disk has the owner %d and the time %v", fileType, got.Uid, got.Mtim)
			}
		})
	}
}

// The tests of handles, cookies and rights run again on each type of filesystem.
func TestMountedDisksPassTheSameTests(t *testing.T) {
	again := func(t *testing.T, s *site) {
		const pattern = "^Test(Handles|Deleted|Subvolumes|Cookies|DotDot|ACLs|TheOwner|WritesClear|KnownChanges|Rules|Direct[AETW]|ChangesAre)"
		must(t, errors.Join(os.Chmod(filepath.Dir(s.base), 0o755), os.Chmod(s.base, 0o755), os.Chmod(s.path("disk"), 0o777)))
		t.Setenv("TMPDIR", s.path("disk"))
		rerun(t, roleDropped, pattern, &syscall.SysProcAttr{})
		rerun(t, roleNobody, pattern, &syscall.SysProcAttr{Credential: &syscall.Credential{Uid: nobody, Gid: nobody}})
	}
	eachDisk(t, func(t *testing.T, s *site, attach func(int)) {
		attach(0)
		again(t, s)
	})
	t.Run("tmpfs", func(t *testing.T) {
		s := mounter(t)
		if !inFirstUserNamespace() {
			t.Skip("there is no other user to become")
		}
		s.tmpfs("disk")
		again(t, s)
	})
}
