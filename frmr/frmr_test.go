package frmr_test

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"net/netip"
	"slices"
	"testing"
	"time"

	"go.uber.org/goleak"

	"github.com/nfsrdma/nfsrdma/backend"
	"github.com/nfsrdma/nfsrdma/backend/soft"
	"github.com/nfsrdma/nfsrdma/chunk"
	"github.com/nfsrdma/nfsrdma/frmr"
	"github.com/nfsrdma/nfsrdma/internal/testing/faults"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

const size = 10000

// A link is the accepting end of a connection, whose peer offers data.
type link struct {
	*testing.T
	qp      backend.QueuePair
	account *frmr.Account
	data    []byte
	offer   chunk.Chunk
}

func must[T any](v T, err error) T {
	if err != nil {
		panic(err)
	}
	return v
}

func listen(t *testing.T) *faults.Listener {
	l := faults.Wrap(must(soft.New(soft.Config{}).Listen(netip.MustParseAddrPort("127.0.0.1:0"))))
	t.Cleanup(func() {
		l.Close()
		if g := l.Ledger(); g.Regions != 0 || len(g.Misuse) > 0 {
			t.Errorf("the provider's ledger: %+v", g)
		}
	})
	return l
}

func connect(t *testing.T, l backend.Listener, pool *frmr.Pool) *link {
	queues, params := backend.Queues{Send: 16, Recv: 1}, backend.Params{ORD: 4, IRD: 4}
	peer := must(must(soft.New(soft.Config{}).Dial(t.Context(), l.Addr())).Open(queues))
	source := must(peer.Domain().Alloc(size, backend.RemoteRead))
	for i := range source.Bytes {
		source.Bytes[i] = byte(i % 251)
	}
	k := &link{T: t, data: bytes.Clone(source.Bytes[:size]), offer: chunk.Chunk{
		{Key: source.RKey, Offset: source.Addr, Length: 7}, {}, {Key: source.RKey, Offset: source.Addr + 7, Length: size - 7},
	}}
	done := make(chan struct{})
	go func() {
		defer close(done)
		must(peer.Establish(context.Background(), params))
		// On iWARP the side that dials sends first.
		must(peer.PostSend([]backend.WorkRequest{{Op: backend.OpWrite, Flags: backend.Signaled}}))
		drain(peer)
	}()
	k.qp = must(must(l.Accept()).Open(queues))
	must(k.qp.Establish(t.Context(), params))
	k.account = pool.Open(k.qp.Domain(), netip.IPv6Loopback())
	hung := time.AfterFunc(time.Minute, k.qp.Disconnect)
	t.Cleanup(func() {
		hung.Stop()
		k.account.Close()
		k.qp.Close()
		<-done
		peer.Close()
	})
	return k
}

func drain(qp backend.QueuePair) {
	for {
		if _, err := qp.Poll(make([]backend.Completion, 4)); err != nil {
			return
		}
	}
}

// pull runs a bundle, and returns its key.
func (k *link) pull(r *frmr.Region) backend.Key {
	k.Helper()
	clear(r.Bytes())
	bundle := r.Prepare(nil, 5, 100, k.offer)
	must(k.qp.PostSend(bundle))
	wc := make([]backend.Completion, 4)
	if n := must(k.qp.Poll(wc)); n != 1 || wc[0].ID != 5 || !r.Complete(wc[0].Status) {
		k.Fatalf("the bundle completed with %+v", wc[:n])
	}
	if !bytes.Equal(r.Bytes()[100:][:size], k.data) {
		k.Fatal("wrong bytes were pulled")
	}
	return bundle[0].Key
}

func (k *link) get() *frmr.Region { return must(k.account.Get(k.Context(), 100+size)) }

func TestBundle(t *testing.T) {
	k := connect(t, listen(t), frmr.NewPool(frmr.Config{}))
	r := k.get()
	defer r.Release()
	got := r.Prepare(nil, 5, 100, k.offer)
	r.Drop()
	key, at, remote := got[0].Key, r.Span(100, 0).Addr, k.offer[0]
	want := []backend.WorkRequest{
		{Op: backend.OpRegMR, Key: key, Access: backend.LocalWrite, Local: r.Span(100, size)},
		{Op: backend.OpRead, Key: remote.Key, RemoteAddr: remote.Offset, Local: backend.Span{Key: key, Addr: at, Length: 7}},
		{Op: backend.OpRead, Key: remote.Key, RemoteAddr: remote.Offset + 7, Local: backend.Span{Key: key, Addr: at + 7, Length: size - 7}},
		{ID: 5, Op: backend.OpLocalInv, Key: key, Flags: backend.Signaled | backend.Fence},
	}
	if !slices.Equal(got, want) {
		t.Errorf("got  %+v\nwant %+v", got, want)
	}
}

func TestInvariant2DroppedBundlesChangeNoKey(t *testing.T) {
	k := connect(t, listen(t), frmr.NewPool(frmr.Config{}))
	r := k.get()
	defer r.Release()
	last := k.pull(r)
	for range 300 { // past the variant's wrap
		r.Prepare(nil, 5, 0, k.offer)
		r.Drop()
	}
	for range 300 {
		key := k.pull(r)
		if key != last.Next() {
			t.Fatalf("key %#x follows %#x", key, last)
		}
		last = key
	}
}

func TestInvariant2PartialPostLeavesBothSidesAgreeing(t *testing.T) {
	for position := range 4 {
		t.Run(fmt.Sprint("at request ", position), func(t *testing.T) {
			l, pool := listen(t), frmr.NewPool(frmr.Config{})
			healthy := connect(t, l, pool)
			l.Schedule(faults.Schedule{Kind: faults.FailSend, Step: position})
			failing := connect(t, l, pool)

			r := failing.get()
			accepted, err := failing.qp.PostSend(r.Prepare(nil, 5, 0, failing.offer))
			if accepted != position || !errors.Is(err, faults.ErrInjected) {
				t.Fatalf("the post gave %d, %v", accepted, err)
			}
			drain(failing.qp)
			if accepted == 0 {
				r.Drop()
			}
			r.Release()

			next := healthy.get()
			healthy.pull(next)
			next.Release()
			if s := pool.Stats(); (next == r) != (accepted == 0) || s.Retired != uint64(min(accepted, 1)) || s.OnLoan != 0 || l.Ledger().Regions != 1 {
				t.Errorf("the region was reused: %v; %+v; %+v", next == r, s, l.Ledger())
			}
		})
	}
}

func TestMisusePanics(t *testing.T) {
	k := connect(t, listen(t), frmr.NewPool(frmr.Config{}))
	r := k.get()
	panics := func(what string, f func()) {
		defer func() {
			if recover() == nil {
				t.Errorf("%s did not panic", what)
			}
		}()
		f()
	}
	panics("a completion without a bundle", func() { r.Complete(backend.StatusOK) })
	panics("a chunk that does not fit", func() { r.Prepare(nil, 0, len(r.Bytes())-size+1, k.offer) })
	r.Prepare(nil, 0, 0, k.offer)
	panics("a second bundle", func() { r.Prepare(nil, 0, 0, k.offer) })
	r.Drop()
	r.Release()
	panics("a second release", r.Release)
}
