package main

import (
	"context"
	"errors"
	"fmt"
	"log"
	"net/netip"
	"slices"
	"sync"

	"github.com/nfsrdma/nfsrdma/backend"
	"github.com/nfsrdma/nfsrdma/e2e/internal/lean"
	"github.com/nfsrdma/nfsrdma/internal/rpc/pages"
	"github.com/nfsrdma/nfsrdma/rpcrdma"
)

const device = "ideal0"

// address is only a name. There is no socket.
var address = netip.MustParseAddrPort("127.0.0.1:20049")

// A card is the provider, listener, endpoint, queue pair and domain of one
// connection. It completes every request at once, and touches no bulk data. Anything
// that goes wrong ends the program.
type card struct {
	accepted bool
	depth    int

	mu       sync.Mutex
	polled   sync.Cond // there are completions
	drained  sync.Cond // no call is in progress
	caller   *lean.Caller
	memory   [][]byte // by the index of its key
	receives []backend.RecvRequest
	done     []backend.Completion

	running              bool
	inProgress, answered int
	moved                uint64 // bytes of Reads and Writes
}

func newCard(depth int) *card {
	c := &card{depth: depth, memory: make([][]byte, 1)}
	c.polled.L, c.drained.L = &c.mu, &c.mu
	return c
}

func (c *card) start(caller *lean.Caller) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.caller, c.running, c.answered, c.moved = caller, true, 0, 0
	c.deliver()
}

// stop returns the calls that were answered since start.
func (c *card) stop() (int, error) {
	c.mu.Lock()
	defer c.mu.Unlock()
	for c.running = false; c.inProgress > 0; {
		c.drained.Wait()
	}
	if c.moved != uint64(c.answered)*c.caller.Size() {
		return 0, fmt.Errorf("%d calls moved %d bytes", c.answered, c.moved)
	}
	return c.answered, nil
}

// deliver makes calls until depth are in progress. c.mu is held.
func (c *card) deliver() {
	taken := 0
	for ; c.running && c.inProgress < c.depth && taken < len(c.receives); taken++ {
		r := c.receives[taken]
		c.inProgress++
		c.done = append(c.done, backend.Completion{ID: r.ID, Op: backend.OpRecv, Length: uint32(len(c.caller.AppendCall(c.bytes(r.Local)[:0])))})
	}
	c.receives = slices.Delete(c.receives, 0, taken)
	if len(c.done) > 0 {
		c.polled.Signal()
	}
}

func (c *card) bytes(s backend.Span) []byte { return c.memory[s.Key.Index()][s.Addr:][:s.Length] }

func (c *card) PostRecv(reqs []backend.RecvRequest) (int, error) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.receives = append(c.receives, reqs...)
	c.deliver()
	return len(reqs), nil
}

func (c *card) PostSend(reqs []backend.WorkRequest) (int, error) {
	c.mu.Lock()
	defer c.mu.Unlock()
	for _, r := range reqs {
		switch r.Op {
		case backend.OpRead, backend.OpWrite:
			c.moved += uint64(r.Local.Length)
		case backend.OpSend, backend.OpSendWithInv:
			if err := c.caller.Check(c.bytes(r.Local)); err != nil {
				log.Print(err)
				return 0, err // the server disconnects
			}
			c.answered++
			c.inProgress--
		}
		if r.Flags&backend.Signaled != 0 {
			c.done = append(c.done, backend.Completion{ID: r.ID, Op: r.Op})
		}
	}
	c.deliver()
	if c.inProgress == 0 {
		c.drained.Signal()
	}
	return len(reqs), nil
}

func (c *card) Poll(dst []backend.Completion) (int, error) {
	c.mu.Lock()
	defer c.mu.Unlock()
	for len(c.done) == 0 {
		c.polled.Wait()
	}
	n := copy(dst, c.done)
	c.done = slices.Delete(c.done, 0, n)
	return n, nil
}

func (c *card) Alloc(size int, access backend.Access) (backend.Memory, error) {
	mapPages := pages.Map
	if access&backend.HugePages != 0 {
		mapPages = pages.MapHuge
	}
	b, err := mapPages(size)
	clear(b) // registering memory gives it pages
	return backend.Memory{Bytes: b, LKey: c.newKey(b)}, err
}

func (c *card) newKey(memory []byte) backend.Key {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.memory = append(c.memory, memory)
	return backend.Key(len(c.memory)-1) << 8
}

func (*card) Name() string                                      { return "ideal" }
func (c *card) Listen(netip.AddrPort) (backend.Listener, error) { return c, nil }

func (*card) Dial(context.Context, netip.AddrPort) (backend.Endpoint, error) {
	return nil, errors.ErrUnsupported
}

func (c *card) Accept() (backend.Endpoint, error) {
	if c.accepted {
		select {}
	}
	c.accepted = true
	return c, nil
}

func (c *card) Info() backend.Info {
	const reads, queue, inline = 16, 4096, 4096
	return backend.Info{
		Local: address, Peer: address, Device: device, PeerIRD: reads, ORD: reads, MaxQueues: backend.Queues{Send: queue, Recv: queue}, SendWithInv: true,
		PrivateData: rpcrdma.PrivateData{SendSize: inline, RecvSize: inline, RemoteInvalidate: true}.Append(nil),
	}
}

func (c *card) Establish(context.Context, backend.Params) (backend.Info, error) { return c.Info(), nil }
func (c *card) Open(backend.Queues) (backend.QueuePair, error)                  { return c, nil }
func (c *card) AllocRegion() (backend.Key, error)                               { return c.newKey(nil), nil }
func (c *card) Domain() backend.Domain                                          { return c }
func (*card) Addr() netip.AddrPort                                              { return address }
func (*card) Free(m backend.Memory) error                                       { return pages.Unmap(m.Bytes) }
func (*card) FreeRegion(backend.Key) error                                      { return nil }
func (*card) Reject()                                                           { log.Fatal("the server refused the connection") }
func (*card) Disconnect()                                                       { log.Fatal("the server ended the connection") }
func (*card) Close() error                                                      { return nil }
