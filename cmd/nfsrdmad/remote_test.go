package main

import (
	"errors"
	"fmt"
	"io"
	"os"
	"os/exec"
	"regexp"
	"strings"
	"syscall"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/nfsrdma/nfsrdma/backend/verbs"
	"github.com/nfsrdma/nfsrdma/internal/nfs/nfsproto"
	"github.com/nfsrdma/nfsrdma/internal/testing/servertest"
	"github.com/nfsrdma/nfsrdma/internal/testing/transcript"
	"github.com/nfsrdma/nfsrdma/oncrpc"
)

// overBoth runs test for each transport. url names a file in dir, which is exported.
func overBoth(t *testing.T, test func(t *testing.T, dir string, url func(name string) string)) {
	servertest.Each(t, func(t *testing.T, s *servertest.Server) {
		test(t, s.Dir, func(name string) string { return s.URL(name).String() })
	})
}

func wantOutput(t *testing.T, got, pattern string) {
	t.Helper()
	if !regexp.MustCompile(`\A` + pattern + `\z`).MatchString(got) {
		t.Errorf("output is\n%s\nwhich does not match\n%s", got, pattern)
	}
}

func wantNames(t *testing.T, dir, want string) {
	t.Helper()
	entries, err := os.ReadDir(dir)
	servertest.Must(t, err)
	var names []string
	for _, e := range entries {
		names = append(names, e.Name())
	}
	if got := strings.Join(names, " "); got != want {
		t.Errorf("%s holds %q, want %q", dir, got, want)
	}
}

// onTerminal starts cmd with a terminal as its standard error. wait returns once
// all that it wrote is on the screen.
func onTerminal(t *testing.T, cmd *exec.Cmd) (screen *transcript.Text, wait func() error) {
	t.Helper()
	master, err := os.OpenFile("/dev/ptmx", os.O_RDWR|unix.O_NOCTTY, 0)
	servertest.Must(t, err)
	t.Cleanup(func() { master.Close() })
	fd := int(master.Fd())
	servertest.Must(t, unix.IoctlSetPointerInt(fd, unix.TIOCSPTLCK, 0))
	servertest.Must(t, unix.IoctlSetWinsize(fd, unix.TIOCSWINSZ, &unix.Winsize{Row: 24, Col: 100}))
	number, err := unix.IoctlGetInt(fd, unix.TIOCGPTN)
	servertest.Must(t, err)
	terminal, err := os.OpenFile(fmt.Sprint("/dev/pts/", number), os.O_RDWR|unix.O_NOCTTY, 0)
	servertest.Must(t, err)
	defer terminal.Close()
	cmd.Stderr = terminal
	servertest.Must(t, cmd.Start())
	screen, closed := new(transcript.Text), make(chan struct{})
	go func() { _, _ = io.Copy(screen, master); close(closed) }()
	return screen, func() error { <-closed; return cmd.Wait() }
}

// closedPort returns a loopback address that is ours, and that nothing listens on.
func closedPort(t *testing.T) string {
	fd, err := unix.Socket(unix.AF_INET, unix.SOCK_STREAM|unix.SOCK_CLOEXEC, 0)
	servertest.Must(t, err)
	t.Cleanup(func() { unix.Close(fd) })
	servertest.Must(t, unix.Bind(fd, &unix.SockaddrInet4{Addr: [4]byte{127, 0, 0, 1}}))
	name, err := unix.Getsockname(fd)
	servertest.Must(t, err)
	return fmt.Sprint("127.0.0.1:", name.(*unix.SockaddrInet4).Port)
}

