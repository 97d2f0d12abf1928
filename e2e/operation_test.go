//go:build e2e

package e2e

import (
	"context"
	"errors"
	"fmt"
	"path/filepath"
	"strings"
	"syscall"
	"testing"

	"github.com/nfsrdma/nfsrdma/e2e/internal/agent"
	"github.com/nfsrdma/nfsrdma/e2e/internal/kernel"
	"github.com/nfsrdma/nfsrdma/e2e/internal/rig"
	"github.com/nfsrdma/nfsrdma/e2e/internal/trace"
)

// TestOperation has the checks in which the server needs no kernel of its own.
// It runs on the host, with the soft backend, for one guest with siw.
func TestOperation(t *testing.T) {
	s := newSession(t, true, func(ctx context.Context, r *rig.Rig) (*rig.Pair, error) {
		return r.Pair(ctx, rig.OverSoft, kernel.Linux612)
	})
	run := pairCheckRunner(t, s)
	if ours() {
		run("own-portmapper", (*pairCheck).ownPortmapper)
		run("rpcbind", (*pairCheck).rpcbind)
		run("git-without-root", (*pairCheck).gitWithoutRoot)
	}
	run("acl", (*pairCheck).acl)
	run("reload", (*pairCheck).reload)
	run("fsx", (*pairCheck).fsx)
	run("fsx-direct-io", (*pairCheck).directFSX)
	run("lost-reply", (*pairCheck).lostReply)
	run("kill", (*pairCheck).kill)
	if ours() {
		capChecks(t, s)
		run = versionRunner(t, s, rig.V42)
		run("namespace", (*pairCheck).namespace)
		if long() {
			run("git-without-root", (*pairCheck).gitWithoutRoot)
		}
		run("fsx", (*pairCheck).fsx)
		run("lost-reply", (*pairCheck).lostReply)
		run("rebind", (*pairCheck).rebind)
		run("reload", (*pairCheck).reload)
		run("kill", (*pairCheck).kill)
		run("exportfs", (*pairCheck).followExportfs)
		run = pairCheckRunner(t, s)
		run("exportfs", (*pairCheck).followExportfs)
		run("disk-away", (*pairCheck).takeDiskAway) // last, because it leaves statd running
	}
}

// A pairCheck is a pair during one check. The check starts the server that it needs,
// and leaves that running and nothing mounted on the client.
type pairCheck struct {
	*rig.Pair
	name string
	dir  string // the check's own, beneath the directory that is served by default
}

func pairCheckRunner(t *testing.T, s *session[*rig.Pair]) func(string, func(*pairCheck, context.Context) error) {
	return versionRunner(t, s, rig.V3)
}

// versionRunner runs checks whose mounts have a version.
func versionRunner(t *testing.T, s *session[*rig.Pair], version rig.Version) func(string, func(*pairCheck, context.Context) error) {
	return func(name string, check func(*pairCheck, context.Context) error) {
		name = versioned(name, version)
		s.run(t, name, func(ctx context.Context, p *rig.Pair) error {
			p.Version = version
			s := &pairCheck{Pair: p, name: name, dir: filepath.Join(p.Server.Export().Dir, name)}
			if err := p.ServerNode.Mkdir(ctx, s.dir); err != nil {
				return err
			}
			return check(s, ctx)
		})
	}
}

// share serves the check's directory alone, and mounts it.
func (s *pairCheck) share(ctx context.Context, exportOptions string, mountOptions ...string) (*rig.Mount, error) {
	if err := s.Serve(ctx, rig.Line(s.dir, exportOptions)); err != nil {
		return nil, err
	}
	return s.MountAt(ctx, s.dir, mountOptions...)
}

const trusting = "rw,no_root_squash"

// A holder keeps files open on the client; see the workload "hold".
type holder struct {
	*agent.Process
	asked int
}

// hold opens the files that match glob, which must hold the words of want.
func (s *pairCheck) hold(ctx context.Context, glob, want string) (*holder, error) {
	p, err := startWork(ctx, s.Client, "hold", glob)
	if err != nil {
		return nil, err
	}
	h := &holder{Process: p}
	return h, h.answer(ctx, "at first", want)
}

func (h *holder) ask(ctx context.Context) error {
	h.asked++
	return h.Signal(ctx, syscall.SIGUSR1)
}

