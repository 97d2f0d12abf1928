package oncrpc

import (
	"bytes"
	"errors"
	"net"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/nfsrdma/nfsrdma/internal/testing/wait"
	"github.com/nfsrdma/nfsrdma/xdr"
)

// No deadline wakes the reader in these tests, so a wake-up that is lost hangs them.
var sleepless = ServerConfig{StallTimeout: time.Hour, IdleTimeout: time.Hour}

// readable reports whether conn has received enough to wake its reader.
func readable(t *testing.T, conn *net.TCPConn) (ready bool) {
	raw, err := conn.SyscallConn()
	if err == nil {
		err = raw.Control(func(fd uintptr) {
			n, _ := unix.Poll([]unix.PollFd{{Fd: int32(fd), Events: unix.POLLIN}}, 0)
			ready = n != 0 // after an interrupt, the caller asks again
		})
	}
	if err != nil {
		t.Fatal(err)
	}
	return ready
}

func TestLargeCallIsAnsweredWhereverItPauses(t *testing.T) {
	r := newRig(t, sleepless)
	p := r.dial()
	serverEnd := <-r.accepted
	data := bytes.Repeat([]byte("abcdefgh"), maxTestBulk/8)
	for i, tail := range []int{1, batchSize - 1, batchSize, batchSize + 1, maxLowWater, maxLowWater + 1, maxTestBulk} {
		xid := XID(100 + i)
		record := recordOf(callOf(xid, procWrite, xdr.AppendOpaque(nil, data)))
		for _, piece := range [][]byte{record[:len(record)-tail], record[len(record)-tail : len(record)-1], record[len(record)-1:]} {
			p.write(piece)
			wait.Eventually(t, "the reader sleeps", func() bool { return !readable(t, serverEnd) && wait.Blocked("net.(*conn).Read") })
		}
		p.expect(replyOf(xid, words(checksum(data))))
		p.ping()
	}
}

func TestPollingReaderSeesTheEnd(t *testing.T) {
	r := newRig(t, sleepless)
	for range 20 {
		p := r.dial()
		for range 50 {
			p.ping()
		}
		p.stopSending()
		p.expectClosed()
	}
}

func TestShutdownDeliversRepliesToASlowPeer(t *testing.T) {
	const size = 200_000 // fits the server's socket, and not the peer's
	r := newRig(t, sleepless)
	p := r.dial()
	p.ping()
	if err := errors.Join((<-r.accepted).SetWriteBuffer(size), p.Conn.(*net.TCPConn).SetReadBuffer(size/8)); err != nil {
		t.Error(err)
	}
	p.send(1, procRead, words(size, 'x'))
	next := recordOf(callOf(2, procWrite, filled(maxTestBulk, 0)))
	p.write(next[:2*ownSize])
	wait.Eventually(t, "both calls have begun", func() bool { return r.server.Stats().Calls == 3 })

	done := make(chan error, 1)
	go func() { done <- r.server.Shutdown(t.Context()) }()
	wait.Eventually(t, "the server lingers for its replies", func() bool { return wait.Blocked("oncrpc.(*tcpConn).awaitDelivery") })
	p.write(next[2*ownSize : 3*ownSize])
	if got := p.receive(); len(got) < size {
		t.Errorf("the reply has %d bytes", len(got))
	}
	p.expectClosed()
	if err := <-done; err != nil {
		t.Error(err)
	}
}
