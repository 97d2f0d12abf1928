package nlm

import (
	"bytes"
	"encoding/hex"
	"errors"
	"os"
	"slices"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/nfsrdma/nfsrdma/internal/export/exporttest"
	"github.com/nfsrdma/nfsrdma/internal/storage/locks"
	"github.com/nfsrdma/nfsrdma/internal/testing/wait"
	"github.com/nfsrdma/nfsrdma/oncrpc"
	"github.com/nfsrdma/nfsrdma/xdr"
)

type exchange struct {
	procedure     oncrpc.ProcedureNumber
	args, results string
}

// exchanges are written from RFC 1813, appendix II, and follow one another.
func exchanges(handle string) []exchange {
	const (
		cookie  = "00000003 c00c1e00 "
		yes, no = "00000001 ", "00000000 "
		span    = "0000000100000000 0000000000000200 "
	)
	party := "00000005 6770753031000000 " + hex.EncodeToString(xdr.AppendOpaque(nil, handle)) // gpu01
	seven, eight := party+"00000003 37406700 ", party+"00000003 38406700 "                    // 7@g, 8@g
	mine, theirs := seven+"00000007 "+span, eight+"00000008 "+span
	return []exchange{
		{1, cookie + yes + mine, cookie + "00000000"},
		{2, cookie + no + yes + mine + no + "00000009", cookie + "00000000"},
		{1, cookie + no + theirs, cookie + "00000001" + yes + "00000007 00000000" + span},
		{2, cookie + no + no + theirs + no + "00000009", cookie + "00000001"},
		{22, cookie + yes + no + theirs + no + "00000009", cookie + "00000001"},
		{2, cookie + yes + no + theirs + no + "00000009", cookie + "00000003"},
		{3, cookie + yes + no + theirs, cookie + "00000000"},
		{4, cookie + mine, cookie + "00000000"},
		{22, cookie + no + no + theirs + no + "00000009", cookie + "00000000"},
		{20, cookie + seven + "00000002 00000001" + no, cookie + "00000000 00000000"},
		{20, cookie + eight + "00000000 00000002" + no, cookie + "00000001 00000000"},
		{21, cookie + seven + "00000002 00000001" + no, cookie + "00000000 00000000"},
		{20, cookie + eight + "00000000 00000002" + no, cookie + "00000000 00000000"},
		{15, cookie + "00000000", ""},
		{23, "00000005 6770753031000000 0000000b", ""},
	}
}

var transports = []oncrpc.Transport{oncrpc.TCP, oncrpc.UDP}

func TestWire(t *testing.T) {
	w := newWorld(t, trusting)
	for _, transport := range transports {
		p := w.process(0, transport)
		for i, x := range exchanges(w.file) {
			args := unhex(t, x.args)
			var reply oncrpc.Reply
			if err := p.raw(x.procedure, args[:len(args)-4], &reply); !errors.Is(err, oncrpc.GarbageArgs) {
				t.Fatalf("%v, step %d, cut short: %v", transport, i, err)
			}
			if err := p.raw(x.procedure, args, &reply); err != nil || !bytes.Equal(reply.Results, unhex(t, x.results)) {
				t.Fatalf("%v, step %d: got %x, %v; want %s", transport, i, reply.Results, err, x.results)
			}
		}
		w.expect()
	}
}

func FuzzProgram(f *testing.F) {
	w := newWorld(f, trusting)
	for _, x := range exchanges(w.file) {
		f.Add(uint8(x.procedure), unhex(f, x.args))
		f.Add(uint8(x.procedure+asMessage), unhex(f, x.args))
	}
	w.hosts[0].Hidden.Store(true)
	program := w.manager.Program()
	f.Fuzz(func(t *testing.T, procedure uint8, args []byte) {
		call := exporttest.From("127.0.0.2:700")
		call.Local = w.tcp
		_, _, err := exporttest.NewCaller(t, program, call).Raw(oncrpc.ProcedureNumber(procedure), args)
		if err != nil && !errors.Is(err, oncrpc.GarbageArgs) && !errors.Is(err, oncrpc.ProcUnavail) {
			t.Fatal(err)
		}
		w.table.Release(w.table.Clients(call.Peer.Addr())...)
	})
}

