package doctor

import (
	"cmp"
	"context"
	"io/fs"
	"net/netip"
	"path"
	"slices"
	"strconv"

	"github.com/nfsrdma/nfsrdma/backend/verbs"
)

// A Port is a port of an RDMA device.
type Port struct {
	// Name is Device, with the port's number unless that is 1.
	Name, Device string
	Fabric       verbs.Fabric
	// These are empty where sysfs lacks them.
	Driver, Model, Firmware, Rate string

	Active bool
	// Addrs are those of its interfaces, and MTU is that of the first address.
	Addrs []netip.Addr
	MTU   int
}

// Ports lists the ports of the devices that can make reliable connections.
func (h *Machine) Ports() (ports []Port) {
	for _, p := range h.rdmaPorts() {
		dir := path.Join(deviceClass, p.device)
		_, first := p.address()
		port := Port{
			Name: p.name(), Device: p.device, Fabric: p.fabric, Active: p.state == stateActive, MTU: first.mtu,
			Model:    cmp.Or(h.read(dir+"/hca_type"), h.read(dir+"/device/device")),
			Firmware: h.read(dir + "/fw_ver"), Rate: h.read(path.Join(dir, "ports", strconv.Itoa(p.number), "rate")),
		}
		if driver, err := fs.ReadLink(h.root, relative(dir+"/device/driver")); err == nil {
			port.Driver = path.Base(driver)
		}
		for _, i := range p.interfaces {
			port.Addrs = append(port.Addrs, i.addrs...)
		}
		ports = append(ports, port)
	}
	return ports
}

// CheckLink is the part of [Machine.CheckReaching] that tries the RDMA link: from the
// network to the large transfers. It asks for the exports only to have a file to read,
// and leaves those checks out of the report.
func (h *Machine) CheckLink(ctx context.Context, target Target) *Report {
	r := &reaching{run: h.newRun(), Target: target, modules: h.modules()}
	defer r.close()
	with := func(f func(context.Context, *step)) func(*step) { return func(s *step) { f(ctx, s) } }
	if !r.check("network", with(r.checkNetwork)) {
		return &r.report
	}
	r.check("NFS versions", with(r.checkVersions))
	r.checkIf(!r.onlyNFS4, onlyForNFS3, "port mapper", with(r.checkPortmapper))
	r.checkIf(!r.onlyNFS4, onlyForNFS3, "MOUNT", with(r.checkMountService))
	r.checkIf(r.mounter != nil, "needs MOUNT", "exports", with(r.checkExports))
	checks, findings := len(r.report.Checks), len(r.report.Findings)

	if r.Backend != backendSoft {
		r.check("RDMA device", with(r.checkDevice))
	}
	working := r.check("RDMA connection", with(r.checkConnection))
	r.checkTransfers(ctx, r.checkIf(working, "needs the connection", "NULL call", with(r.checkNull)))

	link := Report{Status: OK, Checks: slices.Delete(r.report.Checks, 1, checks), Findings: r.report.Findings[findings:]}
	for _, f := range link.Findings {
		link.Status = worse(link.Status, f.Severity)
	}
	return &link
}
