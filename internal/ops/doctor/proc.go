package doctor

import (
	"fmt"
	"io/fs"
	"net/netip"
	"path"
	"slices"
	"strconv"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/nfsrdma/nfsrdma/internal/export/exports"
)

// A process is a directory of /proc.
type process string

const thisProcess process = "self"

func (p process) file(name string) string { return path.Join("/proc", string(p), name) }

// statusField returns the first word after a label in the process's status.
func (h *Machine) statusField(p process, label string) string {
	for _, row := range h.table(p.file("status"), 2) {
		if row[0] == label+":" {
			return row[1]
		}
	}
	return ""
}

func (h *Machine) capable(p process, capability uint) bool {
	set, _ := strconv.ParseUint(h.statusField(p, "CapEff"), 16, 64)
	return set&(1<<capability) != 0
}

// memlock returns how much memory a process may pin, unless that has no limit.
func (h *Machine) memlock(p process) (limit size, limited bool) {
	for _, row := range h.table(p.file("limits"), 5) {
		if row[1] == "locked" && !h.capable(p, unix.CAP_IPC_LOCK) {
			hard, err := strconv.ParseUint(row[4], 10, 64)
			return size(hard), err == nil
		}
	}
	return 0, false
}

// isOurServer reports whether p is 'nfsrdmad serve'.
func (h *Machine) isOurServer(p process) bool {
	args := strings.Split(h.read(p.file("cmdline")), "\x00")
	return strings.Contains(path.Base(args[0])+" "+h.read(p.file("comm")), "nfsrdmad") && slices.Contains(args, "serve")
}

// A listener is a TCP socket in state LISTEN.
type listener struct {
	port       uint16
	uid, inode string
}

func (h *Machine) tcpListeners() (all []listener) {
	const stateListen = "0A"
	for _, row := range slices.Concat(h.table("/proc/net/tcp", 10), h.table("/proc/net/tcp6", 10)) {
		_, hex, _ := strings.Cut(row[1], ":")
		if port, err := strconv.ParseUint(hex, 16, 16); err == nil && row[3] == stateListen {
			all = append(all, listener{uint16(port), row[7], row[9]})
		}
	}
	return all
}

// owner returns the process that has a socket, if it can be seen. Another user's
// descriptors cannot, so a server of ours under the socket's user is taken for it.
func (h *Machine) owner(l listener) (owner process) {
	pids, _ := fs.Glob(h.root, "proc/[0-9]*") // the pattern is well formed
	for _, dir := range pids {
		p, readable := process(path.Base(dir)), false
		for _, fd := range h.list(p.file("fd")) {
			target, err := fs.ReadLink(h.root, relative(p.file("fd/"+fd)))
			if readable = readable || err == nil; target == "socket:["+l.inode+"]" {
				return p
			}
		}
		if !readable && h.isOurServer(p) && h.statusField(p, "Uid") == l.uid {
			owner = p
		}
	}
	return owner
}

func (h *Machine) describe(p process) string {
	if p == "" {
		return "another program"
	}
	return fmt.Sprintf("%s (pid %s)", h.read(p.file("comm")), p)
}

// A mountEntry is a line of /proc/self/mounts.
type mountEntry struct {
	source, dir, kind string
	options           []string
}

func (h *Machine) mounts() (all []mountEntry) {
	for line := range strings.Lines(h.read("/proc/self/mounts")) {
		if f := strings.Split(line, " "); len(f) > 3 {
			all = append(all, mountEntry{exports.Unescape(f[0]), exports.Unescape(f[1]), f[2], strings.Split(exports.Unescape(f[3]), ",")})
		}
	}
	return all
}

// mountOf returns the mount that holds an absolute path without symbolic links.
func (h *Machine) mountOf(name string) (holder mountEntry) {
	for _, m := range h.mounts() {
		if within(m.dir, name) && len(m.dir) >= len(holder.dir) {
			holder = m
		}
	}
	return holder
}

func within(dir, name string) bool {
	return strings.HasPrefix(name+"/", strings.TrimSuffix(dir, "/")+"/")
}

func (m mountEntry) option(name string) string {
	for _, o := range m.options {
		if value, ok := strings.CutPrefix(o, name+"="); ok {
			return value
		}
	}
	return ""
}

// server returns the address of an NFS mount's server.
func (m mountEntry) server() netip.Addr {
	addr, _ := netip.ParseAddr(m.option("addr"))
	return addr.WithZone("")
}
