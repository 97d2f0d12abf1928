package limit

import (
	"bytes"
	"errors"
	"log/slog"
	"net/netip"
	"os"
	"path/filepath"
	"reflect"
	"strings"
	"testing"

	"github.com/nfsrdma/nfsrdma/internal/rpc/caps"
	"github.com/nfsrdma/nfsrdma/internal/storage/state"
	"github.com/nfsrdma/nfsrdma/oncrpc"
)

func must[T any](value T, err error) T {
	if err != nil {
		panic(err)
	}
	return value
}

var fixture = must(os.ReadFile("testdata/caps.v1"))

func user(uid oncrpc.UID) Target { return Target{UID: &uid} }
func network(s string) Target    { return Target{Client: netip.MustParsePrefix(s)} }

func config(t *testing.T, dir string) Config {
	store := must(state.Open(dir))
	t.Cleanup(func() { store.Close() })
	return Config{Store: store, Limiter: caps.New(), Exported: func(p string) bool { return p == "/srv/my data" }, Logger: slog.New(slog.DiscardHandler)}
}

func TestFormat(t *testing.T) {
	cfg := config(t, t.TempDir())
	table := must(Open(cfg))
	for _, c := range []Cap{
		{Target{Export: "/srv/my data"}, Rates{Bandwidth: 4096}},
		{network("192.0.2.0/24"), Rates{Bandwidth: 1 << 30, Calls: 1}},
		{user(4002), Rates{Bandwidth: 20 << 20}},
		{network("2001:db8::7/128"), Rates{Calls: 100}},
		{user(0), Rates{Calls: 500}},
		{user(7), Rates{Calls: 7}},
		{network("192.0.2.0/24"), Rates{Calls: 20000}},
	} {
		must(table.Set(c))
	}
	must(table.Clear(user(7)))
	if got := must(cfg.Store.Read(fileName)); !bytes.Equal(got, fixture) {
		t.Errorf("wrote\n%s", got)
	}
	if got := must(Open(cfg)).List(); !reflect.DeepEqual(got, table.List()) {
		t.Errorf("read %+v", got)
	}
}

func TestDamage(t *testing.T) {
	for _, c := range []struct {
		old, new string
		want     error
	}{
		{"caps 1", "caps 2", state.ErrNewer}, {"end\n", "", state.ErrDamaged}, {"4002", "-4", state.ErrDamaged}, {"4002", "0", state.ErrDamaged},
		{".0/24", ".1/24", state.ErrDamaged}, {"calls 500", "calls 0", state.ErrDamaged}, {"user 0", "group 0", state.ErrDamaged}, {string(fixture), "", state.ErrDamaged},
	} {
		if _, err := parse(bytes.Replace(fixture, []byte(c.old), []byte(c.new), 1)); !errors.Is(err, c.want) {
			t.Errorf("with %q for %q: %v", c.new, c.old, err)
		}
	}
}

func TestACapThatCannotBeStoredDoesNotApply(t *testing.T) {
	dir := t.TempDir()
	cfg := config(t, dir)
	table := must(Open(cfg))
	if err := os.MkdirAll(filepath.Join(dir, "caps.new", "in the way"), 0o700); err != nil {
		t.Fatal(err)
	}
	_, err := table.Set(Cap{user(5), Rates{Calls: 1}})
	if err == nil || !strings.Contains(err.Error(), "cannot be stored") || len(table.List()) > 0 || cfg.Limiter.Open(netip.Addr{}).NewTicket(nil).Active() {
		t.Errorf("got %v, and %v", err, table.List())
	}
}

func FuzzParse(f *testing.F) {
	f.Add(fixture)
	f.Fuzz(func(t *testing.T, text []byte) {
		if list, err := parse(text); err == nil && !reflect.DeepEqual(must(parse(format(list))), list) {
			t.Errorf("%v changes when it is written", list)
		}
	})
}
