// Package oncrpc implements ONC RPC version 2 (RFC 5531): messages, AUTH_SYS,
// dispatch with a reply cache, and the TCP and UDP transports.
//
// A [Program] lists its procedures and is registered with a [Mux]. The same Mux
// can be served by [Server] and by package svcrdma; a [Handler] sees the same
// call from each. Package xdr encodes arguments and results.
//
// # Bulk items
//
// One argument of a procedure, and one result, may each be declared a bulk item:
// variable-length opaque data that stays in the transport's memory, and that RDMA
// may move in a chunk. Its length word is the last word of [Call.Args] or
// [Reply.Results]. Its bytes are in Bulk, without padding, and whatever follows it
// is in Tail. A result that comes from a file can skip that memory: see [Reply.ReadFile].
//
// # Concurrency
//
// The calls of one connection run at once, and are answered in any order. A handler
// runs at most once for a call, on a goroutine of its own unless its [Plan] says
// otherwise. One that panics costs its caller a SYSTEM_ERR, and nothing else.
// It can call its client back through [Call.Backchannel].
//
// # Retransmissions
//
// The reply to a procedure marked [Procedure.Cached] is kept, so that the same
// call from the same address and user does not run twice, even if it comes from a
// new port. A duplicate of a running call waits for its result, unless both came
// on one TCP connection, which then gets one reply. Each connection
// keeps its latest replies, and they outlive it by five minutes. The cache is in
// memory, and does not survive a restart.
//
// # Authentication
//
// Under AUTH_SYS nothing proves who a caller is. With a [Mechanism] in [MuxConfig.Kerberos],
// callers can use RPCSEC_GSS (RFC 2203), and [Credential.Principal] is their proven name. Handlers
// see plain arguments and give plain results under every flavor. Each decides which flavors
// it accepts, by [Credential.Flavor].
//
// # Limits
//
// [ServerConfig] bounds what a peer can make a server hold, and [Plan.Volume] what a hung disk can.
package oncrpc
