package nlm

import (
	"fmt"
	"net"
	"net/netip"
	"slices"
	"testing"
	"time"

	"github.com/nfsrdma/nfsrdma/internal/storage/state"
	"github.com/nfsrdma/nfsrdma/internal/testing/wait"
	"github.com/nfsrdma/nfsrdma/oncrpc"
)

const otherExport = "$D/b 127.0.0.0/8(rw,insecure)\n"

// Linux does not repeat a CANCEL that meets a grace period.
func TestCancelInGracePeriod(t *testing.T) {
	w := newWorld(t, trusting)
	a, b := w.process(0, oncrpc.TCP), w.process(1, oncrpc.TCP)
	a.do(procLock, granted)
	b.wait()
	dead, err := state.Open(t.TempDir())
	must(t, err)
	defer dead.Close()
	must(t, dead.Write("holders", fmt.Appendf(nil, "nfsrdmad holders 1\nstate 1\nclient %v server %v\nend\n", w.hosts[2].Addr, listen)))
	_, _, err = w.monitor.Adopt(dead, netip.Addr.IsLoopback)
	must(t, err)
	b.do(procCancel, deniedGracePeriod)
	w.expect("node0 exclusive")
}

// Linux gives up without a CANCEL when it asks again and is refused.
func TestRefusalEndsTheWait(t *testing.T) {
	for exports, refusal := range map[string]status{
		otherExport:                       staleHandle,
		"$D/a 127.0.0.0/8(ro,insecure)\n": readOnly,
		"$D/a 127.0.0.2(rw,insecure)\n":   failed,
	} {
		w := newWorld(t, trusting)
		a, b := w.process(0, oncrpc.TCP), w.process(1, oncrpc.TCP)
		a.do(procLock, granted)
		b.wait()
		w.Reload(exports)
		b.do(procLock, refusal)
		w.expect("node0 exclusive")
	}
}

// These clients use high ports, as those do that mount with noresvport.
func TestLettingGoOfARemovedExport(t *testing.T) {
	w := newWorld(t, trusting)
	a, b, c := w.process(0, oncrpc.TCP), w.process(1, oncrpc.TCP), w.process(2, oncrpc.UDP)
	a.do(procLock, granted)
	b.wait()
	c.do(procShare, granted)
	w.Reload(otherExport)
	c.do(procUnshare, granted)
	b.do(procCancel, granted)
	a.do(procUnlock, granted)
	w.expect()
}

func TestFreeAllUnderAnAmbiguousName(t *testing.T) {
	w := newWorld(t, trusting)
	p := w.process(0, oncrpc.TCP)
	p.exclusive = false
	for _, p.caller = range []string{"pc.one.example", "pc.two.example"} {
		p.do(procNonMonitoredLock, granted)
	}
	for _, p.caller = range []string{"pc", "PC.one.example"} {
		p.send(procFreeAll)
	}
	w.expect("pc.two.example shared")
}

// The network can deliver a retransmission after the calls that followed its reply.
func TestLateRetransmission(t *testing.T) {
	w := newWorld(t, trusting)
	p := w.process(0, oncrpc.UDP)
	conn, err := net.DialUDP("udp", &net.UDPAddr{IP: p.Addr.AsSlice()}, net.UDPAddrFromAddrPort(w.udp))
	must(t, err)
	defer conn.Close()
	must(t, conn.SetDeadline(time.Now().Add(wait.Patience)))
	send := func(xid oncrpc.XID, procedure oncrpc.ProcedureNumber) {
		t.Helper()
		header := callTo(procedure, nil).CallHeader
		header.XID, header.Cred = xid, p.cred
		_, err := conn.Write(slices.Concat(header.Append(nil), p.encode(procedure)))
		must(t, err)
		reply := make([]byte, 1024)
		n, err := conn.Read(reply)
		must(t, err)
		_, results, err := oncrpc.ParseReply(reply[:n])
		must(t, err)
		p.check(results, granted)
	}
	send(1, procLock)
	send(2, procUnlock)
	send(1, procLock)
	w.expect()
	send(3, procLock)
	send(2, procUnlock)
	w.expect("node0 exclusive")
	p.cookie = "another call with the same xid"
	send(2, procUnlock)
	w.expect()
}
