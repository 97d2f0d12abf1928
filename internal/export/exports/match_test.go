package exports

import (
	"errors"
	"net/netip"
	"slices"
	"testing"
)

func lab() *directory {
	d := newDirectory(
		"gpu01.lab.example", "10.1.0.1", "gpu41.lab.example", "10.1.0.41", "gpu02.lab.example", "10.1.0.2",
		"desk.lab.example", "10.1.0.50", "desk.other.example", "10.2.0.50", "six.lab.example", "2001:db8::6",
	)
	d.set("10.1.0.3", "GPU03.Lab.Example.")
	d.set("gpu03.lab.example", "10.1.0.3")
	d.set("10.6.6.6", "gpu01.lab.example", "10.6.6.6") // its owner claims both
	d.set("desk", "10.1.0.50")
	d.set("twin", "10.3.0.1", "::ffff:10.3.0.2")
	d.set("@trainers", "gpu41.lab.example", "GPU02.lab.example.", "desk", "10.9.9.9", "", "-")
	return d
}

func TestMatch(t *testing.T) {
	refused := ErrRefused.Error()
	for clients, cases := range map[string]map[string]string{
		"10.40.0.0/255.255.252.0(ro) 10.40.1.0/24(rw) 10.40.1.9(rw)": {
			"10.40.1.5": "10.40.0.0/255.255.252.0", "10.40.1.9": "10.40.1.9", "::ffff:10.40.1.9": "10.40.1.9", "10.40.4.0": refused,
		},
		"*(ro) @trainers(rw,async) gpu[0-3]?.lab.example(rw)": {
			"10.1.0.1": "gpu[0-3]?.lab.example", "10.1.0.2": "gpu[0-3]?.lab.example", "10.1.0.3": "gpu[0-3]?.lab.example",
			"10.1.0.41": "@trainers", "10.9.9.9": "@trainers", "10.1.0.50": "@trainers",
			"10.2.0.50": "*", "10.6.6.6": "*", "10.7.7.7": "*",
		},
		"*.LAB.example.":                       {"10.1.0.1": "*.LAB.example.", "2001:db8::6": "*.LAB.example.", "10.2.0.50": refused},
		"gpu[!0]*":                             {"10.1.0.41": "gpu[!0]*", "10.1.0.1": refused},
		"10.6.*":                               {"10.6.6.6": refused, "10.6.0.1": refused},
		"2001:db8:40::/64 [2001:db8::6]":       {"2001:db8:40::1": "2001:db8:40::/64", "2001:db8::6": refused},
		"10.0.5.0/255.0.255.0 192.168.001.005": {"10.9.5.1": "10.0.5.0/255.0.255.0", "10.0.6.1": refused, "192.168.1.5": "192.168.001.005"},
		"2001:db8::/ffff:ffff:: fe80::%ib0/64 ::5/::ff": {
			"2001:db8:1::1": "2001:db8::/ffff:ffff::", "fe80::1%ib0": "fe80::%ib0/64", "fd00::5": "::5/::ff", "10.0.0.5": refused,
		},
		"0.0.0.0/0":                        {"10.0.0.1": "0.0.0.0/0", "2001:db8::1": refused},
		"::ffff:10.0.0.0/104":              {"10.0.0.1": "::ffff:10.0.0.0/104", "11.0.0.1": refused},
		"fe80::1%ib0 fe80::2":              {"fe80::1%ib0": "fe80::1%ib0", "fe80::1%eth0": refused, "fe80::2%eth0": "fe80::2"},
		"10.0.0.0/8 twin(rw) nosuch @none": {"10.3.0.1": "twin", "10.3.0.2": "twin", "10.3.0.3": "10.0.0.0/8", "11.0.0.1": refused},
	} {
		t.Run(clients, func(t *testing.T) {
			e := export(t, clients, lab())
			for addr, want := range cases {
				wantMatch(t, e, addr, want)
			}
		})
	}
}

func TestNoAddressMatchesNothing(t *testing.T) {
	if _, err := export(t, "*", lab()).MatchNow(netip.Addr{}); !errors.Is(err, ErrRefused) {
		t.Errorf("got %v", err)
	}
}

