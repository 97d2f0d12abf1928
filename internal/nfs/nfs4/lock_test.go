package nfs4

import (
	"errors"
	"os"
	"testing"

	"golang.org/x/sys/unix"

	p "github.com/nfsrdma/nfsrdma/internal/nfs/nfs4proto"
	"github.com/nfsrdma/nfsrdma/internal/nfs/nfs4state"
	"github.com/nfsrdma/nfsrdma/internal/testing/wait"
)

// lockLocally locks the first bytes of the file f as a program on the server does.
func (s *site) lockLocally() (*os.File, error) {
	f, err := os.OpenFile(s.path("f"), os.O_RDWR, 0)
	must(s.tb, err)
	s.tb.Cleanup(func() { f.Close() })
	return f, unix.FcntlFlock(f.Fd(), unix.F_OFD_SETLK, &unix.Flock_t{Type: unix.F_WRLCK, Len: 10})
}

func lockSite(t *testing.T, cfg nfs4state.Config) (s *site, one, two opened) {
	s = newSite(t, everyone, cfg)
	s.put("f", "")
	return s, s.mount("1").open("f", writing), s.mount("2").open("f", writing)
}

func TestLocksExcludeClientsAndLocalPrograms(t *testing.T) {
	s, one, two := lockSite(t, nfs4state.Config{})
	id, err := one.tryLock(one.lockArgs(p.WriteLock, 5, p.ToEnd))
	must(t, err)
	fails(t, second(s.lockLocally()), unix.EAGAIN)
	denial, _ := errors.AsType[*p.Denial](second(two.tryLock(two.lockArgs(p.ReadLock, 0, 6))))
	if denial == nil || denial.Range != (p.Range{Offset: 5, Length: p.ToEnd}) || denial.Type != p.WriteLock || denial.Owner.Client != 0 {
		t.Fatalf("%+v", denial)
	}
	fails(t, two.do(at(two.file), op(p.OpLockTest, &p.LockTestArgs{Type: p.ReadLock, Range: p.Range{Offset: 1 << 62, Length: 1}})), p.ErrDenied)
	must(t, second(two.tryLock(two.lockArgs(p.WriteLock, 0, 5))))
	two.close()

	fails(t, one.do(op(p.OpFreeStateid, &id)), p.ErrLocksHeld)
	next := one.unlockAll(id)
	equal(t, next.Version, id.Version+1)
	one.must(op(p.OpFreeStateid, &next))
	must(t, second(s.lockLocally()))
	fails(t, second(one.lockAll()), p.ErrDenied)
}

func TestInvalidLocksTakeNothing(t *testing.T) {
	s, one, _ := lockSite(t, nfs4state.Config{NoDelegations: true})
	fails(t, second(one.tryLock(one.lockArgs(p.WriteLock, 0, 0))), p.ErrInval)
	fails(t, second(one.tryLock(one.lockArgs(p.WriteLock, 9, p.ToEnd-1))), p.ErrInval)
	fails(t, second(one.tryLock(one.lockArgs(p.WriteLock, 1<<63, 1))), p.ErrBadRange)
	fails(t, one.reclaimLock(), p.ErrNoGrace)
	fails(t, second(s.mount("3").open("f", reading).lockAll()), p.ErrOpenMode)
	equal(t, s.cfg.Locks.Stats().Held, 0)
}

func TestWaiterIsToldAndNothingIsReservedForIt(t *testing.T) {
	s, one, two := lockSite(t, nfs4state.Config{})
	equal(t, two.Flags&p.OpenMayNotifyLock, p.OpenMayNotifyLock)
	id, err := one.lockAll()
	must(t, err)
	waiting := two.lockArgs(p.WriteLockWait, 0, 10)
	fails(t, second(two.tryLock(waiting)), p.ErrDenied)
	one.unlockAll(id)
	notice := two.awaitCallback(p.CallbackNotifyLock)
	equal(t, string(notice.File)+string(notice.Waiter.Name), string(two.file)+"process")
	equal(t, notice.Waiter.Client, two.id)

	local, err := s.lockLocally()
	must(t, err)
	fails(t, second(two.tryLock(waiting)), p.ErrDenied)
	must(t, local.Close())
	equal(t, two.awaitCallback(p.CallbackNotifyLock).Position.Sequence, 2)
	must(t, second(two.tryLock(waiting)))
}

func TestSilentClientKeepsItsLockUntilItIsInTheWay(t *testing.T) {
	t.Parallel()
	s, one, two := lockSite(t, nfs4state.Config{Lease: shortLease})
	must(t, second(one.lockAll()))
	awaitSilence := func() {
		wait.Eventually(t, "a lease has passed", func() bool { return s.table.Clients()[0].Silence > shortLease })
	}
	awaitSilence()
	must(t, one.write(0, "still mine"))
	fails(t, second(two.lockAll()), p.ErrDenied)
	awaitSilence()
	must(t, second(two.lockAll()))
	fails(t, one.write(0, "lost"), p.ErrBadSession)
	equal(t, s.table.Stats().Expired, 1)
}

func TestSilentClientHoldsUpNoLocalProgramForEver(t *testing.T) {
	t.Parallel()
	s, one, _ := lockSite(t, nfs4state.Config{Lease: shortLease})
	must(t, second(one.lockAll()))
	s.awaitStats("the client expires", func(st nfs4state.Stats) bool { return st.Expired == 1 && s.cfg.Locks.Stats().Held == 0 })
	must(t, second(s.lockLocally()))
}

func TestLockBelongsToTheOpenThatItCameThrough(t *testing.T) {
	_, first, two := lockSite(t, nfs4state.Config{})
	id, err := first.lockAll()
	must(t, err)
	first.unlockAll(id)
	later, err := first.tryOpen(first.file, p.OpenArgs{Claim: p.ClaimHandle, Share: writing, Owner: p.Owner{Name: []byte("another user")}})
	must(t, err)
	must(t, second(later.lockAll()))
	first.close()
	fails(t, second(two.lockAll()), p.ErrDenied)
	later.close()
	must(t, second(two.lockAll()))
}
