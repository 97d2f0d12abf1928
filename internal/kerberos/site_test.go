//go:build gssapi && cgo

package kerberos

import (
	"errors"
	"strings"
	"testing"

	"github.com/nfsrdma/nfsrdma/internal/kerberos/kerberostest"
	"github.com/nfsrdma/nfsrdma/oncrpc"
)

const server = "nfs/server.example.test"

// A site is a realm with a server and the principal alice.
type site struct {
	*kerberostest.Realm
	mechanism oncrpc.Mechanism
	alice     string // her tickets
}

func newSite(tb testing.TB) *site {
	s := &site{Realm: kerberostest.Local(tb)}
	s.mechanism = must(Open(must(s.Add(server))(tb)))(tb)
	s.alice = s.newLogin(tb, "alice")
	return s
}

func (s *site) newLogin(tb testing.TB, principal string) string {
	must(s.Add(principal))(tb)
	return must(s.Login(principal))(tb)
}

func must[T any](v T, err error) func(testing.TB) T {
	return func(tb testing.TB) T {
		tb.Helper()
		succeeds(tb, err)
		return v
	}
}

func succeeds(tb testing.TB, err error) {
	tb.Helper()
	if err != nil {
		tb.Fatal(err)
	}
}

// A pair is both sides of a context.
type pair struct {
	caller *kerberostest.Initiator
	oncrpc.SecurityContext
	who *oncrpc.Principal
}

var plain kerberostest.Options

func offering(types ...kerberostest.Enctype) kerberostest.Options {
	return kerberostest.Options{Enctypes: types}
}

func initiate(tb testing.TB, cache, target string, options kerberostest.Options) (*kerberostest.Initiator, []byte) {
	tb.Helper()
	caller, token, err := kerberostest.Initiate(cache, target, options)
	succeeds(tb, err)
	tb.Cleanup(caller.Close)
	return caller, token
}

func firstToken(tb testing.TB, cache, target string) []byte {
	tb.Helper()
	_, token := initiate(tb, cache, target, plain)
	return token
}

func establish(tb testing.TB, m oncrpc.Mechanism, cache string, options kerberostest.Options) pair {
	tb.Helper()
	caller, token := initiate(tb, cache, server, options)
	context := m.NewContext()
	tb.Cleanup(context.Close)
	reply, who, err := context.Accept(token)
	succeeds(tb, err)
	succeeds(tb, caller.Finish(reply))
	return pair{caller, context, who}
}

func accept(m oncrpc.Mechanism, token []byte) (*oncrpc.Principal, error) {
	context := m.NewContext()
	defer context.Close()
	_, who, err := context.Accept(token)
	return who, err
}

// refuses fails unless m refuses token, for a reason that has all these words.
func refuses(tb testing.TB, m oncrpc.Mechanism, token []byte, words ...string) {
	tb.Helper()
	who, err := accept(m, token)
	refusal, ok := errors.AsType[*oncrpc.GSSError](err)
	if !ok || who != nil || refusal.Major>>16 == 0 {
		tb.Fatalf("Accept: %v, %#v; want a refusal", who, err)
	}
	tb.Log(refusal.Reason)
	for _, word := range words {
		if !strings.Contains(refusal.Reason, word) {
			tb.Errorf("the reason lacks %q", word)
		}
	}
}
