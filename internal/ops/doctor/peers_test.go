package doctor

import (
	"context"
	"encoding/binary"
	"net"
	"net/netip"
	"sync"
	"syscall"
	"testing"

	"github.com/nfsrdma/nfsrdma/backend"
	"github.com/nfsrdma/nfsrdma/internal/nfs/nfsproto"
	"github.com/nfsrdma/nfsrdma/internal/nfs/nlm"
	"github.com/nfsrdma/nfsrdma/internal/nfs/nsm"
	"github.com/nfsrdma/nfsrdma/internal/testing/servertest"
	"github.com/nfsrdma/nfsrdma/oncrpc"
	"github.com/nfsrdma/nfsrdma/xdr"
)

// serveTCP serves a program on a free port of loopback.
func serveTCP(t *testing.T, program oncrpc.Program) uint16 {
	l, err := net.Listen("tcp", "127.0.0.1:0")
	servertest.Must(t, err)
	server := oncrpc.NewServer(oncrpc.MuxConfig{}.NewMux(program), oncrpc.ServerConfig{})
	var serving sync.WaitGroup
	serving.Go(func() { _ = server.Serve(l) })
	t.Cleanup(func() {
		servertest.Must(t, server.Shutdown(context.Background()))
		serving.Wait()
	})
	return l.Addr().(*net.TCPAddr).AddrPort().Port()
}

func answering(answer func(args []byte) []byte) oncrpc.Procedure {
	return oncrpc.Procedure{Name: "made up", MaxResults: 4096, Handler: oncrpc.HandlerFunc(func(call *oncrpc.Call, reply *oncrpc.Reply) error {
		reply.Results = append(reply.Results, answer(call.Args)...)
		return nil
	})}
}

// statdPort is where every port mapper of these tests lists the status monitor.
const statdPort = 6

func startPortmapper(t *testing.T, reg registrations) uint16 {
	ports := map[oncrpc.ProgramNumber]uint16{nfsproto.Program: reg.nfs, nfsproto.MountProgram: reg.mount, nlm.ProgramNumber: reg.locks, nsm.ProgramNumber: statdPort}
	return serveTCP(t, oncrpc.Program{Name: "portmap", Number: 100000, Version: 2, Procedures: []oncrpc.Procedure{3: answering(func(args []byte) []byte {
		return binary.BigEndian.AppendUint32(nil, uint32(ports[oncrpc.ProgramNumber(binary.BigEndian.Uint32(args))]))
	})}})
}

// Answers of a lock manager (RFC 1813, section 6.1.4).
type lockStatus uint32

const (
	lockGranted lockStatus = 0
	lockNoLocks lockStatus = 2
	lockStale   lockStatus = 7
)

// startLockManager answers every TEST with one status.
func startLockManager(t *testing.T, status lockStatus) uint16 {
	return serveTCP(t, oncrpc.Program{Name: "nlm", Number: nlm.ProgramNumber, Version: nlm.Version, Procedures: []oncrpc.Procedure{1: answering(func([]byte) []byte {
		return binary.BigEndian.AppendUint32(make([]byte, 4), uint32(status)) // after an empty cookie
	})}})
}

// startMount serves a MOUNT that lists exports, and gives every MNT one status.
func startMount(t *testing.T, status nfsproto.Status, exports ...nfsproto.Export) uint16 {
	always := func(m xdr.Value) oncrpc.Procedure {
		return answering(func([]byte) []byte { return xdr.Append(nil, m) })
	}
	return serveTCP(t, oncrpc.Program{Name: "mount", Number: nfsproto.MountProgram, Version: nfsproto.MountVersion, Procedures: []oncrpc.Procedure{
		nfsproto.MountProcNull:   oncrpc.Null(),
		nfsproto.MountProcMnt:    always(&nfsproto.MountResult{Status: status, Root: []byte("another server's")}),
		nfsproto.MountProcExport: always(&nfsproto.ExportResult{Exports: exports}),
	}})
}

// closedPort returns a port that refuses TCP and UDP, and that nobody else can take.
func closedPort(t *testing.T) uint16 {
	for {
		tcp, err := syscall.Socket(syscall.AF_INET, syscall.SOCK_STREAM|syscall.SOCK_CLOEXEC, 0)
		servertest.Must(t, err)
		t.Cleanup(func() { syscall.Close(tcp) })
		servertest.Must(t, syscall.Bind(tcp, &syscall.SockaddrInet4{Addr: [4]byte{127, 0, 0, 1}}))
		bound, err := syscall.Getsockname(tcp)
		servertest.Must(t, err)
		// A socket that is connected to itself takes nobody else's datagrams.
		self := &net.UDPAddr{IP: net.IPv4(127, 0, 0, 1), Port: bound.(*syscall.SockaddrInet4).Port}
		if udp, err := net.DialUDP("udp", self, self); err == nil {
			t.Cleanup(func() { udp.Close() })
			return uint16(self.Port)
		}
	}
}

// openDatagramPort returns a port that takes datagrams and never answers, as RoCE's does.
func openDatagramPort(t *testing.T) uint16 {
	conn, err := net.ListenPacket("udp", "127.0.0.1:0")
	servertest.Must(t, err)
	t.Cleanup(func() { conn.Close() })
	return conn.LocalAddr().(*net.UDPAddr).AddrPort().Port()
}

// portWithMTU returns a TCP port that announces the segments of that MTU.
func portWithMTU(t *testing.T, mtu int) uint16 {
	config := net.ListenConfig{Control: func(_, _ string, raw syscall.RawConn) error {
		return raw.Control(func(fd uintptr) {
			servertest.Must(t, syscall.SetsockoptInt(int(fd), syscall.IPPROTO_TCP, syscall.TCP_MAXSEG, mtu-40))
		})
	}}
	config.SetMultipathTCP(false)
	l, err := config.Listen(t.Context(), "tcp4", "127.0.0.1:0")
	servertest.Must(t, err)
	var serving sync.WaitGroup
	serving.Go(func() {
		for conn, err := l.Accept(); err == nil; conn, err = l.Accept() {
			_, _ = conn.Read(make([]byte, 1)) // it ends at the first call
			conn.Close()
		}
	})
	t.Cleanup(func() {
		l.Close()
		serving.Wait()
	})
	return l.Addr().(*net.TCPAddr).AddrPort().Port()
}

// A failing device makes no connection.
type failing struct {
	backend.Provider
	err error
}

func (failing) Name() string { return "verbs" }

func (f failing) Dial(context.Context, netip.AddrPort) (backend.Endpoint, error) { return nil, f.err }
