package localfs

import (
	"context"
	"errors"
	"os"
	"path/filepath"
	"slices"
	"syscall"
	"testing"

	fusefs "github.com/hanwen/go-fuse/v2/fs"
	"github.com/hanwen/go-fuse/v2/fuse"
	"golang.org/x/sys/unix"
)

// A clusterNode is a file of a FUSE filesystem that behaves as cluster filesystems
// and NFS do. It takes root for nobody, and renames a file that is removed while it
// is open. Like many a FUSE daemon, it says yes to access(2) and refuses the deed.
type clusterNode struct {
	*fusefs.LoopbackNode
	mountPoint string
}

func (n *clusterNode) WrapChild(_ context.Context, ops fusefs.InodeEmbedder) fusefs.InodeEmbedder {
	return &clusterNode{ops.(*fusefs.LoopbackNode), n.mountPoint}
}

func (n *clusterNode) stored(name string) string {
	return filepath.Join(n.RootData.Path, n.Path(nil), name)
}

// admits applies the read bits of the mode. A directory named "bob's" stands for one with an ACL for bob.
func (n *clusterNode) admits(ctx context.Context) bool { return n.allows(ctx, unix.R_OK) }

func (n *clusterNode) allows(ctx context.Context, access uint32) bool {
	var st unix.Stat_t
	caller, _ := fuse.FromContext(ctx)
	switch {
	case unix.Stat(n.stored(""), &st) != nil:
		return false
	case caller.Uid == 0:
	case caller.Uid == bob.UID && filepath.Base(n.stored("")) == "bob's":
		return true
	case caller.Uid == st.Uid:
		return st.Mode>>6&access != 0
	case caller.Gid == st.Gid:
		return st.Mode>>3&access != 0
	}
	return st.Mode&access != 0
}

func (n *clusterNode) Access(context.Context, uint32) syscall.Errno { return 0 }

func (n *clusterNode) Lookup(ctx context.Context, name string, out *fuse.EntryOut) (*fusefs.Inode, syscall.Errno) {
	if !n.admits(ctx) {
		return nil, unix.EACCES
	}
	return n.LoopbackNode.Lookup(ctx, name, out)
}

func (n *clusterNode) OpendirHandle(ctx context.Context, flags uint32) (fusefs.FileHandle, uint32, syscall.Errno) {
	if !n.admits(ctx) {
		return nil, 0, unix.EACCES
	}
	dir, fuseFlags, errno := n.LoopbackNode.OpendirHandle(ctx, flags)
	if errno != 0 {
		return nil, 0, errno
	}
	return &clusterDir{dir.(openDir), n}, fuseFlags, 0
}

func (n *clusterNode) Open(ctx context.Context, flags uint32) (fusefs.FileHandle, uint32, syscall.Errno) {
	if !n.admits(ctx) || flags&unix.O_ACCMODE != unix.O_RDONLY && !n.allows(ctx, unix.W_OK) {
		return nil, 0, unix.EACCES
	}
	return n.LoopbackNode.Open(ctx, flags)
}

// hideIfOpen counts descriptors with O_PATH too, as NFS does. The server runs in this process.
func (n *clusterNode) hideIfOpen(name string) bool {
	fds, _ := filepath.Glob(procFDs + "/*")
	return slices.ContainsFunc(fds, func(fd string) bool {
		path, _ := os.Readlink(fd)
		return path == filepath.Join(n.mountPoint, n.Path(nil), name)
	}) && os.Rename(n.stored(name), n.stored(".hidden-"+name)) == nil
}

func (n *clusterNode) Unlink(ctx context.Context, name string) syscall.Errno {
	if n.hideIfOpen(name) {
		return 0
	}
	return n.LoopbackNode.Unlink(ctx, name)
}

func (n *clusterNode) Rename(ctx context.Context, name string, to fusefs.InodeEmbedder, toName string, flags uint32) syscall.Errno {
	to.(*clusterNode).hideIfOpen(toName)
	return n.LoopbackNode.Rename(ctx, name, to, toName, flags)
}

type openDir interface {
	fusefs.FileReaddirenter
	fusefs.FileSeekdirer
	fusefs.FileFsyncdirer
	fusefs.FileReleasedirer
}

// A clusterDir checks each read of an open directory.
type clusterDir struct {
	openDir
	node *clusterNode
}

func (d *clusterDir) Readdirent(ctx context.Context) (*fuse.DirEntry, syscall.Errno) {
	if !d.node.admits(ctx) {
		return nil, unix.EACCES
	}
	return d.openDir.Readdirent(ctx)
}

