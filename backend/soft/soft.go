// Package soft is a [backend.Provider] in pure Go. It speaks iWARP on a TCP
// socket (RFC 5040, 5041, 5044, 6581), so its peer may be Linux's siw, an iWARP
// card or itself. It needs no device and no privilege.
//
// # Who does the work
//
// A connection has no goroutine of its own. Poll reads the socket and places
// the data, and PostSend writes to it. Neither waits for room in the socket:
// when there is none, a goroutine takes over until all is written. Large
// payloads move between socket and registered memory without a copy.
//
// # Keys
//
// The connections that a provider accepts share one domain; each that it dials
// has its own. A region is open only to the peer of the connection that posted
// its REG_MR, and the sink of a Read only to the response to that Read. Remote
// rights given in [backend.Domain.Alloc] are given to every peer of the domain.
//
// A send request with a bad key ends the connection, as it does on a card.
//
// # Limits
//
// MPA markers are not supported, although RFC 5044 requires them of a sender: a
// peer that asks for them is rejected, as it is by siw. A large payload is placed
// before its CRC is known, but nothing completes until the CRC has matched.
// Memory that changes while it is being sent fails the peer's CRC check.
//
// A closed connection keeps its socket for up to ten seconds while its peer takes
// the last bytes. Of more than 64 such sockets, the oldest is reset.
package soft

import "log/slog"

// Config holds the options of a provider. The zero value is ready to use.
type Config struct {
	// Logger gets failed handshakes and the troubles of listeners, at a limited
	// rate. Nil discards them. Why a connection ended is for Poll to say.
	Logger *slog.Logger
	// TOS is the traffic class of connections; 0 leaves the system's default.
	TOS uint8
	// OptionalCRC leaves CRC32C off unless the peer asks for it, so that only
	// TCP's checksum guards the data. Cards ask for it, and siw does not.
	OptionalCRC bool
	// MaxHandshakes bounds the connections that a listener holds before Accept
	// has returned them. One more displaces the oldest. The default is 1024.
	MaxHandshakes int
}
