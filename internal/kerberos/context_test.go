//go:build gssapi && cgo

package kerberos

import (
	"bytes"
	"crypto/rand"
	"encoding/binary"
	"fmt"
	"slices"
	"sync"
	"testing"

	"github.com/nfsrdma/nfsrdma/internal/kerberos/kerberostest"
	"github.com/nfsrdma/nfsrdma/oncrpc"
)

func random(n int) []byte {
	b := make([]byte, n)
	rand.Read(b)
	return b
}

func (p pair) sealed(tb testing.TB, message []byte) []byte {
	token := slices.Concat(make([]byte, p.Overhead().Header), message, make([]byte, p.Overhead().Trailer))
	succeeds(tb, p.Seal(token))
	return token
}

func TestTokensAgreeWithMITsInitiator(t *testing.T) {
	s := newSite(t)
	for enctype, want := range map[kerberostest.Enctype]oncrpc.Overhead{
		kerberostest.AES128SHA1: {MIC: 28, Header: 32, Trailer: 28},
		kerberostest.AES256SHA1: {MIC: 28, Header: 32, Trailer: 28},
		kerberostest.AES128SHA2: {MIC: 32, Header: 32, Trailer: 32},
		kerberostest.AES256SHA2: {MIC: 40, Header: 32, Trailer: 40},
	} {
		t.Run(fmt.Sprint("type ", enctype), func(t *testing.T) {
			p := establish(t, s.mechanism, s.alice, offering(enctype))
			if p.Overhead() != want {
				t.Fatalf("overhead %+v, want %+v", p.Overhead(), want)
			}
			for _, size := range []int{0, 1, 15, 16, 17, 4096, 1<<20 + 132} {
				message := random(size)
				succeeds(t, p.VerifyMIC(message, must(p.caller.MIC(message))(t)))
				mic, kept := bytes.CutPrefix(must(p.AppendMIC([]byte("kept"), message))(t), []byte("kept"))
				succeeds(t, p.caller.VerifyMIC(message, mic))

				token := must(p.caller.Wrap(message, true))(t)
				received := must(p.Unseal(token))(t)
				sent := must(p.caller.Unseal(p.sealed(t, message)))(t)
				if !kept || !bytes.Equal(received, message) || !bytes.Equal(sent, message) {
					t.Errorf("%d bytes arrive changed", size)
				}
				if size > 0 && &received[0] != &token[want.Header] {
					t.Errorf("%d bytes were not decrypted in place", size)
				}
			}
		})
	}
}

func TestServerPrefersTheLongestChecksum(t *testing.T) {
	s := newSite(t)
	// A caller lists its types only as far as that of the session key.
	succeeds(t, s.Admin("setstr", server, "session_enctypes", "aes128-sha1"))
	p := establish(t, s.mechanism, s.alice,
		offering(kerberostest.AES256SHA1, kerberostest.AES128SHA2, kerberostest.AES256SHA2, kerberostest.AES128SHA1))
	if got := p.Overhead().MIC; got != 40 {
		t.Errorf("a checksum has %d bytes", got)
	}

	// The host's policy comes first.
	_, token := initiate(t, s.alice, server, offering(kerberostest.AES256SHA2, kerberostest.AES128SHA1))
	s.Configure(t, "permitted_enctypes = aes256-sha2", "")
	refuses(t, s.mechanism, token, "encryption type")
	s.Configure(t, "permitted_enctypes = camellia", "")
	refuses(t, s.mechanism, token, "permitted_enctypes")
}

func TestOnlyTheCallersOwnTokensPass(t *testing.T) {
	s := newSite(t)
	p, other := establish(t, s.mechanism, s.alice, plain), establish(t, s.mechanism, s.alice, plain)
	message := random(100)
	mic, token := must(p.caller.MIC(message))(t), must(p.caller.Wrap(message, true))(t)

	damaged := func(good []byte) (all [][]byte) {
		for i := range good {
			changed := slices.Clone(good)
			changed[i] ^= 0x07
			all = append(all, changed, slices.Clone(good[:i]))
		}
		return append(all, append(slices.Clone(good), 0))
	}
	for _, bad := range damaged(message) {
		if p.VerifyMIC(bad, mic) == nil {
			t.Errorf("the message %x passes", bad)
		}
	}
	for _, bad := range append(damaged(mic), must(other.caller.MIC(message))(t), must(p.AppendMIC(nil, message))(t)) {
		if p.VerifyMIC(message, bad) == nil {
			t.Errorf("the checksum %x passes", bad)
		}
	}
	signed := must(p.caller.Wrap(message, false))(t)
	for _, bad := range append(damaged(token), signed, must(other.caller.Wrap(message, true))(t), p.sealed(t, message)) {
		if _, err := p.Unseal(slices.Clone(bad)); err == nil {
			t.Errorf("the token %x passes", bad)
		}
	}
	succeeds(t, p.VerifyMIC(message, mic))
	must(p.Unseal(token))(t)
}

