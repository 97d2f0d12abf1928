package kerberostest

import (
	"net"
	"os"
	"path/filepath"
	"testing"
)

// Local starts a realm on loopback, and makes this process a member until the test ends.
func Local(tb testing.TB) *Realm {
	tb.Helper()
	free, err := net.Listen("tcp", "127.0.0.1:0")
	if err != nil {
		tb.Fatal(err)
	}
	free.Close()
	r, err := StartRealm(tb.Context(), tb.TempDir(), free.Addr().(*net.TCPAddr).AddrPort())
	if err != nil {
		tb.Fatal(err)
	}
	tb.Cleanup(r.Close)
	tb.Setenv("KRB5_CONFIG", r.ConfigFile())
	tb.Setenv("KRB5RCACHEDIR", r.Dir)
	return r
}

// Configure gives this process another krb5.conf until the test ends; see [Realm.Config].
func (r *Realm) Configure(tb testing.TB, defaults, realm string) {
	tb.Helper()
	file := filepath.Join(tb.TempDir(), "krb5.conf")
	if err := os.WriteFile(file, []byte(r.Config(defaults, realm)), 0o644); err != nil {
		tb.Fatal(err)
	}
	tb.Setenv("KRB5_CONFIG", file)
}
