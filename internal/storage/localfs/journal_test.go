package localfs

import (
	"bytes"
	"cmp"
	"fmt"
	"os/exec"
	"path/filepath"
	"runtime"
	"sync"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/nfsrdma/nfsrdma/internal/testing/wait"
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

func TestMountedNewFilesShareAFlush(t *testing.T) {
	const files = 5
	for _, failure := range []error{nil, unix.EIO} {
		eachDisk(t, func(t *testing.T, s *site, attach func(int)) {
			s.c.CrossMounts = true
			attach(0)
			dir := s.open(s.find("disk"))
			if dir.Close(); !dir.vol.journal.ordered() {
				t.Skip("each file is flushed by itself here")
			}
			// The first file's flush has reached the disk before the others are made, but does not return yet.
			var synced []string
			flushed, proceed := make(chan struct{}), make(chan struct{})
			s.sync = func(fd int, how Stability) error {
				path, _ := pathOf(fd)
				err := syncFile(fd, how)
				if synced = append(synced, filepath.Base(path)); len(synced) > 1 {
					return cmp.Or(err, failure)
				}
				close(flushed)
				<-proceed
				return err
			}
			var calls sync.WaitGroup
			for i := range files {
				calls.Go(func() {
					if _, _, err := s.Create(s.c, &dir.handle, fmt.Append(nil, i), &CreateHow{}); i > 0 {
						fails(t, err, failure)
					}
				})
				<-flushed
				wait.Eventually(t, "the call waits for its flush", func() bool {
					stacks := make([]byte, 1<<20)
					return bytes.Count(stacks[:runtime.Stack(stacks, true)], []byte("sync.(*Cond).Wait(")) >= i
				})
			}
			close(proceed)
			calls.Wait()
			equal(t, fmt.Sprint(synced), fmt.Sprint([]int{0, files - 1}))
			must(t, exec.CommandContext(t.Context(), "cp", "--sparse=always", s.base+"/0", s.base+"/1").Run())
			s.unmount("disk")
			attach(1)
			for i := range files {
				s.stat(fmt.Sprint("disk/", i))
			}
		})
	}
}
