package nfs4

import (
	"errors"
	"fmt"
	"os"
	"slices"
	"testing"

	"github.com/nfsrdma/nfsrdma/internal/export"
	"github.com/nfsrdma/nfsrdma/internal/export/exporttest"
	p "github.com/nfsrdma/nfsrdma/internal/nfs/nfs4proto"
	"github.com/nfsrdma/nfsrdma/oncrpc"
)

const machine = "host/node@LAB"

// A proven task takes the flavor and the principal from the machine name of AUTH_SYS, as if
// RPCSEC_GSS had proved them. The principal ada@LAB is the user of the call.
type proven struct{ oncrpc.Task }

func (t proven) Plan(call *oncrpc.Call) (oncrpc.Plan, error) {
	var flavor uint32
	who := new(oncrpc.Principal)
	if n, _ := fmt.Sscan(string(call.Cred.Machine), &flavor, &who.Name); n == 2 {
		if call.Cred.Flavor, call.Cred.Principal = oncrpc.Flavor(flavor), who; who.Name == "ada@LAB" {
			who.User = &oncrpc.User{UID: call.Cred.UID}
		}
	}
	return t.Task.Plan(call)
}

func kerberosSite(t *testing.T, exports string) *site {
	s := &site{Site: exporttest.NewSite(t, exports, export.Config{}), tb: t, stateDir: t.TempDir(), wrap: func(program oncrpc.Program) oncrpc.Program {
		plain := program.Procedures[p.ProcCompound].NewTask
		program.Procedures[p.ProcCompound].NewTask = func() oncrpc.Task { return proven{plain()} }
		return program
	}}
	s.start()
	t.Cleanup(s.stop)
	return s
}

func (c *client) as(flavor oncrpc.Flavor, principal string) *client {
	if c.from.Cred.Machine = nil; flavor != oncrpc.AuthSys {
		c.from.Cred.Machine = fmt.Append(nil, uint32(flavor), " ", principal)
	}
	return c
}

func (c *client) flavors(ops ...p.Op) string {
	c.tb.Helper()
	var list p.Flavors
	ops[len(ops)-1].Result = &list
	c.must(ops...)
	return fmt.Sprint(list)
}

func ownFlavors() p.Op {
	return p.Op{Code: p.OpSecinfoNoName, Args: new(p.SecinfoStyle(0)), Result: new(p.Flavors)}
}

func (s *site) join(flavor oncrpc.Flavor, principal string) *client {
	c := s.connect("1:700").as(flavor, principal)
	c.introduce()
	c.complete()
	return c
}

func TestWrongFlavorGetsNothingButTheRightOnes(t *testing.T) {
	s := kerberosSite(t, "$D/a *(sec=krb5p:krb5i,rw,no_root_squash)")
	s.put("f", "secret")
	c := s.join(oncrpc.AuthSys, "")
	above := c.walk(s.Path(""))
	fails(t, c.do(at(above), named(p.OpLookup, "a")), p.ErrWrongSec)
	equal(t, c.flavors(at(above), named(p.OpSecinfo, "a")), "[krb5p krb5i]")
	equal(t, c.flavors(op(p.OpPutRootFH, nil), ownFlavors()), "[sys krb5p krb5i]")
	equal(t, c.names(above), "a")

	c.dir = c.as(oncrpc.Krb5i, "ada@LAB").walk(s.Path("a"))
	o := c.open("f", writing)
	for _, flavor := range []oncrpc.Flavor{oncrpc.AuthSys, oncrpc.Krb5} {
		c.as(flavor, "ada@LAB")
		for _, h := range []p.Handle{c.dir, o.file} {
			for _, next := range []p.Op{
				named(p.OpLookup, "f"), named(p.OpLookup, "missing"), named(p.OpRemove, "f"), into(new(p.Handle)), op(p.OpSaveFH, nil),
				op(p.OpGetattr, new(p.BitmapOf(p.AttrType))), op(p.OpAccess, new(p.AccessRead)), op(p.OpReaddir, &p.ReaddirArgs{MaxCount: 4096}),
				op(p.OpOpen, &p.OpenArgs{Name: p.Name("f"), Share: reading}), op(p.OpRead, &p.ReadArgs{Stateid: o.Stateid, Count: 9}),
				op(p.OpWrite, &p.WriteArgs{Stateid: o.Stateid, Data: []byte("x")}), op(p.OpClose, &p.CloseArgs{Stateid: o.Stateid}),
			} {
				if err := c.do(at(h), next); !errors.Is(err, p.ErrWrongSec) {
					t.Errorf("%v under %v: %v", next.Code, flavor, err)
				}
			}
			equal(t, c.flavors(at(h), ownFlavors()), "[krb5p krb5i]")
			equal(t, c.flavors(at(h), named(p.OpSecinfo, "missing")), "[krb5p krb5i]")
			fails(t, c.do(at(h), ownFlavors(), into(new(p.Handle))), p.ErrNoFileHandle)
			c.must(at(h), at(above), op(p.OpSaveFH, nil), at(h), op(p.OpRestoreFH, nil), into(new(p.Handle)))
		}
		var parent p.Handle
		c.must(at(c.dir), op(p.OpLookupParent, nil), into(&parent))
		equal(t, slices.Equal(parent, above), true)
	}
	equal(t, s.content("f"), "secret")
}

