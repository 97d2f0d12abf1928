package oncrpc

import (
	"context"
	"errors"
	"net"
	"syscall"
	"time"

	"github.com/nfsrdma/nfsrdma/xdr"
)

const (
	clientMaxDatagram = 64 << 10
	clientMaxBackoff  = 8
)

func (c *Client) doDatagram(ctx context.Context, header *CallHeader, req *Request, call *clientCall, waits bool) error {
	call.head = xdr.AppendFixed(append(header.Append(call.head[:0]), req.Args...), req.Bulk)
	if !waits {
		return c.writeDatagram(call.head)
	}
	for wait := c.config.Retransmit; ; wait = min(2*wait, clientMaxBackoff*c.config.Retransmit) {
		if err := c.writeDatagram(call.head); err != nil {
			return c.abandon(header.XID, call, err)
		}
		select {
		case err := <-call.outcome:
			return err
		case <-ctx.Done():
			return c.abandon(header.XID, call, ctx.Err())
		case <-time.After(wait):
			c.retransmissions.Add(1)
		}
	}
}

func (c *Client) writeDatagram(msg []byte) error {
	_, err := c.conn.Write(msg)
	if errors.Is(err, net.ErrClosed) {
		return c.end(nil)
	}
	return err
}

func (c *Client) receiveDatagrams() error {
	buf := make([]byte, clientMaxDatagram)
	for {
		n, err := c.conn.Read(buf)
		if clientUnreachable(err) {
			c.failPending(err)
			continue
		}
		if err != nil {
			return err
		}
		// Anyone can send a datagram, so one that makes no sense ends no call.
		xid, results, outcome := ParseReply(buf[:n])
		if errors.Is(outcome, ErrMalformed) {
			c.unmatched.Add(1)
			continue
		}
		if call := c.claim(xid); call != nil {
			if outcome == nil {
				outcome = call.store(results)
			}
			call.outcome <- outcome
		}
	}
}

// clientUnreachable reports an ICMP error. It is about earlier datagrams, and the
// socket stays usable.
func clientUnreachable(err error) bool {
	return errors.Is(err, syscall.ECONNREFUSED) || errors.Is(err, syscall.EHOSTUNREACH) || errors.Is(err, syscall.ENETUNREACH)
}
