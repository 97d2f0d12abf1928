//go:build e2e

package e2e

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/willscott/go-nfs-client/nfs"
	"github.com/willscott/go-nfs-client/nfs/rpc"

	"github.com/nfsrdma/nfsrdma/e2e/internal/kernel"
	"github.com/nfsrdma/nfsrdma/e2e/internal/rig"
	"github.com/nfsrdma/nfsrdma/e2e/internal/trace"
)

// TestOutsideClients has two clients that share no code with Linux's or ours
// find the server through the portmapper, and work over TCP.
func TestOutsideClients(t *testing.T) {
	s := newSession(t, false, func(ctx context.Context, r *rig.Rig) (*rig.Pair, error) {
		return r.ServerOnly(ctx, rig.OverTCP, kernel.Linux612)
	})
	s.run(t, "libnfs", libnfs)
	s.run(t, "go-nfs-client", func(ctx context.Context, p *rig.Pair) error {
		// The library takes no context, and retries for ever.
		done := make(chan error, 1)
		go func() { done <- goNFSClient(ctx, p) }()
		select {
		case err := <-done:
			return err
		case <-ctx.Done():
			return context.Cause(ctx)
		}
	})
}

// expectFile checks the contents of a file on n.
func expectFile(ctx context.Context, n *rig.Node, path, want string) error {
	got, err := n.ReadFile(ctx, path)
	if err != nil {
		return err
	}
	return expect(got == want, "%s has %d bytes, %.40q; want %d, %.40q", path, len(got), got, len(want), want)
}

const listedEntries = 700 // several replies of READDIRPLUS

func libnfs(ctx context.Context, p *rig.Pair) error {
	e := p.Server.Export()
	dir := filepath.Join(e.Dir, "libnfs")
	url := func(name string) string { return fmt.Sprintf("nfs://%s%s/%s", e.Addr, dir, name) }
	if err := p.ServerNode.Mkdir(ctx, dir+"/many"); err != nil {
		return err
	}
	for _, size := range []int{0, 1, 4099, 3*mib + 5} {
		name, data := fmt.Sprint("file", size), randomBytes(size)
		local := filepath.Join(p.Host.Dir, name)
		if err := os.WriteFile(local, data, 0o644); err != nil {
			return err
		}
		if err := p.Host.RunAll(ctx, []string{"nfs-cp", local, url(name)}, []string{"nfs-cp", url(name), local + ".back"}); err != nil {
			return err
		}
		err := trace.Join(expectFile(ctx, p.ServerNode, filepath.Join(dir, name), string(data)), expectFile(ctx, p.Host, local+".back", string(data)))
		if err != nil {
			return err
		}
	}
	if err := work(ctx, p.ServerNode, "dir-fill", dir+"/many", listedEntries); err != nil {
		return err
	}
	listing, err := p.Host.Run(ctx, "nfs-ls", url("many"))
	if err != nil {
		return err
	}
	var names []string
	for line := range strings.Lines(listing) {
		if f := strings.Fields(line); f[0] == "-rw-r-----" {
			names = append(names, f[len(f)-1])
		}
	}
	return expectNames(ctx, p.ServerNode, dir+"/many", names)
}

// expectNames checks that names, in any order, are the entries of dir.
func expectNames(ctx context.Context, n *rig.Node, dir string, names []string) error {
	listing, err := n.Run(ctx, "ls", "-A", dir)
	if err != nil {
		return err
	}
	want := strings.Fields(listing)
	slices.Sort(want)
	slices.Sort(names)
	return expect(slices.Equal(names, want), "the client lists %d names in %s that are not the %d on disk", len(names), dir, len(want))
}

