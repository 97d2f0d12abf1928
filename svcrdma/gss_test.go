package svcrdma_test

import (
	"bytes"
	"errors"
	"math"
	"slices"
	"testing"

	"github.com/nfsrdma/nfsrdma/internal/testing/gsstest"
	"github.com/nfsrdma/nfsrdma/internal/testing/wait"
	"github.com/nfsrdma/nfsrdma/oncrpc"
	"github.com/nfsrdma/nfsrdma/xdr"
)

// This file tries RPCSEC_GSS over soft and over TCP, with the program of contract_test.go.

var kerberosFlavors = []oncrpc.Flavor{oncrpc.Krb5, oncrpc.Krb5i, oncrpc.Krb5p}

func headerOf(xid oncrpc.XID, proc oncrpc.ProcedureNumber) oncrpc.CallHeader {
	return oncrpc.CallHeader{XID: xid, Program: testProgram, Version: 1, Procedure: proc}
}

func setUp(t *testing.T, w wire, name string, flavor oncrpc.Flavor) *gsstest.Caller {
	t.Helper()
	caller := gsstest.NewCaller(name, flavor)
	if res, err := caller.Learn(w.swap(caller.SetUp(headerOf(1, procNull)))); err != nil || res.Major != 0 || res.Token != "welcome" {
		t.Fatalf("setting up a context: %+v, %v", res, err)
	}
	return caller
}

func wantResults(t *testing.T, caller *gsstest.Caller, reply, want []byte) {
	t.Helper()
	got, err := caller.Results(reply)
	if err != nil {
		t.Fatalf("%v: %v", caller.Flavor, err)
	}
	wantMessage(t, got, want)
}

func TestHandlerLearnsWhoCalls(t *testing.T) {
	overBothTransports(t, func(t *testing.T, _ *contract, w wire, _ func()) {
		long := string(bytes.Repeat([]byte("x"), 12_000)) // as large as a token of Active Directory
		for name, uid := range map[string]uint32{"ada@LAB": 1000, "ada@ELSEWHERE": math.MaxUint32} {
			caller := setUp(t, w, name, oncrpc.Krb5)
			for _, caller.Flavor = range kerberosFlavors {
				wantResults(t, caller, w.swap(caller.Call(headerOf(2, procWho), nil)), xdr.AppendOpaque(words(uint32(caller.Flavor), uid), name))
			}
		}
		caller := setUp(t, w, long, oncrpc.Krb5p)
		wantResults(t, caller, w.swap(caller.Call(headerOf(3, procNull), nil)), []byte{})
	})
}

func TestKerberosAloneMovesBulkItemsInChunks(t *testing.T) {
	overBothTransports(t, func(t *testing.T, _ *contract, w wire, _ func()) {
		caller := setUp(t, w, "ada@LAB", oncrpc.Krb5)
		for i, size := range []int{0, 5, 1025, 100_002, mebibyte} {
			data := pattern(make([]byte, size), uint32(i))
			w.send(caller.Call(headerOf(oncrpc.XID(i), procSwap), words(uint32(size))), data, words(41))
			replyHead := oncrpc.ReplyHeaderSize + xdr.Roundup(caller.Overhead().MIC) + xdr.Unit
			wantResults(t, caller, w.receive(replyHead), append(xdr.AppendOpaque(nil, data), words(42)...))
		}
	})
}

func TestCallIsAuthenticatedBeforeItIsSized(t *testing.T) {
	for _, flavor := range kerberosFlavors[1:] {
		t.Run(flavor.String(), func(t *testing.T) {
			overBothTransports(t, func(t *testing.T, _ *contract, w wire, _ func()) {
				caller := setUp(t, w, "ada@LAB", flavor)
				for i, size := range []int{0, 1, 5, 800, 3901, 4097, 100_002, mebibyte} {
					data := pattern(make([]byte, size), uint32(i))
					reply := w.swap(caller.Call(headerOf(oncrpc.XID(i), procSwap), append(xdr.AppendOpaque(nil, data), words(41)...)))
					wantResults(t, caller, reply, append(xdr.AppendOpaque(nil, data), words(42)...))
					if size > 16 && bytes.Contains(reply, data[:16]) != (flavor == oncrpc.Krb5i) {
						t.Errorf("a reply of %d bytes shows its data: %v", size, flavor != oncrpc.Krb5i)
					}
				}
			})
		})
	}
}

func TestNoChangedByteOfAProtectedCallRuns(t *testing.T) {
	for _, flavor := range kerberosFlavors[1:] {
		t.Run(flavor.String(), func(t *testing.T) {
			overBothTransports(t, func(t *testing.T, c *contract, w wire, _ func()) {
				caller, args := setUp(t, w, "ada@LAB", flavor), append(xdr.AppendOpaque(nil, "data"), words(41)...)
				size := len(caller.Call(headerOf(2, procSwap), args))
				headSize := len(caller.Header(headerOf(2, procSwap), gsstest.Data))
				padding := map[int]bool{headSize - 3: true, headSize - 2: true, headSize - 1: true, size - 3: true, size - 2: true, size - 1: true}
				for at := range size {
					if at/xdr.Unit == 1 || padding[at] { // that would make it no call at all, or nothing
						continue
					}
					msg := caller.Call(headerOf(2, procSwap), args)
					msg[at] ^= 0x10
					_, _, err := oncrpc.ParseReply(w.swap(msg))
					if err == nil || c.plans.Load() > 0 || at >= headSize && !errors.Is(err, oncrpc.GarbageArgs) {
						t.Fatalf("with byte %d of %d changed: %v, and %d plans", at, size, err, c.plans.Load())
					}
				}
				wantResults(t, caller, w.swap(caller.Call(headerOf(2, procSwap), args)), append(xdr.AppendOpaque(nil, "data"), words(42)...))
			})
		})
	}
}

