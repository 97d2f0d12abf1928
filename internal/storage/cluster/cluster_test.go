package cluster

import (
	"bufio"
	"fmt"
	"io"
	"os"
	"os/exec"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/nfsrdma/nfsrdma/internal/storage/state"
)

// asMember makes the test binary a member of the directory that it names.
const asMember = "NFSRDMA_TEST_AS_MEMBER"

func TestMain(m *testing.M) {
	if dir := os.Getenv(asMember); dir != "" {
		serve(dir)
		return
	}
	os.Exit(m.Run())
}

func must[T any](value T, err error) T {
	if err != nil {
		panic(err)
	}
	return value
}

// lockFile takes a client's lock, and waits for it.
func lockFile(path string) *os.File {
	f := must(os.OpenFile(path, os.O_RDWR|os.O_CREATE, 0o600))
	for {
		if err := unix.FcntlFlock(f.Fd(), unix.F_OFD_SETLKW, &unix.Flock_t{Type: unix.F_WRLCK}); err != unix.EINTR {
			return must(f, err)
		}
	}
}

// serve holds a lock on a descriptor far below the directory's, and one far above, until its input ends.
func serve(dir string) {
	var files []*os.File
	open := func(name string) {
		for i := range 200 {
			files = append(files, lockFile(fmt.Sprint(dir, "/", name, i)))
		}
	}
	open("below")
	d := must(Open(dir+"/cluster", [state.KeySize]byte{}))
	must(d.Add("child", Settled))
	open("above")
	fmt.Println("ready")
	_, _ = io.Copy(io.Discard, os.Stdin)
	for _, f := range files {
		f.Close()
	}
	d.Close()
}

func TestAMemberIsGoneBeforeItsLocksAreFree(t *testing.T) {
	for _, file := range []string{"below0", "above199"} {
		dir := t.TempDir()
		must(0, os.Mkdir(dir+"/cluster", 0o700))
		child := exec.CommandContext(t.Context(), must(os.Executable()))
		child.Env, child.Stderr = append(os.Environ(), asMember+"="+dir), os.Stderr
		defer must(child.StdinPipe()).Close()
		out := bufio.NewReader(must(child.StdoutPipe()))
		must(0, child.Start())
		must(out.ReadString('\n'))

		d := must(Open(dir+"/cluster", [state.KeySize]byte{}))
		defer d.Close()
		m := must(d.Members())[0]
		if s, claimed := must(m.State()), must(m.Claim()); s != Settled || claimed {
			t.Fatalf("alive, it is %s, and claimed is %v", s, claimed)
		}
		go func() { _ = child.Process.Kill() }()
		defer lockFile(dir + "/" + file).Close()
		if s := must(m.State()); s != Gone {
			t.Errorf("its lock of %s is free, and it is %s", file, s)
		}
		_ = child.Wait() // it is killed
		if !must(m.Claim()) {
			t.Error("dead, it cannot be claimed")
		}
	}
}

func TestFindSeesRecordsThatMoveMeanwhile(t *testing.T) {
	d := must(Open(t.TempDir(), [state.KeySize]byte{}))
	defer d.Close()
	self, other := must(d.Add("self", Recovering)), must(d.Add("other", Settled))
	var late *Member
	found := must(d.Find(self, func(m *Member) (bool, error) {
		if late == nil && m.Is(other) {
			late = must(d.Add("late", Recovering))
		}
		s, err := m.State()
		return s != Settled, err
	}))
	if found == nil || !found.Is(late) {
		t.Errorf("found %v, want %v", found, late)
	}
}