func TestEachFlavorHasItsOptions(t *testing.T) {
	s := kerberosSite(t, "$D/a *(no_root_squash,sec=krb5p,rw,sec=sys,ro)")
	s.put("f", "")
	c := s.join(oncrpc.AuthSys, "")
	c.dir = c.walk(s.Path("a"))
	equal(t, c.flavors(at(c.dir), ownFlavors()), "[krb5p sys]")
	fails(t, c.do(at(c.dir), named(p.OpRemove, "f")), p.ErrROFS)
	c.as(oncrpc.Krb5p, "ada@LAB").must(at(c.dir), named(p.OpRemove, "f"))
}

func TestInnerExportDecidesOnItsOwnFlavors(t *testing.T) {
	s := kerberosSite(t, everyone)
	must(t, os.MkdirAll(s.path("locked/open"), 0o777))
	s.Reload(everyone + "\n$D/a/locked *(sec=krb5p)\n$D/a/locked/open *(sec=sys)")
	c := s.mount("1")
	fails(t, c.do(at(c.dir), named(p.OpLookup, "locked")), p.ErrWrongSec)
	for _, flavor := range []oncrpc.Flavor{oncrpc.AuthSys, oncrpc.Krb5i} { // Linux asks as the machine if it can
		equal(t, c.as(flavor, machine).flavors(at(c.dir), named(p.OpSecinfo, "locked")), "[krb5p]")
	}
	locked := c.as(oncrpc.Krb5p, "ada@LAB").handle("locked")
	fails(t, c.do(at(locked), named(p.OpLookup, "open")), p.ErrWrongSec)
	c.as(oncrpc.AuthSys, "").must(at(locked), named(p.OpLookup, "open"), op(p.OpAccess, new(p.AccessRead)))
}

func TestRootThatAsksForKerberos(t *testing.T) {
	c := kerberosSite(t, "$D/a *(fsid=0,sec=krb5)").join(oncrpc.AuthSys, "")
	fails(t, c.do(op(p.OpPutRootFH, nil), into(new(p.Handle))), p.ErrWrongSec)
	equal(t, c.flavors(op(p.OpPutRootFH, nil), ownFlavors()), "[krb5]")
	c.as(oncrpc.Krb5, machine).must(op(p.OpPutRootFH, nil), into(new(p.Handle)))
}

func (c *client) askProtection() (res p.ExchangeIDResult, err error) {
	args := p.ExchangeIDArgs{Verifier: c.verifier, Owner: []byte("Linux NFSv4.2 node"), Protection: p.StateProtection{
		How: p.ProtectMachine, Allow: p.OpcodeSetOf(p.OpClose, p.OpWrite),
	}}
	return res, c.raw(p.Op{Code: p.OpExchangeID, Args: &args, Result: &res})
}

