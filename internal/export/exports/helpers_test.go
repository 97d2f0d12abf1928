package exports

import (
	"context"
	"errors"
	"fmt"
	"net/netip"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"testing"

	"go.uber.org/goleak"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

var errOutage = errors.New("the name server is down")

// A directory is a Resolver whose contents a test can change. Questions are keyed
// "HOST", "ADDRESS" and "@GROUP".
type directory struct {
	mu       sync.Mutex
	answers  map[string][]string
	failing  map[string]bool // "*" stands for every question
	hang     chan struct{}   // if set, answers wait until it is closed
	asked    map[string]int
	now, top int // questions in progress
}

// newDirectory takes pairs of a name and its address, which resolve both ways.
func newDirectory(pairs ...string) *directory {
	d := &directory{answers: map[string][]string{}, failing: map[string]bool{}, asked: map[string]int{}}
	for i := 0; i < len(pairs); i += 2 {
		d.set(pairs[i], pairs[i+1])
		d.set(pairs[i+1], pairs[i])
	}
	return d
}

func (d *directory) set(question string, answer ...string) {
	d.mu.Lock()
	defer d.mu.Unlock()
	d.answers[question] = answer
}

func (d *directory) fail(question string, failing bool) {
	d.mu.Lock()
	defer d.mu.Unlock()
	d.failing[question] = failing
}

func (d *directory) stall() (release func()) {
	d.mu.Lock()
	defer d.mu.Unlock()
	hang := make(chan struct{})
	d.hang = hang
	return func() { close(hang) }
}

func (d *directory) count(question string) int {
	d.mu.Lock()
	defer d.mu.Unlock()
	return d.asked[question]
}

func (d *directory) ask(ctx context.Context, question string) ([]string, error) {
	d.mu.Lock()
	d.asked[question]++
	d.now++
	d.top = max(d.top, d.now)
	hang := d.hang
	d.mu.Unlock()
	if hang != nil {
		select {
		case <-hang:
		case <-ctx.Done():
		}
	}
	d.mu.Lock()
	defer d.mu.Unlock()
	d.now--
	switch {
	case ctx.Err() != nil:
		return nil, ctx.Err()
	case d.failing[question] || d.failing["*"]:
		return nil, errOutage
	case d.answers[question] == nil:
		return nil, ErrNoSuchName
	}
	return d.answers[question], nil
}

func (d *directory) Addresses(ctx context.Context, host string) (addrs []netip.Addr, err error) {
	answer, err := d.ask(ctx, canonical(host))
	for _, a := range answer {
		addrs = append(addrs, netip.MustParseAddr(a))
	}
	return addrs, err
}

func (d *directory) Names(ctx context.Context, addr netip.Addr) ([]string, error) {
	return d.ask(ctx, addr.String())
}

func (d *directory) Netgroup(ctx context.Context, group string) ([]string, error) {
	return d.ask(ctx, "@"+group)
}

// A site is a scratch directory, which the text of a test calls $R.
type site string

func newSite(t *testing.T) site {
	t.Helper()
	root, err := filepath.EvalSymlinks(t.TempDir())
	must(t, err)
	for _, name := range []string{"a/sub", "b", "cryo em/run 7", "raw frames", "données", "exports.d"} {
		must(t, os.MkdirAll(filepath.Join(root, name), 0o755))
	}
	return site(root)
}

func (s site) expand(text string) string  { return strings.ReplaceAll(text, "$R", string(s)) }
func (s site) shorten(text string) string { return strings.ReplaceAll(text, string(s), "$R") }

func (s site) write(t *testing.T, name, text string) {
	t.Helper()
	must(t, os.WriteFile(filepath.Join(string(s), name), []byte(s.expand(text)), 0o644))
}

func (s site) load(t *testing.T, text string, d *directory) (*Table, []Diagnostic, error) {
	t.Helper()
	s.write(t, "exports", text)
	return Load(s.expand("$R/exports"), Config{Resolver: d})
}

// export returns $R/a, exported to clients.
func export(t *testing.T, clients string, d *directory) *Export {
	t.Helper()
	return table(t, "$R/a "+clients, d).Exports()[0]
}

func table(t *testing.T, text string, d *directory) *Table {
	t.Helper()
	table, _, err := newSite(t).load(t, text, d)
	must(t, err)
	return table
}

// spell writes a table out, with only the options that are not the defaults.
func spell(table *Table) string {
	var lines []string
	for _, e := range table.Exports() {
		line := e.Path
		if e.FSID != "" {
			line += " fsid=" + e.FSID
		}
		if e.Mountpoint != "" {
			line += " mp=" + e.Mountpoint
		}
		for _, c := range e.Clients {
			var options []string
			for option := range strings.SplitSeq(c.String(), ",") {
				if !slices.Contains([]string{"ro", "sync", "secure", "root_squash"}, option) {
					options = append(options, option)
				}
			}
			line += fmt.Sprintf(" %s(%s)", c.Name, strings.Join(options, ","))
		}
		lines = append(lines, line)
	}
	return strings.Join(lines, "\n")
}

// wantMatch checks which entry admits addr. want is its name, or an error.
func wantMatch[T any](t *testing.T, e *Export, addr string, want T) {
	t.Helper()
	c, err := e.Match(t.Context(), netip.MustParseAddr(addr))
	got := fmt.Sprint(err)
	if err == nil {
		got = c.Name
	}
	if got != fmt.Sprint(want) {
		t.Errorf("%s matches %q, want %q", addr, got, fmt.Sprint(want))
	}
}

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}
