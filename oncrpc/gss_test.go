package oncrpc_test

import (
	"bytes"
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"log/slog"
	"net"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/nfsrdma/nfsrdma/internal/testing/gsstest"
	"github.com/nfsrdma/nfsrdma/oncrpc"
	"github.com/nfsrdma/nfsrdma/xdr"
)

// These tests are of the contexts' lives and limits, on a fake clock. Those of
// calls and replies are in package svcrdma, which tries both transports.

var (
	null = oncrpc.CallHeader{XID: 1, Program: 0x20000002, Version: 1}
	// held is cached, and returns its arguments once the realm lets it.
	held = oncrpc.CallHeader{XID: 2, Program: null.Program, Version: 1, Procedure: 1}
)

type realm struct {
	*testing.T
	gsstest.Mechanism
	mux     *oncrpc.Mux
	log     bytes.Buffer
	conns   chan net.Conn
	release chan struct{}
	runs    atomic.Int32
}

func (r *realm) Addr() net.Addr { return &net.TCPAddr{} }
func (r *realm) Close() error   { return nil }

func (r *realm) Accept() (net.Conn, error) {
	if c, ok := <-r.conns; ok {
		return c, nil
	}
	return nil, net.ErrClosed
}

// inRealm also checks that every context is closed in the end.
func inRealm(t *testing.T, maxContexts int, test func(*realm)) {
	synctest.Test(t, func(t *testing.T) {
		r := &realm{T: t, conns: make(chan net.Conn), release: make(chan struct{})}
		cfg := oncrpc.MuxConfig{Kerberos: &r.Mechanism, MaxContexts: maxContexts, Logger: slog.New(slog.NewTextHandler(&r.log, nil))}
		r.mux = cfg.NewMux(oncrpc.Program{Number: null.Program, Version: 1, Procedures: []oncrpc.Procedure{
			oncrpc.Null(),
			{Cached: true, MaxResults: 16, Handler: oncrpc.HandlerFunc(func(call *oncrpc.Call, reply *oncrpc.Reply) error {
				r.runs.Add(1)
				if <-r.release; string(call.Args) == "away" {
					call.TurnedAway = io.ErrNoProgress
				}
				reply.Results = append(reply.Results, call.Args...)
				return nil
			})},
		}})
		server := oncrpc.NewServer(r.mux, oncrpc.ServerConfig{IdleTimeout: 24 * time.Hour})
		go func() { _ = server.Serve(r) }()
		test(r)
		time.Sleep(2 * time.Hour)
		close(r.conns)
		if err := server.Shutdown(t.Context()); err != nil || r.Open.Load() != 0 || r.mux.Stats().Contexts != 0 || r.mux.Stats().Panics != 0 {
			t.Errorf("%v; %d contexts stay open; %+v", err, r.Open.Load(), r.mux.Stats())
		}
	})
}

type line struct {
	net.Conn
	host byte
}

func (l line) RemoteAddr() net.Addr { return &net.TCPAddr{IP: net.IPv4(192, 0, 2, l.host)} }

func (r *realm) dial(host byte) line {
	near, far := net.Pipe()
	r.conns <- line{far, host}
	return line{Conn: near}
}

func (l line) send(msg []byte) {
	_, _ = l.Write(append(xdr.AppendUint32(nil, 1<<31|uint32(len(msg))), msg...)) // receive tells of a failure
}

// receive returns nil if the connection ends.
func (l line) receive() []byte {
	var mark uint32
	if binary.Read(l, binary.BigEndian, &mark) != nil {
		return nil
	}
	msg, _ := io.ReadAll(io.LimitReader(l, int64(mark&^(1<<31))))
	return msg
}

func (l line) setUp(c *gsstest.Caller) (gsstest.SetUpResult, error) {
	l.send(c.SetUp(null))
	return c.Learn(l.receive())
}

func (l line) ping(c *gsstest.Caller) error {
	l.send(c.Call(null, nil))
	_, err := c.Results(l.receive())
	return err
}

