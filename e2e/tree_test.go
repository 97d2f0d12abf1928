//go:build e2e

package e2e

import (
	"archive/tar"
	"bytes"
	"context"
	"fmt"
	"math/rand/v2"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"time"

	"github.com/nfsrdma/nfsrdma/e2e/internal/agent"
	"github.com/nfsrdma/nfsrdma/e2e/internal/rig"
)

// directory lists more entries than a reply holds. Where that does not take minutes, the client
// also creates them, and removes them while it lists by plain READDIR.
func (j *workloadRun) directory(ctx context.Context) error {
	entries := scale(1500, 5000)
	client := func(command string) func(string) error {
		return func(dir string) error { return work(ctx, j.Client, command, dir, entries) }
	}
	if !long() && (j.fabric != rig.OverSoft || j.version != rig.V3) {
		if err := work(ctx, j.ServerNode, "dir-fill", j.stored, entries); err != nil {
			return err
		}
		return j.mounted(ctx, mountSpec{uses: replyChunks}, client("dir-check"))
	}

	if err := j.mounted(ctx, mountSpec{}, client("dir-fill")); err != nil {
		return err
	}
	if err := work(ctx, j.ServerNode, "dir-check", j.stored, entries); err != nil {
		return err
	}
	if err := j.mounted(ctx, mountSpec{uses: replyChunks}, client("dir-check")); err != nil {
		return err
	}
	if err := j.mounted(ctx, mountSpec{uses: replyChunks, options: []string{"nordirplus"}}, client("dir-empty")); err != nil {
		return err
	}
	_, err := j.ServerNode.Run(ctx, "test", "!", "-e", j.stored)
	return err
}

// untar unpacks an archive through the mount. The result must equal the same
// archive unpacked on the server's own disk.
func (j *workloadRun) untar(ctx context.Context) error {
	files := 30
	if j.full {
		files = 300
	}
	archive, err := writeArchive(j.Host.Dir, slices.Concat(sourceTree(files), oddities()))
	if err != nil {
		return err
	}
	reference := j.stored + ".reference"
	if err := unpack(ctx, j.ServerNode, archive, reference); err != nil {
		return err
	}
	want, err := workOutput(ctx, j.ServerNode, "manifest", reference)
	if err != nil {
		return err
	}
	if err := j.mounted(ctx, mountSpec{uses: readChunks}, func(dir string) error { return unpack(ctx, j.Client, archive, dir) }); err != nil {
		return err
	}
	if err := checkTree(ctx, j.ServerNode, "manifest", j.stored, want); err != nil {
		return fmt.Errorf("on the server's disk: %w", err)
	}
	return j.mounted(ctx, mountSpec{uses: writeChunks | replyChunks}, func(dir string) error {
		return checkTree(ctx, j.Client, "manifest", dir, want)
	})
}

func unpack(ctx context.Context, n *rig.Node, archive, dir string) error {
	return n.RunAll(ctx, []string{"mkdir", "-p", dir}, []string{"tar", "--numeric-owner", "--warning=no-timestamp", "-xpf", archive, "-C", dir})
}

// checkTree checks the output of a command that describes a tree.
func checkTree(ctx context.Context, n *rig.Node, command, dir, want string) error {
	got, err := workOutput(ctx, n, command, dir)
	if err != nil {
		return err
	}
	return sameLines(got, want)
}

// sameLines reports the first line that differs. No output is no agreement.
func sameLines(got, want string) error {
	gotLines, wantLines := strings.Split(got, "\n"), strings.Split(want, "\n")
	for i := range min(len(gotLines), len(wantLines)) {
		if gotLines[i] != wantLines[i] {
			return fmt.Errorf("line %d differs:\n got %s\nwant %s", i+1, gotLines[i], wantLines[i])
		}
	}
	return expect(got == want && want != "", "got %d lines, want %d", len(gotLines)-1, len(wantLines)-1)
}

