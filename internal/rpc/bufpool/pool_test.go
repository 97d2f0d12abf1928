package bufpool_test

import (
	"context"
	"errors"
	"math/rand/v2"
	"net/netip"
	"strconv"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/nfsrdma/nfsrdma/internal/rpc/bufpool"
	"github.com/nfsrdma/nfsrdma/internal/testing/wait"
)

const page = 4096

var errFull = errors.New("full")

// A system allocates up to a limit that the pool does not know. A buffer is its size.
type system struct {
	limit     int64
	allocated atomic.Int64
}

func (s *system) Alloc(size int) (int, error) {
	if s.allocated.Add(int64(size)) > s.limit {
		s.Free(size)
		return 0, errFull
	}
	return size, nil
}

func (s *system) Free(size int) { s.allocated.Add(-int64(size)) }

func address(n int) netip.Addr { return netip.AddrFrom4([4]byte{192, 0, 2, byte(n)}) }

// borrow starts a loan, and waits until it has been granted or has to wait.
func borrow(ctx context.Context, a *bufpool.Account[int], size int) chan *bufpool.Loan[int] {
	c := make(chan *bufpool.Loan[int], 1)
	go func() {
		loan, _ := a.Borrow(ctx, size, bufpool.Ordinary)
		c <- loan
	}()
	synctest.Wait()
	return c
}

func TestShareHoldsUpOnlyItsAddress(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		pool, sys := bufpool.NewPool[int](4*page, 2*page), &system{limit: 1 << 30}
		greedy, twin, other := pool.Open(sys, address(1)), pool.Open(sys, address(1)), pool.Open(sys, address(2))
		first := <-borrow(t.Context(), greedy, 2*page)
		second := borrow(t.Context(), twin, page)
		if len(second) > 0 || len(borrow(t.Context(), other, page)) == 0 {
			t.Fatal("the share counts for the address, and for no other")
		}
		first.Return()
		<-second
	})
}

func TestGreedyAddressesLeaveRoomForOthers(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		pool, sys := bufpool.NewPool[int](256*page, 64*page), &system{limit: 1 << 30}
		for n := range 8 {
			greedy := pool.Open(sys, address(n))
			for range 64 {
				borrow(t.Context(), greedy, page)
			}
		}
		if len(borrow(t.Context(), pool.Open(sys, address(99)), 8*page)) == 0 {
			t.Errorf("a newcomer has to wait: %+v", pool.Stats())
		}
	})
}

func TestLargeLoanIsNotStarved(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		pool, sys := bufpool.NewPool[int](4*page, 4*page), &system{limit: 1 << 30}
		a, b := pool.Open(sys, address(1)), pool.Open(sys, address(2))
		held := <-borrow(t.Context(), a, page)
		ctx, cancel := context.WithCancel(t.Context())
		large := borrow(ctx, b, 4*page)
		small := borrow(t.Context(), a, page)
		if len(large)+len(small) > 0 {
			t.Fatal("a newcomer overtook a loan that waits")
		}
		cancel()
		if <-large != nil {
			t.Fatal("a cancelled loan was granted")
		}
		(<-small).Return()
		held.Return()
		if loan := <-borrow(t.Context(), b, 8*page); loan == nil {
			t.Fatal("a loan above the limit is not lent alone")
		}
	})
}

func TestLargeLoanIsNotStarvedByItsOwnAddress(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		a := bufpool.NewPool[int](16*page, 4*page).Open(&system{limit: 1 << 30}, address(1))
		held := <-borrow(t.Context(), a, page)
		large := borrow(t.Context(), a, 4*page)
		small := borrow(t.Context(), a, page)
		if held.Return(); a.TryBorrow(page, bufpool.Ordinary) != nil {
			t.Fatal("a newcomer overtook a loan that waits")
		}
		if synctest.Wait(); len(large) == 0 || len(small) > 0 {
			t.Fatal("the loans of one address are out of order")
		}
		(<-large).Return()
		<-small
	})
}

func TestAddressesTakeTurns(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		pool, sys := bufpool.NewPool[int](page, page), &system{limit: 1 << 30}
		held, greedy := <-borrow(t.Context(), pool.Open(sys, address(1)), page), pool.Open(sys, address(2))
		first, second := borrow(t.Context(), greedy, page), borrow(t.Context(), greedy, page)
		other := borrow(t.Context(), pool.Open(sys, address(3)), page)
		for i, next := range []chan *bufpool.Loan[int]{first, other, second} {
			held.Return()
			if synctest.Wait(); len(next) == 0 {
				t.Fatalf("turn %d went to another loan", i)
			}
			held = <-next
		}
	})
}