// login sets a context up on a connection that then ends, as rpc.gssd does.
func (r *realm) login(host byte, name string) *gsstest.Caller {
	r.Helper()
	c, l := gsstest.NewCaller(name, oncrpc.Krb5p), r.dial(host)
	defer l.Close()
	if res, err := l.setUp(c); err != nil || res.Major != 0 {
		r.Fatalf("%s: %+v, %v", name, res, err)
	}
	time.Sleep(time.Second)
	return c
}

func TestContextLastsAsLongAsItsTicket(t *testing.T) {
	inRealm(t, 0, func(r *realm) {
		c, l := r.login(1, "ada@LAB"), r.dial(2)
		for _, step := range []struct {
			after  time.Duration
			want   error
			listed int
		}{{59 * time.Minute, nil, 1}, {time.Minute, oncrpc.AuthGSSCtxProblem, 0}, {time.Minute, oncrpc.AuthGSSCredProblem, 0}} {
			time.Sleep(step.after)
			if err := l.ping(c); !errors.Is(err, step.want) || len(r.mux.Contexts()) != step.listed {
				r.Errorf("got %v and %v, want %+v", err, r.mux.Contexts(), step)
			}
		}
	})
}

func TestRefusedTokenIsLoggedWithItsCause(t *testing.T) {
	inRealm(t, 0, func(r *realm) {
		c := gsstest.NewCaller(gsstest.Forged, oncrpc.Krb5)
		res, err := r.dial(1).setUp(c)
		if err != nil || res.Major != gsstest.ForgedMajor || res.Minor != gsstest.ForgedMinor || len(c.Handle) > 0 || res.Token != "" {
			r.Errorf("got %+v, handle %x, %v", res, c.Handle, err)
		}
		synctest.Wait()
		if !strings.Contains(r.log.String(), "the token is forged") || r.mux.Stats().RefusedContexts != 1 || r.Open.Load() != 0 {
			r.Errorf("%+v, %d open, and the log:\n%s", r.mux.Stats(), r.Open.Load(), &r.log)
		}
		c.Version = 2
		if _, err := r.dial(1).setUp(c); !errors.Is(err, oncrpc.AuthRejectedCred) {
			r.Errorf("version 2 got %v", err)
		}
	})
}

func TestContextOfSeveralTokens(t *testing.T) {
	inRealm(t, 0, func(r *realm) {
		first, l := gsstest.NewCaller(gsstest.Partial, oncrpc.Krb5i), r.dial(1)
		if res, err := l.setUp(first); err != nil || res.Major != 1 || res.Token != "go on" {
			r.Fatalf("got %+v, %v", res, err)
		}
		if err := l.ping(first); !errors.Is(err, oncrpc.AuthGSSCredProblem) {
			r.Errorf("an incomplete context got %v", err)
		}
		continuing := func(name string) *gsstest.Caller {
			c := gsstest.NewCaller(name, oncrpc.Krb5i)
			c.Handle = first.Handle
			return c
		}
		if res, _ := r.dial(2).setUp(continuing("eve@LAB")); res.Major == 0 {
			r.Error("another address has completed it")
		}
		ada := continuing("ada@LAB")
		if res, err := l.setUp(ada); err != nil || res.Major != 0 || !bytes.Equal(ada.Handle, first.Handle) {
			r.Fatalf("got %+v, %v", res, err)
		}
		if res, _ := l.setUp(continuing("eve@LAB")); res.Major == 0 || l.ping(ada) != nil {
			r.Error("a complete context has taken another token")
		}
	})
}

func TestContextsAreBounded(t *testing.T) {
	inRealm(t, 32, func(r *realm) {
		l, quiet, busy := r.dial(99), r.login(1, "quiet@LAB"), r.login(2, "busy@LAB")
		for i := range 20 {
			if r.login(2, fmt.Sprint(i)); l.ping(busy) != nil {
				r.Fatal("a context that is in use has made way")
			}
		}
		if n := r.mux.Stats().Contexts; n != 1+32/8 {
			r.Errorf("two addresses have %d contexts", n)
		}
		for i := range 40 {
			r.login(byte(3+i/4), fmt.Sprint(i))
		}
		if n := r.mux.Stats().Contexts; n != 32 || r.Open.Load() != 32 || l.ping(quiet) != nil {
			r.Errorf("%d contexts, %d open; that of the address with the fewest gets %v", n, r.Open.Load(), l.ping(quiet))
		}
	})
}

