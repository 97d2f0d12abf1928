package nlm

import (
	"context"
	"encoding/hex"
	"log/slog"
	"net"
	"net/netip"
	"os"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"go.uber.org/goleak"
	"golang.org/x/sys/unix"

	"github.com/nfsrdma/nfsrdma/internal/export"
	"github.com/nfsrdma/nfsrdma/internal/export/exporttest"
	"github.com/nfsrdma/nfsrdma/internal/nfs/nsm"
	"github.com/nfsrdma/nfsrdma/internal/nfs/nsm/nsmtest"
	"github.com/nfsrdma/nfsrdma/internal/storage/locks"
	"github.com/nfsrdma/nfsrdma/internal/storage/state"
	"github.com/nfsrdma/nfsrdma/internal/testing/direct"
	"github.com/nfsrdma/nfsrdma/internal/testing/wait"
	"github.com/nfsrdma/nfsrdma/oncrpc"
	"github.com/nfsrdma/nfsrdma/xdr"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

var (
	must   = exporttest.Must
	listen = netip.MustParseAddr("127.0.0.100")
)

const trusting = "$D/a 127.0.0.0/8(rw,insecure,no_root_squash)\n"

// A world is a server with the file a/f, and the hosts of its clients.
type world struct {
	*exporttest.Site
	tb     testing.TB
	hosts  []*nsmtest.Host
	dialer nsm.Dialer
	store  *state.Dir
	file   string // its handle

	// These apply from the next start.
	limit  int
	grace  time.Duration
	timing timing
	logger *slog.Logger
	lockd  Lockd

	table    *locks.Table
	monitor  *nsm.Monitor
	manager  *Manager
	mux      *oncrpc.Mux
	conn     *direct.Conn // see begin
	tcp, udp netip.AddrPort
	stop     func()
}

func newWorld(tb testing.TB, exports string, adjust ...func(*world)) *world {
	w := &world{Site: exporttest.NewSite(tb, exports, export.Config{}), tb: tb, grace: time.Hour, timing: usualTiming}
	w.timing.call, w.timing.stall = wait.Patience, wait.Patience
	w.hosts, w.dialer.PortmapPort = nsmtest.Hosts(tb, 3)
	var err error
	w.store, err = state.Open(tb.TempDir())
	must(tb, err)
	tb.Cleanup(func() {
		w.stop()
		w.store.Close()
	})
	for _, f := range adjust {
		f(w)
	}
	w.start()
	w.file = w.create("f", 0o666)
	return w
}

// create makes a file in a, and returns its handle.
func (w *world) create(name string, mode os.FileMode) (handle string) {
	return w.createIn("a", name, mode)
}

func (w *world) createIn(dir, name string, mode os.FileMode) (handle string) {
	must(w.tb, os.WriteFile(w.Path(dir+"/"+name), nil, mode))
	must(w.tb, os.Chmod(w.Path(dir+"/"+name), mode))
	call := exporttest.From("127.0.0.2:700")
	return string(w.Lookup(call, w.Mount(call, dir), name))
}

func (w *world) start() {
	var err error
	w.table = locks.New(locks.Config{Limit: w.limit, Grace: w.grace})
	w.monitor, err = nsm.Open(nsm.Config{Store: w.store, Table: w.table, Dialer: w.dialer, MayNotify: w.Policy.MayAnnounceRestart})
	must(w.tb, err)
	w.manager = New(Config{Policy: w.Policy, Table: w.table, Monitor: w.monitor, Dialer: w.dialer, Lockd: w.lockd, Logger: w.logger})
	w.manager.timing = w.timing
	w.mux = oncrpc.MuxConfig{CacheEntries: 1, HungAfter: w.timing.stall}.NewMux(w.manager.Program(), w.monitor.Program())
	w.conn = nil
	server := oncrpc.NewServer(w.mux, oncrpc.ServerConfig{})
	l, err := net.ListenTCP("tcp", &net.TCPAddr{IP: listen.AsSlice()})
	must(w.tb, err)
	u, err := net.ListenUDP("udp", &net.UDPAddr{IP: listen.AsSlice()})
	must(w.tb, err)
	w.tcp, w.udp = netip.MustParseAddrPort(l.Addr().String()), netip.MustParseAddrPort(u.LocalAddr().String())
	var serving sync.WaitGroup
	serving.Go(func() { _ = server.Serve(l) })
	serving.Go(func() { _ = server.ServeUDP(u) })
	w.monitor.Start()
	w.stop = func() {
		must(w.tb, server.Shutdown(context.Background()))
		serving.Wait()
		w.manager.Close()
		must(w.tb, w.monitor.Close())
		w.table.Close()
	}
}

// expect compares the table with entries such as "node0 exclusive" or "node1 waits".
func (w *world) expect(want ...string) {
	w.tb.Helper()
	if got := w.list(); !slices.Equal(got, want) {
		w.tb.Fatalf("the table has %q, want %q", got, want)
	}
}

func (w *world) eventually(want ...string) {
	w.tb.Helper()
	wait.Eventually(w.tb, "the table has "+strings.Join(want, ", "), func() bool { return slices.Equal(w.list(), want) })
}

func (w *world) list() (entries []string) {
	for _, e := range w.table.List() {
		switch {
		case e.Waiting:
			entries = append(entries, e.Name()+" waits")
		case e.Share != nil:
			entries = append(entries, e.Name()+" share")
		default:
			entries = append(entries, e.Name()+" "+e.Mode.String())
		}
	}
	return entries
}

// local locks the whole of a/f as a program on the server does.
func (w *world) local() (*os.File, error) {
	f, err := os.OpenFile(w.Path("a/f"), os.O_RDWR, 0)
	must(w.tb, err)
	w.tb.Cleanup(func() { f.Close() })
	return f, unix.FcntlFlock(f.Fd(), unix.F_OFD_SETLK, &unix.Flock_t{Type: unix.F_WRLCK})
}

// A process is on a client. Its args are those of its next calls.
type process struct {
	args
	*nsmtest.Host
	tb   testing.TB
	rpc  *oncrpc.Client
	cred oncrpc.Credential
}

func (w *world) dial(from *nsmtest.Host, transport oncrpc.Transport) net.Conn {
	d, to := net.Dialer{LocalAddr: &net.TCPAddr{IP: from.Addr.AsSlice()}}, w.tcp
	if transport == oncrpc.UDP {
		d.LocalAddr, to = &net.UDPAddr{IP: from.Addr.AsSlice()}, w.udp
	}
	conn, err := d.Dial(transport.String(), to.String())
	must(w.tb, err)
	return conn
}

// process wants an exclusive lock on all of a/f.
func (w *world) process(host int, transport oncrpc.Transport) *process {
	h := w.hosts[host]
	conn := w.dial(h, transport)
	p := &process{
		args: args{cookie: "c", caller: "node" + string(rune('0'+host)), handle: w.file, owner: "oh", process: 7, exclusive: true, state: 3},
		Host: h, tb: w.tb, rpc: oncrpc.NewClient(conn, oncrpc.ClientConfig{Retransmit: wait.Patience}), cred: exporttest.From("127.0.0.1:1").Cred,
	}
	w.tb.Cleanup(func() { p.rpc.Close() })
	return p
}

func (a *args) encode(procedure oncrpc.ProcedureNumber) []byte {
	if procedure > procGranted && procedure <= procGranted+asMessage {
		procedure -= asMessage
	}
	cookie, test := xdr.AppendOpaque(nil, a.cookie), xdr.Append(nil, a)
	flag, lock := test[len(cookie):][:4], test[len(cookie)+4:]
	switch procedure {
	case procTest:
		return test
	case procUnlock:
		return slices.Concat(cookie, lock)
	case procCancel:
		return slices.Concat(xdr.AppendBool(cookie, a.block), flag, lock)
	case procShare, procUnshare:
		return xdr.AppendBool(xdr.AppendUint32(xdr.AppendUint32(slices.Concat(cookie, lock[:len(lock)-20]), a.share.Deny), a.share.Access), a.reclaim)
	case procFreeAll:
		return xdr.AppendUint32(xdr.AppendOpaque(nil, a.caller), a.state)
	}
	return xdr.AppendUint32(xdr.AppendBool(a.encode(procCancel), a.reclaim), a.state)
}

func (p *process) raw(procedure oncrpc.ProcedureNumber, args []byte, reply *oncrpc.Reply) error {
	ctx, cancel := context.WithTimeout(context.Background(), wait.Patience)
	defer cancel()
	req := callTo(procedure, args)
	req.Cred = p.cred
	return p.rpc.Do(ctx, req, reply)
}

// send waits for the reply, and returns its results.
func (p *process) send(procedure oncrpc.ProcedureNumber) []byte {
	p.tb.Helper()
	var reply oncrpc.Reply
	must(p.tb, p.raw(procedure, p.encode(procedure), &reply))
	return reply.Results
}

func (p *process) check(results []byte, want status) {
	p.tb.Helper()
	d := xdr.NewDecoder(results)
	if got := decodeResult(&d); d.Err() != nil || got != (result{cookie: p.cookie, status: want}) {
		p.tb.Fatalf("got %+v, %v; want status %d", got, d.Err(), want)
	}
}

func (p *process) do(procedure oncrpc.ProcedureNumber, want status) {
	p.tb.Helper()
	p.check(p.send(procedure), want)
}

// message is do in the other form.
func (p *process) message(procedure oncrpc.ProcedureNumber, want status) {
	p.tb.Helper()
	p.send(procedure + asMessage)
	c := p.Expect(ProgramNumber, procedure+asResult)
	c.Reply(nil)
	p.check(c.Args, want)
}

func (p *process) wait() {
	p.tb.Helper()
	p.block = true
	p.do(procLock, blocked)
}

// offered returns the next callback, which must be what Linux looks for, and its cookie.
func (p *process) offered(procedure oncrpc.ProcedureNumber) (nsmtest.Call, string) {
	p.tb.Helper()
	c := p.Expect(ProgramNumber, procedure)
	var got args
	err := xdr.Parse(c.Args, &got)
	want := p.args
	want.cookie, want.block, want.state = got.cookie, false, 0
	if err != nil || got != want || c.Peer.Addr() != listen {
		p.tb.Fatalf("%v offers %+v, want %+v", c.Peer, got, want)
	}
	return c, got.cookie
}

func (p *process) answer(s status) {
	p.tb.Helper()
	c, cookie := p.offered(procGranted)
	c.Reply(result{cookie: cookie, status: s}.append(nil))
}

func unhex(tb testing.TB, s string) []byte {
	b, err := hex.DecodeString(strings.ReplaceAll(s, " ", ""))
	must(tb, err)
	return b
}
