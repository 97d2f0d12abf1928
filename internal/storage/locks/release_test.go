package locks

import (
	"io"
	"sync"
	"testing"
	"time"

	"github.com/nfsrdma/nfsrdma/internal/testing/wait"
)

// Notices of a restart are repeated, and each holds one of a transport's few calls.
func TestReleaseDoesNotWaitForAHungDisk(t *testing.T) {
	s := newSite(t, Config{Stall: time.Millisecond})
	f, g := s.file("f"), s.file("g")
	is(t, s.Lock(f, exclusive(alice, 0, 9), nil), nil)
	is(t, s.Lock(g, exclusive(alice, 0, 9), nil), nil)
	grants := s.wait(f, exclusive(carol, 0, 0))

	var calls sync.WaitGroup
	stuck, disk := make(chan struct{}), make(chan struct{})
	heal := sync.OnceFunc(func() { close(disk) })
	defer calls.Wait()
	defer heal()
	calls.Go(func() {
		_, _ = s.Test(File{Key: f.Key, Open: func(bool) (Descriptor, error) {
			close(stuck)
			<-disk
			return nil, io.EOF
		}}, shared(bob, 100, 100))
	})
	<-stuck
	released := make(chan struct{})
	calls.Go(func() {
		for range 100 {
			s.Release(s.Clients(alice.Addr)...)
		}
		close(released)
	})
	select {
	case <-released:
	case <-time.After(wait.Patience):
		t.Fatal("Release hangs")
	}
	is(t, s.Lock(g, exclusive(bob, 0, 9), nil), nil)

	// What the same owner takes after its restart must stay.
	calls.Go(func() { _ = s.Lock(f, exclusive(alice, 20, 29), nil) })
	heal()
	receive(t, grants).Keep()
	calls.Wait()
	s.releases.Wait()
	s.expect([]Lock{exclusive(carol, 0, 0), exclusive(alice, 20, 29), exclusive(bob, 0, 9)})
}