func TestRotationAndOrderDoNotMatter(t *testing.T) {
	s := newSite(t)
	p := establish(t, s.mechanism, s.alice, kerberostest.Options{Ordered: true})
	message := random(100)
	must(p.caller.MIC(message))(t) // leaves a gap
	mic, token := must(p.caller.MIC(message))(t), must(p.caller.Wrap(message, true))(t)
	body := token[clearBytes:]
	for _, count := range []int{0, 1, 28, len(body) - 1, len(body), len(body) + 5, 0xffff} {
		cut := len(body) - count%len(body)
		rotated := slices.Concat(token[:clearBytes], body[cut:], body[:cut])
		binary.BigEndian.PutUint16(rotated[offsetRRC:], uint16(count))
		if got, err := p.Unseal(rotated); err != nil || !bytes.Equal(got, message) {
			t.Errorf("rotated by %d: %x, %v", count, got, err)
		}
		succeeds(t, p.VerifyMIC(message, mic))
	}
}

func TestOneContextServesManyGoroutines(t *testing.T) {
	s := newSite(t)
	p := establish(t, s.mechanism, s.alice, plain)
	var group sync.WaitGroup
	for i := range 16 {
		message := random([]int{100, longMessage}[i%2])
		token := must(p.caller.Wrap(message, true))(t)
		group.Go(func() {
			for range 100 {
				if got, err := p.Unseal(slices.Clone(token)); err != nil || !bytes.Equal(got, message) {
					t.Errorf("Unseal of %d bytes: %v", len(message), err)
				}
			}
		})
	}
	group.Wait()
}

func TestHeaderDoesNotWaitForBulkData(t *testing.T) {
	s := newSite(t)
	p := establish(t, s.mechanism, s.alice, plain)
	copies := p.SecurityContext.(*securityContext).copies
	for range cap(copies.long) {
		defer copies.put(must(copies.get(1<<20))(t), 1<<20)
	}
	header := random(80)
	succeeds(t, p.VerifyMIC(header, must(p.caller.MIC(header))(t)))
}

func TestTokensAllocateNothing(t *testing.T) {
	s := newSite(t)
	p := establish(t, s.mechanism, s.alice, plain)
	message := random(100)
	mic, token := must(p.caller.MIC(message))(t), must(p.caller.Wrap(message, true))(t)
	scratch := make([]byte, len(token))
	allocations := testing.AllocsPerRun(100, func() {
		succeeds(t, p.VerifyMIC(message, mic))
		_, err := p.AppendMIC(scratch[:0], message)
		succeeds(t, err)
		copy(scratch, token)
		_, err = p.Unseal(scratch)
		succeeds(t, err)
		succeeds(t, p.Seal(scratch))
	})
	if allocations != 0 {
		t.Errorf("%v allocations", allocations)
	}
}

func BenchmarkTokens(b *testing.B) {
	s := newSite(b)
	for _, enctype := range []kerberostest.Enctype{kerberostest.AES256SHA1, kerberostest.AES128SHA2, kerberostest.AES256SHA2} {
		p := establish(b, s.mechanism, s.alice, offering(enctype))
		for _, size := range []int{128, 1 << 20} {
			message, mic := random(size), make([]byte, 0, p.Overhead().MIC)
			for name, run := range map[string]func() error{
				"mic":  func() error { _, err := p.AppendMIC(mic, message); return err },
				"seal": func() error { return p.Seal(message) },
			} {
				b.Run(fmt.Sprint(enctype, "/", name, "/", size), func(b *testing.B) {
					b.SetBytes(int64(size))
					for b.Loop() {
						succeeds(b, run())
					}
				})
			}
		}
	}
}

// The server keeps short messages in the structs of its calls.
func TestTokensMayLieBesidePointers(t *testing.T) {
	s := newSite(t)
	call := &struct {
		next   *int
		inline [2048]byte
	}{next: new(int)}
	inline := func(b []byte) []byte { return append(call.inline[:0], b...) }
	must(accept(s.mechanism, inline(firstToken(t, s.alice, server))))(t)

	p := establish(t, s.mechanism, s.alice, plain)
	message := inline(random(100))
	succeeds(t, p.VerifyMIC(message, must(p.caller.MIC(message))(t)))
	must(p.AppendMIC(message, message))(t)
	must(p.Unseal(inline(must(p.caller.Wrap(message, true))(t))))(t)
	succeeds(t, p.Seal(call.inline[:200]))
}
