package exports

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"net/netip"
	"slices"
	"strings"
	"testing"
	"testing/synctest"
	"time"
)

// walk is the definition of matching: it tests every entry in turn.
func walk(e *Export, addr netip.Addr, found *Client) (*Client, error) {
	failure := ErrRefused
	var candidates []candidate
	for _, c := range e.Entries() {
		v := c.rule(addr.Unmap())
		if v.outcome == yes && c.served() {
			found = c
			break
		}
		if v.outcome == unlikely {
			failure = ErrLookup
		} else if v.outcome != no {
			candidates = append(candidates, candidate{entry: c, verdict: v})
		}
	}
	blocked := found == nil
	for _, d := range candidates {
		switch {
		case found != nil && !d.blocks(found):
		case d.done != nil:
			return nil, ErrWouldBlock
		default:
			blocked, failure = true, d.failure()
		}
	}
	if blocked {
		return nil, failure
	}
	result := *found
	result.Async = found.Async && !slices.ContainsFunc(candidates, func(d candidate) bool { return !d.entry.Async })
	return &result, nil
}

func walkTable(t *Table, addr netip.Addr) error {
	failure := ErrRefused
	for _, e := range t.exports {
		switch _, err := walk(e, addr, nil); {
		case err == nil:
			return nil
		case !errors.Is(err, ErrRefused) && !errors.Is(failure, ErrWouldBlock):
			failure = err
		}
	}
	return failure
}

func parseTable(text string, cfg Config) *Table {
	b := newBuilder(cfg)
	b.parse("exports", text)
	b.names.expire()
	table, _, _ := b.finish(0)
	return table
}

func spellMatch(c *Client, err error) string {
	if err != nil {
		return err.Error()
	}
	return fmt.Sprint(c.Name, c.Position, c.Options)
}

// A gatedResolver answers only when it is told to, so that nothing changes between two matches.
type gatedResolver struct {
	*directory
	gate chan struct{}
}

func (g gatedResolver) pass(ctx context.Context) {
	select {
	case <-g.gate:
	case <-ctx.Done():
	}
}

func (g gatedResolver) Addresses(ctx context.Context, host string) ([]netip.Addr, error) {
	g.pass(ctx)
	return g.directory.Addresses(ctx, host)
}

func (g gatedResolver) Names(ctx context.Context, addr netip.Addr) ([]string, error) {
	g.pass(ctx)
	return g.directory.Names(ctx, addr)
}

func (g gatedResolver) Netgroup(ctx context.Context, group string) ([]string, error) {
	g.pass(ctx)
	return g.directory.Netgroup(ctx, group)
}

func (g gatedResolver) answer(n int) {
	for range n {
		synctest.Wait()
		select {
		case g.gate <- struct{}{}:
		default:
			return
		}
	}
	synctest.Wait()
}

func oneOf[T any](r *rand.Rand, items ...T) T { return items[r.IntN(len(items))] }

var (
	someHosts = strings.Fields("h0 h1 h2 h3 h4 h5 h6 h7")
	someAddrs = strings.Fields("10.0.0.1 10.0.0.2 10.0.1.1 10.1.0.1 11.0.0.1 ::ffff:10.0.0.2 fd00::1 fd00:1::1 fe80::1%a fe80::1%b")
)

func randomExports(r *rand.Rand) string {
	others := strings.Fields("H1 10.0.0.0/8 10.0.0.0/24 10.0.0.0/31 10.0.0.1/32 10.0.0.1/255.0.255.255 ::ffff:10.1.0.0/112 " +
		"fd00::/16 fd00::/64 fe80::1 h[0-3] @g * 10.0.0.256 gss/krb5")
	var text strings.Builder
	for range 1 + r.IntN(5) {
		text.WriteString(oneOf(r, "\n/no/a", "\n/no/a/b", "\n/no/ab", "\n/no/a/b/c", "\n/"))
		for range 1 + r.IntN(12) {
			fmt.Fprintf(&text, " %s(%s)", oneOf(r, oneOf(r, someHosts, someHosts, someAddrs, others)...),
				oneOf(r, "rw", "rw", "rw", "ro", "ro", "rw,async", "rw,async", "rw,no_root_squash", "rw,typo", "sec=krb5"))
		}
	}
	return text.String()
}

