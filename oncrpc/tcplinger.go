package oncrpc

import (
	"errors"
	"io"
	"os"
	"time"

	"golang.org/x/sys/unix"
)

const (
	// lingerTime is how long a closing server waits for the peer to hang up.
	lingerTime = time.Second
	// lingerLimit is how long it waits for a peer that has not yet got all replies.
	lingerLimit = 10 * time.Second
)

// linger comes between the last reply and Close. A closed socket answers calls,
// unread or yet to come, with a reset, and drops the replies that it still has.
func (c *tcpConn) linger() {
	if half, ok := c.socket.(interface{ CloseWrite() error }); !ok || half.CloseWrite() != nil {
		return
	}
	c.lowWater.prepare(0)
	if c.staysSilent() {
		c.awaitDelivery()
	}
}

// staysSilent discards calls for lingerTime, and reports false if the peer has hung up.
func (c *tcpConn) staysSilent() bool {
	if c.socket.SetReadDeadline(time.Now().Add(lingerTime)) != nil {
		return false
	}
	_, err := io.Copy(io.Discard, c.socket)
	return errors.Is(err, os.ErrDeadlineExceeded)
}

func (c *tcpConn) awaitDelivery() {
	for range lingerLimit/lingerTime - 1 {
		if c.delivered() || !c.staysSilent() {
			return
		}
	}
}

// delivered reports whether the peer has acknowledged all replies, or nothing tells.
func (c *tcpConn) delivered() bool {
	const fin = 1 // takes a sequence number
	backlog := 0
	if socket := c.sender.splicer.socket; socket != nil {
		_ = socket.Control(func(fd uintptr) { backlog, _ = unix.IoctlGetInt(int(fd), unix.SIOCOUTQ) })
	}
	return backlog <= fin
}
