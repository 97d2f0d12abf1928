package nfs4

import (
	"net/netip"
	"os"
	"path/filepath"
	"testing"
	"time"

	p "github.com/nfsrdma/nfsrdma/internal/nfs/nfs4proto"
	"github.com/nfsrdma/nfsrdma/internal/nfs/nfs4state"
	"github.com/nfsrdma/nfsrdma/internal/storage/state"
	"github.com/nfsrdma/nfsrdma/internal/testing/wait"
)

func (s *site) inGrace() bool { return s.cfg.Locks.Grace().Active() }

// recoverLock does what a client does that had the file locked.
func (o opened) recoverLock() (again opened, err error) {
	o.comeBack()
	if again, err = o.reclaim(writing); err == nil {
		err = again.reclaimLock()
	}
	return again, err
}

func TestLocksOutlastARestartAndOnlyNewLocksWait(t *testing.T) {
	s, one, two := lockSite(t, nfs4state.Config{})
	must(t, second(one.lockAll()))
	for range 2 { // a restart within the grace period keeps the list
		s.crash()
	}
	two.comeBack()
	fails(t, second(two.tryName("f", writing)), p.ErrGrace)
	two.complete()
	two = two.open("f", writing)
	must(t, two.write(0, "goes on"))
	must(t, two.mkdir(two.dir, "d"))
	fails(t, second(two.lockAll()), p.ErrGrace)
	fails(t, second(two.tryName("f", p.Share{Access: p.UseRead, Deny: p.UseRead})), p.ErrGrace)
	fails(t, second(two.reclaim(writing)), p.ErrNoGrace)

	must(t, second(one.recoverLock()))
	equal(t, s.inGrace(), true)
	one.complete()
	equal(t, s.inGrace(), false)
	fails(t, second(two.lockAll()), p.ErrDenied)

	s.stop()
	s.start()
	must(t, second(one.recoverLock()))
}

func TestClientThatHasLeftCausesNoGracePeriod(t *testing.T) {
	s := plainSite(t)
	s.put("f", "")
	s.mount("2")
	o := s.mount("1").open("f", writing)
	must(t, o.raw(op(p.OpDestroySession, &o.session)))
	fails(t, o.raw(op(p.OpDestroyClientID, &o.id)), p.ErrClientIDBusy)
	o.introduce()
	o.close()
	must(t, o.raw(op(p.OpDestroySession, &o.session)))
	must(t, o.raw(op(p.OpDestroyClientID, &o.id)))
	s.crash()
	equal(t, s.inGrace(), false)
}

func TestOwnerReclaimsAFileThatItsModeWouldRefuse(t *testing.T) {
	s := plainSite(t)
	c := s.mount("1").asUser()
	o, err := c.tryOpen(c.dir, p.OpenArgs{Name: p.Name("f"), Share: writing, Create: true, Attrs: attrs(p.AttrMode, 0o444)})
	must(t, err)
	s.crash()
	user := c.from.Cred
	c.from.Cred = s.connect("1:700").from.Cred // the kernel's own
	c.comeBack()
	c.from.Cred = user
	o, err = o.reclaim(writing)
	must(t, err)
	must(t, o.write(0, "data"))
}

// The edge conditions of RFC 5661, 8.4.3: another client has had the lock, and the server restarts.
func TestLostLockCannotBeReclaimed(t *testing.T) {
	for name, lose := range map[string]func(s *site, two opened) opened{
		"its lease ended": func(s *site, two opened) opened {
			wait.Eventually(s.tb, "a lease has passed", func() bool { return s.table.Clients()[0].Silence > shortLease })
			return two
		},
		"it missed a grace period": func(s *site, _ opened) opened {
			s.crash()
			wait.Eventually(s.tb, "the grace period ends", func() bool { return !s.inGrace() })
			return s.mount("2").open("f", writing)
		},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			s, one, two := lockSite(t, nfs4state.Config{Lease: shortLease})
			must(t, second(one.lockAll()))
			two = lose(s, two)
			id, err := two.lockAll()
			must(t, err)
			two.unlockAll(id)
			s.cfg.Lease = longLease
			s.crash()
			equal(t, s.inGrace(), true)
			fails(t, second(one.recoverLock()), p.ErrNoGrace)
		})
	}
}

func TestGracePeriodCoversTheLeaseOfTheLastRun(t *testing.T) {
	s, _, _ := lockSite(t, nfs4state.Config{})
	s.cfg.Lease = shortLease
	s.crash()
	if _, left := s.cfg.Locks.Grace().Progress(); left < longLease-time.Minute {
		t.Errorf("%v are left", left)
	}
}

