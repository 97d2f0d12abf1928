package gsstest

import (
	"encoding/binary"
	"errors"
	"fmt"
	"slices"

	"github.com/nfsrdma/nfsrdma/oncrpc"
	"github.com/nfsrdma/nfsrdma/xdr"
)

// A Procedure says what a call does with its context.
type Procedure uint32

// The procedures of RFC 2203, 5.
const (
	Data Procedure = iota
	Init
	Continue
	Destroy
)

// A Caller is the client's side of one context. A test may change its fields between calls.
type Caller struct {
	Name    string
	Flavor  oncrpc.Flavor
	Version uint32
	Handle  []byte
	// Sequence is that of the latest call.
	Sequence uint32

	context
}

// NewCaller returns one that has yet to be set up.
func NewCaller(name string, flavor oncrpc.Flavor) *Caller {
	c := &Caller{Name: name, Flavor: flavor, Version: 1}
	c.own, c.peer = keysOf(name)
	return c
}

func word(n uint32) []byte { return binary.BigEndian.AppendUint32(nil, n) }

// Header returns a call up to its arguments, with the next sequence number.
func (c *Caller) Header(h oncrpc.CallHeader, p Procedure) []byte {
	c.Sequence++
	cred := slices.Concat(word(c.Version), word(uint32(p)), word(c.Sequence), word(uint32(c.Flavor.Service())), xdr.AppendOpaque(nil, c.Handle))
	msg := slices.Concat(word(uint32(h.XID)), word(0), word(2), word(uint32(h.Program)), word(uint32(h.Version)), word(uint32(h.Procedure)),
		word(uint32(oncrpc.AuthGSS)), xdr.AppendOpaque(nil, cred))
	if p == Init || p == Continue {
		return append(msg, make([]byte, 2*xdr.Unit)...)
	}
	return xdr.AppendOpaque(xdr.AppendUint32(msg, oncrpc.AuthGSS), c.own.mic(msg))
}

// SetUp returns the call that sends the caller's name as its token.
func (c *Caller) SetUp(h oncrpc.CallHeader) []byte {
	p := Init
	if h.Procedure = 0; len(c.Handle) > 0 {
		p = Continue
	}
	return xdr.AppendOpaque(c.Header(h, p), c.Name)
}

// A SetUpResult is the answer to [Caller.SetUp].
type SetUpResult struct {
	Major, Minor, Window uint32
	Token                string
}

// Learn takes the reply to [Caller.SetUp].
func (c *Caller) Learn(reply []byte) (res SetUpResult, err error) {
	_, results, err := oncrpc.ParseReply(reply)
	if err != nil {
		return res, err
	}
	d := xdr.NewDecoder(results)
	c.Handle = slices.Clone(d.Opaque(len(results)))
	res = SetUpResult{d.Uint32(), d.Uint32(), d.Uint32(), string(d.Opaque(len(results)))}
	if d.Err() != nil || res.Major != 0 {
		return res, d.Err()
	}
	return res, c.checkVerifier(reply, res.Window)
}

func (c *Caller) checkVerifier(reply []byte, number uint32) error {
	d := xdr.NewDecoder(reply[3*xdr.Unit:])
	if oncrpc.Flavor(d.Uint32()) != oncrpc.AuthGSS || c.VerifyMIC(word(number), d.Opaque(len(reply))) != nil {
		return fmt.Errorf("the reply's verifier is not that of %d", number)
	}
	return nil
}

// Call returns a whole call.
func (c *Caller) Call(h oncrpc.CallHeader, args []byte) []byte {
	head := c.Header(h, Data)
	return append(head, c.Wrap(args)...)
}

// Wrap protects the arguments of the latest header.
func (c *Caller) Wrap(args []byte) []byte {
	body := append(word(c.Sequence), args...)
	switch c.Flavor {
	case oncrpc.Krb5i:
		return xdr.AppendOpaque(xdr.AppendOpaque(nil, body), c.own.mic(body))
	case oncrpc.Krb5p:
		token := slices.Concat([]byte(header), body, make([]byte, c.Overhead().Trailer))
		_ = c.Seal(token) // it never fails
		return xdr.AppendOpaque(nil, token)
	}
	return args
}

// Results checks the reply to the latest call, and returns its plain results or its refusal.
func (c *Caller) Results(reply []byte) ([]byte, error) {
	_, results, err := oncrpc.ParseReply(slices.Clone(reply))
	if _, accepted := errors.AsType[oncrpc.AcceptStat](err); err == nil || accepted {
		if wrong := c.checkVerifier(reply, c.Sequence); wrong != nil {
			return nil, wrong
		}
	}
	if err != nil || c.Flavor == oncrpc.Krb5 {
		return results, err
	}
	d := xdr.NewDecoder(results)
	body := d.Opaque(len(results))
	if c.Flavor == oncrpc.Krb5p {
		body, err = c.Unseal(body)
	} else {
		err = c.VerifyMIC(body, d.Opaque(len(results)))
	}
	if err != nil || d.Err() != nil || len(d.Rest()) > 0 || len(body) < xdr.Unit || binary.BigEndian.Uint32(body) != c.Sequence {
		return nil, errors.Join(errors.New("the results are not wrapped as they should be"), err, d.Err())
	}
	return body[xdr.Unit:], nil
}
