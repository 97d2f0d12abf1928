package sockowner

import (
	"errors"
	"net"
	"net/netip"
	"os"
	"slices"
	"syscall"
	"testing"
)

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

// giveAway makes the socket another user's if it can, and returns its owner.
func giveAway(t *testing.T, conn net.Conn) uint32 {
	t.Helper()
	owner := os.Geteuid()
	raw, err := conn.(syscall.Conn).SyscallConn()
	must(t, err)
	must(t, raw.Control(func(fd uintptr) {
		if syscall.Fchown(int(fd), 1234, -1) == nil {
			owner = 1234
		}
	}))
	return uint32(owner)
}

func ends(conn net.Conn) (own, other netip.AddrPort) {
	return netip.MustParseAddrPort(conn.LocalAddr().String()), netip.MustParseAddrPort(conn.RemoteAddr().String())
}

func eachFamily(t *testing.T, test func(t *testing.T, addr string)) {
	t.Run("IPv4", func(t *testing.T) { test(t, "127.0.0.1:0") })
	t.Run("IPv6", func(t *testing.T) {
		l, err := net.Listen("tcp", "[::1]:0")
		if err != nil {
			t.Skip("this host has no IPv6:", err)
		}
		l.Close()
		test(t, "[::1]:0")
	})
}

func TestOwnerOfAConnection(t *testing.T) {
	eachFamily(t, func(t *testing.T, addr string) {
		l, err := net.Listen("tcp", addr)
		must(t, err)
		defer l.Close()
		conn, err := net.Dial("tcp", l.Addr().String())
		must(t, err)
		defer conn.Close()
		want := giveAway(t, conn)
		peer, local := ends(conn)
		if got, err := Of(TCP, peer, local); got != want || err != nil {
			t.Errorf("got %d, %v; want %d", got, err, want)
		}

		// The kernel reports what lingers of a closed socket as root's.
		must(t, conn.Close())
		if got, err := Of(TCP, peer, local); !errors.Is(err, ErrNoSocket) {
			t.Errorf("a closed socket belongs to %d: %v", got, err)
		}
		if got, err := Of(TCP, local, netip.AddrPortFrom(peer.Addr(), 9)); !errors.Is(err, ErrNoSocket) {
			t.Errorf("a listener of %d stands in for a connection: %v", got, err)
		}
	})
}

func TestOwnerOfADatagram(t *testing.T) {
	eachFamily(t, func(t *testing.T, addr string) {
		l, err := net.ListenPacket("udp", addr)
		must(t, err)
		defer l.Close()
		conn, err := net.Dial("udp", l.LocalAddr().String())
		must(t, err)
		defer conn.Close()
		want := giveAway(t, conn)
		peer, local := ends(conn)
		if got, err := Of(UDP, peer, local); got != want || err != nil {
			t.Errorf("got %d, %v; want %d", got, err, want)
		}
		must(t, conn.Close())
		if got, err := Of(UDP, peer, local); !errors.Is(err, ErrNoSocket) {
			t.Errorf("a closed socket belongs to %d: %v", got, err)
		}
	})
}

func TestGroups(t *testing.T) {
	got, err := Groups(uint32(os.Getuid()))
	must(t, err)
	if !slices.Contains(got, uint32(os.Getgid())) {
		t.Errorf("%v lacks the group of this process", got)
	}
	for status, want := range map[string][]uint32{
		"Name:\tsh\nUid:\t7\t7\t7\t7\nGid:\t8\t8\t8\t8\nGroups:\t9 10 \n": {9, 10, 8},
		"Name:\tsetgid\nUid:\t7\t7\t7\t7\nGid:\t8\t5\t5\t5\nGroups:\t\n":  {8},
		"Name:\tsetuid\nUid:\t6\t7\t7\t7\nGid:\t8\t8\t8\t8\nGroups:\t9\n": nil,
		"": nil,
	} {
		if got := groupsIn(status, 7); !slices.Equal(got, want) {
			t.Errorf("%q: got %v, want %v", status, got, want)
		}
	}
}
