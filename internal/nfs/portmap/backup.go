package portmap

import (
	"context"
	"fmt"
)

// A displaced entry is backed up in the port mapper itself, under a program number
// that nobody calls. So it can be given back even by a later run of this server,
// and is gone when rpcbind's other entries are.

// firstPrivateProgram begins the numbers for local use (RFC 5531, section 8.3).
const firstPrivateProgram = 0x20000000

func backupKey(k key) key { return key{firstPrivateProgram + k.program, k.version, k.netid} }

// hasDisplaced reports whether o has a backup whose program still runs.
func (o registration) hasDisplaced(ctx context.Context, current table) bool {
	backup, ok := current[backupKey(o.key)]
	return ok && o.claim == Displaces && o.heldByLiveServer(ctx, backup.address)
}

// giveBack restores the entries that registrations have displaced, and updates current.
func (c client) giveBack(ctx context.Context, current table, registrations []registration) (first error) {
	for _, o := range registrations {
		backup, ok := current[backupKey(o.key)]
		if !ok || o.claim != Displaces {
			continue
		}
		var err error
		if _, taken := current[o.key]; (o.isListed(current) || !taken) && o.hasDisplaced(ctx, current) {
			b := binding{o.key, backup.address, backup.owner}
			if err = c.replace(ctx, current, b); err == nil {
				current[o.key] = b
			}
		}
		if err == nil {
			err = c.change(ctx, procUnset, backup)
		}
		if err != nil && first == nil {
			first = fmt.Errorf("give back %s: %w", o, err)
		}
	}
	return first
}

// removeStaleBackups removes the backups of programs that have stopped. Those in
// justSaved are newer than current.
func (c client) removeStaleBackups(ctx context.Context, current table, registrations []registration, justSaved table) error {
	for _, o := range registrations {
		backup, ok := current[backupKey(o.key)]
		if _, fresh := justSaved[o.key]; !ok || fresh || o.claim != Displaces || o.hasDisplaced(ctx, current) {
			continue
		}
		if err := c.change(ctx, procUnset, backup); err != nil {
			return err
		}
	}
	return nil
}
