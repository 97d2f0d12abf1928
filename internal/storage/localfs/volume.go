package localfs

import (
	"bytes"
	"cmp"
	"errors"
	"math"
	"slices"
	"sync/atomic"

	"golang.org/x/sys/unix"
)

// A volume is the part of an export that lies on one mount. It is open only
// while it is in use, so that an idle filesystem can be unmounted.
type volume struct {
	fs     *FS
	export *export
	traits
	top        file
	path       string   // of top
	scope      scope    // a child's lacks root and height
	roots      []uint32 // the fingerprints of top
	fsid       uint64
	kernelFSID uint64
	uuidSuffix uuidSuffix   // only on btrfs
	best       kind         // the best that the filesystem offers
	topHandle  kernelHandle // zero if the kernel gives none
	byHandle   bool         // open_by_handle_at works
	noExec     bool
	judges     bool // it applies the rules of rules.go, and opens files as the server

	seen      atomic.Int64 // the instant at which its path last led to it
	displaced atomic.Bool  // its path leads elsewhere now
	headroom  atomic.Int64 // bytes that the server may write for callers until the next survey; see writesAsServer
	flusher   flusher      // of the filesystem's metadata
	deferred  volumeFlushes

	writingBehind atomic.Bool

	refs int // guarded by export.mu
}

// newVolume returns a volume with one reference. The caller keeps top.
func (e *export) newVolume(child childID, top *file) (*volume, error) {
	v := &volume{
		fs: e.fs, export: e, top: *top, refs: 1,
		scope: scope{export: e.id, child: child}, fsid: fsidOf(e.id, child),
	}
	err := error(unix.EACCES) // a device or a FIFO is never opened
	if top.Type == Directory || top.Type == Regular {
		v.top.fd, err = e.fs.proc.reopen(top.fd, unix.O_RDONLY)
	}
	if v.top.readable = err == nil; errors.Is(err, unix.EACCES) {
		v.top.fd, err = e.fs.proc.reopen(top.fd, unix.O_PATH)
	}
	if err != nil {
		return nil, err
	}
	if err := v.survey(); err != nil {
		v.top.close()
		return nil, err
	}
	v.seen.Store(int64(now()))
	e.uses.Add(1)
	return v, nil
}

func (v *volume) survey() (err error) {
	var s unix.Statfs_t
	if err := unix.Fstatfs(v.top.fd, &s); err != nil {
		return err
	}
	v.traits, v.kernelFSID, v.noExec = traitsOf(&s), packFSID(s.Fsid), s.Flags&unix.ST_NOEXEC != 0
	if v.kernel {
		return unix.EACCES
	}
	v.judges = v.posixRights && v.fs.self.impersonates && v.fs.self.opensHandles && v.fs.self.UID == 0
	v.headroom.Store(int64(s.Bavail) * s.Bsize / 8) // other exports and programs write too
	if v.journal == ext4Journal && !hasExt4Journal(v.top.key.dev) {
		v.journal = noJournal
	}
	if v.path, err = pathOf(v.top.fd); err != nil {
		return err
	}
	if v.subvolumes && (v.top.Type == Directory || v.top.Type == Regular) {
		if v.uuidSuffix, err = v.btrfsSuffix(); err != nil {
			return err
		}
	}
	if err := v.tryByHandle(); transient(err) {
		return err
	}
	// The top has a fingerprint of each kind, since an earlier run may have had fewer to choose from.
	for k := kindKernel; k <= kindNumber; k++ {
		id, err := v.identifyAs(k, &v.top)
		if transient(err) {
			return err
		} else if err != nil {
			continue
		}
		ino := v.top.FileID
		if k <= kindDigest || v.layered {
			ino = 0 // overlayfs may number its directories anew at each mount
		}
		if v.roots = append(v.roots, fingerprint(&id, ino)); v.best == 0 {
			v.best = k
		}
	}
	if v.scope.child != 0 {
		return nil
	}
	v.scope.root = v.roots[0]
	height, err := walker{fs: v.fs}.climbToMount(v.top.fd, func(*file) error { return nil })
	v.scope.height = uint8(min(height, math.MaxUint8))
	if transient(err) {
		return err
	}
	return nil
}

func fingerprint(root *fid, ino uint64) uint32 {
	return uint32(digest("root", string(root.bytes()), uint64(root.kind), ino))
}

func fsidOf(id ExportID, child childID) uint64 {
	return digest("volume", "", uint64(id), uint64(child))
}

