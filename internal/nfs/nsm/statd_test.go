package nsm

import (
	"context"
	"net"
	"net/netip"
	"slices"
	"sync"
	"testing"

	"github.com/nfsrdma/nfsrdma/oncrpc"
	"github.com/nfsrdma/nfsrdma/xdr"
)

// A fakeStatd is a port mapper and a status monitor on one port of loopback.
type fakeStatd struct {
	mu       sync.Mutex
	unlisted bool
	answers  map[oncrpc.ProcedureNumber]error
	notices  []notice
	source   netip.Addr // of the latest notice
}

func (f *fakeStatd) ServeRPC(call *oncrpc.Call, reply *oncrpc.Reply) error {
	f.mu.Lock()
	defer f.mu.Unlock()
	switch {
	case call.Program != ProgramNumber && f.unlisted:
		reply.Results = xdr.AppendUint32(reply.Results, uint32(0))
	case call.Program != ProgramNumber:
		reply.Results = xdr.AppendUint32(reply.Results, uint32(call.Local.Port()))
	case call.Procedure != procNull:
		var n notice
		_ = xdr.Parse(call.Args, &n)
		f.notices, f.source = append(f.notices, n), call.Peer.Addr()
	}
	return f.answers[call.Procedure]
}

// beside returns the program of a monitor on the same host as f.
func (f *fakeStatd) beside(t *testing.T) oncrpc.Program {
	l, err := net.Listen("tcp", "127.0.0.1:0")
	is(t, err, nil)
	all := slices.Repeat([]oncrpc.Procedure{{Handler: f, MaxResults: xdr.Unit}}, int(procNotify)+1)
	server := oncrpc.NewServer(oncrpc.MuxConfig{CacheEntries: 1}.NewMux(
		oncrpc.Program{Number: 100000, Version: 2, Procedures: all},
		oncrpc.Program{Number: ProgramNumber, Version: Version, Procedures: all},
	), oncrpc.ServerConfig{})
	var serving sync.WaitGroup
	serving.Go(func() { _ = server.Serve(l) })
	t.Cleanup(func() {
		is(t, server.Shutdown(context.Background()), nil)
		serving.Wait()
	})
	return start(t, new(disk), Config{Statd: NewStatd(l.Addr().(*net.TCPAddr).AddrPort().Port())}).Program()
}

func TestSharesTheHostWithStatd(t *testing.T) {
	sent := notice{"nas.example", 7}
	both := []notice{{"192.0.2.9", 7}, sent}
	for name, c := range map[string]struct {
		statd        *fakeStatd
		transport    oncrpc.Transport
		null, notify error
		passedOn     []notice
	}{
		"statd runs":           {new(fakeStatd), oncrpc.UDP, nil, nil, both},
		"statd fails":          {&fakeStatd{answers: map[oncrpc.ProcedureNumber]error{procNotify: oncrpc.SystemErr}}, oncrpc.UDP, nil, oncrpc.ErrNoReply, both[:1]},
		"no statd":             {&fakeStatd{unlisted: true}, oncrpc.UDP, oncrpc.ProgUnavail, nil, nil},
		"an nfsrdmad is named": {&fakeStatd{answers: map[oncrpc.ProcedureNumber]error{procNull: oncrpc.ProgUnavail}}, oncrpc.UDP, oncrpc.ProgUnavail, nil, nil},
		"called on TCP":        {new(fakeStatd), oncrpc.TCP, oncrpc.ProgUnavail, nil, nil},
	} {
		t.Run(name, func(t *testing.T) {
			procedures := c.statd.beside(t).Procedures
			call := func(from string, p oncrpc.Procedure) error {
				origin := oncrpc.Origin{Transport: c.transport, Peer: netip.MustParseAddrPort(from)}
				return p.Handler.ServeRPC(&oncrpc.Call{Origin: origin, Args: sent.request().Args}, new(oncrpc.Reply))
			}
			is(t, call("127.0.0.1:700", procedures[procNull]), c.null)
			// Of all that another host can call, only NOTIFY reaches statd.
			for number, p := range procedures {
				if oncrpc.ProcedureNumber(number) == procNotify {
					is(t, call("192.0.2.9:700", p), c.notify)
				} else if p.Handler != nil {
					is(t, call("192.0.2.9:700", p), nil)
				}
			}
			c.statd.mu.Lock()
			defer c.statd.mu.Unlock()
			if c.statd.source == netip.MustParseAddr("127.0.0.1") {
				t.Error("statd would take another host's restart for that of localhost")
			}
			if !slices.Equal(c.statd.notices, c.passedOn) {
				t.Errorf("statd got %v, want %v", c.statd.notices, c.passedOn)
			}
		})
	}
}
