package soft

import (
	"errors"
	"fmt"
	"math/bits"

	"github.com/nfsrdma/nfsrdma/backend"
	"github.com/nfsrdma/nfsrdma/backend/internal/keys"
	"github.com/nfsrdma/nfsrdma/backend/soft/internal/wire"
)

// inbound is what the receiver knows of the peer's messages. This file gives
// their segments meaning; none of it runs with queuePair.mu held.
type inbound struct {
	opening          bool   // we are the responder, and no FPDU has come yet
	sendMSN, readMSN uint32 // of the last whole messages

	// The Send and the Read Response that have begun, if any. Segments of
	// different kinds may alternate.
	send, response assembly
}

// An assembly is a buffer that one message fills from front to back.
type assembly struct {
	begun  bool
	buffer backend.Span
	filled uint32
}

func (a *assembly) fits(length int) bool { return uint32(length) <= a.buffer.Length-a.filled }

func (a *assembly) take(length int) backend.Span {
	span := backend.Span{Key: a.buffer.Key, Addr: a.buffer.Addr + uint64(a.filled), Length: uint32(length)}
	a.filled += span.Length
	return span
}

// beginSegment checks r.header, and sets r.target.
func (r *receiver) beginSegment() error {
	h := &r.header
	if r.opening && !isRTR(h, r.q.terms.rtr) {
		return wire.ErrRTR
	}
	switch h.Op {
	case wire.Write:
		r.target = backend.Span{Key: h.STag, Addr: h.Offset, Length: uint32(h.Length)}
		return nil
	case wire.ReadResponse:
		return r.beginResponse()
	case wire.ReadRequest:
		return r.beginReadRequest()
	case wire.Terminate:
		return wire.ErrTooLong // one of a sane size does not get here
	default:
		return r.beginSend()
	}
}

// isRTR reports whether h may open a stream for which rtr was agreed.
func isRTR(h *wire.Header, rtr wire.RTR) bool {
	switch rtr {
	case wire.RTRWrite:
		return h.Op == wire.Write && h.Last && h.Length == 0
	case wire.RTRSend:
		return h.Op == wire.Send && h.Last && h.Length == 0
	case wire.RTRRead:
		return h.Op == wire.ReadRequest
	default:
		return true
	}
}

// inRTRSend reports whether the current Send is the ready-to-receive message,
// which takes a sequence number but no receive.
func (r *receiver) inRTRSend() bool { return r.opening && r.q.terms.rtr == wire.RTRSend }

func (r *receiver) beginSend() error {
	q, h, a := r.q, &r.header, &r.send
	switch {
	case h.MSN != r.sendMSN+1:
		return wire.ErrMSN
	case h.Offset != uint64(a.filled):
		return wire.ErrOffset
	case r.inRTRSend():
		return nil
	}
	if !a.begun {
		q.mu.Lock()
		if a.begun = q.receives.len() > 0; a.begun {
			a.buffer = q.receives.at(0).Local
		}
		q.mu.Unlock()
	}
	if !a.begun {
		return wire.ErrNoBuffer
	}
	if !a.fits(h.Length) {
		r.failReceive(backend.StatusLocalLength)
		return fmt.Errorf("%w of %d bytes", wire.ErrTooLong, a.buffer.Length)
	}
	r.target = a.take(h.Length)
	return nil
}

// beginResponse admits data only for the next bytes of the oldest Read.
func (r *receiver) beginResponse() error {
	q, h, a := r.q, &r.header, &r.response
	if !a.begun {
		q.mu.Lock()
		if a.begun = q.sq.reads.len() > 0; a.begun {
			a.buffer = (*q.sq.reads.at(0)).Local
		}
		q.mu.Unlock()
	}
	if !a.begun {
		return fmt.Errorf("%w: a Read Response without a Read", wire.ErrOpcode)
	}
	var err error
	switch {
	// The address of an empty segment is not checked (RFC 5041, 5.2).
	case h.Length > 0 && h.STag != a.buffer.Key:
		err = wire.ErrSinkKey
	case h.Length > 0 && h.Offset != a.buffer.Addr+uint64(a.filled), !a.fits(h.Length):
		err = wire.ErrSinkBounds
	case h.Last && a.filled+uint32(h.Length) < a.buffer.Length:
		err = fmt.Errorf("%w: a Read Response of %d bytes for a Read of %d", wire.ErrMalformed, a.filled+uint32(h.Length), a.buffer.Length)
	default:
		r.target = a.take(h.Length)
		return nil
	}
	r.failRead(backend.StatusTransport)
	return err
}