func TestOnlyChangesToFilesOfAbsentClientsWait(t *testing.T) {
	for name, test := range map[string]struct {
		restart func(*site)
		others  error // for a change of a file that nobody holds
	}{
		"crash":      {(*site).crash, nil},
		"clean stop": {func(s *site) { s.stop(); s.start() }, nil},
		"power cut":  {func(s *site) { s.powerCut(); s.crash() }, p.ErrDelay},
	} {
		t.Run(name, func(t *testing.T) {
			s, c, holder := delegatedSite(t, longLease)
			returned := holder.open("g", reading)
			returned.giveBack()
			test.restart(s)
			c.comeBack()
			c.complete()
			equal(t, c.open("f", reading).Delegation.Type, p.NoDelegation)
			fails(t, second(c.tryName("f", writing)), p.ErrGrace)
			fails(t, c.do(at(holder.file), setAttrs(attrs(p.AttrMode, 0))), p.ErrDelay)
			fails(t, c.do(at(c.dir), named(p.OpRemove, "f")), p.ErrDelay)
			fails(t, c.do(at(c.dir), named(p.OpRemove, "g")), test.others)
			made, err := c.tryOpen(c.dir, p.OpenArgs{Name: p.Name("new"), Share: writing, Create: true})
			must(t, err)
			must(t, made.write(0, "data"))
			holder.comeBack()
			holder.complete()
			c.must(at(c.dir), named(p.OpRemove, "f"))
		})
	}
}

func TestDenyModeOutlastsARestart(t *testing.T) {
	s, one, two := lockSite(t, nfs4state.Config{})
	s.put("g", "")
	exclusive := p.Share{Access: p.UseBoth, Deny: p.UseBoth}
	held := one.open("g", exclusive)
	s.crash()
	two.comeBack()
	two.complete()
	fails(t, second(two.tryName("g", reading)), p.ErrGrace)
	fails(t, second(opened{client: two.client, file: held.file}.read(1)), p.ErrGrace)
	one.comeBack()
	must(t, second(held.reclaim(exclusive)))
	one.complete()
	fails(t, second(two.tryName("g", reading)), p.ErrShareDenied)
}

func TestAdoptedClientsReclaim(t *testing.T) {
	s, one, _ := lockSite(t, nfs4state.Config{})
	must(t, second(one.lockAll()))
	dead, err := state.Open(s.snapshot())
	must(t, err)
	defer dead.Close()
	s.stop()
	s.stateDir = t.TempDir()
	s.start()
	adopt := func(own bool, clients, missing int) {
		a, err := s.table.Adopt(dead, func(netip.Addr) bool { return own })
		must(t, err)
		equal(t, [2]int{len(a.Clients), len(a.Missing)}, [2]int{clients, missing})
	}
	adopt(false, 0, 2)
	equal(t, s.inGrace(), false)
	adopt(true, 2, 0)
	adopt(true, 0, 0)
	must(t, second(one.recoverLock()))
	one.complete()
	equal(t, s.inGrace(), true)
	equal(t, s.table.Release(netip.MustParseAddr("198.51.100.2")), true)
	equal(t, s.inGrace(), false)
}

func TestNoLockWithoutARecord(t *testing.T) {
	s := plainSite(t)
	s.put("f", "")
	obstacle := filepath.Join(s.stateDir, "clients.new", "full")
	must(t, os.MkdirAll(obstacle, 0o700))
	o := s.mount("1").open("f", writing)
	must(t, o.write(0, "data"))
	fails(t, second(o.lockAll()), p.ErrServerFault)
	must(t, os.Remove(obstacle))
	must(t, second(o.lockAll()))
}

func TestWhatHoldsChangesBackHoldsNoReclaimBack(t *testing.T) {
	s, c, holder := delegatedSite(t, longLease)
	locked := c.open("g", writing)
	must(t, second(locked.lockAll()))
	denying := p.Share{Access: p.UseBoth, Deny: p.UseWrite}
	s.put("h", "")
	reserved := holder.open("h", denying)
	s.powerCut()
	locked, err := locked.recoverLock()
	must(t, err)
	fails(t, locked.write(0, "not yet"), p.ErrDelay)
	holder.comeBack()
	must(t, second(reserved.reclaim(denying)))
	holder.complete()
	must(t, locked.write(0, "now"))
}
