package nfs4state

import (
	"context"
	"errors"
	"log/slog"
	"sync/atomic"
	"time"

	"github.com/nfsrdma/nfsrdma/internal/nfs/nfs4proto"
	"github.com/nfsrdma/nfsrdma/internal/storage/localfs"
)

const (
	// A file that was recalled is not delegated again for contendedTime, since it is
	// likely to change again. The table remembers contendedFiles of them, by handle,
	// since the inode number of a removed file passes to the next new one.
	contendedTime  = 30 * time.Second
	contendedFiles = 4096
)

// A delegation lets a client read a file from its cache without asking, until the server
// recalls it (RFC 5661, 10.4). The storage's lease tells of every change, by whomever.
type delegation struct {
	stateBase
	file  *file
	lease *localfs.Lease // only a reclaimed delegation can lack it
	note  *note
	// ctx ends when the delegation does: when it is returned, or revoked.
	ctx context.Context
	end context.CancelFunc

	recalled time.Time   // zero until then
	revoked  bool        // it has ended, and the client has yet to free its stateid
	disowned atomic.Bool // the client says that it does not have it, and so would never free it
}

// Delegate grants a read delegation of a file that the client has just opened for reading.
// still reports whether what the client was told of the file is true, now that it is watched.
func (c *Client) Delegate(f localfs.File, still func() bool) nfs4proto.Delegation {
	t, d := c.table, new(delegation)
	t.mu.Lock()
	reason, ok := c.mayDelegate(f)
	t.mu.Unlock()
	if !ok {
		return declined(reason)
	}
	var err error
	broken := false // guarded by the table's mutex
	d.lease, err = f.Lease(func() {
		t.mu.Lock()
		defer t.mu.Unlock()
		if broken = true; d.file != nil {
			d.recall()
		}
	})
	if err != nil {
		return declined(nfs4proto.Contention)
	}
	if err = c.record(holdsDelegation); err == nil {
		d.note, err = t.journal.add(journalEntry{c.recordKey().tag(), f.Identity().Number(), holdsDelegation})
	}
	if reason = nfs4proto.NoResources; err == nil && still() {
		t.mu.Lock()
		if reason, ok = c.mayDelegate(f); ok && !broken {
			defer t.mu.Unlock()
			c.grant(d, f)
			return nfs4proto.Delegation{Type: nfs4proto.ReadDelegation, Stateid: d.id}
		}
		t.mu.Unlock()
	}
	d.release()
	return declined(reason)
}

// ReclaimDelegation gives a read delegation back after a restart, for a file whose open the client has
// just reclaimed. Linux reclaims no lock that it took under a delegation, and if refused would go on
// without it, unaware. The delegation is recalled at once, since the file may have changed while
// nothing watched it. The client then sends those locks as new ones (RFC 5661, 10.2.1).
func (c *Client) ReclaimDelegation(f localfs.File) nfs4proto.Delegation {
	t, d, id := c.table, new(delegation), f.Identity()
	// If a local program has the file open for writing by now, the client must still send its locks.
	d.lease, _ = f.Lease(func() {})
	var err error
	if err = c.record(holdsDelegation); err == nil {
		d.note, err = t.journal.add(journalEntry{c.recordKey().tag(), id.Number(), holdsDelegation})
	}
	t.mu.Lock()
	had := t.awaited.delegated[id.Number()]+t.awaited.delegated[anyFile] > 0
	if file := t.files[id]; err != nil || !had || c.forgotten || file == nil || file.delegations[c] != nil || c.account.Delegations >= t.cfg.Limits.Delegations {
		t.mu.Unlock()
		d.release()
		return declined(nfs4proto.NoResources)
	}
	defer t.mu.Unlock()
	c.grant(d, f)
	d.recall()
	return nfs4proto.Delegation{Type: nfs4proto.ReadDelegation, Stateid: d.id, Recalled: true}
}

func declined(why nfs4proto.Reason) nfs4proto.Delegation {
	return nfs4proto.Delegation{Type: nfs4proto.Declined, Reason: why}
}

func (c *Client) mayDelegate(target localfs.File) (_ nfs4proto.Reason, ok bool) {
	t, f := c.table, c.table.files[target.Identity()]
	if t.cfg.NoDelegations || c.forgotten || c.account.Delegations >= t.cfg.Limits.Delegations || c.revoked.Load() > 0 || c.reachable() == nil {
		return nfs4proto.NoResources, false
	}
	recalled, _ := t.contended.Peek(*target.Handle())
	return nfs4proto.Contention, f != nil && f.access.write == 0 && f.delegations[c] == nil && !t.grace.Active() && time.Since(recalled) > contendedTime
}