func (h *holder) answered() bool { return strings.Count(h.Stdout(), "\n") > h.asked }

func (h *holder) answer(ctx context.Context, when, want string) error {
	if err := h.Until(ctx, h.answered); err != nil {
		return fmt.Errorf("%s: %w", when, err)
	}
	got := strings.Split(h.Stdout(), "\n")[h.asked]
	return expect(got == want, "%s, the open files read\n     %s\nwant %s", when, got, want)
}

// reads checks what the open files give now.
func (h *holder) reads(ctx context.Context, when, want string) error {
	if err := h.ask(ctx); err != nil {
		return err
	}
	return h.answer(ctx, when, want)
}

// expectWork checks the one line that a workload prints.
func expectWork(ctx context.Context, n *rig.Node, want, command, path string, numbers ...int) error {
	got, err := workOutput(ctx, n, command, path, numbers...)
	if err != nil {
		return err
	}
	return expect(got == want+"\n", "%s %s %v gives %q, want %q", command, path, numbers, got, want)
}

// reload changes the exports under a mounted client with an open file.
func (s *pairCheck) reload(ctx context.Context) error {
	if err := s.ServerNode.WriteFile(ctx, s.dir+"/held", "data"); err != nil {
		return err
	}
	m, err := s.share(ctx, trusting)
	if err != nil {
		return err
	}
	h, err := s.hold(ctx, m.Dir+"/held", "data")
	if err != nil {
		return err
	}
	files := 0
	creates := func(want, owner string) error {
		files++
		name := fmt.Sprint("/file", files)
		if err := expectWork(ctx, s.Client, want, "fill", m.Dir+name, 8, 0); err != nil || want != "ok" {
			return err
		}
		got, err := s.ServerNode.Run(ctx, "stat", "--printf=%u:%g", s.dir+name)
		return trace.Join(err, expect(got == owner, "a new file belongs to %s, want %s", got, owner))
	}
	for _, step := range []struct{ exports, read, create, owner string }{
		{rig.Line(s.dir, "ro"), "data", "EROFS", ""},
		{rig.Line(s.dir, "rw"), "data", "ok", "65534:65534"},
		{s.dir + " 198.51.100.1(rw,no_subtree_check)\n", "EACCES", "EACCES", ""},
		{rig.Line(s.dir, "rw,all_squash,anonuid=70,anongid=80"), "data", "ok", "70:80"},
	} {
		if err := trace.Join(s.WriteExports(ctx, step.exports), s.Server.Reload(ctx)); err != nil {
			return err
		}
		if err := trace.Join(h.reads(ctx, "after a reload", step.read), creates(step.create, step.owner)); err != nil {
			return fmt.Errorf("with %s%w", step.exports, err)
		}
	}

	if ours() {
		if err := s.WriteExports(ctx, rig.Line(s.dir, "ro,rww")); err != nil {
			return err
		}
		if err := s.Server.Reload(ctx); err == nil || !strings.Contains(err.Error(), "rww") {
			return trace.Join(errors.New("reload did not name the bad option"), err)
		}
		if err := creates("ok", "70:80"); err != nil {
			return fmt.Errorf("after a bad file: %w", err)
		}
		if err := s.hangUp(ctx, rig.Line(s.dir, trusting)); err != nil {
			return err
		}
		if err := creates("ok", "0:0"); err != nil {
			return fmt.Errorf("after SIGHUP: %w", err)
		}
	}
	return trace.Join(h.Kill(ctx), m.Unmount(ctx))
}

// hangUp applies new exports by SIGHUP.
func (s *pairCheck) hangUp(ctx context.Context, exports string) error {
	p := s.Daemon.Process
	reloads := func() int { return strings.Count(p.Stderr(), `"message":"reloaded"`) }
	before := reloads()
	if err := trace.Join(s.WriteExports(ctx, exports), p.Signal(ctx, syscall.SIGHUP)); err != nil {
		return err
	}
	return p.Until(ctx, func() bool { return reloads() > before })
}

