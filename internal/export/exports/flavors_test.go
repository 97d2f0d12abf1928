package exports

import (
	"testing"

	"github.com/nfsrdma/nfsrdma/oncrpc"
)

func loadWithKerberos(t *testing.T, s site, text string) (*Table, []Diagnostic) {
	t.Helper()
	s.write(t, "exports", text)
	table, diagnostics, err := Load(s.expand("$R/exports"), Config{Resolver: newDirectory(), Kerberos: true})
	must(t, err)
	return table, diagnostics
}

func TestOptionsOfEachFlavor(t *testing.T) {
	const ro, rw = ",ro,secure,root_squash,no_all_squash", ",rw,secure,root_squash,no_all_squash"
	s := newSite(t)
	for list, want := range map[string]string{
		"h(sec=sys,rw)":                        "rw,sync,secure,root_squash",
		"h(sec=krb5p)":                         "sync,sec=krb5p" + ro,
		"h(rw,sec=krb5:krb5i:krb5)":            "sync,sec=krb5:krb5i" + rw,
		"h(sec=krb5p,rw,sec=sys,ro)":           "sync,sec=krb5p" + rw + ",sec=sys" + ro,
		"h(sec=krb5p,rw,sec=sys)":              "sync,sec=krb5p:sys" + rw,
		"h(sec=sys,sec=krb5,rw,async)":         "async,sec=sys" + ro + ",sec=krb5" + rw,
		"h(sec=krb5:sys,sec=krb5,rw)":          "sync,sec=krb5" + rw + ",sec=sys" + ro,
		"-sec=krb5i h(rw)":                     "sync,sec=krb5i" + rw,
		"h(sec=krb5,sec=null,all_squash)":      "sync,sec=krb5" + ro + ",sec=none,ro,secure,root_squash,all_squash",
		"h(sec=sys:none:krb5:krb5i:krb5p:sys)": "sync,sec=sys:none:krb5:krb5i:krb5p" + ro,
	} {
		table, diagnostics := loadWithKerberos(t, s, "$R/a "+list)
		wantDiagnostics(t, s, diagnostics)
		got := table.Exports()[0].Clients[0].Options
		if got.String() != want {
			t.Errorf("%s is read as %s, want %s", list, &got, want)
		}
		if again, _ := loadWithKerberos(t, s, "$R/a h("+got.String()+")"); again.Exports()[0].Clients[0].Options != got {
			t.Errorf("%s is not read as it is spelt", &got)
		}
	}
}

// An entry that cannot be decided stands in the way of a later one that would give more, under any flavor.
func TestRightsAreComparedFlavorByFlavor(t *testing.T) {
	s := newSite(t)
	for pair, want := range map[[2]string]bool{
		{"sec=krb5p", "sec=krb5p:sys,rw"}:                 true,
		{"sec=sys", "sec=krb5p,rw"}:                       false,
		{"sec=krb5:krb5p", "sec=krb5p,rw"}:                false,
		{"sec=sys,rw", "sec=krb5p,rw,sec=sys,ro"}:         false,
		{"sec=krb5p,rw", "sec=sys,ro,sec=krb5p,rw"}:       true,
		{"sec=sys,ro,sec=krb5p,rw", "sec=sys:krb5p,ro"}:   false,
		{"sec=krb5p,no_root_squash", "sec=krb5p:krb5,rw"}: false,
	} {
		table, _ := loadWithKerberos(t, s, "$R/a h("+pair[0]+") i("+pair[1]+")")
		if c := table.Exports()[0].Clients; c[0].within(&c[1].Options) != want {
			t.Errorf("%s within %s: want %v", pair[0], pair[1], want)
		}
	}
}

func TestWayAroundKerberosIsPointedOut(t *testing.T) {
	s := newSite(t)
	_, diagnostics := loadWithKerberos(t, s, "$R h\n$R/a backup h(sec=krb5)")
	wantDiagnostics(t, s, diagnostics, "2: warning: the clients of $R … still reach $R/a")
	_, diagnostics = loadWithKerberos(t, s, "$R h(sec=krb5)\n$R/a h(sec=krb5)\n$R/b h")
	wantDiagnostics(t, s, diagnostics)
}

func TestBuildWithoutKerberosNamesTheOneWithIt(t *testing.T) {
	s := newSite(t)
	table, diagnostics, err := s.load(t, "$R/a h(sec=krb5p,rw)\n$R/b h(sec=krb5p,rw,sec=sys,ro)", newDirectory())
	must(t, err)
	wantDiagnostics(t, s, diagnostics, "1: not exported: …sec=krb5p…-tags gssapi", "2: warning: sec=krb5p is not served…-tags gssapi")
	if _, ok := table.Exports()[0].Clients[0].Under(oncrpc.Krb5p); ok || len(table.Exports()) != 1 {
		t.Errorf("it serves %s", spell(table))
	}
}