func TestBadKerberosCallsGetTheAnswerOfTheRFC(t *testing.T) {
	once := headerOf(2, procOnce)
	for name, test := range map[string]struct {
		call func(*gsstest.Caller) []byte
		want error
	}{
		"an unknown context": {func(c *gsstest.Caller) []byte { c.Handle[0]++; return c.Call(once, nil) }, oncrpc.AuthGSSCredProblem},
		"no context":         {func(c *gsstest.Caller) []byte { c.Handle = nil; return c.Call(once, nil) }, oncrpc.AuthGSSCredProblem},
		"another's context": {func(c *gsstest.Caller) []byte {
			other := gsstest.NewCaller("eve@LAB", c.Flavor)
			other.Handle = c.Handle
			return other.Call(once, nil)
		}, oncrpc.AuthGSSCredProblem},
		"too high a number": {func(c *gsstest.Caller) []byte { c.Sequence = 1<<31 - 1; return c.Call(once, nil) }, oncrpc.AuthGSSCtxProblem},
		"another call's arguments": {func(c *gsstest.Caller) []byte {
			earlier := c.Wrap(nil)
			return append(c.Header(once, gsstest.Data), earlier...)
		}, oncrpc.GarbageArgs},
		"plain arguments":          {func(c *gsstest.Caller) []byte { return c.Header(once, gsstest.Data) }, oncrpc.GarbageArgs},
		"another version":          {func(c *gsstest.Caller) []byte { c.Version = 3; return c.Call(once, nil) }, oncrpc.AuthBadCred},
		"an unknown service":       {func(c *gsstest.Caller) []byte { c.Flavor = oncrpc.AuthGSS; return c.Call(once, nil) }, oncrpc.AuthBadCred},
		"an unknown control":       {func(c *gsstest.Caller) []byte { return c.Header(headerOf(2, procNull), 4) }, oncrpc.AuthBadCred},
		"a control to a procedure": {func(c *gsstest.Caller) []byte { return c.Header(once, gsstest.Destroy) }, oncrpc.AuthBadCred},
		"an unknown procedure":     {func(c *gsstest.Caller) []byte { return c.Call(headerOf(2, 99), nil) }, oncrpc.ProcUnavail},
	} {
		t.Run(name, func(t *testing.T) {
			overBothTransports(t, func(t *testing.T, c *contract, w wire, _ func()) {
				caller := setUp(t, w, "ada@LAB", oncrpc.Krb5i)
				if _, err := caller.Results(w.swap(test.call(caller))); !errors.Is(err, test.want) || c.runs.Load() > 0 {
					t.Errorf("got %v and %d runs, want %v", err, c.runs.Load(), test.want)
				}
			})
		})
	}
}

func TestDataOutsideTheProtectedArgumentsIsRefused(t *testing.T) {
	overBothTransports(t, func(t *testing.T, c *contract, w wire, _ func()) {
		caller, data := setUp(t, w, "ada@LAB", oncrpc.Krb5i), make([]byte, 2000)
		w.send(caller.Call(headerOf(2, procSwap), words(uint32(len(data)), 41)), data, nil)
		if _, err := caller.Results(w.receive(0)); !errors.Is(err, oncrpc.GarbageArgs) || c.runs.Load() > 0 {
			t.Errorf("got %v and %d runs", err, c.runs.Load())
		}
	})
}

func TestReplayRunsNothingAndEndsTheConnection(t *testing.T) {
	for name, lead := range map[string]uint32{"seen before": 0, "below the window": 10_000} {
		t.Run(name, func(t *testing.T) {
			overBothTransports(t, func(t *testing.T, c *contract, w wire, _ func()) {
				caller := setUp(t, w, "ada@LAB", oncrpc.Krb5)
				old := caller.Call(headerOf(2, procOnce), nil)
				caller.Sequence = caller.Sequence + lead - 1
				wantResults(t, caller, w.swap(caller.Call(headerOf(3, procNull), nil)), []byte{})
				w.send(old, nil, nil)
				if w.wantClosed(); c.runs.Load() > 0 {
					t.Error("it ran")
				}
			})
		})
	}
}

func TestReplyCacheGoesByPrincipalAndPlainCall(t *testing.T) {
	for _, flavor := range kerberosFlavors {
		t.Run(flavor.String(), func(t *testing.T) {
			overBothTransports(t, func(t *testing.T, _ *contract, w wire, _ func()) {
				first, renewed, other := setUp(t, w, "ada@LAB", flavor), setUp(t, w, "ada@LAB", flavor), setUp(t, w, "eve@LAB", flavor)
				for _, caller := range []*gsstest.Caller{first, first, renewed, other, other} {
					runs := uint32(1 + slices.Index([]string{"ada@LAB", "eve@LAB"}, caller.Name))
					wantResults(t, caller, w.swap(caller.Call(headerOf(7, procOnce), words(5))), words(runs))
				}
			})
		})
	}
}

func TestDestroyedContextIsFreed(t *testing.T) {
	overBothTransports(t, func(t *testing.T, c *contract, w wire, _ func()) {
		caller := setUp(t, w, "ada@LAB", oncrpc.Krb5p)
		wantResults(t, caller, w.swap(caller.Header(headerOf(2, procNull), gsstest.Destroy)), []byte{})
		if _, err := caller.Results(w.swap(caller.Call(headerOf(3, procNull), nil))); !errors.Is(err, oncrpc.AuthGSSCredProblem) {
			t.Errorf("a later call got %v", err)
		}
		wait.Eventually(t, "the context is closed", func() bool { return c.kerberos.Open.Load() == 0 })
	})
}