// cluster returns a site whose export is such a filesystem. Its files are stored in "../store".
func cluster(t *testing.T) *site {
	s := mounter(t)
	if !s.Impersonates() {
		t.Skip("the server has one identity only")
	}
	s.mkdirAll("../store")
	store, err := fusefs.NewLoopbackRoot(s.path("../store"))
	must(t, err)
	server, err := fusefs.Mount(s.path(""), &clusterNode{store.(*fusefs.LoopbackNode), s.path("")}, &fusefs.Options{
		MountOptions: fuse.MountOptions{DirectMountStrict: true, AllowOther: true, DisabledCapabilities: fuse.CAP_PASSTHROUGH},
	})
	if errors.Is(err, unix.ENOENT) || errors.Is(err, unix.EPERM) || errors.Is(err, unix.ENODEV) {
		t.Skipf("there is no FUSE here: %v", err)
	}
	must(t, err)
	t.Cleanup(func() {
		s.stop()
		must(t, server.Unmount())
	})
	s.restart()
	s.c, s.root = ann, s.mount(0)
	return s
}

func TestMountedFUSEHasNothingOpenAtARemoval(t *testing.T) {
	s := cluster(t)
	for _, s.c = range []*Call{user(0, 0), ann} {
		mode := uint32(0o700)
		if s.c.UID == 0 {
			mode = 0o777
		}
		d, _, err := s.Mkdir(s.c, s.root, []byte("d"), &Change{Set: SetMode, Mode: mode})
		must(t, err)
		var files []*Handle
		for _, name := range []string{"removed", "replaced", "moved", "linked"} {
			h := new(s.create(s.c, &d.Handle, name, 0o666).Handle)
			must(t, errors.Join(s.write(s.c, h, name), second(s.read(s.c, h))))
			files = append(files, h)
		}
		must(t, third(s.Link(s.c, files[3], s.root, []byte("kept"))))
		must(t, third(s.Rename(s.c, &d.Handle, []byte("moved"), &d.Handle, []byte("replaced"))))
		s.holds(files[2], "moved")
		for _, name := range []string{"removed", "replaced", "linked"} {
			must(t, second(s.Remove(s.c, &d.Handle, []byte(name))))
		}
		must(t, second(s.Rmdir(s.c, s.root, []byte("d"))))
		for _, h := range files[:3] {
			s.is(h, unix.ESTALE)
		}
		s.holds(files[3], "linked")
		must(t, second(s.Remove(s.c, s.root, []byte("kept"))))
	}
	equal(t, s.Stats().Scans, 0)
}

// That is how git and cp store a file that is read-only.
func TestMountedFUSELetsTheOwnerWriteWhateverTheMode(t *testing.T) {
	s := cluster(t)
	before := s.Stats().Handoffs
	dir, _, err := s.Mkdir(ann, s.root, []byte("d"), &Change{Set: SetMode, Mode: 0o755})
	must(t, err)
	h := new(s.create(ann, &dir.Handle, "f", 0o444).Handle)
	must(t, s.write(ann, h, "data"))
	equal(t, s.Stats().Handoffs-before, 3) // one for each call
	s.holds(h, "data")
	equal(t, s.stat("../store/d/f").Mode&modeBits, 0o444)
	fails(t, s.write(bob, h, "x"), unix.EACCES)
}

func TestMountedFUSEThatSquashesRoot(t *testing.T) {
	s := cluster(t)
	for _, d := range []struct {
		name     string
		uid, gid uint32
		mode     os.FileMode
		user     *Call
	}{{"home", ann.UID, 0, 0o700, ann}, {"project", 0, ann.GID, 0o770, ann}, {"bob's", 0, 0, 0o700, bob}} {
		stored := s.path("../store/" + d.name)
		s.put("../store/"+d.name+"/sub/f", "data", 0o600)
		must(t, errors.Join(os.Chown(stored+"/sub/f", int(d.user.UID), 0), os.Chown(stored, int(d.uid), int(d.gid)), os.Chmod(stored, d.mode)))
		s.c = d.user
		dir, h := s.find(d.name), s.find(d.name+"/sub/f")
		entries := s.list(s.c, dir)
		equal(t, entries["sub"].Handle, *s.find(d.name + "/sub"))
		equal(t, *s.find(d.name + "/.."), *s.root)
		s.syncAll = func(int) error { return unix.EIO } // it would not reach the daemon
		if _, _, err := s.Mkdir(s.c, dir, []byte("made"), &Change{}); err != nil {
			t.Errorf("in %s: %v", d.name, err)
		}
		s.forget()
		s.holds(h, "data")
		p, err := s.OpenPrivate(s.c, h, true)
		must(t, err)
		must(t, p.Close())
		if d.user == ann {
			s.restart()
			s.holds(h, "data")
			equal(t, *s.find(d.name + "/sub/.."), *dir)
		}

		stranger := user(5, 5)
		fails(t, third(s.Lookup(stranger, dir, []byte("sub"))), unix.EACCES)
		fails(t, third(s.ReadDir(stranger, dir, 0, 4096, true, func(*Entry) bool { return true })), unix.EACCES)
	}
}
