package export_test

import (
	"context"
	"fmt"
	"testing"

	"github.com/nfsrdma/nfsrdma/internal/export"
	"github.com/nfsrdma/nfsrdma/internal/export/exporttest"
	"github.com/nfsrdma/nfsrdma/internal/nfs/nfsproto"
	"github.com/nfsrdma/nfsrdma/oncrpc"
)

// proven returns a call from a high port, as RPCSEC_GSS leaves it.
func proven(flavor oncrpc.Flavor, user *oncrpc.User) *oncrpc.Call {
	call := from("192.0.2.1:40000")
	if call.Cred = (oncrpc.Credential{Flavor: flavor, Principal: &oncrpc.Principal{Name: "ada@LAB", User: user}}); user != nil {
		call.Cred.UID, call.Cred.GID, call.Cred.Groups = user.UID, user.GID, user.Groups
	}
	return call
}

func TestWhoAPrincipalActsAs(t *testing.T) {
	noGroups := func(context.Context, []oncrpc.UID) (map[oncrpc.UID][]oncrpc.GID, error) { return nil, nil }
	s := exporttest.NewSite(t, "$D/a *(anonuid=7,anongid=8,sec=krb5p,rw,sec=krb5i,ro,sec=krb5,all_squash)", export.Config{Groups: noGroups})
	root, ada := s.Mount(from(home), "a"), &oncrpc.User{UID: 1000, GID: 100, Groups: []oncrpc.GID{0, 20}}
	for want, call := range map[string]*oncrpc.Call{
		"1000 100 [8 20] false": proven(oncrpc.Krb5p, ada),
		"1000 100 [8 20] true":  proven(oncrpc.Krb5i, ada),
		"7 8 [] true":           proven(oncrpc.Krb5, ada),
		"7 8 [] false":          proven(oncrpc.Krb5p, nil),
		"7 8 [5] false":         proven(oncrpc.Krb5p, &oncrpc.User{Groups: []oncrpc.GID{5}}),
	} {
		status, told := try(t, s, call, root)
		if got := fmt.Sprint(told.UID, told.GID, told.Groups, told.ReadOnly); status != nfsproto.OK || got != want {
			t.Errorf("got %s, %v, want %s", got, status, want)
		}
	}
}

func TestOnlyTheListedFlavorsAreServed(t *testing.T) {
	s := exporttest.NewSite(t, "$D/a 192.0.2.1(sec=krb5p:krb5i,rw) *(rw)\n$D/b *(rw)", export.Config{})
	a, flavors, err := s.Policy.Mount(from(home), s.Path("a"))
	if err != nil || fmt.Sprint(flavors) != "[krb5p krb5i]" {
		t.Fatalf("MNT gives %v, %v", flavors, err)
	}
	anonymous := from(home)
	anonymous.Cred = oncrpc.Credential{}
	for _, call := range []*oncrpc.Call{from(home), anonymous, proven(oncrpc.Krb5, nil)} {
		if status, _ := try(t, s, call, a.Bytes()); status != nfsproto.ErrAccess {
			t.Errorf("sec=%v gets %v", call.Cred.Flavor, status)
		}
	}
	if status, _ := try(t, s, proven(oncrpc.Krb5p, nil), s.Mount(from(home), "b")); status != nfsproto.ErrAccess {
		t.Errorf("an export without sec= gives Kerberos %v", status)
	}
	if _, status := tryMount(s, proven(oncrpc.Krb5p, nil), s.Path("b")); status != nfsproto.ErrAccess {
		t.Errorf("a ticket makes up for a high port on an export without Kerberos: %v", status)
	}
	s.Reload("$D/a 192.0.2.2(sec=krb5p)")
	if status, _ := try(t, s, proven(oncrpc.Krb5p, nil), a.Bytes()); status != nfsproto.ErrAccess {
		t.Errorf("a principal on a host that is not listed gets %v", status)
	}
}
