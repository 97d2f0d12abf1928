package exports

import (
	"errors"
	"os"
	"slices"
	"testing"
)

const netgroupFile = `# the lab
gpus (gpu01,,) ( gpu02 , -, lab ) \
     (gpu03,-,)   # more to come
all  gpus desks all missing (,alice,)
desks (desk,,) all
gpus (ignored,,)
`

func TestNetgroupFile(t *testing.T) {
	for group, want := range map[string][]string{
		"gpus": {"gpu01", "gpu02", "gpu03"},
		"all":  {"", "gpu01", "gpu02", "gpu03", "desk"},
	} {
		if got, err := expandNetgroup(netgroupFile, group); err != nil || !slices.Equal(got, want) {
			t.Errorf("%s has %q, %v; want %q", group, got, err, want)
		}
	}
	if _, err := expandNetgroup(netgroupFile, "missing"); !errors.Is(err, ErrNoSuchName) {
		t.Errorf("an unknown group gives %v", err)
	}
}

func TestGetent(t *testing.T) {
	s := newSite(t)
	s.write(t, "netgroup", "local (filed,,)")
	s.write(t, "getent", "#!/bin/sh\ncase $3 in\nldap) echo 'ldap   (a.example,-,) (b, , )';;\nlocal) exit 1;;\ngone) exit 2;;\n*) exit 9;;\nesac\n")
	g := systemResolver{s.expand("$R/netgroup")}
	t.Setenv("PATH", s.expand("$R"))
	must(t, os.Chmod(s.expand("$R/getent"), 0o755))
	for group, want := range map[string][]string{"ldap": {"a.example", "b"}, "local": {"filed"}} {
		if got, err := g.Netgroup(t.Context(), group); err != nil || !slices.Equal(got, want) {
			t.Errorf("%s has %q, %v; want %q", group, got, err, want)
		}
	}
	if _, err := g.Netgroup(t.Context(), "gone"); !errors.Is(err, ErrNoSuchName) {
		t.Errorf("an unknown group gives %v", err)
	}
	if _, err := g.Netgroup(t.Context(), "crash"); err == nil || errors.Is(err, ErrNoSuchName) {
		t.Errorf("a failure of getent gives %v", err)
	}
}

func FuzzNetgroupFile(f *testing.F) {
	f.Add(netgroupFile, "all")
	f.Add("a a a (", "a")
	f.Fuzz(func(t *testing.T, text, group string) {
		if hosts, _ := expandNetgroup(text, group); len(hosts) > len(text) {
			t.Errorf("%d hosts from %d bytes", len(hosts), len(text))
		}
	})
}