// gitWithoutRoot clones through a server that runs as a user. Such a server has
// no privilege to write the read-only files that git creates.
func (s *pairCheck) gitWithoutRoot(ctx context.Context) error {
	home := filepath.Join(s.Home, "user")
	if err := trace.Join(s.ServerNode.Mkdir(ctx, home), s.Replace(ctx, "")); err != nil {
		return err
	}
	s.Daemon.User, s.Daemon.StateDir = 1000, filepath.Join(home, "state")
	if err := s.Server.Start(ctx); err != nil {
		return err
	}
	j := workloadRun{Pair: s.Pair, name: s.name, version: s.Version, fabric: s.Fabric, stored: s.dir}
	return j.git(ctx)
}

// fsx checks random reads, writes, truncates and mappings against a model.
func (s *pairCheck) fsx(ctx context.Context) error { return s.exercise(ctx, scale(1500, 10000), 0) }

// directFSX makes half of the steps large and aligned, so that they go direct among others that do not.
func (s *pairCheck) directFSX(ctx context.Context) error {
	return s.exercise(ctx, scale(400, 5000), 50, "--direct-io", s.dir)
}

func (s *pairCheck) exercise(ctx context.Context, steps, percentLarge int, flags ...string) error {
	if err := s.Serve(ctx, rig.Line(s.dir, trusting), flags...); err != nil {
		return err
	}
	m, err := s.MountAt(ctx, s.dir)
	if err != nil {
		return err
	}
	for seed := range scale(1, 5) {
		name := fmt.Sprint("/seed", seed)
		want, err := workOutput(ctx, s.Client, "fsx", m.Dir+name, seed, steps, percentLarge)
		if err != nil {
			return err
		}
		got, err := s.ServerNode.Run(ctx, "sha256sum", s.dir+name)
		if err != nil {
			return err
		}
		if sum, _, _ := strings.Cut(got, " "); sum+"\n" != want {
			return fmt.Errorf("seed %d: the file on the server's disk is not the model", seed)
		}
	}
	return m.Unmount(ctx)
}

// aclScript sets access and default ACLs, and tries them as other users.
const aclScript = `
	cd "$1"
	as() { id=$1; shift; setpriv --reuid=$id --regid=$id --clear-groups "$@" 2>/dev/null && echo "$id may $*" || echo "$id may not $*"; }
	echo secret >file; chmod 600 file
	setfacl -m u:1000:rw,g:1001:r file
	as 1000 truncate -s 3 file; as 1001 cat file; as 1001 truncate -s 0 file; as 1002 cat file
	as 1000 setfacl -m u:1002:r file
	chmod g-w file
	as 1000 truncate -s 2 file
	mkdir -m 750 project
	setfacl -m u:1000:rwx,d:u:1000:rwx,d:g:2000:rx,d:o::- project
	as 1000 touch project/made; as 1000 mkdir project/sub; as 1002 ls project
	mkdir plain; setfacl -m u:1000:r,d:u:1000:r plain; setfacl -b plain
	touch plain/file large
	setfacl -m "$(seq -s, -f u:%g:r 3000 3399)" large
	getfacl -n . file project project/made project/sub plain plain/file large`

// acl compares ACLs through the mount with those of a local directory. The
// large one needs a Read chunk at position zero.
func (s *pairCheck) acl(ctx context.Context) error {
	const local = "/tmp/acl"
	m, err := s.share(ctx, trusting)
	if err != nil {
		return err
	}
	if err := s.Client.Mkdir(ctx, local); err != nil {
		return err
	}
	want, err := s.Client.Shell(ctx, aclScript, local)
	if err != nil {
		return err
	}
	got, err := s.Client.Shell(ctx, aclScript, m.Dir)
	if err != nil {
		return err
	}
	const listing = `cd "$1"; getfacl -n . file project project/made project/sub plain plain/file large`
	stored, err := s.ServerNode.Shell(ctx, listing, s.dir)
	if err != nil {
		return err
	}
	transports, err := m.Transports(ctx)
	if err != nil {
		return err
	}
	return trace.Join(
		expect(strings.Contains(want, "1000 may truncate -s 3") && strings.Contains(want, "1000 may not truncate -s 2"), "local ACLs have no effect:\n%s", want),
		sameLines(got, want),
		expect(stored != "" && strings.HasSuffix(want, stored), "the server's disk has other ACLs:\n%s", stored),
		expect(transports[0].LongCalls > 0, "no call came whole in a chunk"),
		m.Unmount(ctx),
	)
}
