// Package doctor finds out why NFS over RDMA does not work, and says what to do.
//
// [Machine.CheckServing] looks at this host as a server, and [Machine.CheckReaching]
// follows the way from this host to one. Each gives a [Report].
//
// # Changing nothing
//
// The checks read /sys and /proc. libibverbs and librdmacm make the kernel load
// their modules, so they are called only once those are seen to be loaded. Data
// goes to a server as the padding of NULL calls, and comes back by READ of a file
// that is there already.
package doctor

import (
	"context"
	"io"
	"io/fs"
	"net"
	"net/netip"
	"os"
	"path"
	"strings"
	"time"

	"golang.org/x/sys/unix"

	"github.com/nfsrdma/nfsrdma/backend"
	"github.com/nfsrdma/nfsrdma/backend/verbs"
	"github.com/nfsrdma/nfsrdma/internal/kerberos"
	"github.com/nfsrdma/nfsrdma/internal/storage/localfs"
)

// A Machine is the host that the checks run on.
type Machine struct {
	// ModuleDir holds the kernel's modules, in a directory for each release.
	ModuleDir string
	// Progress, if set, gets each check as it ends.
	Progress func(Check)

	// Tests replace the rest.
	root          fs.FS
	uid           int
	interfaces    func() []netInterface
	mayOpen       func(node string) error
	verbsBuilt    bool
	libraries     func() ([]verbs.Device, error) // the devices that libibverbs can drive
	openVerbs     func() (deviceProvider, error)
	deadline      func(context.Context, time.Duration) (context.Context, context.CancelFunc) // of a call over RDMA
	rocePort      uint16
	inspectExport func(localfs.Export) (localfs.HandleStrength, error)

	findLongHandles func(spec localfs.Export, crossMounts bool) ([]localfs.LongHandles, error)

	kerberosBuilt bool
	readKeytab    func(file string) (kerberos.Keytab, error)
	askKDC        func(keytab, principal, server string) error
	contextPort   uint16
}

type deviceProvider interface {
	backend.Provider
	io.Closer
}

// ThisMachine returns the machine that the process runs on.
func ThisMachine() *Machine {
	return &Machine{
		ModuleDir:     "/lib/modules",
		root:          os.DirFS("/"),
		uid:           os.Geteuid(),
		interfaces:    systemInterfaces,
		mayOpen:       func(node string) error { return unix.Access(node, unix.R_OK|unix.W_OK) },
		verbsBuilt:    verbs.Built,
		libraries:     verbs.Devices,
		openVerbs:     func() (deviceProvider, error) { return verbs.New(verbs.Config{}) },
		deadline:      context.WithTimeout,
		rocePort:      4791,
		inspectExport: localfs.Inspect,

		findLongHandles: localfs.FindLongHandles,

		kerberosBuilt: kerberos.Built,
		readKeytab:    kerberos.ReadKeytab,
		askKDC:        kerberos.TryKey,
		contextPort:   contextPort,
	}
}

func relative(name string) string { return strings.TrimPrefix(path.Clean(name), "/") }

// read returns a file's text without the space around it, or nothing.
func (h *Machine) read(name string) string {
	text, _ := fs.ReadFile(h.root, relative(name))
	return strings.TrimSpace(string(text))
}

// list returns the names in a directory, or none.
func (h *Machine) list(dir string) (names []string) {
	entries, _ := fs.ReadDir(h.root, relative(dir))
	for _, e := range entries {
		names = append(names, e.Name())
	}
	return names
}

func (h *Machine) exists(name string) bool {
	_, err := fs.Stat(h.root, relative(name))
	return err == nil
}

// table returns the words of each line of a file that has at least that many.
func (h *Machine) table(name string, columns int) (rows [][]string) {
	for line := range strings.Lines(h.read(name)) {
		if row := strings.Fields(line); len(row) >= columns {
			rows = append(rows, row)
		}
	}
	return rows
}

// install returns the command that installs packages, which go by other names
// outside Debian's family.
func (h *Machine) install(debian, redHat string) string {
	if h.exists("/etc/redhat-release") {
		return "dnf install " + redHat
	}
	return "apt-get install " + debian
}

type netInterface struct {
	name         string
	mtu          int
	up, loopback bool
	addrs        []netip.Addr // without the link-local ones
}

func systemInterfaces() (all []netInterface) {
	interfaces, _ := net.Interfaces() // without them, ports are said to have no address
	for _, i := range interfaces {
		n := netInterface{name: i.Name, mtu: i.MTU, up: i.Flags&net.FlagUp != 0, loopback: i.Flags&net.FlagLoopback != 0}
		addrs, _ := i.Addrs()
		for _, a := range addrs {
			if p, err := netip.ParsePrefix(a.String()); err == nil && !p.Addr().IsLinkLocalUnicast() {
				n.addrs = append(n.addrs, p.Addr())
			}
		}
		all = append(all, n)
	}
	return all
}
