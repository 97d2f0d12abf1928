package nlm

import (
	"bytes"
	"context"
	"errors"
	"net/netip"
	"syscall"
	"testing"

	"github.com/nfsrdma/nfsrdma/internal/export/exporttest"
	"github.com/nfsrdma/nfsrdma/internal/nfs/lockd"
	"github.com/nfsrdma/nfsrdma/oncrpc"
	"github.com/nfsrdma/nfsrdma/xdr"
)

// A fakeLockd keeps what it is sent, and then fails with err.
type fakeLockd struct {
	err error
	got chan forwarded
}

type forwarded struct {
	from, to netip.Addr
	message  []byte
}

func (f fakeLockd) Forward(_ context.Context, from, to netip.Addr, message []byte) error {
	f.got <- forwarded{from, to, message}
	return f.err
}

// besideLockd returns a server, and a process on a host that it exports nothing to.
func besideLockd(t *testing.T, err error) (fakeLockd, *process) {
	kernel := fakeLockd{err, make(chan forwarded, 2*maxRelays)}
	w := newWorld(t, "$D/a 127.0.0.2(rw,insecure,no_root_squash)\n", func(w *world) { w.lockd = kernel })
	return kernel, w.process(1, oncrpc.TCP)
}

func TestCallbacksReachLockdAsTheirSender(t *testing.T) {
	kernel, nas := besideLockd(t, nil)
	for _, procedure := range []oncrpc.ProcedureNumber{procGranted, procGranted + asMessage} {
		var reply oncrpc.Reply
		must(t, nas.raw(procedure, append(xdr.Append(nil, &nas.args), "more"...), &reply))
		if procedure == procGranted {
			nas.check(reply.Results, granted)
		}
		got := <-kernel.got
		var header oncrpc.CallHeader
		args, err := header.Parse(got.message)
		if err != nil || got.from != nas.Addr || got.to != listen || header.Procedure != procedure || !bytes.Equal(args, xdr.Append(nil, &nas.args)) {
			t.Errorf("procedure %d reaches lockd as %+v: %v", procedure, got, err)
		}
	}
}

func TestOnlyCallbacksReachLockd(t *testing.T) {
	kernel, nas := besideLockd(t, nil)
	const procStatdCallback oncrpc.ProcedureNumber = 16 // which lockd takes from loopback only
	for procedure := range procFreeAll + 2 {
		if procedure == procGranted || procedure == procGranted+asMessage {
			continue
		}
		err := nas.raw(procedure, xdr.Append(nil, &nas.args), new(oncrpc.Reply))
		if len(kernel.got) > 0 || procedure == procStatdCallback && !errors.Is(err, oncrpc.ProcUnavail) {
			t.Fatalf("procedure %d gives %v, and %d calls to lockd", procedure, err, len(kernel.got))
		}
	}
}

func TestCallbackThatCannotBePassedOnIsDenied(t *testing.T) {
	for _, cause := range []error{lockd.ErrAbsent, syscall.EADDRNOTAVAIL} {
		_, nas := besideLockd(t, cause)
		var reply oncrpc.Reply
		must(t, nas.raw(procGranted, xdr.Append(nil, &nas.args), &reply))
		nas.check(reply.Results, denied)
	}
	_, nas := besideLockd(t, syscall.EADDRNOTAVAIL)
	for range maxRelays + 1 { // none stays counted
		must(t, nas.raw(procGranted+asMessage, xdr.Append(nil, &nas.args), new(oncrpc.Reply)))
		c := nas.Expect(ProgramNumber, procGranted+asResult)
		c.Reply(nil)
		nas.check(c.Args, denied)
	}
}

func TestProbe(t *testing.T) {
	w := newWorld(t, trusting)
	p := w.process(0, oncrpc.TCP)
	must(t, Probe(t.Context(), p.rpc, w.Mount(exporttest.From("127.0.0.2:700"), "a")))
	if Probe(t.Context(), p.rpc, []byte("another server's")) == nil {
		t.Error("a handle that the server does not know passes")
	}
}
