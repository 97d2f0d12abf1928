package export

import (
	"errors"
	"fmt"
	"path"
	"slices"

	"github.com/nfsrdma/nfsrdma/internal/export/exports"
	"github.com/nfsrdma/nfsrdma/internal/storage/localfs"
	"github.com/nfsrdma/nfsrdma/oncrpc"
)

// A FlavorError says that an export admits the caller's host, but not its flavor of authentication.
type FlavorError struct {
	Used     oncrpc.Flavor
	Accepted []oncrpc.Flavor
}

func (e *FlavorError) Error() string {
	return fmt.Sprintf("the export does not accept sec=%v; mount with sec=%v, or add that flavor to the export", e.Used, e.Accepted[0])
}

// WrongFlavor reports whether err is a [FlavorError].
func WrongFlavor(err error) bool {
	_, ok := errors.AsType[*FlavorError](err)
	return ok
}

// CheckAnyFlavor is [Policy.Check] without the export's sec=, for what its users cannot do under
// their own flavor: a client's lock manager has only AUTH_SYS, and closes are left to
// the client's host once a ticket has expired.
func (p *Policy) CheckAnyFlavor(call *oncrpc.Call, handle []byte, a *Access) error {
	return p.check(call, handle, a, true)
}

// Flavors lists those that the export accepts from the caller.
func (a *Access) Flavors() []oncrpc.Flavor { return a.entry.Flavors() }

// Flavors lists those for the pseudo filesystem, which accepts any. AUTH_SYS comes first,
// since it needs no ticket. An export that asks for more says so when it is reached.
func (p *Policy) Flavors(call *oncrpc.Call) []oncrpc.Flavor {
	accepted := map[oncrpc.Flavor]bool{oncrpc.AuthSys: true}
	for _, e := range p.Table().Exports() {
		if client, err := e.MatchNow(call.Peer.Addr()); err == nil {
			for _, f := range client.Flavors() {
				accepted[f] = true
			}
		}
	}
	return slices.DeleteFunc([]oncrpc.Flavor{oncrpc.AuthSys, oncrpc.Krb5p, oncrpc.Krb5i, oncrpc.Krb5}, func(f oncrpc.Flavor) bool { return !accepted[f] })
}

// Pass takes a step from a directory whose export has refused the call's flavor with refusal. Only
// another export can be reached so, by its name or as "..", and that has a say of its own
// (RFC 5661, 2.6.3.1.1.3). Nothing is looked up on disk, so the answer tells of no other name.
func (p *Policy) Pass(call *oncrpc.Call, dir *localfs.Handle, name []byte, refusal error) (Place, error) {
	var a Access
	up := string(name) == ".."
	if p.CheckAnyFlavor(call, dir.Bytes(), &a) != nil || a.Await() != nil || !up && !a.MayCross(name) {
		return Place{}, refusal
	}
	f, err := a.Open()
	if err != nil {
		return Place{}, refusal
	}
	defer f.Close()
	if n := a.MountedOn(dir); up && n != nil {
		return p.Ascend(call, n)
	}
	if at, err := f.Path(); !up && err == nil {
		if n := a.view.namespace.byID[nodeID(path.Join(at, string(name)))]; n != nil {
			if ok, _ := admits(n.export, call); ok {
				return p.within(call, n.export, "")
			}
		}
	}
	return Place{}, refusal
}

// proven reports whether the caller has shown who it is, in a way that the entry accepts. Its port then does not matter.
func (a *Access) proven() bool {
	if a.rpc.Cred.Principal == nil {
		return false
	}
	_, accepted := a.entry.Under(a.rpc.Cred.Flavor)
	return accepted
}

// optionsFor returns what an entry gives to the call's flavor.
func optionsFor(entry *exports.Client, call *oncrpc.Call, anyFlavor bool) (exports.Options, error) {
	if anyFlavor {
		return entry.Regardless(call.Cred.Flavor), nil
	}
	options, ok := entry.Under(call.Cred.Flavor)
	if !ok {
		return options, &FlavorError{call.Cred.Flavor, entry.Flavors()}
	}
	return options, nil
}
