package nsm

import (
	"log/slog"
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
	if last, known := h.states[b.Name]; b.state > last {
		if known {
			m.restarted(b.Client)
		}
		m.remember(h, b)
	}
}

// notified acts on a client's word, sent from addr, that it has restarted.
func (m *Monitor) notified(addr netip.Addr, name string, s State) {
	m.mu.Lock()
	h := m.hosts[addr]
	m.mu.Unlock()
	if h == nil {
		return
	}
	h.mu.Lock()
	defer h.mu.Unlock()
	known := m.cfg.Table.Clients(addr)
	for name := range h.states {
		known = append(known, locks.Client{Addr: addr, Name: name})
	}
	// Linux announces itself with its domain and then without. The second must not
	// pass for a neighbour in another domain.
	candidates := slices.Clone(known)
	for name, announced := range h.strangers {
		if announced == s {
			candidates = append(candidates, locks.Client{Addr: addr, Name: name})
		}
	}
	if c, ok := locks.Identify(name, candidates); ok && slices.Contains(known, c) {
		// Locks that were taken in the new state are from after the restart.
		if h.states[c.Name] != s {
			m.restarted(c)
			m.remember(h, boot{c, s})
		}
		return
	}
	if len(h.strangers) >= maxNames {
		clear(h.strangers)
	}
	h.strangers[name] = s
	if m.cfg.Table.Uses(addr) {
		m.limited.Log(slog.LevelWarn, addr, "a restart is announced under a name that fits none of the address's holders, or several, so their locks stay; 'nfsrdmad locks release' frees them",
			slog.String("name", strings.ToValidUTF8(name, "?")))
	}
}

// remember needs h.mu. The state is on disk before the client's next lock.
func (m *Monitor) remember(h *host, b boot) {
	if _, known := h.states[b.Name]; known || len(h.states) < maxNames {
		m.mu.Lock()
		defer m.mu.Unlock()
		m.edition++
		h.states[b.Name], h.edition = b.state, m.edition
	}
}

func (m *Monitor) restarted(c locks.Client) {
	if items := m.cfg.Table.Release(c.Addr, func(other locks.Client) bool { return other == c }); items > 0 {
		m.limited.Log(slog.LevelInfo, c.Addr, "a client has restarted, so its locks are released", slog.Int("locks", items))
	}
}