func goNFSClient(ctx context.Context, p *rig.Pair) error {
	e := p.Server.Export()
	mount, err := nfs.DialMount(e.Addr.String(), 0)
	if err != nil {
		return err
	}
	defer mount.Close()
	target, err := mount.Mount(e.Dir, rpc.NewAuthUnix("outsider", 1000, 1000).Auth())
	if err != nil {
		return err
	}
	defer target.Close()

	if _, err := target.Mkdir("go", 0o755); err != nil {
		return err
	}
	data := randomBytes(3*mib + 5)
	f, err := target.OpenFile("go/first", 0o640)
	if err != nil {
		return err
	}
	_, err = f.Write(data)
	if err := trace.Join(err, f.Close(), target.Rename("go/first", "go/second")); err != nil {
		return err
	}
	dir := filepath.Join(e.Dir, "go")
	if err := expectFile(ctx, p.ServerNode, dir+"/second", string(data)); err != nil {
		return err
	}
	if out, err := p.ServerNode.Run(ctx, "stat", "-c", "%u:%g %a", dir+"/second"); err != nil || out != "1000:1000 640\n" {
		return trace.Join(err, fmt.Errorf("the file's owner and mode are %q", out))
	}
	if f, err = target.Open("go/second"); err != nil {
		return err
	}
	var back bytes.Buffer
	if _, err := io.CopyBuffer(struct{ io.Writer }{&back}, f, make([]byte, mib)); err != nil || !bytes.Equal(back.Bytes(), data) {
		return trace.Join(err, errors.New("the file reads back differently"))
	}

	if err := work(ctx, p.ServerNode, "dir-fill", dir, listedEntries); err != nil {
		return err
	}
	entries, err := target.ReadDirPlus("go")
	if err != nil {
		return err
	}
	var names []string
	for _, entry := range entries {
		if entry.FileName != "." && entry.FileName != ".." {
			names = append(names, entry.FileName)
		}
	}
	if err := trace.Join(expectNames(ctx, p.ServerNode, dir, names), target.RemoveAll("go"), mount.Unmount()); err != nil {
		return err
	}
	_, err = p.ServerNode.Run(ctx, "test", "!", "-e", dir)
	return err
}

// ourClient copies a tree to the kernel's server on siw and back, with each
// backend of "nfsrdmad cp". That server runs in the guest that is otherwise
// the client.
func (j *workloadRun) ourClient(ctx context.Context) error {
	const dir = "/mnt/knfsd"
	if err := j.Client.MountLocal(ctx, "tmpfs", "tmpfs", dir); err != nil {
		return err
	}
	server := rig.KernelBeside(j.Client, dir)
	if err := server.Start(ctx); err != nil {
		return err
	}
	archive, err := writeArchive(j.Host.Dir, sourceTree(30))
	if err != nil {
		return err
	}
	for backend, n := range map[string]*rig.Node{"soft": j.Host, "verbs": j.ServerNode} {
		tree, url := n.Dir+"/tree", fmt.Sprintf("nfs+rdma://%s:%d%s/%s", j.Client.Addr, server.RDMAPort, dir, backend)
		if err := unpack(ctx, n, archive, tree); err != nil {
			return err
		}
		want, err := workOutput(ctx, n, "contents", tree)
		if err != nil {
			return err
		}
		for _, way := range []struct {
			from, to string
			counter  string // of the RDMA operation that must carry the data
			node     *rig.Node
			result   string
		}{
			{tree, url, "rdma_stat_read", j.Client, dir + "/" + backend},
			{url, tree + ".back", "rdma_stat_write", n, tree + ".back"},
		} {
			counter := "/proc/sys/sunrpc/svc_rdma/" + way.counter
			before, err := j.Client.ReadFile(ctx, counter)
			if err != nil {
				return err
			}
			if _, err := n.Nfsrdmad(ctx, "cp", "-r", "--backend", backend, way.from, way.to); err != nil {
				return err
			}
			after, err := j.Client.ReadFile(ctx, counter)
			err = trace.Join(err, expect(after != before, "%s stays at %s", counter, after), checkTree(ctx, way.node, "contents", way.result, want))
			if err != nil {
				return fmt.Errorf("cp --backend %s %s %s: %w", backend, way.from, way.to, err)
			}
		}
		out, err := n.Nfsrdmad(ctx, "bench", "--backend", backend, "--json", "--size", "64k", "--file-size", "128k", "--duration", "200ms", url)
		err = trace.Join(err, expect(strings.Contains(out, `"backend":"`+backend+`"`) && !strings.Contains(out, `"bytes":0,`), "it printed %s", out))
		if err := trace.Join(err, checkTree(ctx, j.Client, "contents", dir+"/"+backend, want)); err != nil {
			return fmt.Errorf("bench --backend %s: %w", backend, err)
		}
	}
	return server.Kill(ctx)
}

// hostPath uses the client commands with a server named as for mount.
func (j *workloadRun) hostPath(ctx context.Context) error {
	host := j.ServerNode.Addr.String()
	out, err := j.Client.Nfsrdmad(ctx, "ping", "-c", "1", host)
	if err := trace.Join(err, expect(strings.Contains(out, "over "+string(j.fabric.Proto)), "ping printed %s", out)); err != nil {
		return err
	}
	const name = "/100% a:b"
	if _, err := j.Client.Nfsrdmad(ctx, "cp", "/etc/protocols", host+":"+j.stored+name); err != nil {
		return err
	}
	out, err = j.Client.Nfsrdmad(ctx, "ls", host+":"+j.stored)
	return trace.Join(err, expect(out == name[1:]+"\n", "ls printed %q", out))
}
