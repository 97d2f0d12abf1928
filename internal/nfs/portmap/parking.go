package portmap

import (
	"context"
	"fmt"
)

// A displaced entry is parked in the port mapper itself, under a program number
// that nobody calls. So it can be given back even by a later run of this server,
// and is gone when rpcbind's other entries are.

// firstPrivateProgram begins the numbers for local use (RFC 5531, section 8.3).
const firstPrivateProgram = 0x20000000

func parkingOf(k key) key { return key{firstPrivateProgram + k.program, k.version, k.netid} }

// hasDisplaced reports whether o has a parked entry whose program still runs.
func (o offer) hasDisplaced(ctx context.Context, current table) bool {
	parked, ok := current[parkingOf(o.key)]
	return ok && o.claim == Displaces && o.heldByLiveServer(ctx, parked.address)
}

// giveBack restores the entries that offers have displaced, and updates current.
func (c client) giveBack(ctx context.Context, current table, offers []offer) (first error) {
	for _, o := range offers {
		parked, ok := current[parkingOf(o.key)]
		if !ok || o.claim != Displaces {
			continue
		}
		var err error
		if _, taken := current[o.key]; (o.isListed(current) || !taken) && o.hasDisplaced(ctx, current) {
			b := binding{o.key, parked.address, parked.owner}
			if err = c.replace(ctx, current, b); err == nil {
				current[o.key] = b
			}
		}
		if err == nil {
			err = c.change(ctx, procUnset, parked)
		}
		if err != nil && first == nil {
			first = fmt.Errorf("give back %s: %w", o, err)
		}
	}
	return first
}

// forgetDeparted removes the parked entries of programs that have stopped. Those in
// justParked are newer than current.
func (c client) forgetDeparted(ctx context.Context, current table, offers []offer, justParked table) error {
	for _, o := range offers {
		parked, ok := current[parkingOf(o.key)]
		if _, fresh := justParked[o.key]; !ok || fresh || o.claim != Displaces || o.hasDisplaced(ctx, current) {
			continue
		}
		if err := c.change(ctx, procUnset, parked); err != nil {
			return err
		}
	}
	return nil
}
