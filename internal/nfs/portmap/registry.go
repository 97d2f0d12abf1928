package portmap

import (
	"slices"
	"sync"
)

const (
	// maxBindings bounds the table. Ordinary users may fill only half of it.
	maxBindings = 512

	ownerRoot    = "superuser"
	ownerUnknown = "unknown"
)

// A registry is the table of the built-in port mapper.
type registry struct {
	own []registration // fixed; no caller can remove them

	mu     sync.Mutex
	others []binding // of two with one key, list shows this one if the own one yields
}

// set adds b. It fails if another address is registered, unless that is an own
// one that is not exclusive, and the caller is root.
func (r *registry) set(b binding, root bool) bool {
	limit := maxBindings
	if b.owner = ownerRoot; !root {
		b.owner, limit = ownerUnknown, maxBindings/2
	}
	r.mu.Lock()
	defer r.mu.Unlock()
	if i := slices.IndexFunc(r.others, func(o binding) bool { return o.key == b.key }); i >= 0 {
		return r.others[i].address == b.address
	}
	// By program and not by key: an answer for one version may stand in for another's.
	reserved := slices.ContainsFunc(r.own, func(own registration) bool {
		return own.key == b.key && own.claim == Exclusive || own.program == b.program && !root
	})
	if reserved || len(r.others) >= limit {
		return false
	}
	r.others = append(r.others, b)
	return true
}

// unset removes k, on every transport if its netid is empty. Like rpcbind, it
// succeeds if there is nothing to remove.
func (r *registry) unset(k key, root bool) bool {
	matches := func(o key) bool {
		return o.program == k.program && o.version == k.version && (k.netid == "" || o.netid == k.netid)
	}
	ok := !slices.ContainsFunc(r.own, func(own registration) bool { return matches(own.key) && (!root || own.claim == Exclusive) })
	r.mu.Lock()
	defer r.mu.Unlock()
	r.others = slices.DeleteFunc(r.others, func(b binding) bool {
		allowed := root || b.owner != ownerRoot
		ok = ok && (allowed || !matches(b.key))
		return allowed && matches(b.key)
	})
	return ok
}

func (r *registry) list() []binding {
	r.mu.Lock()
	defer r.mu.Unlock()
	all := make([]binding, 0, len(r.own)+len(r.others))
	others := slices.Clone(r.others)
	for _, own := range r.own {
		same := func(b binding) bool { return b.key == own.key }
		if own.claim != Yields || !slices.ContainsFunc(others, same) {
			all, others = append(all, own.binding()), slices.DeleteFunc(others, same)
		}
	}
	return append(all, others...)
}

// find returns the address for k, or "". Unless exact is set, another version will
// do, so that the caller learns from the program which versions there are.
func (r *registry) find(k key, exact bool) (address string) {
	for _, b := range r.list() {
		if b.key == k {
			return b.address
		}
		if !exact && b.program == k.program && b.netid == k.netid {
			address = b.address
		}
	}
	return address
}
