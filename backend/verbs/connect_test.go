//go:build verbs && cgo

package verbs_test

import (
	"context"
	"errors"
	"net/netip"
	"os"
	"strings"
	"testing"
	"time"

	"github.com/nfsrdma/nfsrdma/backend"
	"github.com/nfsrdma/nfsrdma/backend/verbs"
)

// patience bounds every wait. Emulated devices on a busy machine are slow.
const patience = 30 * time.Second

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func listen(t *testing.T, p *verbs.Provider, addr netip.Addr) backend.Listener {
	t.Helper()
	l, err := p.Listen(netip.AddrPortFrom(addr, 0))
	must(t, err)
	t.Cleanup(func() { l.Close() })
	return l
}

// A pair is both ends of a connection, each with memory that the other may use.
type pair struct {
	server, client side
}

type side struct {
	backend.QueuePair
	memory backend.Memory
	polled [1]backend.Completion
}

func (s *side) open(ctx context.Context, ep backend.Endpoint) (err error) {
	if s.QueuePair, err = ep.Open(backend.Queues{Send: 8, Recv: 8}); err != nil {
		return err
	}
	if s.memory, err = s.Domain().Alloc(4096, backend.LocalWrite|backend.RemoteRead); err != nil {
		return err
	}
	if _, err = s.PostRecv([]backend.RecvRequest{{Local: s.memory.Span(0, 8)}}); err != nil {
		return err
	}
	_, err = s.Establish(ctx, backend.Params{ORD: 1, IRD: 1})
	return err
}

// next waits for one success.
func (s *side) next() error {
	for {
		if _, err := s.Poll(s.polled[:]); err != nil || s.polled[0].Status == backend.StatusOK {
			return err
		}
	}
}

func (s *side) do(reqs ...backend.WorkRequest) error {
	if _, err := s.PostSend(reqs); err != nil {
		return err
	}
	return s.next()
}

// connect dials l at addr, and passes one message.
func connect(p *verbs.Provider, l backend.Listener, addr netip.Addr) (*pair, error) {
	ctx, cancel := context.WithTimeout(context.Background(), patience)
	defer cancel()
	defer time.AfterFunc(patience, func() { l.Close() }).Stop()
	ep, err := p.Dial(ctx, netip.AddrPortFrom(addr, l.Addr().Port()))
	if err != nil {
		return nil, err
	}
	c := new(pair)
	dialled := make(chan error)
	go func() { dialled <- c.client.open(ctx, ep) }()
	request, err := l.Accept()
	if err == nil {
		err = c.server.open(ctx, request)
	}
	if err = errors.Join(err, <-dialled); err == nil {
		err = c.client.do(backend.WorkRequest{Op: backend.OpSend, Flags: backend.Signaled, Local: c.client.memory.Span(8, 8)})
	}
	if err == nil {
		err = c.server.next()
	}
	if err != nil {
		return nil, errors.Join(err, c.close())
	}
	return c, nil
}

func (c *pair) close() (err error) {
	for _, s := range []side{c.server, c.client} {
		if s.QueuePair != nil {
			err = errors.Join(err, s.Close())
		}
	}
	return err
}

// holdings is what the process has of the kernel's.
type holdings struct {
	descriptors, deviceMappings int
	pinned                      string
}

func held(t *testing.T) holdings {
	t.Helper()
	fds, err := os.ReadDir("/proc/self/fd")
	must(t, err)
	maps, err := os.ReadFile("/proc/self/maps")
	must(t, err)
	status, err := os.ReadFile("/proc/self/status")
	must(t, err)
	_, pinned, _ := strings.Cut(string(status), "VmPin:")
	return holdings{len(fds), strings.Count(string(maps), "/dev/infiniband/"), strings.Fields(pinned)[0]}
}
