package exports

import (
	"fmt"
	"os"
	"strings"
	"testing"
)

// These lines are as exportfs 2.6.2 has written them.
const etabSample = "/mnt/b\\040c\t10.1.1.1(rw,sync,wdelay,hide,crossmnt,secure,root_squash,no_all_squash,no_subtree_check,secure_locks,acl,no_pnfs,fsid=3,mountpoint,anonuid=65534,anongid=65534,sec=sys,rw,root_squash,no_all_squash)\n" +
	"/mnt/\u00e9\u00a0x\t2001:db8::/64(rw,sync,wdelay,hide,nocrossmnt,insecure,root_squash,all_squash,no_subtree_check,secure_locks,acl,no_pnfs,anonuid=65534,anongid=65534,sec=sys,rw,root_squash,all_squash)\n" +
	"/mnt/\u00e9\u00a0x\t@ng(ro,sync,wdelay,nohide,nocrossmnt,secure,root_squash,no_all_squash,no_subtree_check,insecure_locks,no_acl,nordirplus,no_pnfs,anonuid=65534,anongid=65534,sec=sys,ro,root_squash,no_all_squash)\n" +
	"/mnt/d\\043e\\042f\\134g\t*(ro,sync,wdelay,hide,nocrossmnt,secure,no_root_squash,no_all_squash,no_subtree_check,secure_locks,acl,no_pnfs,anonuid=-2,anongid=65534,sec=sys,ro,no_root_squash,no_all_squash)\n"

func TestEtabIsReadAsExportfsWritesIt(t *testing.T) {
	s := newSite(t)
	s.write(t, "etab", etabSample)
	must(t, os.Mkdir(s.expand("$R/etab.d"), 0o755))
	s.write(t, "etab.d/more.exports", "/not/read *\n")
	table, diagnostics, err := LoadEtab(s.expand("$R/etab"), Config{Resolver: newDirectory()})
	if must(t, err); len(diagnostics) > 0 {
		t.Error(diagnostics)
	}
	var got strings.Builder
	for _, e := range table.Exports() {
		for _, c := range e.Clients {
			fmt.Fprintf(&got, "%s %s(%v) %s%s\n", e.Path, c.Name, &c.Options, e.FSID, e.Mountpoint)
		}
	}
	const want = "/mnt/b c 10.1.1.1(rw,sync,secure,root_squash,crossmnt) 3/mnt/b c\n" +
		"/mnt/\u00e9\u00a0x 2001:db8::/64(rw,sync,insecure,root_squash,all_squash) \n" +
		"/mnt/\u00e9\u00a0x @ng(ro,sync,secure,root_squash,nohide,nordirplus,insecure_locks) \n" +
		`/mnt/d#e"f\g *(ro,sync,secure,no_root_squash,anonuid=4294967294) ` + "\n"
	if got.String() != want {
		t.Errorf("got\n%swant\n%s", &got, want)
	}

	for _, tc := range []struct {
		file     string
		previous *Table
		ok       bool
	}{{"$R/absent", nil, true}, {"$R/absent", table, false}, {"$R/absent/etab", nil, false}, {"$R", nil, false}} {
		if _, _, err := LoadEtab(s.expand(tc.file), Config{Previous: tc.previous}); (err == nil) != tc.ok {
			t.Errorf("%+v: %v", tc, err)
		}
	}
}

func TestChangesIgnoreCommentsAndSpacing(t *testing.T) {
	s := newSite(t)
	s.write(t, "exports", "/a h(rw)\n/b -rw h\n/b i\n")
	file := s.expand("$R/exports")
	table, _, err := Load(file, Config{Resolver: newDirectory()})
	must(t, err)
	for text, want := range map[string]string{
		"# a note\r\n/b  -rw \\\n h\n/b i\n\"/a/\"\th(rw)": "{[] [] []}",
		"/a h(ro)\n/c h\n":          "{[/c] [/b] [/a]}",
		"/a h(rw)\n/b -rw h i\n":    "{[] [] [/b]}",
		"/a h(rw\n/b -rw h\n/b i\n": "{[] [] [/a]}",
	} {
		s.write(t, "exports", text)
		if changes, err := table.Changes(file); err != nil || fmt.Sprint(changes) != want {
			t.Errorf("%q: got %v, %v; want %s", text, changes, err, want)
		}
	}
	s.write(t, "etab", "/a\th.example(rw,sync)\n/z\t*(ro)\n")
	if changes, err := table.EtabChanges(s.expand("$R/etab")); err != nil || fmt.Sprint(changes) != "{[/z] [/b] []}" {
		t.Errorf("got %v, %v", changes, err)
	}
}
