package transfer_test

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"maps"
	"os"
	"path/filepath"
	"strings"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	"go.uber.org/goleak"

	"github.com/nfsrdma/nfsrdma/internal/client"
	"github.com/nfsrdma/nfsrdma/internal/client/transfer"
	"github.com/nfsrdma/nfsrdma/internal/nfs/nfsproto"
	"github.com/nfsrdma/nfsrdma/internal/testing/servertest"
	"github.com/nfsrdma/nfsrdma/internal/testing/wait"
	"github.com/nfsrdma/nfsrdma/oncrpc"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

var must = servertest.Must

// A tree maps paths to contents. "dir" is a directory, "fifo" a FIFO, and "->X" a symlink.
type tree map[string]string

func (tr tree) plant(t *testing.T, root string) {
	t.Helper()
	for name, content := range tr {
		path := filepath.Join(root, name)
		must(t, os.MkdirAll(filepath.Dir(path), 0o755))
		switch target, isLink := strings.CutPrefix(content, "->"); {
		case isLink:
			must(t, os.Symlink(target, path))
		case content == "dir":
			must(t, os.MkdirAll(path, 0o755))
		case content == "fifo":
			must(t, syscall.Mkfifo(path, 0o644))
		default:
			must(t, os.WriteFile(path, []byte(content), 0o644))
		}
	}
}

// check compares all beneath root. Directories that are not empty are implied.
func (tr tree) check(t *testing.T, root string) {
	t.Helper()
	got := tree{}
	must(t, filepath.WalkDir(root, func(path string, d fs.DirEntry, err error) error {
		name, _ := filepath.Rel(root, path)
		delete(got, filepath.Dir(name))
		switch {
		case err != nil || name == ".":
		case d.IsDir():
			got[name] = "dir"
		case d.Type() == fs.ModeNamedPipe:
			got[name] = "fifo"
		case d.Type() == fs.ModeSymlink:
			target, _ := os.Readlink(path)
			got[name] = "->" + target
		default:
			data, _ := os.ReadFile(path)
			got[name] = string(data)
		}
		return err
	}))
	if !maps.Equal(got, tr) {
		t.Errorf("%s holds %.40q, want %.40q", root, got, tr)
	}
}

// A route is one direction of copying. from and to are directories on this host's disk.
type route struct {
	*servertest.Server
	from, to string
	// data is the procedure that moves the data.
	data oncrpc.ProcedureNumber
	copy func(ctx context.Context, source, target string, opts transfer.Options) error
}

func bothWays(t *testing.T, transport oncrpc.Transport, test func(*testing.T, route)) {
	for _, data := range []oncrpc.ProcedureNumber{nfsproto.ProcWrite, nfsproto.ProcRead} {
		t.Run(map[bool]string{true: "upload", false: "download"}[data == nfsproto.ProcWrite], func(t *testing.T) {
			s, local := servertest.New(t, transport), t.TempDir()
			v := s.Open(client.Config{})
			r := route{s, local, s.Dir, data, func(ctx context.Context, source, target string, opts transfer.Options) error {
				return transfer.Upload(ctx, local+"/"+source, v, s.Path(target), opts)
			}}
			if data == nfsproto.ProcRead {
				r.from, r.to, r.copy = r.to, r.from, func(ctx context.Context, source, target string, opts transfer.Options) error {
					return transfer.Download(ctx, v, s.Path(source), local+"/"+target, opts)
				}
			}
			test(t, r)
		})
	}
}

var (
	recursive = transfer.Options{Recursive: true, Umask: 0o022}
	large     = strings.Repeat("0123456789abcdefg", 300_000)
)

func wantError(t *testing.T, err error, says string) {
	t.Helper()
	if (err == nil) != (says == "") || err != nil && (!strings.Contains(err.Error(), says) || strings.ContainsAny(err.Error(), "\n\x1b")) {
		t.Errorf("error is %q, want one line with %q", fmt.Sprint(err), says)
	}
}

