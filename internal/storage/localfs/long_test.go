package localfs

import (
	"fmt"
	"os"
	"testing"

	"golang.org/x/sys/unix"
)

// overlay mounts one at "m" with lasting handles, which hold 24 bytes and then the handle of a layer's file.
func (s *site) overlay(lower, upper string) {
	const name = "m"
	s.t.Helper()
	s.mkdirAll(upper + "/upper")
	s.mkdirAll(upper + "/work")
	s.mountAt(name, "none", "overlay", 0,
		fmt.Sprintf("index=on,nfs_export=on,lowerdir=%s/lower,upperdir=%[2]s/upper,workdir=%[2]s/work", s.path(lower), s.path(upper)))
}

func TestMountedLongHandlesOpenWithoutAScan(t *testing.T) {
	for _, fstype := range []string{"ext4", "btrfs"} { // handles of 32 bytes, as Lustre's are, and of 44
		for export, path := range map[string]string{"": "m/d/f", "m": "d/f"} {
			t.Run(fstype+"/"+export, func(t *testing.T) {
				s := mounter(t)
				s.attach(fstype, 0, "../layers")
				s.put("../layers/lower/d/f", "data", 0o644)
				s.overlay("../layers", "../layers")
				s.exports, s.c.CrossMounts = []Export{{Path: s.path(export)}}, true
				s.restart()
				s.root = s.mount(0)
				h := s.find(path)
				s.move("m/d/f", "m/g")
				s.restart()
				s.holds(h, "data")
				equal(t, s.Stats().Scans, 0)
				equal(t, s.logged.has("WARN"), false)

				// A server that may not open handles still finds the file.
				s.restart()
				s.self.opensHandles = false
				s.holds(h, "data")
				must(t, os.Remove(s.path("m/g")))
				s.restart()
				s.is(h, unix.ESTALE)
			})
		}
	}
}

// The first files of two new btrfs disks have handles that differ only where the roots' do.
func TestMountedLongHandlesOfAReplacedChildAreStale(t *testing.T) {
	s := mounter(t)
	s.c.CrossMounts = true
	s.attach("btrfs", 0, "../first")
	s.attach("btrfs", 1, "../second")
	s.put("../first/lower/f", "first", 0o644)
	s.put("../second/lower/f", "second", 0o644)
	s.overlay("../first", "../first")
	h := s.find("m/f")
	equal(t, h.kind(), kindPacked)
	s.unmount("m")
	s.overlay("../second", "../second")
	s.restart()
	s.is(h, unix.ESTALE)
}

// The handles of a lower layer on another disk have little in common with the root's.
func TestMountedHandlesThatCannotFitAreReported(t *testing.T) {
	s := mounter(t)
	s.attach("ext4", 0, "../first")
	s.attach("ext4", 1, "../second")
	s.put("../first/lower/f", "data", 0o644)
	s.overlay("../first", "../second")
	s.c.CrossMounts = true
	h := s.find("m/f")
	equal(t, s.logged.has("give this directory an export of its own"), true)
	s.restart()
	s.holds(h, "data")
	for export, want := range map[string]int{"": 1, "m": 0} {
		found, err := FindLongHandles(Export{Path: s.path(export)}, true)
		if err != nil || len(found) != want || want == 1 && found[0].Dir != s.path("m") {
			t.Errorf("exporting %q: %v, %v", export, found, err)
		}
	}
}

func FuzzPackedHandles(f *testing.F) {
	f.Add([]byte{3, 0x80, 1}, []byte{3, 4})
	f.Fuzz(func(t *testing.T, a, b []byte) {
		var h, base, back kernelHandle
		h.size, base.size = uint32(copy(h.b[:], a)), uint32(copy(base.b[:], b))
		must(t, back.unpack(h.pack(nil, &base), &base))
		equal(t, string(back.b[:back.size]), string(h.b[:h.size]))
		if len(a) > 0 && back.unpack(a, &base) == nil && int(back.size) > len(back.b) {
			t.Errorf("%x unpacks to %d bytes", a, back.size)
		}
	})
}
