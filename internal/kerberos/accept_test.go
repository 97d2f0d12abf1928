//go:build gssapi && cgo

package kerberos

import (
	"encoding/binary"
	"os"
	"os/exec"
	"os/user"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/nfsrdma/nfsrdma/internal/kerberos/kerberostest"
	"github.com/nfsrdma/nfsrdma/oncrpc"
)

func TestKeytabIsReadForEachContext(t *testing.T) {
	s := newSite(t)
	keytab := filepath.Join(t.TempDir(), "a:b.keytab")
	m := must(Open(keytab))(t)
	refuses(t, m, firstToken(t, s.alice, server), "the keytab is missing", keytab)

	succeeds(t, s.Admin("ktadd", "-norandkey", "-k", "FILE:"+keytab, server))
	old := establish(t, m, s.alice, plain)

	renewed := filepath.Join(t.TempDir(), "renewed")
	succeeds(t, s.Admin("ktadd", "-k", renewed, server))
	later := must(s.Login("alice"))(t)
	refuses(t, m, firstToken(t, later, server), "stale", "keytab is likely out of date")

	succeeds(t, os.Rename(renewed, keytab))
	establish(t, m, later, plain)
	refuses(t, m, firstToken(t, s.alice, server), "ticket is likely out of date", "kinit")
	succeeds(t, old.VerifyMIC(nil, must(old.caller.MIC(nil))(t)))
}

func TestDefaultKeytabIsTheHosts(t *testing.T) {
	s := newSite(t)
	t.Setenv("KRB5_KTNAME", s.Keytab(server))
	establish(t, must(Open(""))(t), s.alice, plain)
}

func TestRefusalsGiveTheirCause(t *testing.T) {
	s := newSite(t)
	const host = "host/server.example.test"
	hostKeytab := must(s.Add(host))(t)

	t.Run("no key of nfs", func(t *testing.T) {
		refuses(t, must(Open(hostKeytab))(t), firstToken(t, s.alice, host), "no key of the service nfs")
	})
	t.Run("another service in the keytab", func(t *testing.T) {
		succeeds(t, s.Admin("ktadd", "-norandkey", "-k", s.Keytab(server), host))
		refuses(t, s.mechanism, firstToken(t, s.alice, host), "another service name", host)
	})
	t.Run("another name of the server", func(t *testing.T) {
		must(s.Add("nfs/alias.example.test"))(t)
		refuses(t, s.mechanism, firstToken(t, s.alice, "nfs/alias.example.test"), "another service name", "nfs/alias.example.test")
	})
	t.Run("clock skew", func(t *testing.T) {
		cache := must(s.Login("alice"))(t)
		firstToken(t, cache, server)
		// The header of a cache has the seconds that its owner adds to the clock.
		tickets := must(os.ReadFile(cache))(t)
		binary.BigEndian.PutUint32(tickets[8:], 3600)
		succeeds(t, os.WriteFile(cache, tickets, 0o600))
		refuses(t, s.mechanism, firstToken(t, cache, server), "the clocks differ", "synchronize")
	})
	t.Run("replay", func(t *testing.T) {
		token := firstToken(t, s.alice, server)
		must(accept(s.mechanism, token))(t)
		refuses(t, s.mechanism, token, "sent before")
	})
	t.Run("no replay cache", func(t *testing.T) {
		t.Setenv("KRB5RCACHEDIR", filepath.Join(t.TempDir(), "missing"))
		refuses(t, s.mechanism, firstToken(t, s.alice, server), "replay cache", "KRB5RCACHEDIR")
	})
	t.Run("not AES", func(t *testing.T) {
		_, token := initiate(t, s.alice, server, offering(kerberostest.Camellia128))
		refuses(t, s.mechanism, token, "encryption type")
	})
	t.Run("more rounds", func(t *testing.T) {
		_, token := initiate(t, s.alice, server, kerberostest.Options{DCEStyle: true})
		refuses(t, s.mechanism, token)
	})
	t.Run("no token", func(t *testing.T) {
		token := firstToken(t, s.alice, server)
		for _, bad := range [][]byte{nil, []byte("garbage"), token[:len(token)/2]} {
			refuses(t, s.mechanism, bad, "no Kerberos request")
		}
	})
}

