package nsm

import (
	"context"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"slices"
	"time"

	"github.com/nfsrdma/nfsrdma/oncrpc"
)

const (
	notifyTimeout = 2 * time.Second
	notifyPause   = 500 * time.Millisecond
)

// A grace is a grace period whose time is running.
type grace struct {
	end  time.Time
	stop context.CancelFunc
}

// InGrace reports whether only reclaims may succeed.
func (m *Monitor) InGrace() bool { return m.inGrace.Load() }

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
	if m.grace != nil {
		left = max(time.Until(m.grace.end), 0)
	}
	return left, m.awaited().peers
}

// GraceUsed returns the share of the grace period that has passed, or 0 if its
// time is not running.
func (m *Monitor) GraceUsed() float64 {
	m.recovering.Lock()
	defer m.recovering.Unlock()
	if m.grace == nil {
		return 0
	}
	return 1 - time.Until(m.grace.end).Seconds()/m.cfg.Grace.Seconds()
}

func (m *Monitor) awaited() record {
	m.mu.Lock()
	defer m.mu.Unlock()
	return m.record(func(h *host) bool { return h.awaited })
}

// await moves to a state after r's, and lets r's peers reclaim.
func (m *Monitor) await(r record) error {
	m.mu.Lock()
	m.state = max(m.state, r.state).next()
	m.mu.Unlock()
	if len(r.peers) == 0 {
		return nil // the state is saved with the first client
	}
	m.inGrace.Store(true)
	m.cfg.Table.Pause()
	hosts := make(map[netip.Addr]*host)
	m.mu.Lock()
	for _, p := range r.peers {
		h := m.add(p)
		hosts[p.Client], h.awaited = h, true
	}
	m.mu.Unlock()
	for _, b := range r.boots {
		if h := hosts[b.Addr]; h != nil {
			m.learn(h, b)
		}
	}
	m.mu.Lock()
	m.edition++ // the state is new even if no peer is
	edition := m.edition
	m.mu.Unlock()
	return m.save(edition)
}

// beginGrace needs m.recovering. A period that is running starts anew, and its
// clients reclaim once more.
func (m *Monitor) beginGrace() {
	if m.grace != nil {
		m.grace.stop()
	}
	ctx, stop := context.WithCancel(m.ctx)
	g := &grace{time.Now().Add(m.cfg.Grace), stop}
	m.grace = g
	r := m.awaited()
	m.cfg.Logger.Info("grace period: new locks wait while clients reclaim theirs", "clients", len(r.peers), "lasts", m.cfg.Grace.String())
	for _, p := range r.peers {
		m.running.Go(func() { m.notify(ctx, p, r.state) })
	}
	m.running.Go(func() {
		if sleep(ctx, time.Until(g.end)) {
			m.recovering.Lock()
			defer m.recovering.Unlock()
			if m.grace == g {
				m.endGrace()
			}
		}
	})
}

func (m *Monitor) endGraceIfIdle() {
	m.recovering.Lock()
	defer m.recovering.Unlock()
	if m.InGrace() && len(m.awaited().peers) == 0 {
		m.endGrace()
	}
}

// endGrace needs m.recovering.
func (m *Monitor) endGrace() {
	if m.grace != nil {
		m.grace.stop()
	}
	m.grace = nil
	m.mu.Lock()
	for _, h := range m.hosts {
		h.awaited = false
	}
	m.mu.Unlock()
	// If this fails, so does every lock, until a write succeeds.
	m.report(m.sweep(func(*host) bool { return true }))
	m.mu.Lock()
	m.settled = m.edition
	m.mu.Unlock()
	m.inGrace.Store(false)
	m.cfg.Table.Resume()
	m.cfg.Logger.Info("the grace period is over")
}

// notify tells p of the restart, and keeps trying until ctx ends.
func (m *Monitor) notify(ctx context.Context, p Peer, s State) {
	// Linux compares the name, and the source, with the address that it mounted.
	req := notice{p.Server.WithZone("").String(), s}.request()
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
	for again := true; again; again = sleep(ctx, notifyPause) && m.MayReclaim(p.Client) {
		err := try(oncrpc.UDP)
		if err == nil || try(oncrpc.TCP) == nil {
			return
		}
		if reason == nil || ctx.Err() == nil {
			reason = err
		}
	}
	if m.ctx.Err() == nil {
		m.cfg.Logger.Warn("a client could not be told to reclaim its locks", "peer", p.Client.String(), "reason", reason.Error())
	}
}

// Adopt takes over from the record of a server that is gone those clients who
// knew it by an address that this host has now. It notifies them and begins a
// grace period. It returns them, and those that it left on the other record.
func (m *Monitor) Adopt(dead Store) (adopted, left []Peer, err error) {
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
	m.beginGrace()
	if err != nil {
		return adopted, left, err
	}
	// Back again, the other server would let them reclaim what they have long lost.
	r.state = m.awaited().state
	if err := dead.Write(recordName, r.only(left).format()); err != nil {
		return adopted, left, fmt.Errorf("%w; the clients are adopted, but remove the file %q there before that server starts again", err, recordName)
	}
	return adopted, left, nil
}

// isOwn does not try to bind addr. That always works under ip_nonlocal_bind, which
// is common where addresses move.
func isOwn(addr netip.Addr) bool {
	own, _ := net.InterfaceAddrs() // if it fails, the clients stay on the other record
	return addr.IsLoopback() || slices.ContainsFunc(own, func(a net.Addr) bool {
		n, ok := a.(*net.IPNet)
		return ok && n.IP.Equal(addr.AsSlice())
	})
}
