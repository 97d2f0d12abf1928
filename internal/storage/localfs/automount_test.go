package localfs

import (
	"fmt"
	"strings"
	"testing"

	"github.com/nfsrdma/nfsrdma/internal/storage/state"
)

func stateDir(t *testing.T) *state.Dir {
	dir, err := state.Open(t.TempDir() + "/state")
	must(t, err)
	t.Cleanup(func() { must(t, dir.Close()) })
	return dir
}

// Servers have written files like this. If the test fails, the code has to change back.
const mountLogVersion1 = "nfsrdmad mounts 1\n\"home/ann\"\n\".zfs/snapshot/a \\\"b\\\"\\n\\xff\"\n"

func TestMountLogFormatVersion1(t *testing.T) {
	const odd = ".zfs/snapshot/a \"b\"\n\xff"
	dir, l := stateDir(t), newMountLog()
	must(t, dir.Write(mountLogName, []byte(mountLogVersion1)))
	must(t, l.load(dir))
	equal(t, l.pathOf(childAt(odd)), odd)
	must(t, l.save(dir))
	saved, err := dir.Read(mountLogName)
	must(t, err)
	equal(t, string(saved), mountLogVersion1)
}

func TestMountLogForgetsTheOldest(t *testing.T) {
	l := newMountLog()
	path := func(i int) string { return fmt.Sprintf("%s%024d", strings.Repeat("d/", 500), i) }
	const fit = maxMountLog / 1024
	for i := range fit + 1 {
		l.note(path(i))
	}
	equal(t, [3]string{l.pathOf(childAt(path(0))), l.pathOf(childAt(path(1))), l.pathOf(childAt(path(fit)))}, [3]string{"", path(1), path(fit)})
}

func TestMountedFilesystemsAreRememberedAcrossRestarts(t *testing.T) {
	dir := stateDir(t)
	s := mounter(t)
	must(t, dir.Write(mountLogName, []byte("damaged")))
	s.cfg.State, s.c.CrossMounts = dir, true
	s.restart()
	equal(t, s.logged.has("mount points are not remembered"), true)
	s.tmpfs("d/m")
	h := s.find("d/m")
	s.restart()
	equal(t, s.mounts.pathOf(h.child()), "d/m")
}
