//go:build gssapi && cgo

package kerberos

import (
	"errors"
	"path/filepath"
	"slices"
	"testing"

	"github.com/nfsrdma/nfsrdma/internal/kerberos/kerberostest"
)

func TestReadKeytab(t *testing.T) {
	s := newSite(t)
	file := s.Keytab(server)
	succeeds(t, s.Admin("ktadd", "-e", "camellia128-cts:normal", "-k", file, "alice"))
	t.Setenv("KRB5_KTNAME", file)
	for _, name := range []string{file, ""} {
		if got := must(ReadKeytab(name))(t); got.Name != file || !slices.Equal(got.Principals, []string{server + "@" + kerberostest.RealmName}) {
			t.Errorf("ReadKeytab(%q): %+v", name, got)
		}
	}
	missing := filepath.Join(t.TempDir(), "missing")
	if got, err := ReadKeytab(missing); err == nil || got.Name != missing {
		t.Errorf("ReadKeytab(%q): %+v, %v", missing, got, err)
	}
}

func TestTryKey(t *testing.T) {
	s := newSite(t)
	try := func(principal, host string, want error) {
		t.Helper()
		if err := TryKey(s.Keytab(principal), principal, host); !errors.Is(err, want) {
			t.Errorf("%s for %q: %v, want %v", principal, host, err, want)
		}
	}
	must(s.Add("careful", "+requires_preauth"))(t)
	for _, principal := range []string{"alice", "careful"} {
		try(principal, "", nil)
		try(principal, "server.example.test", nil)
		try(principal, "alias.example.test", ErrUnknownServer)
		succeeds(t, s.Admin("cpw", "-randkey", principal))
		try(principal, "", ErrStaleKey)
		succeeds(t, s.Admin("delprinc", principal))
		try(principal, "", ErrUnknownKey)
	}
	s.Close()
	try(server, "", ErrNoKDC)
}