func TestOnlyTheMachineTouchesAProtectedClient(t *testing.T) {
	s := kerberosSite(t, "$D/a *(sec=krb5p,rw,no_root_squash)")
	s.put("f", "")
	c := s.connect("1:700")
	fails(t, second(c.as(oncrpc.Krb5, machine).askProtection()), p.ErrInval)
	known, err := c.as(oncrpc.Krb5i, machine).askProtection()
	must(t, err)
	equal(t, known.Protection.Allow, p.OpcodeSetOf(p.OpClose))
	equal(t, known.Protection.Enforce.Has(p.OpBindConnToSession), true)
	must(t, second(c.createSession(known)))
	c.complete()
	c.dir = c.as(oncrpc.Krb5p, "ada@LAB").walk(s.Path("a"))
	o := c.open("f", writing)

	bind := p.Op{Code: p.OpBindConnToSession, Args: &p.Binding{Session: c.session, Direction: p.Fore}, Result: new(p.Binding)}
	c.dial()
	for _, who := range []struct {
		flavor oncrpc.Flavor
		name   string
	}{{oncrpc.AuthSys, ""}, {oncrpc.Krb5p, "ada@LAB"}, {oncrpc.Krb5, machine}} {
		c.as(who.flavor, who.name)
		fails(t, c.do(), p.ErrConnNotBoundToSession)
		fails(t, c.raw(bind), p.ErrWrongCred)
		fails(t, c.raw(op(p.OpDestroySession, &c.session)), p.ErrWrongCred)
		fails(t, c.raw(op(p.OpDestroyClientID, &c.id)), p.ErrWrongCred)
		fails(t, second(c.createSession(p.ExchangeIDResult{Client: c.id, Sequence: known.Sequence + 1})), p.ErrWrongCred)
		c.verifier++
		if _, err := c.exchangeID(); err == nil {
			t.Errorf("%v has said that the client has restarted", who)
		}
	}
	must(t, c.as(oncrpc.Krb5i, machine).raw(bind))

	// The machine closes a user's file, under a flavor that the export does not take. It does nothing else.
	attrs, closing := p.Op{Code: p.OpGetattr, Args: new(p.BitmapOf(p.AttrType)), Result: new(p.Attrs)}, op(p.OpClose, &p.CloseArgs{Stateid: o.Stateid})
	fails(t, c.do(at(o.file), attrs), p.ErrWrongSec)
	fails(t, c.do(at(c.dir), attrs, closing), p.ErrWrongSec)
	fails(t, c.do(at(o.file), attrs, op(p.OpClose, new(p.CloseArgs))), p.ErrWrongSec)
	fails(t, c.do(at(o.file), op(p.OpRead, &p.ReadArgs{Stateid: o.Stateid, Count: 1}), closing), p.ErrWrongSec)
	fails(t, c.as(oncrpc.Krb5i, "ada@LAB").do(at(o.file), attrs, closing), p.ErrWrongSec)
	c.as(oncrpc.Krb5i, machine).must(at(o.file), attrs, closing)
	equal(t, s.table.Stats().Opens, 0)
}

func TestSlotKeepsItsReplyFromOtherPrincipals(t *testing.T) {
	c := kerberosSite(t, everyone).join(oncrpc.Krb5i, machine)
	call := c.position(0, c.sequence+1, true)
	must(t, c.raw(call))
	fails(t, c.as(oncrpc.Krb5i, "host/other@LAB").raw(call), p.ErrSeqFalseRetry)
	must(t, c.as(oncrpc.Krb5i, machine).raw(call))
}

func TestOnlyItsPrincipalReclaimsForAClient(t *testing.T) {
	s := kerberosSite(t, "$D/a *(sec=krb5i,rw,no_root_squash)")
	s.put("f", "")
	c := s.join(oncrpc.Krb5i, machine)
	c.dir = c.as(oncrpc.Krb5i, "ada@LAB").walk(s.Path("a"))
	o := c.open("f", reading)
	s.crash()
	c.dial()
	fails(t, second(c.as(oncrpc.Krb5i, "host/other@LAB").exchangeID()), p.ErrClientIDInUse)
	fails(t, second(c.as(oncrpc.AuthSys, "").exchangeID()), p.ErrClientIDInUse)
	c.as(oncrpc.Krb5i, machine).comeBack()
	c.as(oncrpc.Krb5i, "ada@LAB")
	must(t, second(o.reclaim(reading)))
}

// The user of such a call is only a claim, which must not spend that user's cap.
func TestCallOfTheWrongFlavorCountsForNobody(t *testing.T) {
	s := kerberosSite(t, "$D/a *(sec=krb5p)")
	c := s.join(oncrpc.Krb5p, "ada@LAB")
	call := *c.from
	call.Args = p.AppendCompound(nil, 2, c.position(0, 9, false), at(c.walk(s.Path("a"))), op(p.OpCopy, new(p.CopyArgs)))
	plan, err := newCompound(&Config{Policy: s.Policy, State: s.table, Minors: []p.Minor{2}}).Plan(&call)
	must(t, err)
	equal(t, plan.Share.Counted, false)
}
