package oncrpc

import (
	"context"
	"errors"
	"net"
	"syscall"

	"github.com/nfsrdma/nfsrdma/xdr"
)

const clientMaxDatagram = 64 << 10

func (c *Client) writeDatagram(_ context.Context, call *clientCall) error {
	req := &call.request
	call.head = xdr.AppendFixed(append(req.Append(call.head[:0]), req.Args...), req.Bulk)
	_, err := c.conn.Write(call.head)
	if errors.Is(err, net.ErrClosed) {
		return c.end(nil)
	}
	return err
}

func (c *Client) receiveDatagrams() error {
	buf := make([]byte, clientMaxDatagram)
	for {
		switch n, err := c.conn.Read(buf); {
		case err == nil:
			c.deliver(buf[:n])
		case errors.Is(err, syscall.ECONNREFUSED), errors.Is(err, syscall.EHOSTUNREACH), errors.Is(err, syscall.ENETUNREACH):
			c.failPending(err) // an ICMP error is about earlier datagrams, and the socket stays usable
		default:
			return err
		}
	}
}
