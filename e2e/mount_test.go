//go:build e2e

package e2e

import (
	"context"
	"fmt"
	"path/filepath"
	"regexp"
	"strings"

	"github.com/nfsrdma/nfsrdma/e2e/internal/rig"
	"github.com/nfsrdma/nfsrdma/e2e/internal/trace"
)

// negotiation mounts without naming a version. That gives 4.2, unless the server is
// told to stay on 3: mount.nfs goes on to that only after the right refusal.
func (j *workloadRun) negotiation(ctx context.Context) error {
	options := "nolock,retry=0"
	if j.rdma() {
		options += fmt.Sprint(",proto=rdma,port=", rig.RDMAPort)
	}
	gets := func(want rig.Version) error {
		m, err := j.Client.NewMountPoint(ctx)
		if err != nil {
			return err
		}
		if _, err := j.Client.Run(ctx, "mount.nfs", j.Server.Export().Source(), m.Dir, "-o", options); err != nil {
			return err
		}
		return j.tryOut(ctx, m, want, j.fabric.Proto)
	}
	return trace.InTurn(
		func() error { return j.Serve(ctx, "", "--nfs-versions", "3") },
		func() error { return gets(rig.V3) },
		func() error { return j.Serve(ctx, "") },
		func() error { return gets(rig.V42) },
	)
}

var namedVersion = regexp.MustCompile(`\bvers=([0-9.]+)`)

// paste gives each mount command that the server has printed to a shell.
func (j *workloadRun) paste(ctx context.Context) error {
	missing := map[rig.Proto]bool{rig.TCP: true, j.fabric.Proto: true}
	for _, command := range j.Daemon.MountCommands() {
		// The guest's shell is root's already, and a user's system starts statd.
		command = strings.TrimPrefix(command, "sudo ")
		if !strings.Contains(command, "nolock") {
			if err := j.Client.StartStatd(ctx); err != nil {
				return err
			}
		}
		if _, err := j.Client.Run(ctx, "sh", "-c", command); err != nil {
			return err
		}
		proto := rig.TCP
		if strings.Contains(command, "=rdma") || strings.Contains(command, "rdma,") {
			proto = rig.RDMA
		}
		version := rig.V42
		if named := namedVersion.FindStringSubmatch(command); named != nil {
			version = rig.Version(named[1])
		}
		words := strings.Fields(command)
		if err := j.tryOut(ctx, &rig.Mount{Node: j.Client, Dir: words[len(words)-1]}, version, proto); err != nil {
			return fmt.Errorf("after %s: %w", command, err)
		}
		delete(missing, proto)
	}
	return expect(len(missing) == 0, "the server printed no mount command for %v:\n%s", missing, j.Daemon.Process.Stderr())
}

// tryOut checks that m is of the export, by version over proto, and unmounts it.
func (j *workloadRun) tryOut(ctx context.Context, m *rig.Mount, version rig.Version, proto rig.Proto) error {
	if err := m.Expect(ctx, "vers="+string(version), "proto="+string(proto)); err != nil {
		return err
	}
	name, want := "by-"+string(proto), string(randomBytes(10*kib))
	if err := j.Client.WriteFile(ctx, filepath.Join(m.Dir, j.name, name), want); err != nil {
		return err
	}
	got, err := j.ServerNode.ReadFile(ctx, filepath.Join(j.stored, name))
	if err != nil {
		return err
	}
	if got != want {
		return fmt.Errorf("%s differs on the server's disk", name)
	}
	if _, err := j.ServerNode.Run(ctx, "rm", filepath.Join(j.stored, name)); err != nil {
		return err
	}
	return m.Unmount(ctx)
}

// shutdown stops the server with SIGTERM while a client is connected. It must
// exit cleanly, and its successor must serve the same mount.
func (j *workloadRun) shutdown(ctx context.Context) error {
	return j.mounted(ctx, mountSpec{uses: readChunks, breaks: true}, func(dir string) error {
		if err := j.Daemon.Stop(ctx); err != nil {
			return err
		}
		if err := j.Daemon.Start(ctx); err != nil {
			return err
		}
		if err := work(ctx, j.Client, "matrix-write", dir); err != nil {
			return err
		}
		return work(ctx, j.ServerNode, "matrix-stored", j.stored)
	})
}