func (v *volume) tryByHandle() error {
	var h kernelHandle
	if err := v.kernelHandle(kindKernel, v.top.fd, &h); err != nil {
		return err
	}
	v.topHandle = h
	fd, err := v.openKernelHandle(h.typ, h.b[:h.size], unix.O_PATH)
	if err != nil {
		return err
	}
	// In a user namespace the call may open directories and nothing else.
	v.byHandle = v.fs.self.opensHandles && v.top.Type == Directory
	return unix.Close(fd)
}

func (v *volume) wasRootOf(h *Handle) bool { return slices.Contains(v.roots, h.root()) }

// needsHint reports whether h's file can be found by name only.
func (v *volume) needsHint(h *Handle) bool {
	return !v.byHandle || h.kind() != kindKernel && h.kind() != kindPacked
}

// outdated reports whether the volume's handles must be resolved anew.
func (v *volume) outdated() bool { return v.displaced.Load() || v.export.removed.Load() }

// unconfirmed reports whether it is time to look again if the volume is still in its place.
func (v *volume) unconfirmed(at instant) bool { return at-instant(v.seen.Load()) > trustTime }

func (v *volume) current(at instant) bool { return !v.outdated() && !v.unconfirmed(at) }

func (v *volume) hold() *volume {
	v.export.mu.Lock()
	defer v.export.mu.Unlock()
	v.refs++
	return v
}

func (v *volume) release() {
	e := v.export
	e.mu.Lock()
	v.refs--
	last := v.refs == 0
	if last && e.volumes[v.scope.child] == v {
		delete(e.volumes, v.scope.child)
	}
	e.mu.Unlock()
	if last {
		v.top.close()
		e.uses.Add(-1)
	}
}

func (v *volume) hasWeakHandles() bool {
	return v.best >= kindBirth && !v.autofs || v.layered && v.topHandle.size == 0
}

func (v *volume) warnOfWeakHandles() {
	reason := "the filesystem or the container offers neither name_to_handle_at nor inode generations"
	if v.layered {
		reason = "overlayfs has lasting handles only if it is mounted with nfs_export=on"
	}
	v.fs.log.Warn("file handles are weak: one may go stale after a remount, or pass from a deleted file to a new one",
		"directory", v.path, "reason", reason)
}

// openFID opens a file by a fid of kindKernel or kindPacked.
func (v *volume) openFID(h *Handle, flags int) (int, error) {
	typ := int32(h.b[offKernelType])
	if h.kind() == kindKernel {
		return v.openKernelHandle(typ, h.fid(), flags)
	}
	var k kernelHandle
	if err := k.unpack(h.fid(), &v.topHandle); err != nil {
		return -1, err
	}
	return v.openKernelHandle(typ, k.b[:k.size], flags)
}

// openKernelHandle opens a file by what kernelHandle gave.
func (v *volume) openKernelHandle(typ int32, suffixed []byte, flags int) (int, error) {
	handle, ours := bytes.CutSuffix(suffixed, v.uuidSuffix)
	if !ours {
		return -1, unix.ESTALE
	}
	return openByHandle(v.top.fd, typ, handle, flags)
}

// open returns the file that h names.
func (v *volume) open(c *Call, h *Handle) (f file, err error) {
	if v.needsHint(h) {
		return v.find(&c.Cred, h)
	}
	// O_PATH is all that most calls need, and no other program notices it. A read or a
	// flush would have to open the file a second time.
	flushes := (c.use == Flushing || c.use == Setting) && !c.ReadOnly && !v.skipsSync(c)
	if t := h.Type(); v.judges && (t == Directory || t == Regular && (c.use == Reading || flushes)) {
		f, err = examine(v.openFID(h, unix.O_RDONLY|unix.O_NONBLOCK|unix.O_NOCTTY))
		f.readable = err == nil
	}
	if !f.readable {
		f, err = examine(v.openFID(h, unix.O_PATH))
	}
	if errors.Is(err, unix.ENOENT) || errors.Is(err, unix.EINVAL) {
		return file{}, unix.ESTALE
	} else if err != nil {
		return file{}, err
	}
	if named, err := v.isNamedBy(h, &f); !named {
		f.close()
		return file{}, cmp.Or(err, error(unix.ESTALE))
	}
	return f, nil
}

// isNamedBy reports whether f, which the kernel has opened by h's fid, is the file that h was made for.
func (v *volume) isNamedBy(h *Handle, f *file) (bool, error) {
	if v.layered {
		return v.matches(h, f) // overlayfs may number its directories anew at each mount
	}
	s, err := v.subvolumeOf(f)
	return err == nil && s.number(f.FileID) == h.number() && f.Type == h.Type() && f.Nlink != 0, err
}