// git clones as an ordinary user, who must be able to write the read-only files
// that git creates.
func (j *workloadRun) git(ctx context.Context) error {
	const user = 1000
	git := func(n *rig.Node, uid uint32, dir string, args ...string) (string, error) {
		return n.Exec(ctx, agent.Command{
			Args: append([]string{"git", "-C", dir, "-c", "user.name=Test", "-c", "user.email=test@example.org"}, args...),
			Env:  []string{"HOME=/nonexistent", "GIT_CONFIG_NOSYSTEM=1"},
			User: uid,
		})
	}
	archive, err := writeArchive(j.Host.Dir, sourceTree(150))
	if err != nil {
		return err
	}
	origin := filepath.Join(j.Host.Dir, "origin")
	if err := os.RemoveAll(origin); err != nil { // the step runs once for each version
		return err
	}
	if err := unpack(ctx, j.Host, archive, origin); err != nil {
		return err
	}
	for _, args := range [][]string{
		{"init", "-q"}, {"add", "dir0"}, {"commit", "-qm", "Begin"}, {"add", "."}, {"commit", "-qm", "Go on"},
		{"bundle", "create", "-q", origin + ".bundle", "--all"},
	} {
		if _, err := git(j.Host, 0, origin, args...); err != nil {
			return err
		}
	}
	tree, err := git(j.Host, 0, origin, "rev-parse", "HEAD^{tree}")
	if err != nil {
		return err
	}

	err = j.mounted(ctx, mountSpec{uses: readChunks}, func(dir string) error {
		_, err := git(j.Client, user, dir, "clone", "-q", origin+".bundle", "clone")
		return err
	})
	if err != nil {
		return err
	}
	return j.mounted(ctx, mountSpec{uses: writeChunks}, func(dir string) error {
		// With an empty index, add hashes every file of the work tree anew.
		var out string
		for _, args := range [][]string{{"fsck", "--full", "--strict"}, {"read-tree", "--empty"}, {"add", "."}, {"write-tree"}} {
			if out, err = git(j.Client, user, dir+"/clone", args...); err != nil {
				return err
			}
		}
		return expect(out == tree, "the work tree hashes to %s, want %s", out, tree)
	})
}

// A member is one entry of an archive.
type member struct {
	tar.Header
	data []byte
}

func randomBytes(size int) []byte {
	b := make([]byte, size)
	_, _ = rand.NewChaCha8([32]byte{byte(size), byte(size >> 8), byte(size >> 16)}).Read(b)
	return b
}

// sourceTree returns a seeded tree of mostly small files.
func sourceTree(files int) []member {
	random := rand.New(rand.NewPCG(1, 2))
	var tree []member
	dir := ""
	for i := range files {
		if i%10 == 0 {
			if i%30 == 0 {
				dir = ""
			}
			dir += fmt.Sprintf("dir%d/", i/10)
			tree = append(tree, member{Header: tar.Header{Name: dir, Typeflag: tar.TypeDir, Mode: 0o755}})
		}
		tree = append(tree, member{
			tar.Header{Name: fmt.Sprint(dir, "file", i), Mode: []int64{0o644, 0o755, 0o444}[i%3]},
			randomBytes(random.IntN(1 << random.IntN(17))),
		})
	}
	return append(tree,
		member{tar.Header{Name: "large", Mode: 0o644}, randomBytes(mib + 4097)},
		member{Header: tar.Header{Name: "link", Typeflag: tar.TypeSymlink, Linkname: "dir0/file0"}},
	)
}

// oddities returns the kinds of file, name and attribute that a source tree lacks.
func oddities() []member {
	headers := []tar.Header{
		{Name: "hard", Typeflag: tar.TypeLink, Linkname: "large"},
		{Name: "fifo", Typeflag: tar.TypeFifo, Mode: 0o620},
		{Name: "char", Typeflag: tar.TypeChar, Mode: 0o600, Devmajor: 240, Devminor: 70000},
		{Name: "block", Typeflag: tar.TypeBlock, Mode: 0o600, Devmajor: 241, Devminor: 3},
		{Name: "long-link", Typeflag: tar.TypeSymlink, Linkname: strings.Repeat("far/", 1000) + "x"},
		{Name: strings.Repeat("n", 255), Mode: 0o644},
		{Name: "naïve \n name", Mode: 0o644},
		{Name: "setuid", Mode: 0o6750, Uid: 1000, Gid: 2000},
		{Name: "unreadable", Mode: 0, Uid: 70000, Gid: 70001},
		{Name: "sticky/", Typeflag: tar.TypeDir, Mode: 0o3777, Gid: 2000},
	}
	members := make([]member, len(headers))
	for i, h := range headers {
		members[i].Header = h
	}
	return members
}

// writeArchive writes a tar file in dir and returns its path.
func writeArchive(dir string, members []member) (string, error) {
	var b bytes.Buffer
	w := tar.NewWriter(&b)
	for i, m := range members {
		m.Format, m.Size, m.ModTime = tar.FormatPAX, int64(len(m.data)), time.Unix(1e9+int64(i), 123456789)
		if err := w.WriteHeader(&m.Header); err != nil {
			return "", err
		}
		if _, err := w.Write(m.data); err != nil {
			return "", err
		}
	}
	if err := w.Close(); err != nil {
		return "", err
	}
	// Guests cache the host's files, so a name is never used twice.
	path := filepath.Join(dir, fmt.Sprint(time.Now().UnixNano(), ".tar"))
	return path, os.WriteFile(path, b.Bytes(), 0o644)
}
