package lockd

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"net/netip"
	"os"
	"sync"
	"testing"
	"time"

	"github.com/nfsrdma/nfsrdma/oncrpc"
	"github.com/nfsrdma/nfsrdma/xdr"
)

const patience = time.Minute

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

// listed starts a port mapper whose one entry gives lockd's place to a socket.
func listed(t *testing.T, socket net.Addr, owner string) Lockd {
	at, netid := netip.MustParseAddrPort(socket.String()), socket.Network()
	if at.Addr().Is6() {
		netid += "6"
	}
	dump := func(_ *oncrpc.Call, reply *oncrpc.Reply) error {
		out := xdr.AppendUint32(xdr.AppendUint32(xdr.AppendBool(reply.Results, true), program), ownVersion)
		for _, field := range []string{netid, fmt.Sprintf("%v.%d.%d", at.Addr(), at.Port()>>8, at.Port()&0xff), owner} {
			out = xdr.AppendOpaque(out, field)
		}
		reply.Results = xdr.AppendBool(out, false)
		return nil
	}
	l, err := net.Listen("tcp", "127.0.0.1:0")
	must(t, err)
	server := oncrpc.NewServer(oncrpc.MuxConfig{CacheEntries: 1}.NewMux(
		oncrpc.Program{Number: 100000, Version: 3, Procedures: []oncrpc.Procedure{4: {Handler: oncrpc.HandlerFunc(dump), MaxResults: 256}}},
	), oncrpc.ServerConfig{})
	var serving sync.WaitGroup
	serving.Go(func() { _ = server.Serve(l) })
	t.Cleanup(func() {
		must(t, server.Shutdown(context.Background()))
		serving.Wait()
	})
	return Lockd{l.Addr().(*net.TCPAddr).AddrPort().Port()}
}

func TestForwardKeepsTheSender(t *testing.T) {
	for _, c := range []struct{ from, to string }{{"127.0.0.9", "127.0.0.1"}, {"192.0.2.9", "127.0.0.1"}, {"2001:db8::9", "::1"}} {
		from, to := netip.MustParseAddr(c.from), netip.MustParseAddr(c.to)
		kernel, err := net.ListenUDP("udp", &net.UDPAddr{IP: to.AsSlice()})
		must(t, err)
		defer kernel.Close()
		err = listed(t, kernel.LocalAddr(), "superuser").Forward(t.Context(), from, to, []byte("call"))
		if possible := from.IsLoopback() || MayForward(); possible != (err == nil) {
			t.Fatalf("from %v, Forward gives %v, and MayForward %v", from, err, MayForward())
		} else if !possible {
			continue
		}
		must(t, kernel.SetDeadline(time.Now().Add(patience)))
		buf := make([]byte, 16)
		n, peer, err := kernel.ReadFromUDPAddrPort(buf)
		if err != nil || string(buf[:n]) != "call" || peer.Addr() != from || peer.Port() < 1024 {
			t.Errorf("lockd gets %q from %v, want an ordinary port of %v: %v", buf[:n], peer, from, err)
		}
	}
}

func TestAUsersEntryIsNotLockd(t *testing.T) {
	victim, err := net.ListenPacket("udp", "127.0.0.1:0")
	must(t, err)
	defer victim.Close()
	l, loopback := listed(t, victim.LocalAddr(), "1000"), netip.MustParseAddr("127.0.0.1")
	if err := l.Forward(t.Context(), loopback, loopback, nil); !errors.Is(err, ErrAbsent) || l.Runs(t.Context()) {
		t.Errorf("Forward gives %v", err)
	}
}

func TestDisconnectTakesOnlyUnansweredClients(t *testing.T) {
	kernel, err := net.Listen("tcp4", "127.0.0.1:0")
	must(t, err)
	defer kernel.Close()
	connect := func(from string) (near, far net.Conn) {
		near, err := (&net.Dialer{LocalAddr: &net.TCPAddr{IP: net.ParseIP(from)}}).Dial("tcp", kernel.Addr().String())
		must(t, err)
		far, err = kernel.Accept()
		must(t, errors.Join(err, near.SetDeadline(time.Now().Add(patience))))
		t.Cleanup(func() { near.Close(); far.Close() })
		return near, far
	}
	// Its last byte also acknowledges the first.
	talk := func(near, far net.Conn) error {
		_, err1 := far.Write([]byte{1})
		_, err2 := near.Read(make([]byte, 1))
		_, err3 := near.Write([]byte{2})
		_, err4 := far.Read(make([]byte, 1))
		return errors.Join(err1, err2, err3, err4)
	}
	stray, _ := connect("127.0.0.2")
	answered, answering := connect("127.0.0.3")
	stranger, toStranger := connect("127.0.0.4")
	must(t, talk(answered, answering))

	strays, err := listed(t, kernel.Addr(), "superuser").Disconnect(t.Context(), func(a netip.Addr) bool { return a.String() != "127.0.0.4" })
	must(t, errors.Join(err, talk(answered, answering), talk(stranger, toStranger)))
	if os.Geteuid() != 0 { // the listener is then not root's, and so not lockd's
		if len(strays) > 0 {
			t.Fatalf("the strays are %v", strays)
		}
		return
	}
	if len(strays) != 1 || strays[0].Addr.String() != "127.0.0.2" {
		t.Fatalf("the strays are %v", strays)
	}
	if err := strays[0].Err; err != nil {
		if !errors.Is(err, os.ErrPermission) && !errors.Is(err, errors.ErrUnsupported) {
			t.Fatal(err)
		}
	} else if _, err := stray.Read(make([]byte, 1)); errors.Is(err, os.ErrDeadlineExceeded) || errors.Is(err, io.EOF) {
		t.Errorf("the stray is not reset: %v", err)
	}
}
