package svcrdma

import (
	"cmp"
	"log/slog"
	"time"

	"github.com/nfsrdma/nfsrdma/frmr"
	"github.com/nfsrdma/nfsrdma/internal/rpc"
	"github.com/nfsrdma/nfsrdma/oncrpc"
	"github.com/nfsrdma/nfsrdma/rpcrdma"
)

// The defaults of [Config].
const (
	DefaultCredits       = 64
	DefaultInlineSize    = 4096
	DefaultMaxMessage    = oncrpc.DefaultMaxRecord
	DefaultReceiveMemory = 1 << 30
	DefaultStallTimeout  = oncrpc.DefaultStallTimeout
)

// MaxCredits bounds [Config.Credits].
const MaxCredits = 1024

// Config configures a [Server]. A number that is not positive selects its default.
type Config struct {
	// Logger receives refusals, bad messages and broken connections, at a
	// limited rate, and each connection at debug level.
	Logger *slog.Logger
	// Admit is asked for each connection, by [Server.Readmit], and when a
	// restricted connection needs bulk memory. It may block, and a panic refuses
	// the peer. The default admits everyone.
	Admit func(oncrpc.Origin) oncrpc.Admission

	// Credits is the number of calls that a client may have outstanding on a
	// connection. The grant starts at no more than 7, and rises to that with the
	// replies. A connection gets fewer while ReceiveMemory is scarce.
	Credits int
	// InlineSize is the largest Send in either direction, a multiple of 1024.
	// A client's private data can lower it.
	InlineSize int
	// MaxMessage is the most that one call can have pulled from Read chunks.
	MaxMessage int
	// NoRemoteInvalidation makes every reply a plain Send.
	NoRemoteInvalidation bool

	// MaxConns bounds the open connections, and MaxConnsPerAddress those of one
	// peer. They work as in [oncrpc.ServerConfig], with the same defaults.
	MaxConns, MaxConnsPerAddress int
	// Descriptors, if set, is charged two for each connection, which is refused without them.
	Descriptors oncrpc.Quota
	// Bulk bounds the memory that is lent for chunks.
	Bulk frmr.Config
	// ReceiveMemory bounds the bytes in all connections' receive and send buffers.
	// One address gets at most three quarters of what the others leave.
	ReceiveMemory int

	// StallTimeout ends a connection on which the handshake, the Reads or the
	// replies make no progress for that long.
	StallTimeout time.Duration
	// IdleTimeout ends a connection that has had no call for that long. The
	// default is that of package oncrpc.
	IdleTimeout time.Duration
}

// withDefaults also brings each setting into its range.
func (cfg Config) withDefaults() Config {
	cfg.Credits = min(rpc.PositiveOr(cfg.Credits, DefaultCredits), MaxCredits)
	inline := min(max(rpc.PositiveOr(cfg.InlineSize, DefaultInlineSize), rpcrdma.MinInline), rpcrdma.MaxInline)
	cfg.InlineSize = inline - inline%rpcrdma.MinInline
	cfg.MaxMessage = rpc.PositiveOr(cfg.MaxMessage, DefaultMaxMessage)
	cfg.MaxConns = rpc.PositiveOr(cfg.MaxConns, oncrpc.DefaultMaxConns)
	cfg.MaxConnsPerAddress = rpc.PositiveOr(cfg.MaxConnsPerAddress, oncrpc.DefaultMaxConnsPerAddress)
	cfg.ReceiveMemory = rpc.PositiveOr(cfg.ReceiveMemory, DefaultReceiveMemory)
	cfg.StallTimeout = rpc.PositiveOr(cfg.StallTimeout, DefaultStallTimeout)
	cfg.IdleTimeout = rpc.PositiveOr(cfg.IdleTimeout, oncrpc.DefaultIdleTimeout)
	cfg.Bulk.Limit = rpc.PositiveOr(cfg.Bulk.Limit, frmr.DefaultLimit)
	cfg.Bulk.Logger = cmp.Or(cfg.Bulk.Logger, cfg.Logger)
	if cfg.Admit == nil {
		cfg.Admit = func(oncrpc.Origin) oncrpc.Admission { return oncrpc.Admitted }
	}
	return cfg
}
