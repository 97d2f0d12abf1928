// Package lograte keeps a misbehaving peer from flooding the log.
package lograte

import (
	"context"
	"log/slog"
	"net/netip"
	"slices"
	"sync"
	"time"
	"unicode"
)

const (
	// window is how long one line stands for its repeats.
	window = 10 * time.Second
	// maxTracked bounds the table. Past it, new peers share one entry per message.
	maxTracked = 256
	// maxReasons bounds the lines for one message and peer in a window.
	maxReasons = 4
)

// A Logger writes one line per message, reason and peer in each window. The next
// line that gets through says how many were left out.
type Logger struct {
	log *slog.Logger

	mu    sync.Mutex
	seen  map[cause]history
	swept time.Time
}

type cause struct {
	msg  string
	peer netip.Addr
}

type history struct {
	logged     time.Time
	suppressed int
	reasons    [maxReasons]reason
	lines      int
}

// A reason is a hash of the attribute "reason" without its digits, which are
// addresses, sizes and keys.
type reason uint32

func reasonOf(attrs []slog.Attr) (r reason) {
	for _, a := range attrs {
		if a.Key != "reason" {
			continue
		}
		for _, c := range a.Value.String() {
			if !unicode.IsDigit(c) {
				r = 31*r + reason(c)
			}
		}
	}
	return r
}

// New wraps log. A nil log discards everything.
func New(log *slog.Logger) *Logger {
	if log == nil {
		log = slog.New(slog.DiscardHandler)
	}
	return &Logger{log: log, seen: make(map[cause]history)}
}

// Log writes msg, which must be a constant, with the peer and attrs.
func (l *Logger) Log(level slog.Level, peer netip.Addr, msg string, attrs ...slog.Attr) {
	ctx := context.Background()
	if !l.log.Enabled(ctx, level) {
		return
	}
	suppressed, ok := l.admit(cause{msg, peer}, reasonOf(attrs))
	if !ok {
		return
	}
	line := make([]slog.Attr, 0, len(attrs)+2)
	if peer.IsValid() {
		line = append(line, slog.String("peer", peer.String()))
	}
	line = append(line, attrs...)
	if suppressed > 0 {
		line = append(line, slog.Int("suppressed", suppressed))
	}
	l.log.LogAttrs(ctx, level, msg, line...)
}

func (l *Logger) admit(c cause, r reason) (suppressed int, ok bool) {
	now := time.Now()
	l.mu.Lock()
	defer l.mu.Unlock()
	h, known := l.seen[c]
	if !known && !l.makeRoom(now) {
		c.peer = netip.Addr{}
		h, known = l.seen[c]
	}
	if !known || now.Sub(h.logged) >= window {
		h.logged, h.lines = now, 0
	}
	if h.lines == maxReasons || slices.Contains(h.reasons[:h.lines], r) {
		h.suppressed++
		l.seen[c] = h
		return 0, false
	}
	suppressed, h.suppressed = h.suppressed, 0
	h.reasons[h.lines] = r
	h.lines++
	l.seen[c] = h
	return suppressed, true
}

func (l *Logger) makeRoom(now time.Time) bool {
	if len(l.seen) >= maxTracked && now.Sub(l.swept) >= window {
		l.swept = now
		for c, h := range l.seen {
			if c.peer.IsValid() && now.Sub(h.logged) >= window {
				delete(l.seen, c)
			}
		}
	}
	return len(l.seen) < maxTracked
}
