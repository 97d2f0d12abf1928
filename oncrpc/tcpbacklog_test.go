package oncrpc

import (
	"net"
	"testing"
)

func TestAStreamOfLargeCallsShowsItsDepth(t *testing.T) {
	l, err := net.ListenTCP("tcp", &net.TCPAddr{IP: net.IPv4(127, 0, 0, 1)})
	if err != nil {
		t.Fatal(err)
	}
	defer l.Close()
	client, err := net.Dial("tcp", l.Addr().String())
	if err != nil {
		t.Fatal(err)
	}
	defer client.Close()
	conn, err := l.AcceptTCP()
	if err != nil {
		t.Fatal(err)
	}
	defer conn.Close()
	socket, _ := conn.SyscallConn() // fails only without a connection
	var b backlog
	b.init(socket)
	deepest := func() (depth int) {
		for range backlogPeriod {
			b.afterLargeCall()
			depth = max(depth, b.behind(1<<20, 0))
		}
		return depth
	}
	if got := deepest(); got != 0 {
		t.Errorf("a client that waits for each reply has %d more", got)
	}
	peer{client, t}.write([]byte("ab"))
	if _, err := conn.Read(make([]byte, 1)); err != nil {
		t.Fatal(err)
	}
	if got := deepest(); got != streamingDepth {
		t.Errorf("a client that does not has %d more", got)
	}
}
