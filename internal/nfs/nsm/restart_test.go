package nsm

import (
	"net/netip"
	"slices"
	"strings"
	"syscall"
	"testing"

	"github.com/nfsrdma/nfsrdma/internal/nfs/nsm/nsmtest"
	"github.com/nfsrdma/nfsrdma/internal/storage/locks"
	"github.com/nfsrdma/nfsrdma/internal/storage/state"
)

func (s *server) endGraceNow() {
	s.mu.Lock()
	for _, h := range s.hosts {
		h.awaited = false
	}
	s.mu.Unlock()
	s.grace.EndIfDue()
}

// Linux sends the state 0 with a reclaim, so only the record tells which of the
// client's boots a reclaimed lock is from.
func TestStatesOutlastTheServer(t *testing.T) {
	_, port := nsmtest.Hosts(t, 1)
	cfg := Config{Dialer: Dialer{port}}
	for name, takeOver := range map[string]func(*testing.T, *disk) *server{
		"restart": func(t *testing.T, d *disk) *server { return start(t, d, cfg) },
		"two restarts": func(t *testing.T, d *disk) *server {
			return start(t, start(t, d, cfg).disk.crash(), cfg)
		},
		"adoption": func(t *testing.T, d *disk) *server {
			s := start(t, new(disk), cfg)
			_, _, err := s.Adopt(d, netip.Addr.IsLoopback)
			is(t, err, nil)
			return s
		},
	} {
		reclaimed := func(t *testing.T) *server {
			s := start(t, new(disk), cfg)
			s.lock(first, "gpu1", 3)
			s.hear(first.Client, "gpu1", 5)
			s.lock(first, "gpu1", 5)
			s = takeOver(t, s.disk.crash())
			s.lock(first, "gpu1", 0)
			s.endGraceNow()
			return s
		}
		t.Run(name+"/same boot", func(t *testing.T) {
			s := reclaimed(t)
			s.hear(first.Client, "gpu1", 5) // repeated
			s.lock(first, "gpu1", 5)
			s.expectHolders("gpu1", "gpu1")
		})
		t.Run(name+"/next boot", func(t *testing.T) {
			s := reclaimed(t)
			s.lock(first, "gpu1", 7)
			s.hear(first.Client, "gpu1", 7)
			s.expectHolders("gpu1")
		})
	}
}

// Were the survivor to keep its older state, the client's next lock would pass for
// a restart, and cost it what it has reclaimed.
func TestAdoptionBringsNewsOfARestart(t *testing.T) {
	_, port := nsmtest.Hosts(t, 1)
	cfg, moved := Config{Dialer: Dialer{port}}, Peer{first.Client, floating}
	s, dead := start(t, new(disk), cfg), start(t, new(disk), cfg)
	s.lock(first, "gpu1", 3)
	dead.lock(moved, "gpu1", 5)
	_, _, err := s.Adopt(dead.disk.crash(), netip.Addr.IsLoopback)
	is(t, err, nil)
	s.lock(moved, "gpu1", 0)
	s.endGraceNow()
	s.lock(moved, "gpu1", 5)
	s.expectHolders("gpu1", "gpu1")
}

// A client ignores a state that it has seen, and then does not reclaim.
func TestAdoptedStateIsNotRepeated(t *testing.T) {
	hosts, port := nsmtest.Hosts(t, 1)
	cfg := Config{Dialer: Dialer{port}}
	s := start(t, new(disk), cfg)
	s.lock(first, "a", 1) // between the move of the address and the adoption
	_, _, err := s.Adopt(recorded(1<<31-101, first), netip.Addr.IsLoopback)
	is(t, err, nil)
	told := hosts[0].Notified(here)
	if r, err := load(s.disk); err != nil || uint32(r.state) != told {
		t.Errorf("the client is told of state %d, and the record has %d: %v", told, r.state, err)
	}
}

// sm-notify announces a restart twice: with the domain, and then without.
func TestShortNameOfTwoHosts(t *testing.T) {
	const one, two = "node.one.example", "node.two.example"
	for _, hasLocked := range []bool{true, false} {
		s := start(t, new(disk), Config{})
		if hasLocked {
			s.lock(first, one, 3)
		}
		s.lock(first, two, 3)
		for _, name := range []string{one, "node", first.Client.String()} {
			s.hear(first.Client, name, 5)
			s.expectHolders(two)
		}
		s.lock(first, two, 3)
		s.hear(first.Client, two, 5)
		s.expectHolders()
	}
}

// While one who failed to reclaim is on the disk, nobody may get what it had.
func TestNoLockUntilTheLoserIsOffTheRecord(t *testing.T) {
	_, port := nsmtest.Hosts(t, 2)
	s := start(t, recorded(3, first, second), Config{Dialer: Dialer{port}})
	s.lock(first, "a", 1)
	s.disk.failure = syscall.ENOSPC
	s.endGraceNow()
	err := s.Watch(first, "a", 1, func() error { return locks.ErrConflict })
	s.disk.failure = nil
	is(t, err, ErrRecord)
	s.lock(first, "a", 1)
	s.disk.expect(t, first)
}

type otherProtocol struct{ Hostname }

func TestLocksOfAnotherProtocolAreNotTheMonitors(t *testing.T) {
	s := start(t, new(disk), Config{})
	other := locks.Owner{Client: locks.Client{Addr: first.Client, ClientID: otherProtocol{"gpu1"}}, OwnerID: onlyOwner{}}
	is(t, s.cfg.Table.Lock(s.file, locks.Lock{Owner: other, Mode: locks.Shared}, nil), nil)
	s.lock(first, "gpu1", 3)
	s.hear(first.Client, "gpu1", 5)
	is(t, s.Close(), nil)
	s.expectHolders("gpu1")
	s.disk.expect(t)
}

// goldenHosts is format 1 with the clients' states.
const goldenHosts = `nfsrdmad holders 1
state 7
client 192.0.2.5 server 192.0.2.1
host 192.0.2.5 state 9 name "a b\n\"\u00e9\xff"
host 192.0.2.5 state 3 name "gpu1"
end
`

func TestRecordOfStates(t *testing.T) {
	addr := netip.MustParseAddr("192.0.2.5")
	want := []boot{{addr, "a b\n\"é\xff", 9}, {addr, "gpu1", 3}}
	if r, err := parseRecord([]byte(goldenHosts)); err != nil || !slices.Equal(r.boots, want) {
		t.Fatalf("read %v, %v", r, err)
	}
	for good, bad := range map[string]string{"host 192.0.2.5": "host invalid IP", "state 3": "state x", `"gpu1"`: "gpu1"} {
		_, err := parseRecord([]byte(strings.Replace(goldenHosts, good, bad, 1)))
		is(t, err, state.ErrDamaged)
	}
}
