package oncrpc

import (
	"bytes"
	"errors"
	"slices"
	"testing"

	"pgregory.net/rapid"

	"github.com/nfsrdma/nfsrdma/internal/testing/seeded"
	"github.com/nfsrdma/nfsrdma/xdr"
)

// sysCall is a GETATTR with AUTH_SYS, from RFC 5531, section 9 and appendix A.
const sysCall = `11223344 00000000 00000002 000186a3 00000003 00000001
	00000001 00000024 0000002a 00000005 6e6f6465 31000000 000003e8 00000064 00000002 00000004 0000001b
	00000000 00000000`

func sameHeader(a, b *CallHeader) bool {
	x, y := &a.Cred, &b.Cred
	return a.XID == b.XID && a.Program == b.Program && a.Version == b.Version && a.Procedure == b.Procedure &&
		x.Flavor == y.Flavor && x.Stamp == y.Stamp && x.UID == y.UID && x.GID == y.GID &&
		bytes.Equal(x.Machine, y.Machine) && slices.Equal(x.Groups, y.Groups)
}

func TestCallHeaderBytes(t *testing.T) {
	want := CallHeader{XID: 0x11223344, Program: 100003, Version: 3, Procedure: 1, Cred: Credential{
		Flavor: AuthSys, Stamp: 42, Machine: []byte("node1"), UID: 1000, GID: 100, Groups: []GID{4, 27},
	}}
	msg := fromHex(t, sysCall)
	if got := want.Append(nil); !bytes.Equal(got, msg) {
		t.Errorf("Append gave %x", got)
	}
	var got CallHeader
	if args, err := got.Parse(append(msg, "args"...)); err != nil || string(args) != "args" || !sameHeader(&got, &want) {
		t.Errorf("Parse gave %+v, %q, %v", got, args, err)
	}
	for n := range msg {
		if _, err := got.Parse(msg[:n]); err == nil || errors.Is(err, ErrMalformed) != (n < 12) {
			t.Errorf("the first %d bytes gave %v", n, err)
		}
	}
}

func TestAuthNoneInheritsNothing(t *testing.T) {
	var h CallHeader
	for _, msg := range [][]byte{fromHex(t, sysCall), words(1, 0, 2, 7, 8, 9, 0, 4, 0xdead, 0, 0)} {
		if _, err := h.Parse(msg); err != nil {
			t.Fatal(err)
		}
	}
	if !sameHeader(&h, &CallHeader{XID: 1, Program: 7, Version: 8, Procedure: 9}) {
		t.Errorf("%+v", h)
	}
}

func TestCallHeaderRoundTrip(t *testing.T) {
	seeded.Check(t, func(t *rapid.T) {
		word := func() uint32 { return rapid.Uint32().Draw(t, "word") }
		h := CallHeader{XID(word()), ProgramNumber(word()), Version(word()), ProcedureNumber(word()), Credential{
			AuthSys, word(), make([]byte, rapid.IntRange(0, 300).Draw(t, "name")), UID(word()), GID(word()), nil, nil,
		}}
		for range rapid.IntRange(0, 20).Draw(t, "groups") {
			h.Cred.Groups = append(h.Cred.Groups, GID(word()))
		}
		var got CallHeader
		args, err := got.Parse(h.Append(nil))
		h.Cred.Machine, h.Cred.Groups = h.Cred.Machine[:min(len(h.Cred.Machine), 255)], h.Cred.Groups[:min(len(h.Cred.Groups), 16)]
		if err != nil || len(args) != 0 || !sameHeader(&got, &h) {
			t.Fatalf("got %+v, %x, %v", got, args, err)
		}
	})
}

type refusal struct {
	name        string
	call, reply []byte
	err         error
}

