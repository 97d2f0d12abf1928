// Package gsstest stands in for Kerberos, so that tests of RPCSEC_GSS need only Go. Its
// mechanism keeps no secret: a token is a name, and the key follows from that. The sizes
// of what it adds to a message are no multiples of four, which a codec could get wrong.
package gsstest

import (
	"bytes"
	"cmp"
	"crypto/aes"
	"crypto/cipher"
	"crypto/hmac"
	"crypto/sha256"
	"errors"
	"strings"
	"sync/atomic"
	"time"

	"github.com/nfsrdma/nfsrdma/oncrpc"
)

// Forged starts a token that is refused, with the two statuses.
const (
	Forged      = "forged"
	ForgedMajor = 9 << 16
	ForgedMinor = 77
)

// Partial starts a token that needs another.
const Partial = "partial"

const (
	micSize = 21
	header  = "sealed:"
)

var errChecksum = errors.New("wrong checksum")

// A Mechanism is an [oncrpc.Mechanism]. The zero value knows no user.
type Mechanism struct {
	Users map[string]*oncrpc.User
	// Life is how long a context lasts. The default is an hour.
	Life time.Duration
	// OnAccept, if set, is called for each token.
	OnAccept func()
	// Open is the number of contexts that have not been closed.
	Open atomic.Int32
}

// NewContext implements [oncrpc.Mechanism].
func (m *Mechanism) NewContext() oncrpc.SecurityContext {
	m.Open.Add(1)
	return &context{mechanism: m}
}

// A context is either side's.
type context struct {
	mechanism *Mechanism
	own, peer key
	closed    atomic.Bool
}

type key [sha256.Size]byte

func keysOf(name string) (initiator, acceptor key) {
	return sha256.Sum256([]byte("initiator " + name)), sha256.Sum256([]byte("acceptor " + name))
}

func (k *key) mic(message []byte) []byte {
	mac := hmac.New(sha256.New, k[:])
	mac.Write(message)
	return mac.Sum(nil)[:micSize]
}

func (k *key) crypt(message []byte) {
	block, _ := aes.NewCipher(k[:]) // its size is right
	cipher.NewCTR(block, k[:aes.BlockSize]).XORKeyStream(message, message)
}

func (c *context) Accept(token []byte) ([]byte, *oncrpc.Principal, error) {
	m, name := c.mechanism, string(token)
	if m.OnAccept != nil {
		m.OnAccept()
	}
	switch {
	case strings.HasPrefix(name, Forged):
		return nil, nil, &oncrpc.GSSError{Major: ForgedMajor, Minor: ForgedMinor, Reason: "the token is forged"}
	case strings.HasPrefix(name, Partial):
		return []byte("go on"), nil, nil
	}
	c.peer, c.own = keysOf(name)
	return []byte("welcome"), &oncrpc.Principal{Name: name, Expires: time.Now().Add(cmp.Or(m.Life, time.Hour)), User: m.Users[name]}, nil
}

func (c *context) mustBeOpen() {
	if c.closed.Load() {
		panic("a context is used after Close")
	}
}

func (c *context) AppendMIC(dst, message []byte) ([]byte, error) {
	c.mustBeOpen()
	return append(dst, c.own.mic(message)...), nil
}

func (c *context) VerifyMIC(message, mic []byte) error {
	if c.mustBeOpen(); !hmac.Equal(mic, c.peer.mic(message)) {
		return errChecksum
	}
	return nil
}

func (*context) Overhead() oncrpc.Overhead {
	return oncrpc.Overhead{MIC: micSize, Header: len(header), Trailer: micSize + 1}
}

func (c *context) Seal(token []byte) error {
	c.mustBeOpen()
	end := len(token) - micSize - 1
	message := token[copy(token, header):end]
	copy(token[end:], append(c.own.mic(message), '.'))
	c.own.crypt(message)
	return nil
}

func (c *context) Unseal(token []byte) ([]byte, error) {
	end := len(token) - micSize - 1
	if end < len(header) || !bytes.HasPrefix(token, []byte(header)) || token[len(token)-1] != '.' {
		return nil, errChecksum
	}
	message := token[len(header):end]
	c.peer.crypt(message)
	return message, c.VerifyMIC(message, token[end:end+micSize])
}

func (c *context) Close() {
	c.mustBeOpen()
	c.closed.Store(true)
	c.mechanism.Open.Add(-1)
}
