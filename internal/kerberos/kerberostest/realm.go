// Package kerberostest runs a Kerberos realm for tests, with MIT's KDC and tools (in Debian,
// krb5-kdc, krb5-admin-server and krb5-user). With the build tag "gssapi" it also has MIT's initiator.
package kerberostest

import (
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"net/netip"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"time"

	"github.com/nfsrdma/nfsrdma/internal/testing/wait"
)

// RealmName is the name of every [Realm].
const RealmName = "EXAMPLE.TEST"

// A Realm is a running KDC and its database.
type Realm struct {
	// Dir holds the realm's files.
	Dir string

	addr netip.AddrPort
	kdc  *exec.Cmd
}

// StartRealm makes a realm without principals in dir, and returns once its KDC listens on addr.
func StartRealm(ctx context.Context, dir string, addr netip.AddrPort) (*Realm, error) {
	r := &Realm{Dir: dir, addr: addr}
	err := errors.Join(os.WriteFile(r.ConfigFile(), []byte(r.Config("", "")), 0o644), os.WriteFile(r.path("kdc.conf"), []byte(r.kdcConfig()), 0o644))
	if err != nil {
		return nil, err
	}
	if _, err := r.Run("kdb5_util", "create", "-s", "-P", rand.Text()); err != nil {
		return nil, err
	}
	r.kdc = r.command("krb5kdc", "-n")
	if err := r.kdc.Start(); err != nil {
		return nil, err
	}
	ctx, cancel := context.WithTimeout(ctx, time.Minute)
	defer cancel()
	if err := wait.Until(ctx, 10*time.Millisecond, func() bool { return strings.Contains(r.Log(), "commencing operation") }); err != nil {
		r.Close()
		return nil, fmt.Errorf("the KDC does not start: %w\n%s", err, r.Log())
	}
	return r, nil
}

// Close stops the KDC.
func (r *Realm) Close() {
	_ = r.kdc.Process.Kill()
	_ = r.kdc.Wait()
}

// Log returns what the KDC has logged.
func (r *Realm) Log() string {
	log, _ := os.ReadFile(r.path("kdc.log"))
	return string(log)
}

// ConfigFile returns the path of a krb5.conf for the realm's members.
func (r *Realm) ConfigFile() string { return r.path("krb5.conf") }

// Config returns the text of a krb5.conf with further lines for [libdefaults], which take
// precedence, and for the realm. Nothing is asked of DNS.
func (r *Realm) Config(defaults, realm string) string {
	return fmt.Sprintf(`[libdefaults]
%s
default_realm = %s
dns_lookup_kdc = false
dns_canonicalize_hostname = false
qualify_shortname = ""
[realms]
%[2]s = {
kdc = %s
%s
}
`, defaults, RealmName, r.addr, realm)
}

func (r *Realm) kdcConfig() string {
	return fmt.Sprintf(`[realms]
%s = {
kdc_listen = %s
kdc_tcp_listen = %[2]s
database_name = %[3]s/principals
key_stash_file = %[3]s/stash
max_renewable_life = 1d
supported_enctypes = aes256-sha2:normal aes128-sha2:normal aes256-sha1:normal aes128-sha1:normal camellia128-cts:normal
}
[logging]
default = FILE:%[3]s/kdc.log
`, RealmName, r.addr, r.Dir)
}

// Add makes a principal, and returns a keytab that holds its keys alone. The options are addprinc's.
func (r *Realm) Add(principal string, options ...string) (keytab string, err error) {
	if err := r.Admin(append(append([]string{"addprinc", "-randkey"}, options...), principal)...); err != nil {
		return "", err
	}
	return r.Keytab(principal), r.Admin("ktadd", "-norandkey", "-k", r.Keytab(principal), principal)
}

// Keytab returns the path that Add returned.
func (r *Realm) Keytab(principal string) string {
	return r.path(strings.ReplaceAll(principal, "/", "_") + ".keytab")
}

// Admin runs one command of kadmin.
func (r *Realm) Admin(args ...string) error {
	_, err := r.Run("kadmin.local", args...)
	return err
}

// Login gets a ticket for a principal of Add, and returns the path of a new cache that holds it.
// The options are kinit's.
func (r *Realm) Login(principal string, options ...string) (cache string, err error) {
	cache = r.path("tickets-" + rand.Text())
	_, err = r.Run("kinit", append(options, "-c", cache, "-k", "-t", r.Keytab(principal), principal)...)
	return cache, err
}

// Run runs one of MIT's tools in the realm, and returns its output.
func (r *Realm) Run(tool string, args ...string) (string, error) {
	out, err := r.command(tool, args...).CombinedOutput()
	if err != nil {
		return "", fmt.Errorf("%s %s: %w: %s", tool, strings.Join(args, " "), err, out)
	}
	return string(out), nil
}

func (r *Realm) command(tool string, args ...string) *exec.Cmd {
	if _, err := exec.LookPath(tool); err != nil {
		tool = filepath.Join("/usr/sbin", tool) // not in an ordinary user's PATH
	}
	cmd := exec.Command(tool, args...)
	cmd.Env = append(os.Environ(), "KRB5_CONFIG="+r.ConfigFile(), "KRB5_KDC_PROFILE="+r.path("kdc.conf"), "LC_ALL=C")
	return cmd
}

func (r *Realm) path(name string) string { return filepath.Join(r.Dir, name) }
