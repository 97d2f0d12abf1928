package svcrdma

import (
	"sync/atomic"

	"github.com/nfsrdma/nfsrdma/frmr"
	"github.com/nfsrdma/nfsrdma/internal/rpc"
	"github.com/nfsrdma/nfsrdma/oncrpc"
)

// Stats describes a [Server]. The counters run from its start.
type Stats struct {
	// Open is the number of connections now.
	Open int
	// Accepted and Refused count connections. Failed counts those that ended
	// with an error, not because either side hung up.
	Accepted, Refused, Failed uint64
	// Calls counts the messages received. InlineCalls counts those that were
	// answered without a hand-off to another goroutine.
	Calls, InlineCalls uint64
	// ReadChunks, WriteChunks and ReplyChunks count the chunks that moved data.
	ReadChunks, WriteChunks, ReplyChunks uint64
	// RemoteInvalidations counts the replies sent with SEND_WITH_INV.
	RemoteInvalidations uint64
	// BadMessages counts the messages that got ERR_VERS or ERR_CHUNK, or that
	// RFC 8166 has a responder drop.
	BadMessages uint64
	// CompletionErrors counts the work requests that failed, flushed ones apart.
	CompletionErrors uint64
	// ReceiveMemory is the part of [Config.ReceiveMemory] that is reserved.
	ReceiveMemory int
	// Bulk describes the memory for chunks, and counts the bundles.
	Bulk frmr.Stats
}

// counters are kept by each connection, so that connections share no cache line.
type counters struct {
	calls, inline                        atomic.Uint64
	readChunks, writeChunks, replyChunks atomic.Uint64
	invalidations, bad, completionErrors atomic.Uint64
}

func (s *Stats) add(c *counters) {
	s.Calls += c.calls.Load()
	s.InlineCalls += c.inline.Load()
	s.ReadChunks += c.readChunks.Load()
	s.WriteChunks += c.writeChunks.Load()
	s.ReplyChunks += c.replyChunks.Load()
	s.RemoteInvalidations += c.invalidations.Load()
	s.BadMessages += c.bad.Load()
	s.CompletionErrors += c.completionErrors.Load()
}

// Stats returns the current figures.
func (s *Server) Stats() (stats Stats) {
	s.conns.Inspect(func(open []*conn, n rpc.Counts) {
		stats = s.past
		stats.Open, stats.Accepted, stats.Refused, stats.Failed = n.Open, n.Accepted, n.Refused, n.Failed
		stats.ReceiveMemory, stats.Bulk = s.budget.used(), s.pool.Stats()
		for _, c := range open {
			stats.add(&c.count)
		}
	})
	return stats
}

// ConnStats describes an open connection of a [Server].
type ConnStats struct {
	Origin oncrpc.Origin
	// Credits is the full grant, which a new connection may not have reached yet.
	// Running is the number of calls being served.
	Credits, Running int
	// InlineCall and InlineReply are the inline thresholds, in bytes.
	InlineCall, InlineReply int
	// RemoteInvalidation says that both sides agreed on SEND_WITH_INV.
	RemoteInvalidation bool
	// Calls counts the messages received.
	Calls uint64
}

// Conns lists the open connections, in no order.
func (s *Server) Conns() []ConnStats {
	var list []ConnStats
	for _, c := range s.openConns() {
		c.mu.Lock()
		list = append(list, ConnStats{
			Origin: c.origin, Credits: c.credits, Running: c.busy,
			InlineCall: c.callThreshold, InlineReply: c.replyThreshold, RemoteInvalidation: c.invalidate,
			Calls: c.count.calls.Load(),
		})
		c.mu.Unlock()
	}
	return list
}
