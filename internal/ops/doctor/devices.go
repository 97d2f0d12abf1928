package doctor

import (
	"fmt"
	"maps"
	"net/netip"
	"path"
	"slices"
	"strconv"
	"strings"

	"github.com/nfsrdma/nfsrdma/backend/verbs"
)

const deviceClass = "/sys/class/infiniband"

// An rdmaPort is a port of an RDMA device, as sysfs shows it.
type rdmaPort struct {
	device     string
	number     int
	fabric     verbs.Fabric
	state      portState
	interfaces []netInterface
}

type portState string

const (
	stateActive portState = "ACTIVE"
	// An InfiniBand port has these while its link is up and it is not yet configured.
	stateInit  portState = "INIT"
	stateArmed portState = "ARMED"
)

// sysfsName returns the word of an attribute such as "4: ACTIVE".
func (h *Machine) sysfsName(file string) string {
	_, name, _ := strings.Cut(h.read(file), ": ")
	return name
}

func (h *Machine) rdmaPorts() (ports []rdmaPort) {
	interfaces := h.interfaces()
	for _, device := range h.list(deviceClass) {
		for _, name := range h.list(path.Join(deviceClass, device, "ports")) {
			dir := path.Join(deviceClass, device, "ports", name)
			p := rdmaPort{device: device, fabric: verbs.InfiniBand, state: portState(h.sysfsName(dir + "/state"))}
			p.number, _ = strconv.Atoi(name)
			switch kind := h.sysfsName(path.Join(deviceClass, device, "node_type")); {
			case kind == "RNIC":
				p.fabric = verbs.IWARP
			case kind != "CA":
				continue // it makes no reliable connections
			case h.read(dir+"/link_layer") == "Ethernet":
				p.fabric = verbs.RoCE
			}
			names := h.interfaceNames(&p)
			p.interfaces = slices.DeleteFunc(slices.Clone(interfaces), func(i netInterface) bool { return !slices.Contains(names, i.name) })
			ports = append(ports, p)
		}
	}
	return ports
}

// interfaceNames finds the network interfaces whose addresses a port answers to.
func (h *Machine) interfaceNames(p *rdmaPort) []string {
	dir := path.Join(deviceClass, p.device)
	names := []string{h.read(dir + "/parent")} // rdma_rxe
	for _, name := range h.list(dir + "/device/net") {
		if h.read(path.Join(dir, "device/net", name, "dev_port")) == strconv.Itoa(p.number-1) {
			names = append(names, name)
		}
	}
	// The table of GIDs also has VLANs and bonds. It is long, and fills from the start.
	const longestGap = 16
	for i, last := 0, 0; i < last+longestGap; i++ {
		if name := h.read(fmt.Sprintf("%s/ports/%d/gid_attrs/ndevs/%d", dir, p.number, i)); name != "" {
			names, last = append(names, name), i
		}
	}
	// On InfiniBand and iWARP, a bond or VLAN is only linked from beneath.
	for _, name := range slices.Clone(names) {
		for _, link := range h.list(path.Join("/sys/class/net", name)) {
			if upper, ok := strings.CutPrefix(link, "upper_"); ok {
				names = append(names, upper)
			}
		}
	}
	return names
}

func (p *rdmaPort) name() string {
	if p.number == 1 {
		return p.device
	}
	return fmt.Sprintf("%s port %d", p.device, p.number)
}

// address returns an address of the port, if it has one, and its interface.
func (p *rdmaPort) address() (netip.Addr, netInterface) {
	for _, i := range p.interfaces {
		if len(i.addrs) > 0 {
			return i.addrs[0], i
		}
	}
	if len(p.interfaces) > 0 {
		return netip.Addr{}, p.interfaces[0]
	}
	return netip.Addr{}, netInterface{}
}

func (p *rdmaPort) usable() bool {
	addr, _ := p.address()
	return p.state == stateActive && addr.IsValid()
}

func (p *rdmaPort) String() string {
	addr, i := p.address()
	switch {
	case p.state != stateActive:
		return fmt.Sprintf("%s (%s) is down", p.name(), p.fabric)
	case !addr.IsValid():
		return fmt.Sprintf("%s (%s) has no address", p.name(), p.fabric)
	}
	return fmt.Sprintf("%s (%s) at %v on %s, MTU %d", p.name(), p.fabric, addr, i.name, i.mtu)
}

// explain says why a port is not usable.
func (p *rdmaPort) explain(s *step, severity Status) {
	_, i := p.address()
	switch {
	case p.fabric == verbs.InfiniBand && (p.state == stateInit || p.state == stateArmed):
		s.find(severity, noSubnetManager, "The link of %s is up, but no subnet manager has configured it.", p.name()).
			fix("Run one on a switch, or on one host of the fabric", "systemctl enable --now opensm")
	case p.state != stateActive && i.name != "" && !i.up && p.fabric != verbs.InfiniBand:
		s.find(severity, portDown, "%s is down, because its interface %s is switched off.", p.name(), i.name).
			fix("Switch it on", "ip link set "+Quote(i.name)+" up")
	case p.state != stateActive:
		s.find(severity, portDown, "%s is down: it has no link.", p.name()).
			fix("Check the cable and the switch's port, until this shows ACTIVE", "rdma link show "+Quote(fmt.Sprintf("%s/%d", p.device, p.number)))
	case i.name == "" && p.fabric == verbs.InfiniBand:
		s.find(severity, portNoAddress, "%s has no IPoIB interface, and NFS finds an RDMA peer by its IP address.", p.name()).
			fix("Make one, and give it an address", "modprobe ib_ipoib", "ip addr add ADDRESS/PREFIX dev INTERFACE", "ip link set INTERFACE up")
	case i.name == "":
		s.find(severity, portNoAddress, "The interface of %s is not in this network namespace, so the port has no address here.", p.name()).
			fix("Run with the host's network, or move the interface here", "ip link set INTERFACE netns NAMESPACE")
	default:
		s.find(severity, portNoAddress, "%s is up, but its interface %s has no IP address, and NFS finds an RDMA peer by that.", p.name(), i.name).
			fix("Give it one", "ip addr add ADDRESS/PREFIX dev "+Quote(i.name))
	}
}

// cardDrivers maps the network driver of a card to the module that adds RDMA.
var cardDrivers = map[string]string{
	"mlx5_core": "mlx5_ib", "mlx4_core": "mlx4_ib", "ice": "irdma", "i40e": "irdma",
	"bnxt_en": "bnxt_re", "cxgb4": "iw_cxgb4", "qede": "qedr",
}

// explainNoDevice proposes a device of the given fabric on an interface.
func explainNoDevice(s *step, severity Status, m *kernelModules, fabric verbs.Fabric, on string) *Finding {
	f := s.find(severity, noDevice, "This host has no RDMA device.")
	for _, network := range slices.Sorted(maps.Keys(cardDrivers)) {
		if rdma := cardDrivers[network]; m.host.exists("/sys/module/"+network) && !m.loaded(rdma) {
			f.fix("A card here uses "+network+", whose RDMA driver is not loaded. Load it", "modprobe "+rdma)
		}
	}
	return f.fix(fmt.Sprintf("Without a card, make a software device for %s", fabric), addDevice(fabric, on))
}

func addDevice(fabric verbs.Fabric, on string) string {
	if fabric == verbs.IWARP {
		return "rdma link add siw0 type siw netdev " + Quote(on)
	}
	return "rdma link add rxe0 type rxe netdev " + Quote(on)
}