func TestRulesOfCp(t *testing.T) {
	source := tree{"f": "new", "link": "->f", "d/x": "x", "pipe/p": "fifo", "pipe/q": "q"}
	for _, tc := range []struct {
		args          string
		before, after tree
		err           string
	}{
		{"f g", nil, tree{"g": "new"}, ""},
		{"f .", nil, tree{"f": "new"}, ""},
		{"f g", tree{"g": "older and longer"}, tree{"g": "new"}, ""},
		{"f e", tree{"e": "dir"}, tree{"e/f": "new"}, ""},
		{"f l", tree{"l": "->g", "g": "old"}, tree{"l": "->g", "g": "new"}, ""},
		{"link g", nil, tree{"g": "new"}, ""},
		{"-r link g", nil, tree{"g": "->f"}, ""},
		{"-r d e", nil, tree{"e/x": "x"}, ""},
		{"-r d e/", nil, tree{"e/x": "x"}, ""},
		{"-r d/ e", tree{"e/y": "y"}, tree{"e/d/x": "x", "e/y": "y"}, ""},
		{"-r d/. e", tree{"e/y": "y"}, tree{"e/x": "x", "e/y": "y"}, ""},
		{"-r d .", tree{"d/x": "old", "d/y": "y"}, tree{"d/x": "x", "d/y": "y"}, ""},
		{"-r pipe .", nil, tree{"pipe/q": "q"}, "only files, directories and symlinks"},
		{"none g", nil, nil, "no such file"},
		{"d e", nil, nil, "add -r"},
		{"f/ g", nil, nil, "not a directory"},
		{"f e/", nil, nil, "create it first"},
		{"f e/f", nil, nil, "no such file"},
		{"f g/", tree{"g": "old"}, tree{"g": "old"}, "not a directory"},
		{"f .", tree{"f/y": "y"}, tree{"f/y": "y"}, "the target is a directory"},
		{"f .", tree{"f": "fifo"}, tree{"f": "fifo"}, "the target is a device, FIFO or socket"},
		{"-r d g", tree{"g": "old"}, tree{"g": "old"}, "the target is not a directory"},
	} {
		t.Run(strings.ReplaceAll(tc.args, "/", "|"), func(t *testing.T) {
			bothWays(t, oncrpc.TCP, func(t *testing.T, r route) {
				source.plant(t, r.from)
				tc.before.plant(t, r.to)
				args, isRecursive := strings.CutPrefix(tc.args, "-r ")
				from, to, _ := strings.Cut(args, " ")
				wantError(t, r.copy(t.Context(), from, to, transfer.Options{Recursive: isRecursive}), tc.err)
				tc.after.check(t, r.to)
				source.check(t, r.from)
			})
		})
	}
}

type tally struct{ total, done atomic.Int64 }

func (p *tally) Start(total int64) { p.total.Store(total) }
func (p *tally) Advance(n int64)   { p.done.Add(n) }

func TestTreeSurvivesARestartAtAnyCall(t *testing.T) {
	source := tree{"d/large": large, "d/empty": "", "d/hollow": "dir", "d/a/b/\x1b[2J\n\xff": "odd", "d/link": "->/nowhere", "d/" + strings.Repeat("n", 255): "long"}
	bothWays(t, oncrpc.RDMA, func(t *testing.T, r route) {
		source.plant(t, r.from)
		for _, proc := range []oncrpc.ProcedureNumber{
			nfsproto.ProcCreate, nfsproto.ProcMkdir, nfsproto.ProcSymlink, nfsproto.ProcRename, nfsproto.ProcCommit, nfsproto.ProcReaddirplus, r.data,
		} {
			r.After(proc, 1, r.Restart)
		}
		opts, progress := recursive, new(tally)
		opts.Progress = progress
		must(t, r.copy(t.Context(), "d", ".", opts))
		source.check(t, r.to)
		if want := int64(len(large) + len("oddlong")); progress.total.Load() != want || progress.done.Load() != want {
			t.Errorf("progress is %d of %d, want %d", progress.done.Load(), progress.total.Load(), want)
		}
	})
}