func TestSettingUpIsLimitedByAddress(t *testing.T) {
	inRealm(t, 0, func(r *realm) {
		var tokens atomic.Int32
		var flood sync.WaitGroup
		r.OnAccept = func() { tokens.Add(1) }
		for range 100 {
			flood.Go(func() {
				if res, err := r.dial(1).setUp(gsstest.NewCaller(gsstest.Forged, oncrpc.Krb5)); err != nil || res.Major != gsstest.ForgedMajor {
					r.Errorf("got %+v, %v", res, err)
				}
			})
		}
		synctest.Wait()
		began := time.Now()
		if _, err := r.dial(2).setUp(gsstest.NewCaller("ada@LAB", oncrpc.Krb5)); err != nil || tokens.Load() != 4+1 || time.Since(began) > 0 {
			r.Errorf("another address got %v after %v and %d tokens", err, time.Since(began), tokens.Load())
		}
		flood.Wait()
	})
}

func TestRunningCallAnswersItsLatestCopy(t *testing.T) {
	answersLatestCopy(t, "args")
	answersLatestCopy(t, "away") // which is not cached
}

func answersLatestCopy(t *testing.T, args string) {
	inRealm(t, 0, func(r *realm) {
		first, renewed, l := r.login(1, "ada@LAB"), r.login(1, "ada@LAB"), r.dial(1)
		renewed.Sequence = 100
		for _, c := range []*gsstest.Caller{first, first, renewed} {
			l.send(c.Call(held, []byte(args)))
			synctest.Wait()
		}
		l.send(renewed.Header(null, gsstest.Destroy)) // the call still has its context
		l.receive()
		renewed.Sequence--
		close(r.release)
		if results, err := renewed.Results(l.receive()); err != nil || string(results) != args || r.runs.Load() != 1 {
			r.Errorf("got %q, %v, from %d runs", results, err, r.runs.Load())
		}
		if err := l.ping(first); err != nil {
			r.Errorf("the next reply: %v", err)
		}
	})
}

// FuzzGSSFraming sends a header that is signed as it should be, with any body, and any bytes
// in place of a credential. Each gets an answer, and nothing runs that was not wrapped.
func FuzzGSSFraming(f *testing.F) {
	seed := gsstest.NewCaller("ada@LAB", oncrpc.Krb5p)
	const credentialAt = 7 * xdr.Unit
	f.Add(uint8(0), uint8(1), seed.SetUp(null)[credentialAt:])
	for service := range uint8(3) {
		seed.Flavor, seed.Sequence = oncrpc.Krb5+oncrpc.Flavor(service), 2
		f.Add(service, uint8(0), seed.Wrap([]byte("args")))
		f.Add(service, uint8(3), []byte{0, 0, 0, 1, 9})
	}
	f.Fuzz(func(t *testing.T, service, control uint8, rest []byte) {
		inRealm(t, 0, func(r *realm) {
			close(r.release)
			c, l := r.login(1, "ada@LAB"), r.dial(1)
			c.Flavor = oncrpc.Krb5 + oncrpc.Flavor(service%4)
			header := null
			if control%5 == 0 {
				header = held
			}
			signed := c.Header(header, gsstest.Procedure(control%5))
			l.send(slices.Concat(signed, rest))
			reply := l.receive()
			if _, _, err := oncrpc.ParseReply(reply); errors.Is(err, oncrpc.ErrMalformed) {
				r.Fatalf("got %x", reply)
			}
			if results, err := c.Results(reply); err == nil && r.runs.Load() > 0 {
				if wrapped := c.Wrap(results); !bytes.HasPrefix(rest, bytes.TrimRight(wrapped, "\x00")) {
					r.Errorf("%x has run, though %x is its wrapped form", rest, wrapped)
				}
			}
			runs := r.runs.Load()
			l.send(slices.Concat(signed[:credentialAt], rest))
			if _, _, err := oncrpc.ParseReply(l.receive()); errors.Is(err, oncrpc.ErrMalformed) || r.runs.Load() > runs {
				r.Errorf("an unsigned call got %v, and %d runs", err, r.runs.Load()-runs)
			}
		})
	})
}
