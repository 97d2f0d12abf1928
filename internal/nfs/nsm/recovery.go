package nsm

import (
	"context"
	"errors"
	"fmt"
	"net/netip"
	"time"

	"github.com/nfsrdma/nfsrdma/oncrpc"
)

const (
	notifyTimeout = 2 * time.Second
	notifyPause   = 500 * time.Millisecond
)

// MayReclaim reports whether addr was on record when the grace period began, and
// that is not over.
func (m *Monitor) MayReclaim(addr netip.Addr) bool {
	m.mu.Lock()
	defer m.mu.Unlock()
	h := m.hosts[addr]
	return h != nil && h.awaited
}

// Grace returns what is left of the grace period, and who may reclaim in it.
func (m *Monitor) Grace() (left time.Duration, awaited []Peer) {
	m.recovering.Lock()
	defer m.recovering.Unlock()
	_, left = m.grace.Progress()
	return left, m.awaited().peers
}

// Awaited implements [locks.Record].
func (m *Monitor) Awaited() int { return len(m.awaited().peers) }

func (m *Monitor) awaited() record {
	m.mu.Lock()
	defer m.mu.Unlock()
	return m.record(func(h *host) bool { return h.awaited })
}

// await moves to a state after r's, and lets r's peers reclaim. If it has any, the
// grace period is held until startGrace.
func (m *Monitor) await(r record) error {
	m.mu.Lock()
	m.state = max(m.state, r.state).next()
	m.mu.Unlock()
	if len(r.peers) == 0 {
		return nil // the state is saved with the first client
	}
	m.grace.Hold()
	hosts := make(map[netip.Addr]*host)
	m.mu.Lock()
	for _, p := range r.peers {
		h := m.add(p)
		hosts[p.Client], h.awaited = h, true
	}
	m.mu.Unlock()
	for _, b := range r.boots {
		if h := hosts[b.addr]; h != nil {
			m.learn(h, b)
		}
	}
	m.mu.Lock()
	m.generation++ // the state is new even if no peer is
	generation := m.generation
	m.mu.Unlock()
	return m.save(generation)
}

// startGrace follows an await that had peers, and needs m.recovering. Clients that
// were awaited already are notified again, and reclaim once more.
func (m *Monitor) startGrace() {
	ctx, stop := context.WithCancel(m.ctx)
	m.mu.Lock()
	m.stopNotifying()
	m.stopNotifying = stop
	m.mu.Unlock()
	r := m.awaited()
	m.grace.Start()
	for _, p := range r.peers {
		m.running.Go(func() { m.notify(ctx, p, r.state) })
	}
}

// EndGrace implements [locks.Record].
func (m *Monitor) EndGrace() {
	m.mu.Lock()
	m.stopNotifying()
	for _, h := range m.hosts {
		h.awaited = false
	}
	m.mu.Unlock()
	// If this fails, so does every lock, until a write succeeds.
	m.report(m.sweep(func(*host) bool { return true }))
	m.mu.Lock()
	m.afterGrace = m.generation
	m.mu.Unlock()
}

// notify tells p of the restart, and keeps trying until ctx ends.
func (m *Monitor) notify(ctx context.Context, p Peer, s State) {
	// Linux compares the name, and the source, with the address that it mounted.
	req := noticeFrom(p.Server, s).request()
	try := func(transport oncrpc.Transport) error {
		ctx, cancel := context.WithTimeout(ctx, notifyTimeout)
		defer cancel()
		c, err := m.cfg.Dialer.Dial(ctx, p, ProgramNumber, Version, transport)
		if err != nil {
			return err
		}
		defer c.Close()
		return c.Do(ctx, req, new(oncrpc.Reply))
	}
	var reason error
	for again := true; again; again = sleep(ctx, notifyPause) && m.MayReclaim(p.Client) && !m.Released(p.Server) {
		err := try(oncrpc.UDP)
		if err == nil || try(oncrpc.TCP) == nil {
			return
		}
		if reason == nil || ctx.Err() == nil {
			reason = err
		}
	}
	if m.ctx.Err() == nil && !m.Released(p.Server) {
		m.cfg.Logger.Warn("a client could not be told to reclaim its locks", "peer", p.Client.String(), "reason", reason.Error())
	}
}

// Adopt takes over from the record of a server that is gone those clients who
// knew it by an address for which isOwn holds. It notifies them and begins a
// grace period. It returns them, and those that it left on the other record.
func (m *Monitor) Adopt(dead Store, isOwn func(netip.Addr) bool) (adopted, left []Peer, err error) {
	m.recovering.Lock()
	defer m.recovering.Unlock()
	if m.ctx.Err() != nil {
		return nil, nil, errors.New("this server is shutting down")
	}
	r, err := load(dead)
	if err != nil {
		return nil, nil, err
	}
	for _, p := range r.peers {
		if isOwn(p.Server) {
			adopted = append(adopted, p)
		} else {
			left = append(left, p)
		}
	}
	if len(adopted) == 0 {
		return nil, left, nil
	}
	// Even without a record, reclaiming is the clients' best chance.
	err = m.await(r.only(adopted))
	m.startGrace()
	if err != nil {
		return adopted, left, err
	}
	// Back again, the other server would let them reclaim what they have long lost.
	r.state = m.awaited().state
	if err := dead.Write(RecordName, r.only(left).format()); err != nil {
		return adopted, left, fmt.Errorf("%w; the clients are adopted, but remove the file %q there before that server starts again", err, RecordName)
	}
	return adopted, left, nil
}
