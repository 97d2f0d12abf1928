package portmap

import (
	"errors"
	"fmt"
	"net/netip"
	"slices"
	"testing"

	"github.com/nfsrdma/nfsrdma/internal/testing/wait"
	"github.com/nfsrdma/nfsrdma/oncrpc"
)

const backupNLM = firstPrivateProgram + nlm

// A sharedHost runs rpcbind, and a lock manager of its own that is not registered yet.
type sharedHost struct {
	host
	kernel, ours netip.AddrPort
	stopKernel   func()
	services     []Service // the last displaces the lock manager
}

func newSharedHost(t *testing.T) *sharedHost {
	h := &sharedHost{host: newHost(t), kernel: reserve(t), ours: reserve(t)}
	h.startRpcbind(t)
	h.stopKernel, h.services = serveNull(t, h.kernel, nlm), servicesAt(h.ours)
	h.services[2].OnTCP = Displaces
	return h
}

func (h host) awaitPort(t *testing.T, prog oncrpc.ProgramNumber, want netip.AddrPort) {
	t.Helper()
	wait.Eventually(t, fmt.Sprintf("program %d is on port %d", prog, want.Port()), func() bool {
		got, _ := getPort(t.Context(), h.addr(), key{prog, 3, tcp4})
		return got == want.Port()
	})
}

// takeOver removes a program's entry with the announcer's rights, and sets it to at if that is valid.
func (h host) takeOver(t *testing.T, prog oncrpc.ProgramNumber, at netip.AddrPort) {
	c, err := h.dial(t.Context())
	must(t, err)
	defer c.Close()
	b := binding{key: key{prog, 3, tcp4}, address: universal(at)}
	for again := true; again; again = at.IsValid() && errors.Is(c.change(t.Context(), procSet, b), errDeclined) {
		must(t, c.change(t.Context(), procUnset, b))
	}
}

func TestDisplacesAndGivesBack(t *testing.T) {
	h := newSharedHost(t)
	h.set(t, nlm, h.kernel)
	crashed := h.start(t, h.services...)
	h.wantPort(t, nlm, h.ours)
	crashed.stop()
	crashed.rechecking.Wait()

	must(t, h.start(t, h.services...).Shutdown(t.Context()))
	h.wantPort(t, nlm, h.kernel)
	h.wantPort(t, backupNLM, nowhere)
	h.wantPort(t, nfs, nowhere)
}

func TestEntryInUseStays(t *testing.T) {
	h := newSharedHost(t)
	h.services[2].InUse = func() bool { return true }
	must(t, h.start(t, h.services...).Shutdown(t.Context()))
	h.wantPort(t, nlm, nowhere) // clients have nowhere else to go

	h.set(t, nlm, h.kernel)
	must(t, h.start(t, h.services...).Shutdown(t.Context()))
	h.wantPort(t, nlm, h.ours)
	h.wantPort(t, nfs, nowhere)
}

func TestDisplacedProgramComesAndGoes(t *testing.T) {
	h := newSharedHost(t)
	h.start(t, h.services...)
	h.takeOver(t, nlm, h.kernel)
	h.awaitPort(t, backupNLM, h.kernel)
	h.wantPort(t, nlm, h.ours)

	h.stopKernel()
	h.takeOver(t, nlm, nowhere)
	h.awaitPort(t, nlm, h.ours)
	h.awaitPort(t, backupNLM, nowhere)
}

func TestGivesBackToAnotherFileServer(t *testing.T) {
	h, theirs := newSharedHost(t), reserve(t)
	h.set(t, nlm, h.kernel)
	h.start(t, h.services...)
	serveNull(t, theirs, nfs)
	h.takeOver(t, nfs, theirs)
	h.awaitPort(t, nlm, h.kernel)
}

func TestDisplacingIsDeclined(t *testing.T) {
	h, kernel := newHost(t), reserve(t)
	serveNull(t, kernel, nlm)
	programs := new(registry).programs()
	programs[1].Procedures[procUnset].Handler = change(func(binding, bool) bool { return false })
	serve(t, h.addr(), programs)
	h.set(t, nlm, kernel)
	services := servicesAt(reserve(t))
	services[2].OnTCP = Displaces
	a := h.start(t, services...)
	wantProblem(t, a, Registered, "only root can take")
	wantEqual(t, "unlisted", a.Status().Unlisted, nlm)
}

func TestWaitsUntilAChangeIsOver(t *testing.T) {
	w := changeWatch{registrations: registrationsOf(servicesAt(reserve(t)))}
	k := key{nlm, 3, tcp4}
	removed, set := table{}, table{k: {key: k, address: "0.0.0.0.4.1"}}
	var got []bool
	for _, poll := range []table{set, set, set, removed, set, set} {
		got = append(got, w.due(poll))
	}
	wantEqual(t, "due", got, false, true, false, false, false, true)
}

func TestBuiltinKeepsAnEntryThatDisplaces(t *testing.T) {
	r := &registry{own: registrationsOf([]Service{{Program: nlm, Version: 4, TCP: addrs("0.0.0.0:2049"), OnTCP: Displaces}})}
	k := key{nlm, 4, tcp4}
	if !r.changes(t, localRoot, procUnset, k, "") || !r.changes(t, localRoot, procSet, k, "0.0.0.0.4.1") {
		t.Error("the kernel cannot register, so the host's mounts fail")
	}
	if slices.ContainsFunc(r.list(), func(b binding) bool { return b.address != "0.0.0.0.8.1" }) || r.find(k, true) == "" {
		t.Errorf("the table is %v", r.list())
	}
}