func TestContextEndsWithItsTicket(t *testing.T) {
	s := newSite(t)
	s.Configure(t, "clockskew = 60", "")
	before := time.Now()
	who := establish(t, s.mechanism, must(s.Login("alice", "-l", "1h"))(t), plain).who
	const life, rounding = time.Hour + time.Minute, 2 * time.Second
	if who.Expires.Before(before.Add(life-rounding)) || who.Expires.After(time.Now().Add(life+rounding)) {
		t.Errorf("the context expires after %v, want the ticket's life and the allowed skew", who.Expires.Sub(before))
	}
}

func TestPrincipalsBecomeUsers(t *testing.T) {
	s := newSite(t)
	// Every host has this account. id(1) says what it is.
	const account = "daemon"
	id := func(flag string) []string {
		return strings.Fields(string(must(exec.Command("id", flag, account).Output())(t)))
	}
	want := oncrpc.User{UID: must(parseID[oncrpc.UID](id("-u")[0]))(t), GID: must(parseID[oncrpc.GID](id("-g")[0]))(t)}
	for _, group := range id("-G") {
		want.Groups = append(want.Groups, must(parseID[oncrpc.GID](group))(t))
	}
	own, machine := s.newLogin(t, account), s.newLogin(t, account+"/client.example.test")

	for _, test := range []struct {
		name, cache, principal string
		defaults, rules        string
		known                  bool
	}{
		{name: "user", cache: own, principal: account, known: true},
		{name: "machine", cache: machine, principal: account + "/client.example.test"},
		{name: "no account", cache: s.newLogin(t, "no-such-account"), principal: "no-such-account"},
		{name: "foreign realm", cache: own, principal: account, defaults: "default_realm = OTHER.TEST"},
		{name: "rule", cache: s.alice, principal: "alice", rules: "auth_to_local = RULE:[1:$1](alice)s/.*/" + account + "/", known: true},
		{
			name: "rule for a machine", cache: machine, principal: account + "/client.example.test", known: true,
			rules: `auth_to_local = RULE:[2:$1/$2@$0](daemon/client\.example\.test@EXAMPLE\.TEST)s/.*/daemon/`,
		},
		{name: "no rule applies", cache: own, principal: account, rules: "auth_to_local = RULE:[1:$1](alice)"},
	} {
		t.Run(test.name, func(t *testing.T) {
			token := firstToken(t, test.cache, server)
			s.Configure(t, test.defaults, test.rules)
			who := must(accept(s.mechanism, token))(t)
			if who.Name != test.principal+"@"+kerberostest.RealmName || (who.User != nil) != test.known {
				t.Fatalf("got %s as %+v", who.Name, who.User)
			}
			if got := who.User; got != nil && (got.UID != want.UID || got.GID != want.GID || !slices.Equal(got.Groups, want.Groups)) {
				t.Errorf("got %+v, want %+v", got, want)
			}
		})
	}
	t.Run("broken rule", func(t *testing.T) {
		token := firstToken(t, own, server)
		s.Configure(t, "", "auth_to_local = RULE:[")
		refuses(t, s.mechanism, token, "auth_to_local")
	})
	t.Run("NSS fails", func(t *testing.T) {
		m := &mechanism{keytab: s.Keytab(server), lookup: func(string) (*user.User, error) { return nil, syscall.EAGAIN }}
		refuses(t, m, firstToken(t, own, server), "cannot tell which user daemon@", "nsswitch.conf")
	})
	t.Run("zero byte", func(t *testing.T) {
		if u, err := userOf(account+`\0x@`+kerberostest.RealmName, user.Lookup); u != nil || err != nil {
			t.Errorf("got %+v, %v", u, err)
		}
	})
}