func TestLs(t *testing.T) {
	overBoth(t, func(t *testing.T, dir string, url func(string) string) {
		servertest.Must(t, os.Mkdir(dir+"/d", 0o700))
		for _, name := range []string{"é b", ".hidden", "\x1b[2J\tx\n", "d/inner"} {
			writeFile(t, dir+"/"+name, "hello")
		}
		then := time.Date(2020, 2, 3, 4, 5, 0, 0, time.Local)
		servertest.Must(t, errors.Join(os.Symlink("d", dir+"/link"), os.Symlink("\a", dir+"/bell"),
			os.Chmod(dir+"/d/inner", os.ModeSetuid|os.ModeSticky|0o744), os.Chtimes(dir+"/d/inner", then, then)))

		wantOutput(t, succeeds(t, "ls", url("")), regexp.QuoteMeta(`"\x1b[2J\tx\n"`)+"\nbell\nd\nlink\né b\n")
		wantOutput(t, succeeds(t, "ls", "-la", url("")), `-.*"\n-.* \.hidden\nlrwxrwxrwx .* bell -> "\\a"\ndrwx------ .* d\nl.* link -> d\n-.* é b\n`)
		wantOutput(t, succeeds(t, "ls", url("link")), "inner\n")
		wantOutput(t, succeeds(t, "ls", "-l", url("link")), "l.* link -> d\n")
		wantOutput(t, succeeds(t, "ls", "-l", url("link/")), `-rwsr--r-T 1 \d+ \d+ 5 2020-02-03 04:05 inner\n`)
		wantOutput(t, succeeds(t, "ls", url("é b")), "é b\n")
		fails(t, []string{"ls", url("no\nne")}, `no\nne": no such file or directory`)
		fails(t, []string{"ls", url("d/inner/")}, "not a directory")
	})
}

func TestCp(t *testing.T) {
	overBoth(t, func(t *testing.T, dir string, url func(string) string) {
		here, back, content := t.TempDir(), t.TempDir(), strings.Repeat("0123456", 500_000)
		servertest.Must(t, os.Mkdir(here+"/d", 0o755))
		writeFile(t, here+"/d/large", content)
		writeFile(t, here+"/f", "small")
		succeeds(t, "cp", "-r", here+"/d", here+"/f", url(""))
		wantNames(t, dir, "d f")
		succeeds(t, "cp", "-rp", url("d"), url("f"), back)
		wantNames(t, back, "d f")
		if got, err := os.ReadFile(back + "/d/large"); err != nil || string(got) != content {
			t.Errorf("%d other bytes came back, %v", len(got), err)
		}

		piped := program(t, "cp", "/dev/stdin", url("piped"))
		piped.Stdin = strings.NewReader(content)
		if out, err := piped.CombinedOutput(); err != nil || len(out) > 0 {
			t.Errorf("from a pipe: %v\n%s", err, out)
		}
		if got := succeeds(t, "cp", url("piped"), "/dev/stdout"); got != content {
			t.Errorf("%d other bytes came through the pipes", len(got))
		}

		fails(t, []string{"cp", here + "/none", here + "/f", url("d")}, "none: no such file")
		wantNames(t, dir+"/d", "f large")
	})
}

func TestCpKeepsLocalNamesWithAColon(t *testing.T) {
	s := servertest.New(t, oncrpc.TCP)
	t.Chdir(t.TempDir())
	servertest.Must(t, os.Mkdir("run:", 0o755))
	writeFile(t, "run:/f", "")
	succeeds(t, "cp", "run:/f", s.URL("").String())
	wantNames(t, s.Dir, "f")
}

// The shell has opened the file, so a new one under its name would get nothing more.
func TestCpToRedirectedOutput(t *testing.T) {
	overBoth(t, func(t *testing.T, dir string, url func(string) string) {
		log := t.TempDir() + "/log"
		writeFile(t, log, "the only copy\n")
		writeFile(t, dir+"/f", "more\n")
		out, err := os.OpenFile(log, os.O_WRONLY|os.O_APPEND, 0)
		servertest.Must(t, err)
		defer out.Close()
		for _, name := range []string{"/dev/stdout", "/dev/fd/1"} {
			cmd := program(t, "cp", url("f"), name)
			cmd.Stdout = out
			servertest.Must(t, cmd.Run())
		}
		got, _ := os.ReadFile(log)
		wantOutput(t, string(got), "the only copy\nmore\nmore\n")
	})
}

func TestCpShowsProgressOnATerminal(t *testing.T) {
	overBoth(t, func(t *testing.T, dir string, url func(string) string) {
		writeFile(t, dir+"/f", strings.Repeat("x", 3*mebibyte))
		for flag, want := range map[string]string{"-r": `(?s).*100%.*3\.0/3\.0 MiB.*\n`, "-q": ""} {
			screen, wait := onTerminal(t, program(t, "cp", flag, url("f"), t.TempDir()))
			servertest.Must(t, wait())
			wantOutput(t, screen.String(), want)
		}
	})
}

