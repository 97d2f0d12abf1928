package doctor

import (
	"context"
	"fmt"
	"math/bits"
	"net"

	"golang.org/x/sys/unix"

	"github.com/nfsrdma/nfsrdma/backend/verbs"
)

const ethernetMTU = 1500

func (r *reaching) ipHeader() int {
	if r.addr.Is6() {
		return 40
	}
	return 20
}

// serverMTU returns the MTU of the server's interface if that is below this
// host's, and otherwise zero. TCP announces it as the size of its segments.
func (r *reaching) serverMTU(ctx context.Context) int {
	const tcpHeader, timestamps, hasTimestamps = 20, 12, 1
	conn, err := (&net.Dialer{Timeout: r.Timeout}).DialContext(ctx, "tcp", r.at(r.TCPPort).String())
	if err != nil {
		return 0
	}
	defer conn.Close()
	var info *unix.TCPInfo
	raw, err := conn.(*net.TCPConn).SyscallConn()
	if err != nil || raw.Control(func(fd uintptr) { info, err = unix.GetsockoptTCPInfo(int(fd), unix.SOL_TCP, unix.TCP_INFO) }) != nil || err != nil {
		return 0
	}
	mtu := int(info.Snd_mss) + tcpHeader + r.ipHeader()
	if info.Options&hasTimestamps != 0 {
		mtu += timestamps
	}
	if mtu >= r.via.mtu {
		return 0
	}
	return mtu
}

// rocePayload returns what RoCE puts in a packet: a power of two, after its headers.
func rocePayload(mtu int) int {
	const headers, least, most = 96, 256, 4096
	return 1 << (bits.Len(uint(min(max(mtu-headers, least), most))) - 1)
}

// compareMTUs stands in for a transfer from the server, and reports whether that would
// be lost. The client of a RoCE connection chooses the size of the packets in both directions.
func (r *reaching) compareMTUs(ctx context.Context, s *step) bool {
	if r.port == nil || r.port.fabric != verbs.RoCE {
		return false
	}
	theirs := r.serverMTU(ctx)
	if theirs == 0 || rocePayload(theirs) >= rocePayload(r.via.mtu) {
		return false
	}
	s.say("the server's MTU is only %d", theirs)
	r.fixMTU(s.find(Problem, mtuFault, "%s has MTU %d, so RoCE asks for packets of %d bytes, which the server cannot send with its MTU of %d. %s",
		r.via.name, r.via.mtu, rocePayload(r.via.mtu), theirs, mtuSymptom), theirs)
	return true
}

const mtuSymptom = "A mount would succeed, and hang at the first large file."

func (r *reaching) explainMTU(ctx context.Context, s *step, n size) {
	const cause = "Small calls pass, before and after a transfer of %v that is lost. So the link is alive, and drops large packets: %s. " + mtuSymptom
	if r.port != nil && r.port.fabric == verbs.InfiniBand {
		s.find(Problem, mtuFault, cause, n, "a port on the way has a smaller MTU than the path is given").
			fix("Compare the ports' active_mtu with that of the partition, in the subnet manager", "ibv_devinfo -d "+Quote(r.port.device))
		return
	}
	theirs, culprit := r.serverMTU(ctx), "a switch or router on the way has less"
	if theirs != 0 {
		culprit = fmt.Sprintf("the server has %d", theirs)
	}
	r.fixMTU(s.find(Problem, mtuFault, cause, n, fmt.Sprintf("%s has MTU %d, and %s", r.via.name, r.via.mtu, culprit)), theirs)
}

// fixMTU takes the server's MTU, or zero if that is not the one to blame.
func (r *reaching) fixMTU(f *Finding, theirs int) {
	const icmpHeader = 8
	if theirs != 0 {
		f.fix("On the server, raise it, if every switch between them allows", fmt.Sprintf("ip link set INTERFACE mtu %d", r.via.mtu))
	} else {
		theirs = ethernetMTU
		f.fix("Give every hop the same MTU. This is answered once they have it",
			fmt.Sprintf("ping -c 3 -M do -s %d %s", r.via.mtu-r.ipHeader()-icmpHeader, Quote(r.addr.String())))
	}
	if theirs < r.via.mtu {
		f.fix("Or lower this host's", fmt.Sprintf("ip link set %s mtu %d", Quote(r.via.name), theirs))
	}
}
