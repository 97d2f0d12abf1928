package servertest

import (
	"io"
	"net"
	"sync"
	"testing"
)

// A relay passes connections on from a port that stays the same.
type relay struct {
	listener net.Listener

	mu     sync.Mutex
	target string // empty while there is none
	conns  []net.Conn
}

func newRelay(t *testing.T) *relay {
	l, err := net.Listen("tcp", "127.0.0.1:0")
	Must(t, err)
	r := &relay{listener: l}
	var running sync.WaitGroup
	running.Go(func() {
		for in, err := l.Accept(); err == nil; in, err = l.Accept() {
			out := r.connect(in)
			if out == nil {
				in.Close()
				continue
			}
			for _, pair := range [][2]net.Conn{{in, out}, {out, in}} {
				running.Go(func() {
					_, _ = io.Copy(pair[0], pair[1]) // the ends see the failure
					pair[0].Close()
				})
			}
		}
	})
	t.Cleanup(func() {
		l.Close()
		r.redirect("")
		r.cut()
		running.Wait()
	})
	return r
}

func (r *relay) port() uint16 { return r.listener.Addr().(*net.TCPAddr).AddrPort().Port() }

func (r *relay) connect(in net.Conn) net.Conn {
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.target == "" {
		return nil
	}
	out, err := net.Dial("tcp", r.target)
	if err != nil {
		return nil
	}
	r.conns = append(r.conns, in, out)
	return out
}

func (r *relay) redirect(target string) {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.target = target
}

func (r *relay) cut() {
	r.mu.Lock()
	defer r.mu.Unlock()
	for _, c := range r.conns {
		c.Close()
	}
	r.conns = nil
}
