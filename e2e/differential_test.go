//go:build e2e

package e2e

import (
	"context"
	"fmt"
	"os"
	"path/filepath"
	"regexp"
	"strings"

	"golang.org/x/sync/errgroup"

	"github.com/nfsrdma/nfsrdma/e2e/internal/rig"
	"github.com/nfsrdma/nfsrdma/e2e/internal/trace"
)

// differential does the same random operations through nfsrdmad, through the
// kernel's server and in a local directory, all on one ext4. Every result and
// the final trees must agree. The client caches as usual, so wrong attributes
// in a reply show too. The kernel's server is always mounted by NFSv3.
func (s *pairCheck) differential(ctx context.Context) error {
	if err := s.Serve(ctx, "", "--portmap", "off"); err != nil {
		return err
	}
	subject, err := s.MountAt(ctx, s.dir)
	if err != nil {
		return err
	}
	reference := subject
	knfsd := rig.KernelBeside(s.ServerNode, s.dir)
	if ours() {
		if err := knfsd.Start(ctx); err != nil {
			return err
		}
		if reference, err = s.Client.Mount(ctx, knfsd.Export(), s.Fabric.Proto); err != nil {
			return err
		}
	}
	var errs []error
	for seed := range scale(1, 10) {
		if err := s.throwDice(ctx, seed, subject.Dir, reference.Dir); err != nil {
			errs = append(errs, fmt.Errorf("seed %d: %w", seed, err))
		}
	}
	if err := trace.Join(errs...); err != nil {
		return err
	}
	if err := trace.Join(s.truncateSetuid(ctx, subject.Dir), subject.Unmount(ctx)); err != nil || !ours() {
		return err
	}
	return trace.Join(reference.Unmount(ctx), knfsd.Kill(ctx))
}

func (s *pairCheck) throwDice(ctx context.Context, seed int, subject, reference string) error {
	runs := []struct {
		name          string
		node          *rig.Node
		root          string
		results, tree string
	}{{name: "nfsrdmad", node: s.Client, root: subject}, {name: "kernel", node: s.Client, root: reference}, {name: "local", node: s.ServerNode, root: s.dir}}
	var group errgroup.Group
	for i := range runs {
		r := &runs[i]
		name := fmt.Sprint(r.name, seed)
		group.Go(func() (err error) {
			if err := s.ServerNode.Mkdir(ctx, filepath.Join(s.dir, name)); err != nil {
				return err
			}
			if r.results, err = workOutput(ctx, r.node, "dice", filepath.Join(r.root, name), seed, scale(600, 2000)); err != nil {
				return err
			}
			if err := os.WriteFile(filepath.Join(s.Logs(), name+".txt"), []byte(r.results), 0o644); err != nil {
				return err
			}
			r.tree, err = workOutput(ctx, s.ServerNode, "rights", filepath.Join(s.dir, name))
			return err
		})
	}
	if err := group.Wait(); err != nil {
		return err
	}
	var errs []error
	for _, other := range runs[1:] {
		want := other.results
		if other.name == "local" {
			want = asThroughNFS(want, runs[0].results)
		}
		if err := trace.Join(sameLines(runs[0].results, want), sameLines(runs[0].tree, other.tree)); err != nil {
			errs = append(errs, fmt.Errorf("nfsrdmad against %s: %w", other.name, err))
		}
	}
	for _, outcome := range []string{"ok", "EACCES", "EPERM", "EEXIST", "ENOENT", "ENOTDIR", "EISDIR"} {
		errs = append(errs, expect(strings.Contains(runs[0].results, " "+outcome+" uid="), "no operation ended with %s", outcome))
	}
	return trace.Join(errs...)
}

var (
	refusedForRights = regexp.MustCompile(`^(rename|unlink|rmdir|link) (EACCES|EPERM) `)
	refusedForType   = regexp.MustCompile(`^(rename|unlink|rmdir|link) (ENOTDIR|EISDIR|EPERM) `)
)

// asThroughNFS allows for the one difference from a local directory. The client
// checks the types of files itself and leaves a directory's rights to the
// server, so of two reasons to refuse it gives the other one.
func asThroughNFS(local, remote string) string {
	lines, remoteLines := strings.Split(local, "\n"), strings.Split(remote, "\n")
	for i := range min(len(lines), len(remoteLines)) {
		if refusal := refusedForType.FindString(remoteLines[i]); refusal != "" {
			lines[i] = refusedForRights.ReplaceAllLiteralString(lines[i], refusal)
		}
	}
	return strings.Join(lines, "\n")
}

// truncateSetuid does what the random operations leave out. Here nfsrdmad sides
// with the local filesystem.
func (s *pairCheck) truncateSetuid(ctx context.Context, mounted string) error {
	_, err := s.Client.Shell(ctx, `echo data >$1; chmod 6777 $1; setpriv --reuid=1000 --regid=1000 --clear-groups truncate -s 1 $1`, mounted+"/setuid")
	if err != nil {
		return err
	}
	mode, err := s.ServerNode.Run(ctx, "stat", "--printf=%a", s.dir+"/setuid")
	return trace.Join(err, expect(mode == "777" || !ours(), "a user's truncate leaves the mode %s", mode))
}