// refusals lists calls to the service that do not run. Bytes added to them change nothing.
func refusals() []refusal {
	program, version := uint32(testProgram), uint32(testVersion)
	withCred := func(flavor uint32, body []byte) []byte {
		return append(xdr.AppendOpaque(words(1, 0, 2, program, version, 0, flavor), body), words(0, 0)...)
	}
	badCred, badVerf := words(1, 1, 1, 1, 1), words(1, 1, 1, 1, 3)
	return []refusal{
		{"RPC version 3", words(1, 0, 3), words(1, 1, 1, 0, 2, 2), ErrRPCVersion},
		{"LOCALIO probe", words(1, 0, 2, 400122, 1, 0, 0, 0, 0, 0), words(1, 1, 0, 0, 0, 1), ProgUnavail},
		{"version 4", words(1, 0, 2, program, 4, 0, 0, 0, 0, 0), words(1, 1, 0, 0, 0, 2, 3, 3), MismatchError{3, 3}},
		{"procedure without a handler", callOf(1, procMissing, nil), words(1, 1, 0, 0, 0, 3), ProcUnavail},
		{"procedure past the end", callOf(1, 0xffffffff, nil), words(1, 1, 0, 0, 0, 3), ProcUnavail},
		{"bulk length past the end", callOf(1, procWrite, words(0xffffffff)), words(1, 1, 0, 0, 0, 4), GarbageArgs},
		{"RPCSEC_GSS", withCred(6, nil), badCred, AuthBadCred},
		{"credential of 401 bytes", withCred(0, make([]byte, 401)), badCred, AuthBadCred},
		{"empty AUTH_SYS", withCred(1, nil), badCred, AuthBadCred},
		{"17 groups", withCred(1, append(words(0, 0, 0, 0, 17), make([]byte, 68)...)), badCred, AuthBadCred},
		{"groups past the credential", withCred(1, words(0, 0, 0, 0, 2, 5)), badCred, AuthBadCred},
		{"name of 256 bytes", withCred(1, slices.Concat(words(0), filled(256, 'a'), words(0, 0, 0))), badCred, AuthBadCred},
		{"AUTH_SYS verifier", words(1, 0, 2, program, version, 0, 0, 0, 1, 0), badVerf, AuthBadVerf},
		{"verifier of 401 bytes", append(words(1, 0, 2, program, version, 0, 0, 0, 0), filled(401, 0)...), badVerf, AuthBadVerf},
	}
}

func TestParseReply(t *testing.T) {
	for _, c := range refusals() {
		if xid, _, err := ParseReply(c.reply); xid != 1 || !errors.Is(err, c.err) {
			t.Errorf("%s: XID %d, %v", c.name, xid, err)
		}
		for n := range c.reply {
			if _, _, err := ParseReply(c.reply[:n]); !errors.Is(err, ErrMalformed) {
				t.Errorf("%s: the first %d bytes gave %v", c.name, n, err)
			}
		}
	}
	if xid, results, err := ParseReply(words(5, 1, 0, 2, 3, 0xaabbcc00, 0, 77)); xid != 5 || !bytes.Equal(results, words(77)) || err != nil {
		t.Errorf("a reply with a verifier gave %d, %x, %v", xid, results, err)
	}
	for _, msg := range [][]byte{callOf(1, 0, nil), words(1, 1, 2, 0, 0, 0), words(1, 1, 1, 2, 0, 0)} {
		if _, _, err := ParseReply(msg); !errors.Is(err, ErrMalformed) {
			t.Errorf("%x gave %v", msg, err)
		}
	}
}

func FuzzCallHeader(f *testing.F) {
	f.Add(fromHex(f, sysCall))
	for _, c := range refusals() {
		f.Add(c.call)
	}
	f.Fuzz(func(t *testing.T, msg []byte) {
		var h, again CallHeader
		args, err := h.Parse(msg)
		if err != nil {
			return
		}
		if !bytes.HasSuffix(msg, args) || xdr.Pad(len(msg)-len(args)) != 0 {
			t.Fatalf("arguments %x", args)
		}
		if rest, err := again.Parse(h.Append(nil)); err != nil || len(rest) != 0 || !sameHeader(&h, &again) {
			t.Fatalf("%+v became %+v, %v", h, again, err)
		}
	})
}

func FuzzAuthSys(f *testing.F) {
	f.Add(fromHex(f, sysCall)[32:68])
	f.Add(words(0, 0, 0, 0, 0xffffffff))
	f.Fuzz(func(t *testing.T, body []byte) {
		var h, again CallHeader
		if h.Cred.accept(&proof{credential: opaqueAuth{AuthSys, body}}) != nil {
			return
		}
		encoded := h.Cred.append(nil)[8:]
		if len(h.Cred.Groups) > MaxGroups || len(h.Cred.Machine) > maxMachineName || len(encoded) > len(body) ||
			again.Cred.accept(&proof{credential: opaqueAuth{AuthSys, encoded}}) != nil || !sameHeader(&h, &again) {
			t.Fatalf("%+v became %+v", h.Cred, again.Cred)
		}
	})
}

func FuzzReply(f *testing.F) {
	f.Add(replyOf(1, words(2)))
	for _, c := range refusals() {
		f.Add(c.reply)
	}
	f.Fuzz(func(t *testing.T, msg []byte) {
		xid, results, outcome := ParseReply(msg)
		if outcome != nil && (results != nil || outcome.Error() == "") {
			t.Fatalf("results %x with %q", results, outcome)
		}
		if errors.Is(outcome, ErrMalformed) {
			return
		}
		gotXID, got, err := ParseReply(append(appendReplyHeader(nil, xid, opaqueAuth{}, outcome), results...))
		if gotXID != xid || !bytes.Equal(got, results) || !errors.Is(err, outcome) {
			t.Fatalf("%d, %x, %v became %d, %x, %v", xid, results, outcome, gotXID, got, err)
		}
	})
}