func TestIndexAgreesWithTheWalk(t *testing.T) {
	for seed := range uint64(60) {
		synctest.Test(t, func(t *testing.T) {
			r, g := rand.New(rand.NewPCG(seed, 0)), gatedResolver{newDirectory(), make(chan struct{})}
			g.set("@g", "h1", "10.0.1.1")
			text := randomExports(r)
			table := parseTable(text, Config{Resolver: g})
			for range 60 {
				switch host, addr := oneOf(r, someHosts...), oneOf(r, someAddrs...); r.IntN(12) {
				case 0, 1, 2:
					g.set(host, addr, oneOf(r, someAddrs...))
					g.set(addr, host)
				case 3:
					g.set(host)
				case 4:
					g.fail(oneOf(r, host, host, addr, "*"), r.IntN(3) > 0)
				case 5:
					text = oneOf(r, text, randomExports(r))
					table = parseTable(text, Config{Previous: table})
				case 6, 7, 8:
					time.Sleep(oneOf(r, surveyStep/2, time.Second, 6*time.Second, 31*time.Second, foundLife.refresh, foundLife.expire))
				default:
					g.answer(oneOf(r, 1, 3, 100))
				}
				synctest.Wait()
				if difference := compareWithWalk(table, r); difference != "" {
					t.Errorf("seed %d: %s, under%s", seed, difference, text)
					break
				}
			}
			time.Sleep(time.Hour) // look-ups end
		})
	}
}

func compareWithWalk(table *Table, r *rand.Rand) string {
	addr := netip.MustParseAddr(oneOf(r, someAddrs...))
	for _, e := range table.exports {
		fallback := oneOf(r, nil, nil, &Client{Name: "outer", Options: oneOf(r, e.entries...).Options})
		c, _, err := e.match(addr, fallback)
		if got, want := spellMatch(c, err), spellMatch(walk(e, addr, fallback)); got != want {
			return fmt.Sprintf("%s gives %v %q, want %q", e.Path, addr, got, want)
		}
	}
	if got, want := fmt.Sprint(table.AdmitsNow(addr)), fmt.Sprint(walkTable(table, addr)); got != want {
		return fmt.Sprintf("the table gives %v %q, want %q", addr, got, want)
	}
	name := oneOf(r, "/", "/no", "/no/a", "/no/abc", "/no/a/b/c/d", "no/a")
	var places []Place
	for _, e := range table.exports {
		if rest, ok := beneath(e.Path, name); ok {
			places = append(places, Place{e, rest})
		}
	}
	slices.SortFunc(places, func(a, b Place) int { return cmp.Compare(len(b.Export.Path), len(a.Export.Path)) })
	if got := table.Covering(name); !slices.Equal(got, places) {
		return fmt.Sprintf("%s is in %v, want %v", name, got, places)
	}
	return ""
}

const many = 5000

// crowdedTable lists n clients of a kind, on one export or each on its own. The last is nthAddress(4*n).
func crowdedTable(kind string, n int, apart bool) (*Table, *directory) {
	d := newDirectory()
	var text strings.Builder
	for i := 1; i <= n; i++ {
		if apart || i == 1 {
			fmt.Fprintf(&text, "\n/no/%d", i)
		}
		addr, name := nthAddress(4*i).String(), fmt.Sprint("node", i)
		d.set(name, addr)
		fmt.Fprintf(&text, " %s(rw)", map[string]string{"addresses": addr, "networks": addr + "/30", "names": name}[kind])
	}
	return parseTable(text.String(), Config{Resolver: d}), d
}