func TestWaiterIsCalledBack(t *testing.T) {
	for _, transport := range transports {
		w := newWorld(t, trusting)
		a, b, c := w.process(0, transport), w.process(1, transport), w.process(2, transport)
		b.offset, b.length = 5, 10
		a.do(procLock, granted)
		b.wait()
		c.wait()
		b.wait()
		a.do(procUnlock, granted)
		b.answer(denied)
		c.answer(granted)
		c.do(procCancel, denied) // too late
		w.expect("node2 exclusive")
	}
}

func TestMessages(t *testing.T) {
	for _, transport := range transports {
		w := newWorld(t, trusting)
		a, b, c := w.process(0, transport), w.process(1, transport), w.process(2, transport)
		b.block, c.block = true, true
		a.message(procLock, granted)
		b.message(procTest, denied)
		b.message(procLock, blocked)
		b.message(procCancel, granted)
		b.message(procLock, blocked)
		c.message(procLock, blocked)
		a.message(procUnlock, granted)
		respond := func(p *process, cookie string, s status) {
			must(t, p.raw(procGranted+asResult, result{cookie: cookie, status: s}.append(nil), new(oncrpc.Reply)))
		}
		_, cookie := b.offered(procGranted + asMessage)
		respond(b, cookie, denied)
		_, cookie = c.offered(procGranted + asMessage)
		respond(a, cookie, denied) // not its business
		respond(c, cookie, granted)
		c.message(procTest, granted)
		w.expect("node2 exclusive")
	}
}

func TestLocalProgram(t *testing.T) {
	w := newWorld(t, trusting)
	a := w.process(0, oncrpc.TCP)
	f, err := w.local()
	must(t, err)
	a.do(procTest, denied)
	a.do(procLock, denied)
	a.wait()
	f.Close()
	a.answer(granted)
	// This drops the filesystem's cached descriptors.
	w.Reload("$D/b 127.0.0.0/8(rw,insecure)\n")
	if _, err := w.local(); !errors.Is(err, unix.EAGAIN) {
		t.Fatalf("a local program gets %v", err)
	}
}

func TestUnreachableWaiter(t *testing.T) {
	for _, asksAgain := range []bool{true, false} {
		w := newWorld(t, trusting, func(w *world) {
			if !asksAgain {
				w.timing.patience = 0
			}
		})
		a, b := w.process(0, oncrpc.TCP), w.process(1, oncrpc.TCP)
		b.Hidden.Store(true)
		a.do(procLock, granted)
		b.wait()
		a.do(procUnlock, granted)
		if !asksAgain {
			w.eventually()
			continue
		}
		a.do(procLock, denied)
		b.do(procLock, granted)
		w.manager.running.Wait()
		w.expect("node1 exclusive")
	}
}

func TestLostAnswerKeepsTheLock(t *testing.T) {
	w := newWorld(t, trusting)
	a, b := w.process(0, oncrpc.TCP), w.process(1, oncrpc.TCP)
	a.do(procLock, granted)
	b.wait()
	a.do(procUnlock, granted)
	call, _ := b.offered(procGranted)
	call.Reply(nil)
	b.answer(denied) // it has the lock, and so no longer waits
	w.manager.running.Wait()
	w.expect("node1 exclusive")
}

// A CANCEL that was answered while GRANTED is on its way would let that GRANTED end
// the process's next wait.
func TestCancelWaitsForCallback(t *testing.T) {
	w := newWorld(t, trusting)
	a, b := w.process(0, oncrpc.TCP), w.process(1, oncrpc.TCP)
	a.do(procLock, granted)
	b.wait()
	a.do(procUnlock, granted)
	call, cookie := b.offered(procGranted)
	var reply oncrpc.Reply
	cancelled := make(chan error)
	go func() { cancelled <- b.raw(procCancel, b.encode(procCancel), &reply) }()
	wait.Eventually(t, "CANCEL is queued behind the callback", func() bool { return slices.Equal(w.queued(), []int{2}) })
	select {
	case err := <-cancelled:
		t.Fatal("CANCEL was answered first:", err)
	default:
	}
	call.Reply(result{cookie: cookie, status: denied}.append(nil))
	must(t, <-cancelled)
	b.check(reply.Results, granted)
	w.expect()
}

func TestLostCallLeavesItsQueue(t *testing.T) {
	w := newWorld(t, trusting)
	a, task := w.process(0, oncrpc.TCP), w.manager.Program().Procedures[procLock].NewTask()
	_, err := task.Plan(w.callOf(a, 1, procLock))
	must(t, err)
	w.busy(1)
	task.Release()
	a.do(procLock, granted)
}