func TestModesAndTimes(t *testing.T) {
	then := time.Unix(1_000_000_000, 123_456_789)
	modes := map[string]fs.FileMode{"d": fs.ModeDir | 0o577, "d/program": fs.ModeSetuid | 0o777, "d/frozen": 0o444, "d/old": 0o666}
	for preserve, want := range map[bool]map[string]fs.FileMode{
		false: {"d": fs.ModeDir | 0o550, "d/program": 0o750, "d/frozen": 0o440, "old": 0o604},
		true:  {"d": fs.ModeDir | 0o577, "d/program": 0o777, "d/frozen": 0o444, "old": 0o666},
	} {
		bothWays(t, oncrpc.TCP, func(t *testing.T, r route) {
			t.Cleanup(func() { _, _ = os.Chmod(r.from+"/d", 0o700), os.Chmod(r.to+"/d", 0o700) })
			tree{"d/program": "p", "d/frozen": "f", "d/old": "new"}.plant(t, r.from)
			for name, mode := range modes {
				must(t, errors.Join(os.Chmod(r.from+"/"+name, mode), os.Chtimes(r.from+"/"+name, then, then)))
			}
			tree{"old": "old"}.plant(t, r.to)
			must(t, os.Chmod(r.to+"/old", 0o604))
			opts := transfer.Options{Recursive: true, Preserve: preserve, Umask: 0o027}
			must(t, errors.Join(r.copy(t.Context(), "d", ".", opts), r.copy(t.Context(), "d/old", ".", opts)))
			for name, mode := range want {
				info, err := os.Stat(r.to + "/" + name)
				if must(t, err); info.Mode() != mode || info.ModTime().Equal(then) != preserve {
					t.Errorf("preserving %v, %s has %v and %v; want %v", preserve, name, info.Mode(), info.ModTime(), mode)
				}
			}
		})
	}
}

func TestFailedCopyLosesNothing(t *testing.T) {
	bothWays(t, oncrpc.RDMA, func(t *testing.T, r route) {
		before := tree{"f": "the only copy"}
		tree{"f": large}.plant(t, r.from)
		before.plant(t, r.to)

		r.Hook(r.data, servertest.Refuse(nfsproto.ErrIO))
		wantError(t, r.copy(t.Context(), "f", ".", recursive), "input/output error")
		before.check(t, r.to)

		interruptAt := []oncrpc.ProcedureNumber{r.data}
		if r.data == nfsproto.ProcWrite {
			interruptAt = append(interruptAt, nfsproto.ProcCreate, nfsproto.ProcCommit)
		}
		for _, proc := range interruptAt {
			ctx, cancel := context.WithCancel(t.Context())
			r.After(proc, 1, cancel)
			if err := r.copy(ctx, "f", ".", recursive); !errors.Is(err, context.Canceled) {
				t.Errorf("an interrupt at procedure %d gives %v", proc, err)
			}
			before.check(t, r.to)
		}
	})
}

// A call that is given up may still run, and must not do so after the clean-up.
func TestInterruptDuringASlowCreate(t *testing.T) {
	servertest.Each(t, func(t *testing.T, s *servertest.Server) {
		local, interrupted, ran := t.TempDir(), make(chan struct{}), make(chan struct{})
		tree{"f": "new"}.plant(t, local)
		ctx, cancel := context.WithCancel(t.Context())
		slow, proceed := context.WithCancel(t.Context())
		defer proceed()
		s.Hook(nfsproto.ProcCreate, func(call *oncrpc.Call, reply *oncrpc.Reply, next oncrpc.Handler) error {
			defer close(ran)
			cancel()
			close(interrupted)
			<-slow.Done()
			return next.ServeRPC(call, reply)
		})
		v, outcome := s.Open(client.Config{}), make(chan error, 1)
		go func() { outcome <- transfer.Upload(ctx, local+"/f", v, s.Dir, recursive) }()
		<-interrupted
		wait.Eventually(t, "the client still awaits its CREATE", func() bool { return wait.Blocked("transfer.(*remoteDir).create") })
		proceed()
		wantError(t, <-outcome, "canceled")
		<-ran
		tree{}.check(t, s.Dir)
	})
}