// A loan should cost the same however many calls of another address wait.
func BenchmarkLoanBesideWaiters(b *testing.B) {
	for _, waiters := range []uint64{0, 16384} {
		b.Run(strconv.FormatUint(waiters, 10), func(b *testing.B) {
			pool, sys := bufpool.NewPool[int](16*page, page), &system{limit: 1 << 30}
			greedy, other := pool.Open(sys, address(1)), pool.Open(sys, address(2))
			for range waiters + 1 {
				go func() { _, _ = greedy.Borrow(b.Context(), page, bufpool.Ordinary) }()
			}
			wait.Eventually(b, "all loans wait", func() bool { return pool.Stats().Waits >= waiters })
			for b.Loop() {
				loan, _ := other.Borrow(b.Context(), page, bufpool.Ordinary)
				loan.Return()
			}
		})
	}
}

func TestSystemLimit(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		a := bufpool.NewPool[int](1<<20, 1<<20).Open(&system{limit: 2 * page}, address(1))
		held := <-borrow(t.Context(), a, page)
		waiting := borrow(t.Context(), a, 2*page)
		if time.Sleep(time.Minute); len(waiting) > 0 {
			t.Fatal("a loan failed while another could still end")
		}
		held.Return()
		(<-waiting).Return()
		if _, err := a.Borrow(t.Context(), 4*page, bufpool.Ordinary); !errors.Is(err, errFull) {
			t.Fatalf("an impossible loan gave %v", err)
		}
		if _, err := a.Borrow(t.Context(), 1<<40, bufpool.Ordinary); err == nil || a.TryBorrow(1<<40, bufpool.Ordinary) != nil {
			t.Fatal("a loan above the largest size was granted")
		}
	})
}

func TestPriorities(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		pool := bufpool.NewPool[int](3*page, page)
		a := pool.Open(&system{limit: 4 * page}, address(1))
		var loans []*bufpool.Loan[int]
		for i, step := range []struct {
			priority bufpool.Priority
			granted  bool
		}{
			{bufpool.Admitted, true}, {bufpool.Ordinary, true}, {bufpool.Ordinary, false}, {bufpool.Admitted, true},
			{bufpool.Admitted, false}, {bufpool.Essential, true},
			{bufpool.Essential, false}, // the system has no more, and Borrow must not spin
		} {
			ctx, cancel := context.WithTimeout(t.Context(), time.Minute)
			loan, err := a.Borrow(ctx, page, step.priority)
			if cancel(); (err == nil) != step.granted {
				t.Fatalf("step %d: %v", i, err)
			} else if err == nil {
				loans = append(loans, loan)
			}
		}
		for _, loan := range loans {
			loan.Return()
		}
		if a.Close(); pool.Stats().OnLoan != 0 || pool.Stats().Allocated != 0 {
			t.Errorf("left with %+v", pool.Stats())
		}
	})
}

func TestUnusedBuffersAreFreed(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		sys := &system{limit: 1 << 30}
		a := bufpool.NewPool[int](1<<20, 1<<20).Open(sys, address(1))
		if a.TryBorrow(page, bufpool.Ordinary) != nil {
			t.Fatal("TryBorrow allocated")
		}
		(<-borrow(t.Context(), a, page)).Return()
		for range 100 {
			time.Sleep(time.Second)
			a.TryBorrow(page, bufpool.Ordinary).Return() // a buffer in use stays
		}
		if time.Sleep(11 * time.Second); sys.allocated.Load() != 0 {
			t.Errorf("%d bytes are still allocated", sys.allocated.Load())
		}
	})
}

func TestLimitsHoldUnderLoad(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		const limit, share = 32 * page, 16 * page
		pool, sys := bufpool.NewPool[int](limit, share), &system{limit: 24 * page}
		var onLoan [3]atomic.Int64
		var borrowers sync.WaitGroup
		for i := range 12 {
			borrowers.Go(func() {
				random, a := rand.New(rand.NewPCG(1, uint64(i))), pool.Open(sys, address(i%3))
				defer a.Close()
				for range 200 {
					size := 1 + random.IntN(8*page)
					loan, err := a.Borrow(t.Context(), size, bufpool.Ordinary)
					if err != nil {
						t.Error(err)
						return
					}
					if used := onLoan[i%3].Add(int64(loan.Buffer)); used > share || loan.Buffer < size || pool.Stats().OnLoan > limit {
						t.Errorf("got %d bytes for %d; the address has %d; %+v", loan.Buffer, size, used, pool.Stats())
					}
					time.Sleep(time.Duration(random.IntN(100)) * time.Millisecond)
					onLoan[i%3].Add(-int64(loan.Buffer))
					if random.IntN(10) == 0 {
						loan.Discard()
					} else {
						loan.Return()
					}
				}
			})
		}
		borrowers.Wait()
		if s := pool.Stats(); s.OnLoan != 0 || s.Allocated != 0 || s.Waits == 0 || sys.allocated.Load() != 0 {
			t.Errorf("%+v, and the system has %d allocated", s, sys.allocated.Load())
		}
	})
}
