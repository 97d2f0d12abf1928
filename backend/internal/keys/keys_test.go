package keys

import (
	"errors"
	"fmt"
	"math"
	"sync"
	"testing"
	"testing/synctest"

	"github.com/nfsrdma/nfsrdma/backend"
)

const (
	base  = 0x10000
	size  = 4096
	owner = Owner(1)

	readWrite = backend.LocalWrite | backend.RemoteRead | backend.RemoteWrite
)

// A fixture is a table with one piece of memory, and a region over its bytes
// 100 to 299.
type fixture struct {
	Table[string]
	memory, region backend.Span
	old            backend.Key
}

func newFixture(t testing.TB, access backend.Access) *fixture {
	t.Helper()
	f := new(fixture)
	key, err := f.AddMemory(base, size, backend.LocalWrite, "bytes")
	check(t, err, nil)
	f.memory = backend.Span{Key: key, Addr: base + 100, Length: 200}
	f.old, err = f.AddRegion()
	check(t, err, nil)
	f.region = f.memory
	f.region.Key = f.old.Next()
	check(t, f.Register(f.region.Key, f.memory, access, owner), nil)
	return f
}

func (f *fixture) mapped() bool {
	_, _, err := f.Lookup(f.region, 0)
	return err == nil
}

func check(t testing.TB, got, want error) {
	t.Helper()
	if !errors.Is(got, want) || (want != nil && !errors.Is(got, backend.ErrInvalid)) {
		t.Fatalf("got error %v, want %v", got, want)
	}
}

func TestInvariant3InvalidateNeedsTheCurrentKey(t *testing.T) {
	for _, access := range []backend.Access{0, backend.LocalWrite, backend.RemoteRead, backend.LocalWrite | backend.RemoteWrite} {
		for _, which := range []string{"current", "old variant", "other index", "zero"} {
			for _, remote := range []bool{false, true} {
				t.Run(fmt.Sprintf("rights %03b, %s, remote %v", access, which, remote), func(t *testing.T) {
					f := newFixture(t, access)
					key := map[string]backend.Key{"current": f.region.Key, "old variant": f.old, "other index": f.region.Key ^ 0x100}[which]
					var err error
					if remote {
						err = f.InvalidateRemote(key, owner)
					} else {
						err = f.Invalidate(key)
					}
					want := which == "current" && (!remote || access.Remote())
					if (err == nil) != want || f.mapped() == want {
						t.Errorf("error %v, still mapped %v; want success %v", err, f.mapped(), want)
					}
				})
			}
		}
	}
}

func TestLookup(t *testing.T) {
	f := newFixture(t, backend.RemoteRead)
	key := f.region.Key
	for _, tc := range []struct {
		span backend.Span
		need backend.Access
		want error
	}{
		{f.region, 0, nil},
		{f.memory, backend.LocalWrite, nil},
		{backend.Span{Key: key, Addr: base + 299, Length: 1}, 0, nil},
		{backend.Span{Key: key, Addr: base + 299, Length: 2}, 0, ErrBounds},
		{backend.Span{Key: key, Addr: base + 99, Length: 1}, 0, ErrBounds},
		{backend.Span{Key: key, Addr: math.MaxUint64, Length: 2}, 0, ErrWrap},
		{backend.Span{Key: f.old, Addr: base + 100, Length: 1}, 0, ErrKey},
		{backend.Span{Key: f.memory.Key.Next(), Addr: base, Length: 1}, 0, ErrKey},
		{backend.Span{}, 0, ErrKey},
		{f.region, backend.LocalWrite, ErrRights},
	} {
		payload, offset, err := f.Lookup(tc.span, tc.need)
		check(t, err, tc.want)
		if err == nil && (payload != "bytes" || offset != int(tc.span.Addr-base)) {
			t.Errorf("%+v gave %q at %d", tc.span, payload, offset)
		}
	}
}

func TestRegister(t *testing.T) {
	f := newFixture(t, backend.LocalWrite)
	next := f.region.Key.Next()
	register := func(key backend.Key, span backend.Span, access backend.Access) error {
		return f.Register(key, span, access, owner)
	}
	check(t, register(next, f.memory, 0), ErrMapped)
	check(t, register(next, f.region, 0), ErrNotMemory)
	check(t, f.Invalidate(f.region.Key), nil)
	check(t, f.Invalidate(f.region.Key), nil)
	readOnly, err := f.AddMemory(base, size, 0, "")
	check(t, err, nil)
	check(t, register(next, backend.Span{Key: readOnly, Addr: base, Length: 1}, backend.LocalWrite), ErrRights)
	check(t, register(next, f.memory, backend.RemoteWrite), ErrRights)
	check(t, register(next, backend.Span{Key: f.memory.Key, Addr: base, Length: size + 1}, 0), ErrBounds)
	check(t, register(readOnly, f.memory, 0), ErrNotRegion)
	check(t, f.Invalidate(readOnly), ErrNotRegion)

	check(t, f.CheckInvalidate(next), ErrKey)
	check(t, f.CheckInvalidate(f.region.Key), nil)
	check(t, register(next, f.memory, 0), nil)
}