func countTests(table *Table) *int {
	tests := new(int)
	for _, e := range table.exports {
		for _, c := range e.entries {
			inner := c.rule
			c.rule = func(addr netip.Addr) verdict { *tests++; return inner(addr) }
		}
	}
	return tests
}

var crowdKinds = []string{"addresses", "networks", "names"}

func TestLongListsAreNotWalked(t *testing.T) {
	for _, kind := range crowdKinds {
		for _, apart := range []bool{false, true} {
			synctest.Test(t, func(t *testing.T) {
				table, _ := crowdedTable(kind, many, apart)
				table.CheckNames(t.Context())
				e, tests := table.exports[len(table.exports)-1], countTests(table)
				calls := func() {
					for addr, want := range map[netip.Addr]error{nthAddress(4 * many): nil, desk: ErrRefused} {
						if _, err := e.MatchNow(addr); !errors.Is(err, want) || !errors.Is(table.AdmitsNow(addr), want) {
							t.Errorf("%s: %v gives %v", kind, addr, err)
						}
					}
				}
				calls()
				time.Sleep(foundLife.refresh)
				calls()
				if synctest.Wait(); *tests > 10 {
					t.Errorf("%s, apart=%t: %d rules were tested", kind, apart, *tests)
				}
				if n := testing.AllocsPerRun(10, calls); n != 0 {
					t.Errorf("%s, apart=%t: %v allocations", kind, apart, n)
				}
			})
		}
	}
}

func TestUntestedNamesAreRefreshed(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		table, d := crowdedTable("names", 10, false)
		table.CheckNames(t.Context())
		e := table.exports[0]
		wantNow(t, e, desk, ErrRefused)
		d.set("node3", desk.String())
		time.Sleep(foundLife.refresh - time.Second)
		wantNow(t, e, desk, ErrRefused)
		time.Sleep(time.Second)
		_, _ = e.MatchNow(desk) // it starts the look-ups
		synctest.Wait()
		wantNow(t, e, desk, nil)
		wantNow(t, e, nthAddress(4*3), ErrRefused)
		if left := table.names.book.at(nthAddress(4 * 3)); len(left) > 0 || d.count("node3") != 2 {
			t.Errorf("asked %d times, and %d names have the old address", d.count("node3"), len(left))
		}
	})
}

// A slowResolver answers no two questions at the same time.
type slowResolver struct{ *directory }

func (s slowResolver) Addresses(ctx context.Context, host string) ([]netip.Addr, error) {
	addrs, err := s.directory.Addresses(ctx, host)
	time.Sleep(10*time.Millisecond + time.Duration(addrs[0].As4()[3])*time.Microsecond)
	return addrs, err
}

func TestFirstCallDoesNotWalkForEachAnswer(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		table, d := crowdedTable("names", many, false)
		table.names.resolver = slowResolver{d}
		tests := countTests(table)
		for _, when := range []string{"start", "reload"} {
			*tests = 0
			wantMatch(t, table.exports[0], nthAddress(4*many).String(), fmt.Sprint("node", many))
			if *tests > 2*many {
				t.Errorf("after a %s, %d rules were tested", when, *tests)
			}
			table.CheckNames(t.Context())
			table.names.expire()
		}
	})
}

func BenchmarkMatch(b *testing.B) {
	for _, kind := range crowdKinds {
		for _, n := range []int{1, many} {
			addr := nthAddress(4 * n)
			b.Run(fmt.Sprint(kind, "/entries=", n), func(b *testing.B) {
				table, _ := crowdedTable(kind, n, false)
				table.CheckNames(b.Context())
				for b.Loop() {
					if _, err := table.exports[0].MatchNow(addr); err != nil {
						b.Fatal(err)
					}
				}
			})
			b.Run(fmt.Sprint(kind, "/exports=", n), func(b *testing.B) {
				table, _ := crowdedTable(kind, n, true)
				table.CheckNames(b.Context())
				for b.Loop() {
					if err := table.AdmitsNow(addr); err != nil {
						b.Fatal(err)
					}
				}
			})
		}
	}
}
