package localfs

import (
	"path/filepath"

	"github.com/moby/sys/mountinfo"
	"golang.org/x/sys/unix"
)

// A mountTable tells what is mounted on the way to a path. Unlike a look at the path, that
// keeps no filesystem busy, sets off no automount, and does not put off the expiry of one.
type mountTable struct {
	fd      int // of /proc/self/mountinfo, which polls as urgent after each change; 0 until it is open
	byPoint map[string][]*mountinfo.Info
}

// refresh reads the table if it has changed. After a failure the next call tries again.
func (t *mountTable) refresh() {
	if t.fd <= 0 {
		t.fd, _ = unix.Open("/proc/self/mountinfo", unix.O_RDONLY|unix.O_CLOEXEC, 0)
	}
	if changed, _ := unix.Poll([]unix.PollFd{{Fd: int32(t.fd), Events: unix.POLLPRI}}, 0); changed <= 0 && t.byPoint != nil {
		return
	}
	t.byPoint = nil
	if mounts, err := mountinfo.GetMounts(nil); err == nil {
		t.byPoint = make(map[string][]*mountinfo.Info)
		for _, m := range mounts {
			t.byPoint[m.Mountpoint] = append(t.byPoint[m.Mountpoint], m)
		}
	}
}

// A way sums up the mounts at and above some paths.
type way struct {
	digest    uint64
	automount bool
}

func (t *mountTable) wayTo(paths ...string) (w way) {
	for _, dir := range paths {
		for above := ""; filepath.IsAbs(dir) && dir != above; dir, above = filepath.Dir(dir), dir {
			for _, m := range t.byPoint[dir] {
				w.digest = digest("way", m.Root, w.digest, uint64(m.ID), unix.Mkdev(uint32(m.Major), uint32(m.Minor)))
				w.automount = w.automount || m.FSType == "autofs"
			}
		}
	}
	return w
}

func (t *mountTable) close() {
	if t.fd > 0 {
		unix.Close(t.fd)
	}
}
