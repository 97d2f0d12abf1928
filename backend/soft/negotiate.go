package soft

import (
	"errors"
	"fmt"

	"github.com/nfsrdma/nfsrdma/backend"
	"github.com/nfsrdma/nfsrdma/backend/soft/internal/wire"
)

const (
	maxPrivateData = 56
	// maxReads bounds IRD and ORD. siw ends a connection that offers more.
	maxReads = 128
	// assumedIRD stands in for the IRD of a peer that states none, as in MPA revision 1.
	assumedIRD = 1
)

var errMarkers = errors.New("the peer asks for MPA markers, which are not supported")

// terms are the outcome of a handshake.
type terms struct {
	crc      bool
	ird, ord int
	rtr      wire.RTR // the initiator's first message, or zero
}

// supported says whether we can work with the sender of an MPA frame.
func supported(h *wire.Handshake) error {
	switch {
	case h.Revision != 1 && h.Revision != 2:
		return fmt.Errorf("the peer speaks MPA revision %d, not 1 or 2", h.Revision)
	case h.Markers:
		return errMarkers
	}
	return nil
}

func checkParams(p backend.Params) error {
	switch {
	case len(p.PrivateData) > maxPrivateData:
		return fmt.Errorf("%w: %d bytes of private data, and at most %d fit", backend.ErrInvalid, len(p.PrivateData), maxPrivateData)
	case p.ORD < 0 || p.IRD < 0:
		return fmt.Errorf("%w: ORD %d and IRD %d", backend.ErrInvalid, p.ORD, p.IRD)
	}
	return nil
}

// peerIRD is how many Reads the sender of h serves at once.
func peerIRD(h *wire.Handshake) int {
	if !h.Enhanced || h.IRD == wire.Unnegotiated {
		return assumedIRD
	}
	return h.IRD
}

// request makes the initiator's frame. It offers peer-to-peer mode, without
// which Intel's cards refuse revision 2.
func (c *Config) request(p backend.Params) wire.Handshake {
	return wire.Handshake{
		Revision: 2, CRC: !c.OptionalCRC, PrivateData: p.PrivateData,
		Enhanced: true, PeerToPeer: true, RTR: wire.AnyRTR, IRD: min(p.IRD, maxReads), ORD: min(p.ORD, maxReads),
	}
}

// answer makes the responder's frame, in the request's revision (RFC 6581, 9 and 10).
func (c *Config) answer(request *wire.Handshake, p backend.Params) (wire.Handshake, terms) {
	t := terms{crc: request.CRC || !c.OptionalCRC, ird: min(p.IRD, maxReads), ord: min(p.ORD, maxReads, peerIRD(request))}
	if request.PeerToPeer {
		// If the initiator names none, it is for it to take ours or leave.
		if t.rtr = request.RTR.Best(); t.rtr == 0 {
			t.rtr = wire.RTRWrite
		}
		if t.rtr == wire.RTRRead {
			t.ird = max(t.ird, 1)
		}
	}
	reply := wire.Handshake{
		Revision: request.Revision, CRC: t.crc, PrivateData: p.PrivateData,
		Enhanced: request.Enhanced, PeerToPeer: request.PeerToPeer, RTR: t.rtr, IRD: t.ird, ORD: t.ord,
	}
	if request.IRD == wire.Unnegotiated {
		reply.ORD = wire.Unnegotiated
	}
	if request.ORD == wire.Unnegotiated {
		reply.IRD = wire.Unnegotiated
	}
	return reply, t
}

// rejection is the frame that refuses request.
func rejection(request *wire.Handshake) []byte {
	reply := wire.Handshake{Revision: min(max(request.Revision, 1), 2), Reject: true, Enhanced: request.Enhanced}
	return reply.Append(nil, wire.Reply)
}

// conclude checks the responder's frame at the initiator. An error of type wire.Cause
// must be sent to the peer as a Terminate, under the returned terms.
func (c *Config) conclude(reply *wire.Handshake, p backend.Params) (terms, error) {
	t := terms{crc: reply.CRC || !c.OptionalCRC, ird: min(p.IRD, maxReads), ord: min(p.ORD, maxReads, peerIRD(reply))}
	if reply.Reject {
		return t, backend.ErrRejected
	}
	if err := supported(reply); err != nil {
		return t, err
	}
	if reply.ORD != wire.Unnegotiated && reply.ORD > t.ird {
		return t, wire.ErrIRD
	}
	if reply.PeerToPeer {
		if t.rtr = reply.RTR.Best(); t.rtr == 0 {
			return t, wire.ErrRTR
		}
	}
	return t, nil
}