func TestOwners(t *testing.T) {
	w := newWorld(t, trusting)
	a := w.process(0, oncrpc.TCP)
	a.do(procLock, granted)
	for _, change := range []func(*process){
		func(p *process) { p.process++ },
		func(p *process) { p.caller = "behind the same router" },
		func(p *process) { *p = *w.process(1, oncrpc.TCP); p.caller = a.caller },
	} {
		other := *a
		change(&other)
		other.do(procUnlock, granted)
		other.do(procLock, denied)
	}
	// The same numbers on another address of the server are another process.
	call := exporttest.From("127.0.0.2:700")
	call.Local = call.Peer
	results, _, err := exporttest.NewCaller(t, w.manager.Program(), call).Raw(procLock, a.encode(procLock))
	must(t, err)
	a.check(results, denied)

	b := w.process(1, oncrpc.TCP)
	b.caller = a.caller
	b.send(procFreeAll)
	w.expect("node0 exclusive")
}

func TestRefusals(t *testing.T) {
	w := newWorld(t, trusting, func(w *world) { w.limit = 2 })
	try := func(change func(*process), want status) {
		t.Helper()
		p := w.process(0, oncrpc.TCP)
		change(p)
		p.do(procLock, want)
		w.expect()
	}
	try(func(p *process) { p.offset = 1 << 63 }, tooBig)
	try(func(p *process) { p.offset, p.length = 2, 1<<64-1 }, tooBig)
	try(func(p *process) { p.handle = "" }, staleHandle)
	try(func(p *process) { p.handle = w.file[:len(w.file)-4] + "fake" }, staleHandle)
	try(func(p *process) { p.handle = string(w.Mount(exporttest.From("127.0.0.2:700"), "a")) }, failed)
	try(func(p *process) { p.reclaim = true }, deniedGracePeriod)

	a, b := w.process(0, oncrpc.TCP), w.process(1, oncrpc.TCP)
	a.length, b.length, b.offset = 1, 1, 1
	a.do(procLock, granted)
	b.do(procLock, granted)
	a.offset, b.offset, b.block = 1, 0, true
	a.wait()
	b.do(procLock, deadlock)
	a.offset = 9
	a.do(procLock, deniedNoLocks)
}

func TestExportRules(t *testing.T) {
	w := newWorld(t, "$D/a 127.0.0.2(ro,insecure) 127.0.0.3(rw,secure)\n")
	reader, unprivileged, stranger := w.process(0, oncrpc.TCP), w.process(1, oncrpc.TCP), w.process(2, oncrpc.UDP)
	reader.do(procLock, readOnly)
	reader.do(procTest, granted)
	reader.share.Access = locks.Write
	reader.do(procShare, readOnly)
	reader.exclusive = false
	reader.do(procLock, granted)
	reader.do(procUnlock, granted)

	stranger.do(procLock, failed)
	stranger.do(procTest, failed)
	stranger.send(procLock + asMessage)
	if w.manager.running.Wait(); stranger.Lookups.Load() != 0 {
		t.Error("a stranger was called")
	}

	call := exporttest.From("127.0.0.3:700")
	call.Local = w.tcp
	kernel := func(procedure oncrpc.ProcedureNumber) {
		results, _, err := exporttest.NewCaller(t, w.manager.Program(), call).Raw(procedure, unprivileged.encode(procedure))
		must(t, err)
		unprivileged.check(results, granted)
	}
	unprivileged.do(procLock, failed)
	kernel(procLock)
	unprivileged.do(procUnlock, failed)
	unprivileged.send(procFreeAll)
	w.expect("node1 exclusive")
	w.Reload("$D/b 127.0.0.2(rw)\n")
	kernel(procUnlock)
	w.expect()
}

func TestFilePermissions(t *testing.T) {
	w := newWorld(t, trusting)
	p := w.process(0, oncrpc.TCP)
	p.handle = w.create("mine", 0o400)
	p.do(procLock, granted) // as its owner may write it
	must(t, os.Remove(w.Path("a/mine")))
	p.do(procUnlock, granted)
	w.expect()
	if !w.Policy.FS().Impersonates() {
		return // every caller is the owner
	}
	p.cred.UID, p.cred.GID = 4242, 4242
	for _, c := range []struct {
		mode                    os.FileMode
		test, shared, exclusive status
	}{{0o600, failed, failed, failed}, {0o644, granted, granted, failed}, {0o622, granted, failed, granted}} {
		p.handle = w.create(c.mode.String(), c.mode)
		p.do(procTest, c.test)
		p.exclusive = false
		p.do(procLock, c.shared)
		p.exclusive = true
		p.do(procLock, c.exclusive)
	}
	p.handle = w.create("secret", 0o600)
	w.Reload("$D/a 127.0.0.0/8(rw,insecure,insecure_locks)\n")
	p.do(procLock, granted)
}