func (c *Client) grant(d *delegation, f localfs.File) {
	t := c.table
	d.ctx, d.end = context.WithCancel(context.Background())
	if d.file = t.files[f.Identity()]; d.file.delegations == nil {
		d.file.delegations = make(map[*Client]*delegation)
	}
	d.file.delegations[c] = d
	c.add(d, f.Handle())
	c.account.Delegations++
	t.counts.Delegations++
	t.counts.Granted++
}

func (d *delegation) uses() (nfs4proto.Use, error) {
	if d.revoked {
		return 0, nfs4proto.ErrDelegRevoked
	}
	return nfs4proto.UseRead, nil
}

func (d *delegation) active() bool { return d.file.delegations[d.client] == d }

// recallFor recalls the other clients' delegations that rule out an open, and returns them. f may be nil.
func (c *Client) recallFor(f *file, want nfs4proto.Share) (recalled []*delegation) {
	if f == nil || want.Access&nfs4proto.UseWrite == 0 && want.Deny&nfs4proto.UseRead == 0 {
		return nil
	}
	for holder, d := range f.delegations {
		if holder != c {
			d.recall()
			recalled = append(recalled, d)
		}
	}
	return recalled
}

// awaitReturn fails with DELAY if delegations are slow to end, so that the call gives its thread back.
func awaitReturn(ctx context.Context, recalled []*delegation) error {
	if len(recalled) == 0 {
		return nil
	}
	ctx, cancel := context.WithTimeout(ctx, localfs.LeasePatience)
	defer cancel()
	for _, d := range recalled {
		select {
		case <-d.ctx.Done():
		case <-ctx.Done():
			return nfs4proto.ErrDelay
		}
	}
	return nil
}

// recall asks the client to return the delegation. The caller holds the table's mutex.
func (d *delegation) recall() {
	c, t := d.client, d.client.table
	if !d.active() || !d.recalled.IsZero() {
		return
	}
	d.recalled, t.recalling[d] = time.Now(), struct{}{}
	t.contended.Add(d.handle, d.recalled)
	t.counts.Recalled++
	if c.expired() {
		var after cleanup
		d.revoke(&after)
		t.background(after.run)
		return
	}
	args := nfs4proto.CallbackArgs{Op: nfs4proto.CallbackRecall, Delegation: d.id, File: d.handle.Bytes()}
	t.background(func() {
		defer context.AfterFunc(t.ctx, d.end)()
		c.tell(d.ctx, &args, func(err error) {
			d.disowned.Store(errors.Is(err, nfs4proto.ErrBadHandle) || errors.Is(err, nfs4proto.ErrBadStateid))
		})
	})
}

// revoke takes the delegation from a client that does not return it. The client may have
// locks under it that only it knows of, and must not reclaim those after a restart.
func (d *delegation) revoke(after *cleanup) {
	c, t := d.client, d.client.table
	if !d.active() {
		return
	}
	if d.disowned.Load() {
		d.drop(after)
		return
	}
	t.log.Log(slog.LevelWarn, c.who.addr, "an NFSv4 client loses a delegation", slog.String("reason", "it has not returned it in time"))
	c.mu.Lock()
	d.revoked = true
	c.mu.Unlock()
	c.revoked.Add(1)
	t.counts.Revoked++
	c.dropRecord(after)
	d.deactivate(after)
}

func (d *delegation) deactivate(after *cleanup) {
	t := d.client.table
	delete(d.file.delegations, d.client)
	delete(t.recalling, d)
	t.dropIfUnused(d.file)
	t.counts.Delegations--
	after.add(func() {
		d.release()
		d.end()
	})
}

func (d *delegation) release() {
	d.note.remove()
	if d.lease != nil {
		d.lease.Release()
	}
}

func (d *delegation) drop(after *cleanup) {
	c := d.client
	if !d.unlist() {
		return
	}
	c.account.Delegations--
	if !d.revoked {
		d.deactivate(after)
	} else if c.revoked.Add(-1) == 0 && !c.forgotten {
		after.add(c.recordIfStateful)
	}
}

// CheckDelegation fails unless id is the client's delegation of a file.
func (c *Client) CheckDelegation(id nfs4proto.Stateid, handle *localfs.Handle) error {
	c.mu.Lock()
	defer c.mu.Unlock()
	d, err := findAs[*delegation](c, id, handle)
	if err == nil {
		_, err = d.uses()
	}
	return err
}

// Return ends a delegation.
func (c *Client) Return(id nfs4proto.Stateid, handle *localfs.Handle) error {
	var after cleanup
	defer after.run()
	c.table.mu.Lock()
	defer c.table.mu.Unlock()
	d, err := findAs[*delegation](c, id, handle)
	if err == nil {
		_, err = d.uses()
	}
	if err == nil {
		d.drop(&after)
	}
	return err
}
