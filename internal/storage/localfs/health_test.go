package localfs

import (
	"fmt"
	"os"
	"strings"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/moby/sys/mountinfo"

	"github.com/nfsrdma/nfsrdma/internal/testing/wait"
)

// becomes examines until the last export's diagnosis says so.
func (s *site) becomes(want string) {
	s.t.Helper()
	wait.Eventually(s.t, "the export "+want, func() bool {
		s.Examine()
		wait.Eventually(s.t, "the checks end", func() bool { return s.examiner.running.Load() == 0 })
		return strings.HasPrefix(s.Diagnose(s.exports[len(s.exports)-1].ID()).String(), want)
	})
}

func TestMissingDirectoryIsDiagnosed(t *testing.T) {
	s := newSite(t)
	s.becomes("is available")
	must(t, os.Rename(s.path(""), s.base+"/away"))
	s.becomes("is missing: there is no such directory")
	must(t, os.Symlink("away", s.path("")))
	s.becomes("is missing: its path now leads elsewhere")
	must(t, s.ChangeExports(s.exports))
	fails(t, second(s.Mount(s.c, s.exports[0].ID(), "")), unix.EAGAIN)
	must(t, os.Remove(s.path("")))
	must(t, os.Rename(s.base+"/away", s.path("")))
	s.becomes("is available")
	equal(t, s.logged.has("export is missing, and its clients wait") && s.logged.has("export is available again"), true)
}

func TestUnexpectedErrorIsDiagnosedInItsOwnWords(t *testing.T) {
	s := newSite(t)
	s.becomes("is available")
	must(t, os.Rename(s.path(""), s.base+"/away"))
	must(t, os.Symlink(s.path(""), s.path("")))
	s.becomes(fmt.Sprintf("is failing: its filesystem answers %q", unix.ELOOP.Error()))
	must(t, os.Remove(s.path("")))
	must(t, os.Rename(s.base+"/away", s.path("")))
	s.becomes("is available")
}

func TestMountedDiskThatGoesIsDiagnosed(t *testing.T) {
	s := mounter(t)
	root := s.onItsOwnDisk(Export{})
	s.unmount("disk")
	s.becomes("is missing: its filesystem is not mounted")
	must(t, s.ChangeExports(s.exports))
	equal(t, s.Diagnose(s.exports[1].ID()).Condition, Missing)

	// A new start knows nothing of that disk, until a client asks for it.
	s.restart()
	s.becomes("is available")
	fails(t, second(s.GetAttr(s.c, root)), unix.EAGAIN)
	s.becomes("is missing: clients ask for a filesystem")

	s.exports[1].Mountpoint = s.path("disk")
	must(t, s.SetExports(s.exports))
	s.becomes("is missing: " + s.path("disk") + " is not mounted")
	s.tmpfs("disk")
	s.becomes("is available")
}

func TestMountedDiskThatIsIdleIsLeftAlone(t *testing.T) {
	s := mounter(t)
	s.onItsOwnDisk(Export{})
	e, err := s.export(s.exports[1].ID())
	must(t, err)
	isChecked := func() bool {
		before := e.health.checked
		s.becomes("is available")
		return e.health.checked != before
	}
	equal(t, isChecked(), true)
	equal(t, isChecked(), false)
	s.tmpfs("elsewhere")
	equal(t, isChecked(), false)
	s.mount(1)
	equal(t, isChecked(), true)

	// An automount that expires changes the mounts, and a look would bring it back.
	s.examiner.mounts.byPoint[s.path("")] = []*mountinfo.Info{{FSType: "autofs"}}
	equal(t, isChecked(), false)
}

func TestCallHangsSoonerIfItsDiskDoesNothing(t *testing.T) {
	s := newSite(t)
	defer func(original func(uint64) string) { completedRequests = original }(completedRequests)
	requests := 0
	// foundAfter returns when a call that never ends counts as hung, or -1.
	foundAfter := func(device func(uint64) string) time.Duration {
		completedRequests = device
		var finder stallFinder
		for at := time.Duration(0); at < 2*slowestCall; at += ExamineEvery {
			if len(finder.find(s.FS, at)) > 0 {
				return at
			}
		}
		return -1
	}
	stopped := func(uint64) string { return "7 7" }
	f := s.open(s.root)
	equal(t, foundAfter(stopped), hungAfter)
	equal(t, foundAfter(func(uint64) string { requests++; return fmt.Sprint(requests) }), slowestCall)
	equal(t, foundAfter(func(uint64) string { return "" }), slowestCall)
	pin := f.Pin(true)
	defer pin.Release()
	f.Close()
	equal(t, foundAfter(stopped), -1)
}

func TestSilentFilesystemIsHungAndHoldsUpNoReload(t *testing.T) {
	s := newSite(t)
	e, err := s.export(s.exports[0].ID())
	must(t, err)
	e.health.checking = now() - 2*hungAfter
	must(t, s.SetExports(s.exports)) // a new check would end the silence
	s.becomes("is hung")
	equal(t, s.logged.has("export is hung, and its clients wait"), true)
}