func (r *receiver) beginReadRequest() error {
	switch h := &r.header; {
	case h.MSN != r.readMSN+1:
		return wire.ErrMSN
	case h.Offset != 0:
		return wire.ErrOffset
	case h.Length > wire.ReadRequestSize:
		return wire.ErrTooLong
	case h.Length < wire.ReadRequestSize || !h.Last:
		return wire.ErrMalformed
	}
	return nil
}

// resolve returns the memory of r.target, checking its key anew. The caller
// releases the pin.
func (r *receiver) resolve() ([]byte, pin, error) {
	q := r.q
	if r.header.Op == wire.Write {
		b, held, err := q.domain.remote(r.target, backend.RemoteWrite, q.owner)
		if err != nil {
			return nil, pin{}, sinkFault(err)
		}
		return b, held, nil
	}
	b, err := q.domain.local(r.target, backend.LocalWrite)
	if err == nil {
		return b, pin{}, nil
	}
	op := backend.OpRecv
	if r.header.Op == wire.ReadResponse {
		op = backend.OpRead
		r.failRead(backend.StatusLocalProtection)
	} else {
		r.failReceive(backend.StatusLocalProtection)
	}
	return nil, pin{}, fmt.Errorf("%w: %v: %w", wire.ErrLocal, op, err)
}

// endSegment follows a segment that is placed and has passed its CRC.
func (r *receiver) endSegment() error {
	q, h := r.q, &r.header
	wasRTR := r.inRTRSend()
	r.open()
	switch {
	case !h.Last || h.Op == wire.Write:
	case h.Op == wire.ReadResponse:
		r.response = assembly{}
		q.mu.Lock()
		q.finishRead()
		q.mu.Unlock()
	case wasRTR:
		r.sendMSN++
	default:
		return r.endSend()
	}
	return nil
}

func (r *receiver) endSend() error {
	q := r.q
	c := backend.Completion{Op: backend.OpRecv, Length: r.send.filled}
	if r.header.Op.Invalidates() {
		c.Invalidated = r.header.STag
		if err := q.domain.keys.InvalidateRemote(c.Invalidated, q.owner); err != nil {
			return fmt.Errorf("%w: %w", wire.ErrInvalidate, err)
		}
	}
	r.sendMSN++
	r.send = assembly{}
	q.mu.Lock()
	defer q.mu.Unlock()
	c.ID = q.receives.pop().ID
	q.rhythm.Received()
	q.completions.push(completion{Completion: c})
	return nil
}

// serveRead queues the response to a Read Request.
func (r *receiver) serveRead(read wire.Read) error {
	q := r.q
	if r.opening && q.terms.rtr == wire.RTRRead && read.Length > 0 {
		return wire.ErrRTR
	}
	if int(q.served.Add(1)) > tolerated(q.terms.ird) {
		return wire.ErrNoBuffer
	}
	_, held, err := q.domain.remote(source(read), backend.RemoteRead, q.owner)
	if err != nil {
		return sourceFault(err)
	}
	held.Release()
	r.readMSN++
	r.open()
	q.mu.Lock()
	defer q.mu.Unlock()
	q.outbox.push(message{header: wire.Header{Op: wire.ReadResponse, STag: read.SinkKey, Offset: read.SinkAddr}, read: read})
	return nil
}

// tolerated rounds an IRD up to a power of two, as siw does with its ORD.
func tolerated(ird int) int {
	if ird == 0 {
		return 0
	}
	return 1 << bits.Len(uint(ird-1))
}

// open lets the responder send, now that a good FPDU has come.
func (r *receiver) open() {
	if r.opening {
		r.opening = false
		r.q.mu.Lock()
		defer r.q.mu.Unlock()
		r.q.sendBlocked = false
	}
}

func (r *receiver) failReceive(status backend.Status) {
	r.q.mu.Lock()
	defer r.q.mu.Unlock()
	r.q.recvStatus = status
}

func (r *receiver) failRead(status backend.Status) {
	r.q.mu.Lock()
	defer r.q.mu.Unlock()
	(*r.q.sq.reads.at(0)).status = status
}

// sinkFault and sourceFault translate the refusal of a peer's Write and Read.

func sinkFault(err error) wire.Cause {
	return fault(err, wire.ErrSinkKey, wire.ErrSinkBounds, wire.ErrSinkWrap, wire.ErrSinkStream)
}

func sourceFault(err error) wire.Cause {
	return fault(err, wire.ErrSourceKey, wire.ErrSourceBounds, wire.ErrSourceWrap, wire.ErrSourceStream)
}

func fault(err error, key, bounds, wrap, stream wire.Cause) wire.Cause {
	switch f, _ := errors.AsType[keys.Fault](err); f {
	case keys.ErrBounds:
		return bounds
	case keys.ErrWrap:
		return wrap
	case keys.ErrOwner:
		return stream
	case keys.ErrRights:
		return wire.ErrRights
	default:
		return key
	}
}