func TestFailuresAreReportedAndAFullDiskEndsTheCopy(t *testing.T) {
	source := tree{}
	for i := range 40 {
		source[fmt.Sprintf("d/\x1b%d", i)] = "data"
	}
	bothWays(t, oncrpc.TCP, func(t *testing.T, r route) {
		source.plant(t, r.from)
		for status, want := range map[nfsproto.Status]int{nfsproto.ErrIO: len(source) - 1, nfsproto.ErrNoSpace: 0} {
			opts, reports := recursive, 0
			opts.Report = func(err error) { reports++; wantError(t, err, status.Error()) }
			r.Hook(r.data, servertest.Refuse(status))
			if wantError(t, r.copy(t.Context(), "d", ".", opts), status.Error()); reports != want {
				t.Errorf("%v was reported %d times, want %d", status, reports, want)
			}
			tree{"d": "dir"}.check(t, r.to)
		}
	})
}

func TestSymlinksInTheTargetAreNotFollowed(t *testing.T) {
	bothWays(t, oncrpc.TCP, func(t *testing.T, r route) {
		tree{"d/f": "new", "d/sub/f": "new"}.plant(t, r.from)
		tree{"outside/f": "precious", "d/f": "->../outside/f", "d/sub": "->../outside"}.plant(t, r.to)
		wantError(t, r.copy(t.Context(), "d", ".", recursive), "the target is not a directory")
		tree{"outside/f": "precious", "d/f": "new", "d/sub": "->../outside"}.check(t, r.to)
	})
}

func TestServersNamesStayInside(t *testing.T) {
	s := servertest.New(t, oncrpc.TCP)
	v := s.Open(client.Config{})
	tree{"d/a": "->..", "d/b/escaped": "x", "d/c": "x"}.plant(t, s.Dir)
	for _, rename := range []map[string]string{
		{"c": "../escaped"}, {"c": ""}, {"c": "a/escaped"}, {"c": "..\x00"}, {"b": ".."}, {"b": "."}, {"b": "a"},
	} {
		s.Hook(nfsproto.ProcReaddirplus, servertest.Edit(func(res *nfsproto.ReaddirplusResult) {
			for i, e := range res.Entries {
				if name, ok := rename[string(e.Name)]; ok {
					res.Entries[i].Name = []byte(name)
				}
			}
		}))
		local := t.TempDir()
		for range 2 { // the second copy meets the symlinks of the first
			_ = transfer.Download(t.Context(), v, s.Path("d/."), local+"/d", recursive)
		}
		must(t, os.RemoveAll(local+"/d"))
		tree{}.check(t, local)
	}
}

func TestCopyIntoItselfEnds(t *testing.T) {
	s := servertest.New(t, oncrpc.TCP)
	v := s.Open(client.Config{})
	tree{"d/f": "f", "d/z": "dir"}.plant(t, s.Dir)
	wantError(t, transfer.Upload(t.Context(), s.Path("d"), v, s.Path("d/z"), recursive), "into itself")
	must(t, os.RemoveAll(s.Path("d/z/d")))
	wantError(t, transfer.Download(t.Context(), v, s.Path("d"), s.Path("d/z"), recursive), "into itself")
	must(t, os.RemoveAll(s.Path("d/z/d")))
	must(t, transfer.Upload(t.Context(), s.Path("d/f"), v, s.Path("d/f"), recursive))
	tree{"d/f": "f", "d/z": "dir"}.check(t, s.Dir)
}