func TestPeerReachesOnlyWhatWasExposedToIt(t *testing.T) {
	f := newFixture(t, backend.RemoteRead)
	_, err := f.Pin(f.region, backend.RemoteRead, owner+1)
	check(t, err, ErrOwner)
	_, err = f.Pin(f.region, backend.RemoteWrite, owner)
	check(t, err, ErrRights)
	_, err = f.Pin(f.memory, backend.RemoteRead, owner)
	check(t, err, ErrKey)
	check(t, f.InvalidateRemote(f.region.Key, owner+1), ErrOwner)
	check(t, f.InvalidateRemote(f.memory.Key, owner), ErrNotRegion)
	if !f.mapped() {
		t.Error("a refusal unmapped the region")
	}
}

func TestRevokingWaitsForPins(t *testing.T) {
	for name, revoke := range map[string]func(*fixture) error{
		"invalidate":    func(f *fixture) error { return f.Invalidate(f.region.Key) },
		"remove region": func(f *fixture) error { return f.RemoveRegion(f.old) },
		"remove memory": func(f *fixture) error { _, err := f.RemoveMemory(f.memory.Key); return err },
	} {
		t.Run(name, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				f := newFixture(t, readWrite)
				pin, err := f.Pin(f.region, backend.RemoteWrite, owner)
				check(t, err, nil)
				done := make(chan error, 1)
				go func() { done <- revoke(f) }()
				synctest.Wait()
				if len(done) > 0 {
					t.Fatal("returned during an access")
				}
				_, err = f.Pin(f.region, backend.RemoteWrite, owner)
				check(t, err, ErrKey)
				pin.Release()
				check(t, <-done, nil)
			})
		})
	}
}

func TestRemove(t *testing.T) {
	f := newFixture(t, 0)
	_, err := f.RemoveMemory(f.region.Key)
	check(t, err, ErrNotMemory)
	_, err = f.RemoveMemory(f.memory.Key.Next())
	check(t, err, ErrKey)
	check(t, f.RemoveRegion(f.memory.Key), ErrNotRegion)
	if left := f.Close(); len(left) != 1 || left[0] != "bytes" || f.count.Load() != 0 {
		t.Errorf("Close gave %q and left %d keys", left, f.count.Load())
	}
	check(t, f.RemoveRegion(f.old), ErrKey)
	if _, err := f.AddRegion(); !errors.Is(err, backend.ErrClosed) {
		t.Errorf("a closed table gave %v", err)
	}
}

func TestBundleDoesNotAllocate(t *testing.T) {
	f := newFixture(t, readWrite)
	allocs := testing.AllocsPerRun(300, func() {
		check(t, f.Invalidate(f.region.Key), nil)
		f.region.Key = f.region.Key.Next()
		check(t, f.Register(f.region.Key, f.memory, readWrite, owner), nil)
		pin, err := f.Pin(f.region, backend.RemoteRead, owner)
		check(t, err, nil)
		pin.Release()
		if !f.mapped() {
			t.Fatal("not mapped")
		}
	})
	if allocs != 0 {
		t.Errorf("%v allocations", allocs)
	}
}

func TestKeysStayApartWhileTheTableGrows(t *testing.T) {
	const workers, each = 4, 2000
	var table Table[int]
	var running sync.WaitGroup
	for worker := range workers {
		running.Go(func() {
			var kept []backend.Key
			for i := range 2 * each {
				key, err := table.AddMemory(base, size, 0, worker*each+len(kept))
				if err == nil && i%2 == 0 {
					_, err = table.RemoveMemory(key)
				} else {
					kept = append(kept, key)
				}
				if err != nil {
					t.Error(err)
				}
			}
			for i, key := range kept {
				if got, _, err := table.Lookup(backend.Span{Key: key, Addr: base, Length: 1}, 0); got != worker*each+i || err != nil {
					t.Errorf("key %d of worker %d leads to %d: %v", i, worker, got, err)
				}
			}
		})
	}
	running.Wait()
	if n := int(table.count.Load()); n != workers*each || len(table.Close()) != n {
		t.Errorf("the table had %d keys, and has %d after Close", n, table.count.Load())
	}
}

func TestAnotherIndexIsUnknown(t *testing.T) {
	f := newFixture(t, 0)
	check(t, f.RemoveRegion(f.old^1<<31), ErrKey)
	if !f.mapped() {
		t.Error("the region is gone")
	}
}