func TestInterruptedCpLosesNothing(t *testing.T) {
	overBoth(t, func(t *testing.T, dir string, url func(string) string) {
		writeFile(t, dir+"/f", "the only copy")
		for _, signal := range []syscall.Signal{syscall.SIGINT, syscall.SIGTERM} {
			var stderr transcript.Text
			cmd := program(t, "cp", "/dev/stdin", url("f"))
			cmd.Stderr = &stderr
			stdin, err := cmd.StdinPipe()
			servertest.Must(t, errors.Join(err, cmd.Start()))
			_, err = stdin.Write(make([]byte, 3*mebibyte)) // more than a pipe holds
			servertest.Must(t, errors.Join(err, cmd.Process.Signal(signal)))
			if cmd.Wait() == nil {
				t.Error("it succeeded")
			}
			got, _ := os.ReadFile(dir + "/f")
			wantOutput(t, stderr.String()+string(got), "nfsrdmad: interrupted\nthe only copy")
			wantNames(t, dir, "f")
		}
	})
}

func TestPing(t *testing.T) {
	servertest.Each(t, func(t *testing.T, s *servertest.Server) {
		s.After(nfsproto.ProcNull, 2, s.Cut)
		wantOutput(t, succeeds(t, "ping", "-i", "0", "--backend", "soft", s.URL("").String()),
			`connected to 127.0.0.1:\d+ over (tcp|rdma, backend soft)\nreply 1: \S+s\nreply 2: \S+s, after reconnecting\nreply 3: \S+s\n3 answered: min \S+, mean \S+, max \S+\n`)

		var out transcript.Text
		endless := program(t, "ping", "-c", "0", "-i", "1ms", s.URL("").String())
		endless.Stdout = &out
		servertest.Must(t, endless.Start())
		out.Await(t, "reply 5")
		servertest.Must(t, errors.Join(endless.Process.Signal(syscall.SIGINT), endless.Wait()))
		out.Await(t, "answered")
	})
}

func TestClientsSayWhyTheyFail(t *testing.T) {
	dir, closed := openDir(t), closedPort(t)
	writeFile(t, dir+"/f", "")
	readOnly, elsewhere := startServer(t, "--read-only", dir), startServer(t, "--allow", "192.0.2.0/24", dir)
	url := readOnly.rdmaURL(dir)
	for _, tc := range []struct {
		args []string
		says string
	}{
		{[]string{"ls"}, "write 'ls URL'"},
		{[]string{"ls", "server:data"}, "write HOST:/PATH"},
		{[]string{"ls", "--backend", "off", url}, "soft"},
		{[]string{"ls", "--timeout", "0", url}, "--timeout must"},
		{[]string{"ls", readOnly.tcpURL("/other")}, "give a path within " + dir},
		{[]string{"ls", elsewhere.rdmaURL(dir)}, "--allow"},
		{[]string{"ls", fmt.Sprintf("nfs+rdma://%v/?mountport=%s", readOnly.rdma, strings.TrimPrefix(closed, "127.0.0.1:"))}, "no MOUNT service"},
		{[]string{"ping", "nfs://" + closed}, "connection refused; check that the server is running"},
		{[]string{"ping", "--backend", "soft", "nfs+rdma://" + closed}, "connection refused; check that the server is running"},
		{[]string{"cp", url}, "a source and a target"},
		{[]string{"cp", url, url}, "copy to this host first"},
		{[]string{"cp", "a", "./server:/data"}, "write the server's side as"},
		{[]string{"cp", url, t.TempDir()}, "add -r"},
		{[]string{"cp", dir + "/f", readOnly.rdmaURL(dir + "/g")}, "export the directory for writing"},
		{[]string{"bench", url}, "export the directory for writing"},
	} {
		fails(t, tc.args, tc.says)
	}
	if !verbs.Built {
		fails(t, []string{"ping", "--backend", "verbs", url}, "-tags verbs", "--backend soft")
	}
}