// A failing look-up must neither refuse a client nor give it another entry's rights.
func TestFailingLookups(t *testing.T) {
	wait := ErrLookup.Error()
	for _, tc := range []struct{ clients, failing, addr, want string }{
		{"desk(ro) *(rw)", "*", "10.1.0.50", wait},
		{"desk(rw) *(rw)", "*", "10.1.0.50", "*"},
		{"desk(ro) *(rw)", "desk", "10.1.0.50", wait},
		{"desk(ro) *(rw)", "desk", "10.7.7.7", wait},
		{"desk(ro) *(rw)", "desk", "10.1.0.1", "*"}, // it is known by another name
		{"desk", "desk", "10.1.0.1", wait},
		{"10.1.0.50(ro) desk(rw)", "*", "10.1.0.50", "10.1.0.50"},
		{"gpu*(ro) *(rw)", "10.1.0.1", "10.1.0.1", wait},
		{"gpu*(ro) *(rw)", "gpu01.lab.example", "10.1.0.1", wait},
		{"@trainers(ro) *(rw)", "@trainers", "10.7.7.7", wait},
		{"@trainers(ro) *(rw)", "desk", "10.1.0.50", wait},

		{"desk(rw,no_root_squash) 10.0.0.0/8(rw)", "*", "10.1.0.50", "10.0.0.0/8"},
		{"gpu*(rw) @trainers(insecure,crossmnt,nohide,insecure_locks) *", "*", "10.1.0.1", "*"},
		{"desk(rw,async,nordirplus) *(all_squash)", "*", "10.1.0.50", "*"},
		{"desk(rw) gpu*(ro) *(rw)", "*", "10.1.0.50", wait},
		{"desk(rw) *(no_root_squash)", "*", "10.1.0.50", wait},
		{"desk(rw,all_squash) *", "*", "10.1.0.50", wait},
		{"desk(rw) *(insecure)", "*", "10.1.0.50", wait},
		{"desk(rw) *(crossmnt)", "*", "10.1.0.50", wait},
		{"desk(rw) *(nohide)", "*", "10.1.0.50", wait},
		{"desk(rw) *(insecure_locks)", "*", "10.1.0.50", wait},
		{"desk(rw) *(anonuid=7)", "*", "10.1.0.50", wait},
		{"desk(rw) *(anongid=7)", "*", "10.1.0.50", wait},
	} {
		t.Run(tc.clients+" without "+tc.failing, func(t *testing.T) {
			d := lab()
			d.fail(tc.failing, true)
			e := export(t, tc.clients, d)
			e.Explain(t.Context(), netip.MustParseAddr(tc.addr)) // lets every look-up end
			wantMatch(t, e, tc.addr, tc.want)
		})
	}
}

func TestUndecidedEntryKeepsItsPromiseToSync(t *testing.T) {
	d := lab()
	d.fail("*", true)
	c, err := export(t, "desk(rw) *(rw,async)", d).Match(t.Context(), desk)
	if err != nil || c.Name != "*" || c.Async {
		t.Errorf("got %+v, %v", c, err)
	}
}

func TestAdmits(t *testing.T) {
	d := lab()
	d.fail("10.7.7.7", true)
	table := table(t, "$R/a 10.5.0.0/16\n$R/b gpu*", d)
	if err := table.AdmitsNow(netip.MustParseAddr("10.5.0.1")); err != nil {
		t.Errorf("an address that needs no name gives %v", err)
	}
	for addr, want := range map[string]error{"10.1.0.1": nil, "10.1.0.50": ErrRefused, "10.7.7.7": ErrLookup} {
		addr := netip.MustParseAddr(addr)
		if err := table.Admits(t.Context(), addr); !errors.Is(err, want) {
			t.Errorf("%v gives %v, want %v", addr, err, want)
		}
		if err := table.AdmitsNow(addr); !errors.Is(err, want) {
			t.Errorf("from the cache %v gives %v, want %v", addr, err, want)
		}
	}
}

func TestExplain(t *testing.T) {
	d := lab()
	d.fail("@trainers", true)
	table, addr := table(t, "$R/a * @trainers gpu* 11.0.0.0/8", d), netip.MustParseAddr("10.1.0.1")
	if _, looked := table.KnownNames(addr); looked {
		t.Error("names are known before any look-up")
	}
	if got, want := table.Exports()[0].Explain(t.Context(), addr), []Finding{Excludes, Includes, Undecided, Includes}; !slices.Equal(got, want) {
		t.Errorf("findings are %v, want %v", got, want)
	}
	if names, _ := table.KnownNames(addr); !slices.Equal(names, []string{"gpu01.lab.example"}) {
		t.Errorf("names are %q", names)
	}
}

func TestCheckNames(t *testing.T) {
	s, d := newSite(t), lab()
	d.fail("flaky", true)
	table, _, err := s.load(t, "$R/a desk @trainers\n$R/a typo\n$R/a rw\n$R/a @none\n$R/a flaky", d)
	must(t, err)
	wantDiagnostics(t, s, table.CheckNames(t.Context()),
		"2: warning: there is no host named typo", "3: warning: …as in CLIENT(rw)", "4: warning: netgroup none is unknown", "5: warning: flaky cannot be looked up")
}

func TestCachedMatchDoesNotAllocate(t *testing.T) {
	e := export(t, "twin 11.0.0.0/8(async) n*(insecure) @trainers(rw)", lab())
	wantMatch(t, e, "10.1.0.50", "@trainers")
	addr := netip.MustParseAddr("10.1.0.50")
	if n := testing.AllocsPerRun(100, func() { _, _ = e.MatchNow(addr) }); n != 0 {
		t.Errorf("%v allocations per match", n)
	}
}
