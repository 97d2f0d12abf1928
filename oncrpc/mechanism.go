package oncrpc

import "time"

// A Mechanism is the acceptor's side of a GSS-API mechanism (RFC 2743), such as Kerberos.
// RPCSEC_GSS leaves all cryptography to it. Its methods and those of its contexts may
// block, and never run on a goroutine that receives.
type Mechanism interface {
	// NewContext begins a context, which Accept then establishes.
	NewContext() SecurityContext
}

// A SecurityContext is what the server shares with one caller. Once it is established its
// methods are called concurrently. They must not check the order of tokens, since RPCSEC_GSS
// has sequence numbers of its own.
type SecurityContext interface {
	// Accept takes the caller's next token, and returns the one to send back, if any. The
	// principal is nil while more are needed. A failure is a [*GSSError].
	Accept(token []byte) (reply []byte, who *Principal, err error)

	// AppendMIC appends the checksum of message to dst.
	AppendMIC(dst, message []byte) ([]byte, error)
	// VerifyMIC fails unless mic is the caller's checksum of message.
	VerifyMIC(message, mic []byte) error

	// Overhead returns the length of a checksum, and what Seal puts before and behind a
	// message. None depends on the message.
	Overhead() Overhead
	// Seal encrypts a message in place. token holds it between room for the header and the trailer.
	Seal(token []byte) error
	// Unseal decrypts token in place, and returns the part of it that is the message. It fails
	// if the message was only signed.
	Unseal(token []byte) (message []byte, err error)

	// Close frees the context. No other method is running, or is called after it.
	Close()
}

// Overhead is what a [SecurityContext] adds to a message, in bytes.
type Overhead struct{ MIC, Header, Trailer int }

// A Principal is a caller whose name a [Mechanism] has proved.
type Principal struct {
	// Name is as the mechanism writes it, such as alice@EXAMPLE.ORG.
	Name string
	// Expires is when the proof ends, and the context with it.
	Expires time.Time
	// User is who that is on this host. It is nil for a principal that is nobody here.
	User *User
}

// A User is an account of this host.
type User struct {
	UID    UID
	GID    GID
	Groups []GID
}

// A GSSError is why a context was refused.
type GSSError struct {
	// Major and Minor are GSS-API's statuses, which the caller is sent.
	Major, Minor uint32
	// Reason gives the cause in words, for the log.
	Reason string
}

func (e *GSSError) Error() string { return e.Reason }
