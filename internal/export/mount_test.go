package export_test

import (
	"bytes"
	"errors"
	"os"
	"strings"
	"testing"
	"time"

	"github.com/nfsrdma/nfsrdma/internal/export"
	"github.com/nfsrdma/nfsrdma/internal/export/exporttest"
	"github.com/nfsrdma/nfsrdma/internal/nfs/nfsproto"
)

// linkedSite exports a to the host home, a/ro and c to it as well, and b to another.
func linkedSite(t *testing.T, cfg export.Config) *exporttest.Site {
	t.Helper()
	s := exporttest.NewSite(t, "", cfg)
	for _, dir := range []string{"a/d/e", "a/ro", "c", "out/dir"} {
		exporttest.Must(t, os.MkdirAll(s.Path(dir), 0o755))
	}
	for link, target := range map[string]string{
		"out/abs": "$D/a", "out/rel": "../a/d", "out/chain": "rel", "out/site": "..", "out/b": "../b", "out/loop": "loop",
		"out/dangling": "none", "out/around": "rel/../ro", "out/away": "dir",
		"a/to-c": "../c", "a/to-ro": "ro", "a/to-b": "../b", "a/back": "$D/out/rel", "a/deep": "d/e", "a/around": "deep/..",
		"a/away": "../out", "a/probe-dir": "../out/dir/../../c", "a/probe-none": "../out/none/../../c", "a/probe-link": "../out/rel/../../c",
		"b/to-a": "../a",
	} {
		exporttest.Must(t, os.Symlink(strings.ReplaceAll(target, "$D", s.Dir), s.Path(link)))
	}
	s.Reload("$D/a 192.0.2.1(rw)\n$D/a/ro 192.0.2.1(ro)\n$D/c 192.0.2.1(rw)\n$D/b 192.0.2.2(rw)")
	return s
}

func TestMountJudgesTheResolvedPath(t *testing.T) {
	s := linkedSite(t, export.Config{})
	for name, resolved := range map[string]string{
		"out/abs": "a", "out/abs/d/e": "a/d/e", "out/rel": "a/d", "out/chain/e": "a/d/e", "out/site/c": "c", "out/around": "a/ro",
		"a/to-c": "c", "a/to-ro": "a/ro", "a/back": "a/d", "a/around": "a/d", "b/to-a/d": "a/d",
	} {
		root, status := tryMount(s, from(home), s.Path(name))
		if status != nfsproto.OK || !bytes.Equal(root.Bytes(), s.Mount(from(home), resolved)) {
			t.Errorf("%s: %q, want the handle of %s", name, status, resolved)
		}
	}
	if _, status := tryMount(s, from(home), s.Path("out/abs/none")); status != nfsproto.ErrNoEnt {
		t.Errorf("a name that the export lacks: %q", status)
	}
}

func TestMountRevealsNothingOutside(t *testing.T) {
	s := linkedSite(t, export.Config{})
	exporttest.Must(t, os.WriteFile(s.Path("out/file"), nil, 0o644))
	for _, name := range []string{
		"out", "out/dir", "out/none", "out/file", "out/file/x", "out/loop", "out/dangling", "out/away", "out/b", "out/b/none",
		"out/" + strings.Repeat("x", 256), "out/\x00", "a/to-b", "a/to-b/none", "a/away/dir", "a/away/none", "a/away/file",
		"a/probe-dir", "a/probe-none", "a/probe-link",
	} {
		if _, status := tryMount(s, from(home), s.Path(name)); status != nfsproto.ErrAccess {
			t.Errorf("%q: %q", name, status)
		}
	}
	for _, name := range []string{"dir", "none", "file", "rel", "loop"} {
		if _, status := tryMount(s, from(home), s.Path("out")+"/"+name+"/../../c"); status != nfsproto.OK {
			t.Errorf("going into %s and out again: %q", name, status)
		}
	}
	if _, status := tryMount(s, from(home), "/proc/self/root"+s.Path("a")); status != nfsproto.ErrAccess {
		t.Errorf("by way of a process: %q", status)
	}
}

func TestLinkIntoAnExportThatAppearsLate(t *testing.T) {
	s := exporttest.NewSite(t, "", export.Config{})
	exporttest.Must(t, os.Symlink("a/disk", s.Path("data")))
	s.Reload("$D/data *(rw)")
	exporttest.Must(t, errors.Join(os.MkdirAll(s.Path("a/disk/d"), 0o755), os.Symlink(s.Path("a/disk/d"), s.Path("data/link"))))
	if !bytes.Equal(s.Mount(from(home), "data/link"), s.Mount(from(home), "a/disk/d")) {
		t.Error("a link and its target have different handles")
	}
}

func TestAMistakeLetsNoStrangerCauseALookUp(t *testing.T) {
	s := exporttest.NewSite(t, "", export.Config{})
	s.Restart("$D/a 192.0.2.0/24(rw,anonuid=x)")
	s.Policy.ReadLinksWith(func(name string) (string, error) {
		t.Errorf("%s is read", name)
		return os.Readlink(name)
	})
	if _, status := tryMount(s, from("198.51.100.1:700"), s.Path("out")); status != nfsproto.ErrAccess {
		t.Errorf("got %q", status)
	}
}

func TestHungPathOutsideStallsNoOtherMount(t *testing.T) {
	s := linkedSite(t, export.Config{LinkPatience: time.Hour})
	entered, disk, status := make(chan struct{}), make(chan struct{}), make(chan nfsproto.Status)
	s.Policy.ReadLinksWith(func(name string) (string, error) {
		if name == s.Path("out/hung") {
			entered <- struct{}{}
			<-disk
		}
		return os.Readlink(name)
	})
	if _, status := tryMount(s, from("198.51.100.1:700"), s.Path("out/hung")); status != nfsproto.ErrAccess {
		t.Errorf("a stranger: %q", status)
	}
	go func() {
		_, got := tryMount(s, from(home), s.Path("out/hung"))
		status <- got
	}()
	<-entered
	s.Mount(from(home), "a/d")
	s.Mount(from(home), "out/rel")
	close(disk)
	if got := <-status; got != nfsproto.ErrAccess {
		t.Errorf("the path that hung: %q", got)
	}
}
