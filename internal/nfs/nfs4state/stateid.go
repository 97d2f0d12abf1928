package nfs4state

import (
	"errors"

	"github.com/nfsrdma/nfsrdma/internal/nfs/nfs4proto"
	"github.com/nfsrdma/nfsrdma/internal/storage/localfs"
)

// A stateful is what a stateid names: an open, a locker or a delegation.
type stateful interface {
	base() *stateBase
	// uses returns what I/O the stateid is good for.
	uses() (nfs4proto.Use, error)
	// drop ends it, unless it has ended. The caller holds the table's mutex.
	drop(*cleanup)
}

type stateBase struct {
	client *Client
	id     nfs4proto.Stateid
	handle localfs.Handle
}

func (s *stateBase) base() *stateBase { return s }

// add gives s its first stateid. The caller holds the table's mutex, as for the next three.
func (c *Client) add(s stateful, handle *localfs.Handle) {
	for c.lastNumber++; c.states[c.lastNumber] != nil; {
		c.lastNumber++
	}
	*s.base() = stateBase{c, nfs4proto.Stateid{Version: 1, Client: c.id, Number: c.lastNumber}, *handle}
	c.mu.Lock()
	defer c.mu.Unlock()
	c.states[c.lastNumber] = s
}

// advance counts a change of the state. Version 0 is skipped.
func (s *stateBase) advance() nfs4proto.Stateid {
	s.client.mu.Lock()
	defer s.client.mu.Unlock()
	s.id.Version = max(s.id.Version+1, 1)
	return s.id
}

func (s *stateBase) listed() bool {
	known := s.client.states[s.id.Number]
	return known != nil && known.base() == s
}

// unlist reports whether the state was still there.
func (s *stateBase) unlist() bool {
	if !s.listed() {
		return false
	}
	s.client.mu.Lock()
	defer s.client.mu.Unlock()
	delete(s.client.states, s.id.Number)
	return true
}

// find returns what id names, which must be of the file with that handle unless it is
// nil (RFC 5661, 8.2.4). The caller holds either mutex.
func (c *Client) find(id nfs4proto.Stateid, handle *localfs.Handle) (stateful, error) {
	s := c.states[id.Number]
	if s == nil || id.Client != c.id || handle != nil && s.base().handle != *handle {
		return nil, nfs4proto.ErrBadStateid
	}
	switch ahead := int32(id.Version - s.base().id.Version); {
	case id.Version == 0 || ahead == 0:
		return s, nil
	case ahead < 0:
		return nil, nfs4proto.ErrOldStateid
	}
	return nil, nfs4proto.ErrBadStateid
}

// findAs is find for one kind of state.
func findAs[S stateful](c *Client, id nfs4proto.Stateid, handle *localfs.Handle) (S, error) {
	found, err := c.find(id, handle)
	s, ok := found.(S)
	if err == nil && !ok {
		err = nfs4proto.ErrBadStateid
	}
	return s, err
}

// Check fails unless id allows the use of a file. It never waits. A stateid grants nothing:
// the storage still checks the user. A file that is open for writing may be read, since
// a client fills the pages that it writes only in part.
func (c *Client) Check(id nfs4proto.Stateid, handle *localfs.Handle, use nfs4proto.Use) error {
	c.mu.Lock()
	defer c.mu.Unlock()
	s, err := c.find(id, handle)
	if err != nil {
		return err
	}
	allowed, err := s.uses()
	if err == nil && use&^(allowed|nfs4proto.UseRead) != 0 {
		return nfs4proto.ErrOpenMode
	}
	return err
}

// Has reports whether id, in any version, is the client's and is of a file.
func (c *Client) Has(id nfs4proto.Stateid, handle *localfs.Handle) bool {
	c.mu.Lock()
	defer c.mu.Unlock()
	id.Version = 0
	_, err := c.find(id, handle)
	return err == nil
}

// Test returns the status of a stateid.
func (c *Client) Test(id nfs4proto.Stateid) nfs4proto.Status {
	status, _ := c.Check(id, nil, 0).(nfs4proto.Status) //nolint:errorlint // Check wraps nothing
	return status
}

// Free ends a stateid that has no locks left, or that was revoked.
func (c *Client) Free(id nfs4proto.Stateid) error {
	var after cleanup
	defer after.run()
	t := c.table
	t.mu.Lock()
	defer t.mu.Unlock()
	s, err := c.find(id, nil)
	switch s := s.(type) {
	case nil:
		return err
	case *delegation:
		if s.revoked {
			s.drop(&after)
			return nil
		}
	case *locker:
		before := s.id
		t.mu.Unlock()
		holds := t.cfg.Locks.HoldsAny(s.key(), s.lockOwner())
		if t.mu.Lock(); !holds && s.id == before {
			s.drop(&after)
			return nil
		}
	}
	return nfs4proto.ErrLocksHeld
}

// Abandon closes an open or returns a delegation, of whichever file. It never waits.
func (c *Client) Abandon(id nfs4proto.Stateid) {
	c.table.mu.Lock()
	defer c.table.mu.Unlock()
	c.table.background(func() {
		if c.Close(id, nil) != nil && errors.Is(c.Return(id, nil), nfs4proto.ErrDelegRevoked) {
			_ = c.Free(id) // nobody asks for the outcome
		}
	})
}
