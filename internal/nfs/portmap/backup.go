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

// hasDisplaced reports whether reg has a backup whose program still runs.
func (reg registration) hasDisplaced(ctx context.Context, current table) bool {
	backup, ok := current[backupKey(reg.key)]
	return ok && reg.claim == Displaces && reg.heldByLiveServer(ctx, backup.address)
}

// giveBack restores the entries that registrations have displaced, and updates current.
func (c client) giveBack(ctx context.Context, current table, registrations []registration) (first error) {
	for _, reg := range registrations {
		backup, ok := current[backupKey(reg.key)]
		if !ok || reg.claim != Displaces {
			continue
		}
		var err error
		if _, taken := current[reg.key]; (reg.isListed(current) || !taken) && reg.hasDisplaced(ctx, current) {
			b := binding{reg.key, backup.address, backup.owner}
			if err = c.replace(ctx, current, b); err == nil {
				current[reg.key] = b
			}
		}
		if err == nil {
			err = c.change(ctx, procUnset, backup)
		}
		if err != nil && first == nil {
			first = fmt.Errorf("give back %s: %w", reg, err)
		}
	}
	return first
}

// removeStaleBackups removes the backups of programs that have stopped. Those in
// justSaved are newer than current.
func (c client) removeStaleBackups(ctx context.Context, current table, registrations []registration, justSaved table) error {
	for _, reg := range registrations {
		backup, ok := current[backupKey(reg.key)]
		if _, fresh := justSaved[reg.key]; !ok || fresh || reg.claim != Displaces || reg.hasDisplaced(ctx, current) {
			continue
		}
		if err := c.change(ctx, procUnset, backup); err != nil {
			return err
		}
	}
	return nil
}
