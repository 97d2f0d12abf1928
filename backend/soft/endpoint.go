package soft

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net"

	"github.com/nfsrdma/nfsrdma/backend"
	"github.com/nfsrdma/nfsrdma/backend/soft/internal/wire"
)

// maxDepth bounds a queue. Depth costs nothing until it is used.
const maxDepth = 1 << 15

// anyKey goes in empty messages, where some cards treat zero specially.
const anyKey = 1

// An endpoint is a TCP connection on which we have sent nothing yet.
type endpoint struct {
	provider *Provider
	sock     *socket
	request  *wire.Handshake // nil on the side that dials
	info     backend.Info
}

// newEndpoint takes over conn, also if it fails.
func newEndpoint(p *Provider, conn net.Conn, request *wire.Handshake) (*endpoint, error) {
	ep := &endpoint{provider: p, request: request, info: backend.Info{
		Local: addrPort(conn.LocalAddr()), Peer: addrPort(conn.RemoteAddr()),
		MaxQueues:     backend.Queues{Send: maxDepth, Recv: maxDepth},
		RemoteRegions: true, SendWithInv: true,
	}}
	if request != nil {
		ep.info.PrivateData, ep.info.PeerIRD = request.PrivateData, peerIRD(request)
	}
	p.lingering.makeRoom()
	var err error
	ep.sock, err = newSocket(conn.(*net.TCPConn))
	return ep, err
}

func (ep *endpoint) Info() backend.Info { return ep.info }

func (ep *endpoint) Reject() {
	ep.sock.shutdown(ep.refusal())
	ep.sock.close(&ep.provider.lingering)
}

// refusal returns the MPA reject frame for a connection that is never established,
// or nil on the side that dials.
func (ep *endpoint) refusal() []byte {
	if ep.request == nil {
		return nil
	}
	return rejection(ep.request)
}

func (ep *endpoint) Open(depths backend.Queues) (backend.QueuePair, error) {
	if min(depths.Send, depths.Recv) < 1 || max(depths.Send, depths.Recv) > maxDepth {
		ep.Reject()
		return nil, fmt.Errorf("%w: queues of %d and %d requests, not 1 to %d", backend.ErrInvalid, depths.Send, depths.Recv, maxDepth)
	}
	return newQueuePair(ep, depths), nil
}

func (q *queuePair) Establish(ctx context.Context, p backend.Params) (backend.Info, error) {
	q.mu.Lock()
	defer q.mu.Unlock()
	switch {
	case q.ended != nil:
		return backend.Info{}, q.ended
	case q.established || q.writing:
		q.end(fmt.Errorf("%w: Establish was called twice", backend.ErrInvalid), nil)
		return backend.Info{}, q.ended.Cause
	}
	q.writing = true
	q.mu.Unlock()
	info, t, finalBytes, err := q.handshake(ctx, p)
	q.mu.Lock()
	defer q.stopWriting()

	q.finalBytes = finalBytes
	if q.ended != nil {
		return backend.Info{}, q.ended
	}
	if err != nil {
		q.end(err, finalBytes)
		return backend.Info{}, err
	}
	q.begin(t)
	info.ORD = t.ord
	return info, nil
}

// handshake exchanges MPA frames. If it fails, finalBytes is to be sent to the peer.
func (q *queuePair) handshake(ctx context.Context, p backend.Params) (info backend.Info, t terms, finalBytes []byte, err error) {
	cfg, info := &q.provider.cfg, q.info
	if err := errors.Join(checkParams(p), ctx.Err()); err != nil {
		return info, t, q.refusal(), err
	}
	// These first few bytes always fit the socket, so writing does not block.
	if q.request != nil {
		reply, t := cfg.answer(q.request, p)
		_, err = q.sock.file.Write(reply.Append(nil, wire.Reply))
		return info, t, nil, err
	}

	request := cfg.request(p)
	var reply wire.Handshake
	if _, err = q.sock.file.Write(request.Append(nil, wire.Request)); err == nil {
		reply, err = readHandshake(ctx, q.sock.file, wire.Reply, q.provider.handshakeTimeout)
	}
	switch {
	case errors.Is(err, io.EOF) || hungUp(err):
		return info, t, nil, fmt.Errorf("%w: the peer hung up without an MPA reply", backend.ErrRejected)
	case err != nil && ctx.Err() != nil:
		return info, t, nil, ctx.Err()
	case err != nil:
		return info, t, nil, err
	}
	t, err = cfg.conclude(&reply, p)
	if cause, ok := errors.AsType[wire.Cause](err); ok {
		return info, t, wire.AppendTerminate(nil, cause, nil, t.crc), q.provider.violation(err)
	}
	if err == nil && t.rtr != 0 {
		_, err = q.sock.file.Write(readyToReceive(t))
	}
	info.PrivateData, info.PeerIRD = reply.PrivateData, peerIRD(&reply)
	return info, t, nil, err
}

// readyToReceive is the FPDU that lets the responder send.
func readyToReceive(t terms) []byte {
	switch t.rtr {
	case wire.RTRWrite:
		return wire.AppendFPDU(nil, emptyWrite, nil, t.crc)
	case wire.RTRRead:
		var read [wire.ReadRequestSize]byte
		wire.Read{SinkKey: anyKey, SourceKey: anyKey}.Put(&read)
		return wire.AppendFPDU(nil, wire.Header{Op: wire.ReadRequest, Last: true, MSN: 1}, read[:], t.crc)
	default:
		return wire.AppendFPDU(nil, wire.Header{Op: wire.Send, Last: true, MSN: 1}, nil, t.crc)
	}
}

// begin applies the negotiated terms. q.mu is held.
func (q *queuePair) begin(t terms) {
	q.terms, q.established = t, true
	q.rx.sum.Enabled, q.tx.batch.sum.Enabled = t.crc, t.crc
	switch {
	case q.request != nil:
		q.sendBlocked, q.rx.opening = true, true
	case t.rtr == wire.RTRWrite:
		q.nudge(q.provider.firstNudge, maxNudges)
	case t.rtr == wire.RTRSend:
		q.sq.sendMSN++
	case t.rtr == wire.RTRRead:
		q.sq.readMSN++
		q.sq.reads.push(&request{internal: true})
	}
}
