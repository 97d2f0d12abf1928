package nsm

import (
	"log/slog"
	"maps"
	"net/netip"
	"slices"
	"strings"

	"github.com/nfsrdma/nfsrdma/internal/storage/locks"
)

// maxNames bounds the hosts behind one address whose state is remembered.
const maxNames = 256

// learn releases a client's locks if they are from before b.
func (m *Monitor) learn(h *host, b boot) {
	h.mu.Lock()
	defer h.mu.Unlock()
	// A lower state may be a call from before the restart, long delayed.
	if last, known := h.states[b.name]; b.state > last {
		if known {
			m.restarted(b.addr, b.name)
		}
		m.remember(h, b)
	}
}

// notified acts on a client's word, sent from addr, that it has restarted.
func (m *Monitor) notified(addr netip.Addr, name Hostname, s State) {
	m.mu.Lock()
	h := m.hosts[addr]
	m.mu.Unlock()
	if h == nil {
		return
	}
	h.mu.Lock()
	defer h.mu.Unlock()
	known := slices.AppendSeq(m.Holders(addr), maps.Keys(h.states))
	// Linux announces itself with its domain and then without. The second must not
	// pass for a neighbour in another domain.
	candidates := slices.Clone(known)
	for name, announced := range h.unmatched {
		if announced == s {
			candidates = append(candidates, name)
		}
	}
	if c, ok := Identify(name, addr, candidates); ok && slices.Contains(known, c) {
		// Locks that were taken in the new state are from after the restart.
		if h.states[c] != s {
			m.restarted(addr, c)
			m.remember(h, boot{addr, c, s})
		}
		return
	}
	if len(h.unmatched) >= maxNames {
		clear(h.unmatched)
	}
	h.unmatched[name] = s
	if len(m.Holders(addr)) > 0 {
		m.limited.Log(slog.LevelWarn, addr, "a restart is announced under a name that fits none of the address's holders, or several, so their locks stay; 'nfsrdmad locks release' frees them",
			slog.String("name", strings.ToValidUTF8(name.Name(), "?")))
	}
}

// remember needs h.mu. The state is on disk before the client's next lock.
func (m *Monitor) remember(h *host, b boot) {
	if _, known := h.states[b.name]; known || len(h.states) < maxNames {
		m.mu.Lock()
		defer m.mu.Unlock()
		m.generation++
		h.states[b.name], h.generation = b.state, m.generation
	}
}

func (m *Monitor) restarted(addr netip.Addr, name Hostname) {
	if items := m.cfg.Table.Release(locks.Client{Addr: addr, ClientID: name}); items > 0 {
		m.limited.Log(slog.LevelInfo, addr, "a client has restarted, so its locks are released", slog.Int("locks", items))
	}
}
