package nfs4state

import (
	"github.com/nfsrdma/nfsrdma/internal/nfs/nfs4proto"
	"github.com/nfsrdma/nfsrdma/oncrpc"
)

// A slot runs one call at a time, and remembers the last, so that a call that is sent
// again never runs twice (RFC 5661, 2.10.6). Its session's mutex guards it.
type slot struct {
	used     bool
	sequence nfs4proto.SequenceID
	request  request
	reply    []byte // empty unless it was kept

	running bool
	done    chan struct{} // made by the first copy that waits for the running call
}

// A Digest tells a retransmission from another call that wrongly has its number.
type Digest uint64

// A request is what a call does, and as whom. Only the same one gets a kept reply.
type request struct {
	digest    Digest
	flavor    oncrpc.Flavor
	uid       oncrpc.UID
	principal string
}

// A Turn is a call's hold on its slot. The zero value holds none.
type Turn struct {
	session *Session
	slot    *slot
	request request
}

// Sequenced is the outcome of SEQUENCE.
type Sequenced struct {
	nfs4proto.SequenceResult
	// Turn is for a new call, which must end with [Turn.End] or [Turn.Cancel].
	Turn Turn
	// Repeated says that the call has run before. Reply is then a copy of its results, or
	// nil if they were not kept.
	Repeated bool
	Reply    []byte
}

// Sequence renews the lease, and gives a call its slot. If the same call is still
// running there it waits for that, or without mayWait fails with DELAY.
func (s *Session) Sequence(call *oncrpc.Call, at nfs4proto.Position, digest Digest, mayWait bool) (res Sequenced, err error) {
	if at.Slot >= nfs4proto.SlotID(len(s.slots)) {
		return res, nfs4proto.ErrBadSlot
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.client.protected() && s.indexOf(call) < 0 {
		return res, nfs4proto.ErrConnNotBoundToSession
	}
	asked := request{digest, call.Cred.Flavor, call.Cred.UID, call.Cred.Name()}
	if s.slots[at.Slot] == nil {
		s.slots[at.Slot] = new(slot)
	}
	sl := s.slots[at.Slot]
	for sl.running && at.Sequence == sl.sequence+1 {
		if !mayWait || !s.await(call, sl) {
			return res, nfs4proto.ErrDelay
		}
	}
	switch {
	case at.Sequence == sl.sequence+1:
		sl.running, res.Turn = true, Turn{s, sl, asked}
		s.running++
	case at.Sequence != sl.sequence || !sl.used || sl.running:
		return res, nfs4proto.ErrSeqMisordered
	case asked != sl.request:
		return res, nfs4proto.ErrSeqFalseRetry
	default:
		res.Repeated, res.Reply = true, append([]byte(nil), sl.reply...)
	}
	s.join(call)
	s.client.renew()
	res.Position, res.Notices = at, s.notices()
	res.Highest = nfs4proto.SlotID(len(s.slots) - 1)
	res.Target = res.Highest
	return res, nil
}

// await reports false if the call's connection ends before the slot is free.
func (s *Session) await(call *oncrpc.Call, sl *slot) bool {
	if sl.done == nil {
		sl.done = make(chan struct{})
	}
	done := sl.done
	s.mu.Unlock()
	defer s.mu.Lock()
	select {
	case <-done:
		return true
	case <-call.Context().Done():
		return false
	}
}

func (s *Session) notices() (n nfs4proto.Notices) {
	if s.back.wanted && s.wayBack() == nil {
		n |= nfs4proto.NoticeNoBackchannel
	}
	if s.back.faulty {
		n |= nfs4proto.NoticeBackchannelFault
	}
	if s.client.revoked.Load() > 0 {
		n |= nfs4proto.NoticeDelegationRevoked
	}
	return n
}

// Held reports whether t has a slot.
func (t *Turn) Held() bool { return t.slot != nil }

// End records that the call has run, and keeps a copy of reply, which may be nil.
func (t *Turn) End(reply []byte) {
	s, sl := t.session, t.slot
	s.mu.Lock()
	defer s.mu.Unlock()
	sl.used, sl.sequence, sl.request, sl.reply = true, sl.sequence+1, t.request, append(sl.reply[:0], reply...)
	s.client.renew() // the call may have taken longer than a lease
	t.leave()
}

// Cancel leaves the slot as if the call, which has changed nothing, had not come.
func (t *Turn) Cancel() {
	s := t.session
	s.mu.Lock()
	defer s.mu.Unlock()
	t.leave()
}

func (t *Turn) leave() {
	t.session.running--
	if t.slot.running = false; t.slot.done != nil {
		close(t.slot.done)
		t.slot.done = nil
	}
	*t = Turn{}
}
