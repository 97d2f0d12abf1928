package nsm

import (
	"bytes"
	"cmp"
	"errors"
	"io/fs"
	"net/netip"
	"os"
	"path/filepath"
	"slices"
	"sync"
	"syscall"
	"testing"
	"time"

	"go.uber.org/goleak"

	"github.com/nfsrdma/nfsrdma/internal/nfs/nsm/nsmtest"
	"github.com/nfsrdma/nfsrdma/internal/storage/locks"
	"github.com/nfsrdma/nfsrdma/internal/storage/state"
	"github.com/nfsrdma/nfsrdma/internal/testing/wait"
	"github.com/nfsrdma/nfsrdma/oncrpc"
	"github.com/nfsrdma/nfsrdma/xdr"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

func is(t testing.TB, err, want error) {
	t.Helper()
	if !errors.Is(err, want) {
		t.Fatalf("got %v, want %v", err, want)
	}
}

// A disk holds the record, and can fail.
type disk struct {
	mu      sync.Mutex
	content []byte
	writes  int
	failure error
}

func (d *disk) Read(string) ([]byte, error) {
	d.mu.Lock()
	defer d.mu.Unlock()
	if d.content == nil {
		return nil, fs.ErrNotExist
	}
	return d.content, nil
}

func (d *disk) Write(_ string, content []byte) error {
	d.mu.Lock()
	defer d.mu.Unlock()
	if d.failure == nil {
		d.content, d.writes = content, d.writes+1
	}
	return d.failure
}

// crash returns the disk as a power cut would leave it.
func (d *disk) crash() *disk {
	content, _ := d.Read("")
	return &disk{content: content}
}

func (d *disk) peers(t *testing.T) []Peer {
	r, err := load(d)
	is(t, err, nil)
	return r.peers
}

func (d *disk) expect(t *testing.T, want ...Peer) {
	t.Helper()
	if got := d.peers(t); !slices.Equal(got, want) {
		t.Fatalf("on record: %v, want %v", got, want)
	}
}

type server struct {
	*Monitor
	t    *testing.T
	disk *disk
	file locks.File
	next int64
}

type onlyOwner struct{}

func (onlyOwner) Process() uint32 { return 0 }

type descriptor struct{ *os.File }

func (d descriptor) Fd() int { return int(d.File.Fd()) }

// start needs cfg.Dialer if anyone is on record. Without cfg.Table, a grace period lasts an hour.
func start(t *testing.T, d *disk, cfg Config) *server {
	path := filepath.Join(t.TempDir(), "f")
	cfg.Store, cfg.Table = d, cmp.Or(cfg.Table, locks.New(locks.Config{Grace: time.Hour}))
	m, err := Open(cfg)
	is(t, err, nil)
	m.Start()
	t.Cleanup(func() {
		is(t, m.Close(), nil)
		cfg.Table.Close()
	})
	return &server{Monitor: m, t: t, disk: d, file: locks.File{Key: "f", Open: func(bool) (locks.Descriptor, error) {
		f, err := os.OpenFile(path, os.O_RDWR|os.O_CREATE, 0o600)
		return descriptor{f}, err
	}}}
}

func (s *server) lock(p Peer, name Hostname, state State) {
	s.t.Helper()
	s.next += 2
	l := locks.Lock{Owner: locks.Owner{Client: locks.Client{Addr: p.Client, ClientID: name}, OwnerID: onlyOwner{}}, Range: locks.Range{First: s.next, Last: s.next}, Mode: locks.Shared}
	is(s.t, s.Watch(p, name, state, func() error { return s.cfg.Table.Lock(s.file, l, nil) }), nil)
}

func (s *server) expectHolders(want ...string) {
	s.t.Helper()
	var got []string
	for _, e := range s.cfg.Table.List() {
		got = append(got, e.Name())
	}
	if !slices.Equal(got, want) {
		s.t.Fatalf("held by %q, want %q", got, want)
	}
}

func (s *server) call(from netip.Addr, procedure oncrpc.ProcedureNumber, args []byte) ([]byte, error) {
	var reply oncrpc.Reply
	err := s.Program().Procedures[procedure].Handler.ServeRPC(&oncrpc.Call{Origin: oncrpc.Origin{Peer: netip.AddrPortFrom(from, 700)}, Args: args}, &reply)
	return reply.Results, err
}

func (s *server) hear(from netip.Addr, name string, state State) {
	_, err := s.call(from, 6, xdr.AppendUint32(xdr.AppendOpaque(nil, name), state))
	is(s.t, err, nil)
}

var (
	here, floating = netip.MustParseAddr("127.0.0.1"), netip.MustParseAddr("127.0.0.100")
	first, second  = Peer{netip.MustParseAddr("127.0.0.2"), here}, Peer{netip.MustParseAddr("127.0.0.3"), floating}
)

func recorded(state State, peers ...Peer) *disk {
	return &disk{content: record{state: state, peers: peers}.format()}
}

func TestRecordedBeforeFirstLock(t *testing.T) {
	s := start(t, &disk{failure: syscall.ENOSPC}, Config{})
	err := s.Watch(first, "a", 1, func() error { panic("locked without a record") })
	is(t, err, ErrRecord)
	s.disk.failure = nil
	is(t, s.Watch(first, "a", 1, func() error { s.disk.expect(t, first); return nil }), nil)
	s.lock(first, "a", 1)
	if s.disk.writes != 1 {
		t.Errorf("%d writes for one client", s.disk.writes)
	}
}

func TestRestart(t *testing.T) {
	hosts, port := nsmtest.Hosts(t, 3)
	cfg := Config{Dialer: Dialer{port}}
	s := start(t, new(disk), cfg)
	if s.grace.Active() {
		t.Fatal("a grace period without holders")
	}
	s.lock(first, "a", 1)
	s.lock(second, "b", 1)

	hosts[1].Hidden.Store(true)
	s = start(t, s.disk.crash(), cfg)
	if !s.grace.Active() || !s.MayReclaim(first.Client) || s.MayReclaim(hosts[2].Addr) {
		t.Fatal("the wrong clients may reclaim")
	}
	state := hosts[0].Notified(here)
	wait.Eventually(t, "both transports have failed", func() bool { return hosts[1].Lookups.Load() >= 2 })
	hosts[1].Hidden.Store(false)
	hosts[1].Notified(floating)

	// A crash within the grace period forgets nobody.
	s = start(t, s.disk.crash(), cfg)
	if again := hosts[0].Notified(here); again <= state {
		t.Errorf("state %d follows %d", again, state)
	}
	s.disk.expect(t, first, second)
	if n := hosts[2].Lookups.Load(); n != 0 {
		t.Errorf("a host without locks got %d calls", n)
	}
}

func TestWhoFailsToReclaimIsForgotten(t *testing.T) {
	hosts, port := nsmtest.Hosts(t, 2)
	table := locks.New(locks.Config{Grace: time.Millisecond})
	table.Grace().Hold() // until the first has reclaimed
	s := start(t, recorded(3, first, second), Config{Dialer: Dialer{port}, Table: table})
	hosts[0].Notified(here)
	s.lock(first, "a", 1)
	table.Grace().Start()
	wait.Eventually(t, "grace ends", func() bool { return !s.grace.Active() })
	s.disk.expect(t, first)
	if s.MayReclaim(first.Client) {
		t.Error("a reclaim is allowed after the grace period")
	}
}

func TestIdleClientsLeaveTheRecord(t *testing.T) {
	s := start(t, new(disk), Config{Linger: time.Millisecond})
	s.lock(first, "a", 1)
	is(t, s.Watch(second, "b", 1, func() error { return nil }), nil)
	wait.Eventually(t, "one is left", func() bool { return len(s.disk.peers(t)) == 1 })
	s.disk.expect(t, first)

	s = start(t, new(disk), Config{})
	s.lock(first, "a", 1)
	is(t, s.Watch(second, "b", 1, func() error { return nil }), nil)
	is(t, s.Close(), nil)
	s.disk.expect(t, first)
}

func TestClientRestart(t *testing.T) {
	s := start(t, new(disk), Config{})
	s.lock(first, "gpu1", 3)
	s.lock(first, "behind-nat.example.org", 3)
	s.lock(second, "gpu2", 3)
	all := []string{"gpu1", "behind-nat.example.org", "gpu2"}

	s.hear(second.Client, "gpu1", 5)
	s.hear(second.Client, first.Client.String(), 5)
	s.hear(netip.MustParseAddr("127.0.0.9"), "gpu1", 5)
	s.hear(first.Client, "behind-nat.example.net", 5)
	s.hear(first.Client, "gpu1", 3) // from the boot in which it locked
	s.expectHolders(all...)

	s.hear(first.Client, "GPU1.example.org", 5)
	s.expectHolders(all[1:]...)
	s.lock(first, "gpu1", 5)
	s.hear(first.Client, "gpu1", 5) // repeated
	s.hear(first.Client, "behind-nat", 1)
	s.expectHolders("gpu2", "gpu1")

	s.lock(second, "gpu2", 1) // delayed
	s.expectHolders("gpu2", "gpu1", "gpu2")
	s.lock(second, "gpu2", 5) // its notification was lost
	s.expectHolders("gpu1", "gpu2")
}

func TestReleaseEndsGrace(t *testing.T) {
	_, port := nsmtest.Hosts(t, 2)
	s := start(t, recorded(3, first, second), Config{Dialer: Dialer{port}})
	s.lock(first, "a", 1)
	for _, step := range []struct {
		addr           netip.Addr
		items          int
		known, inGrace bool
	}{{here, 0, false, true}, {first.Client, 1, true, true}, {second.Client, 0, true, false}} {
		items, known, err := s.Release(step.addr)
		if err != nil || items != step.items || known != step.known || s.grace.Active() != step.inGrace {
			t.Fatalf("got %d, %v, %v, %v; want %+v", items, known, err, s.grace.Active(), step)
		}
	}
	s.disk.expect(t)
}

func TestAdopt(t *testing.T) {
	hosts, port := nsmtest.Hosts(t, 2)
	s := start(t, new(disk), Config{Dialer: Dialer{port}})
	s.lock(first, "a", 1)
	elsewhere := Peer{first.Client, netip.MustParseAddr("192.0.2.77")}
	const deadState = 1<<31 - 101
	dead := recorded(deadState, second, elsewhere)

	adopted, left, err := s.Adopt(dead, netip.Addr.IsLoopback)
	if err != nil || !slices.Equal(adopted, []Peer{second}) || !slices.Equal(left, []Peer{elsewhere}) {
		t.Fatalf("adopted %v and left %v: %v", adopted, left, err)
	}
	if state := hosts[1].Notified(floating); state <= deadState {
		t.Errorf("the client may have seen state %d", state)
	}
	if !s.grace.Active() || !s.MayReclaim(second.Client) || s.MayReclaim(first.Client) || hosts[0].Lookups.Load() != 0 {
		t.Error("the wrong clients may reclaim")
	}
	s.expectHolders("a")
	s.disk.expect(t, first, second)
	dead.expect(t, elsewhere)

	s = start(t, new(disk), Config{Dialer: Dialer{port}})
	if adopted, _, err := s.Adopt(dead, netip.Addr.IsLoopback); err != nil || adopted != nil || s.grace.Active() {
		t.Errorf("adopted %v without its address: %v", adopted, err)
	}
}

func TestHiddenFromOwnHost(t *testing.T) {
	s := start(t, new(disk), Config{})
	_, err := s.call(here, 0, nil)
	is(t, err, oncrpc.ProgUnavail)
	remote := netip.MustParseAddr("192.0.2.1")
	_, err = s.call(remote, 0, nil)
	is(t, err, nil)
	results, err := s.call(remote, 1, []byte("\x00\x00\x00\x01a\x00\x00\x00"))
	if want := xdr.AppendUint32(make([]byte, 4), s.state); err != nil || !bytes.Equal(results, want) {
		t.Errorf("STAT gives %x, %v", results, err)
	}
}

// golden is format 1, which every later release must read.
const golden = "nfsrdmad holders 1\nstate 7\nclient 192.0.2.5 server 192.0.2.1\nclient fe80::5%eth0 server fe80::1%eth0\nend\n"

func TestRecordFormat(t *testing.T) {
	dir, err := state.Open(t.TempDir())
	is(t, err, nil)
	defer dir.Close()
	is(t, dir.Write("holders", []byte(golden)), nil)
	r, err := load(dir)
	if err != nil || r.state != 7 || len(r.peers) != 2 || r.peers[0] != (Peer{netip.MustParseAddr("192.0.2.5"), netip.MustParseAddr("192.0.2.1")}) {
		t.Fatalf("read %v, %v", r, err)
	}
	refused := func(text string, want error) {
		d := &disk{content: []byte(text)}
		_, err := Open(Config{Store: d, Table: locks.New(locks.Config{})})
		if is(t, err, want); d.writes != 0 {
			t.Fatalf("%q is overwritten", text)
		}
	}
	refused("nfsrdmad holders 2\nanything", state.ErrNewer)
	for n := range len(golden) {
		refused(golden[:n], state.ErrDamaged)
	}
}

func FuzzRecord(f *testing.F) {
	f.Add([]byte(golden))
	f.Add([]byte(goldenHosts))
	f.Add([]byte("nfsrdmad holders 1\nstate 7\nclient invalid IP server x\nend\n"))
	f.Fuzz(func(t *testing.T, text []byte) {
		r, err := parseRecord(text)
		if err != nil && !errors.Is(err, state.ErrDamaged) && !errors.Is(err, state.ErrNewer) {
			t.Fatal(err)
		}
		for _, p := range r.peers {
			if !p.Client.IsValid() || !p.Server.IsValid() {
				t.Fatalf("accepted %v", p)
			}
		}
	})
}

func FuzzProgram(f *testing.F) {
	f.Add([]byte("\x00\x00\x00\x01a\x00\x00\x00\x00\x00\x00\x05"))
	f.Add([]byte("\xff\xff\xff\xff"))
	f.Fuzz(func(t *testing.T, args []byte) {
		s := start(t, new(disk), Config{})
		s.lock(first, "a", 3)
		s.lock(second, "b", 3)
		for _, procedure := range []oncrpc.ProcedureNumber{procStat, procNotify} {
			if _, err := s.call(second.Client, procedure, args); err != nil {
				is(t, err, oncrpc.GarbageArgs)
			}
		}
		if len(s.Holders(first.Client)) == 0 {
			t.Fatal("one host freed another's lock")
		}
	})
}