// A client's lock manager uses AUTH_SYS, whatever its mount does.
func TestLocksOnAnExportForKerberos(t *testing.T) {
	for _, flavors := range []string{"sec=krb5p,rw", "sec=sys,ro,sec=krb5p,rw"} {
		w := newWorld(t, trusting)
		p := w.process(0, oncrpc.TCP)
		w.Reload("$D/a 127.0.0.0/8(insecure,no_root_squash," + flavors + ")\n")
		p.do(procLock, granted)
		w.expect("node0 exclusive")
	}
}

func TestRecovery(t *testing.T) {
	w := newWorld(t, trusting)
	w.process(0, oncrpc.TCP).do(procLock, granted)
	w.process(1, oncrpc.TCP).wait()
	w.stop()
	w.start()

	a, b, stranger := w.process(0, oncrpc.TCP), w.process(1, oncrpc.TCP), w.process(2, oncrpc.TCP)
	a.Notified(listen)
	b.Notified(listen)
	for _, procedure := range []oncrpc.ProcedureNumber{procTest, procLock, procCancel, procUnlock, procShare, procUnshare, procNonMonitoredLock} {
		b.do(procedure, deniedGracePeriod)
	}
	a.reclaim, stranger.reclaim = true, true
	stranger.do(procLock, deniedGracePeriod)
	a.do(procLock, granted)
	w.expect("node0 exclusive")

	w.stop()
	w.grace = time.Millisecond
	w.start()
	wait.Eventually(t, "grace ends", func() bool { return !w.table.Grace().Active() })
	b = w.process(1, oncrpc.TCP)
	b.do(procLock, granted)
	b.do(procUnlock, granted)

	// The first client has missed its chance, and does not get another.
	w.stop()
	w.grace = time.Hour
	w.start()
	a = w.process(0, oncrpc.TCP)
	a.reclaim = true
	a.do(procLock, deniedGracePeriod)
	w.process(1, oncrpc.TCP).do(procLock, granted)
}

func TestReclaimWaitsForItsFilesystem(t *testing.T) {
	w := newWorld(t, trusting)
	w.process(0, oncrpc.TCP).do(procLock, granted)
	w.stop()
	w.Reload("$D/a 127.0.0.0/8(rw,insecure,no_root_squash,mountpoint)\n")
	w.start()
	a := w.process(0, oncrpc.TCP)
	a.reclaim = true
	call, task := w.callOf(a, 1, procLock), w.manager.Program().Procedures[procLock].NewTask()
	_, err := task.Plan(call) // the first try goes by the exports of this moment
	must(t, err)
	defer task.Release()
	w.Reload(trusting)
	var reply oncrpc.Reply
	must(t, task.ServeRPC(call, &reply))
	a.check(reply.Results, granted)
}

func TestReclaimWithoutItsFilesystemIsNotRefusedEarly(t *testing.T) {
	const limit = 2 * reclaimPause
	w := newWorld(t, trusting)
	w.process(0, oncrpc.TCP).do(procLock, granted)
	w.stop()
	w.Reload("$D/a 127.0.0.0/8(rw,insecure,no_root_squash,mountpoint)\n")
	w.timing.reclaim = limit.Seconds() / w.grace.Seconds()
	w.start()
	a := w.process(0, oncrpc.TCP)
	a.reclaim = true
	a.do(procLock, deniedGracePeriod)
	if passed, _ := w.table.Grace().Progress(); passed < limit {
		t.Errorf("refused after %v, want %v", passed, limit)
	}
}

func TestClientRestartWakesWaiter(t *testing.T) {
	w := newWorld(t, trusting)
	a, b := w.process(0, oncrpc.TCP), w.process(1, oncrpc.TCP)
	a.do(procLock, granted)
	b.wait()
	a.state, a.handle = a.state+2, w.create("g", 0o666)
	a.do(procLock, granted)
	b.answer(granted)
	w.expect("node1 exclusive", "node0 exclusive")
}
