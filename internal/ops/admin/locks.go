package admin

import (
	"context"
	"encoding/json"
	"net/netip"
)

// LockActions are what the server does with file locks on request.
type LockActions interface {
	List() LockReport
	// Release frees what a client has, and returns how many things that were.
	Release(client netip.Addr) (int, error)
	// Adopt takes over the holders in another server's state directory.
	Adopt(AdoptionOrder) (Adoption, error)
}

// A LockReport is what "nfsrdmad locks --json" prints.
type LockReport struct {
	// Unavailable says why NFSv3 clients cannot find the lock manager, if they cannot.
	Unavailable string `json:"unavailable,omitempty"`
	// Cluster says why new locks wait for another server, if they do.
	Cluster      string  `json:"cluster,omitempty"`
	GraceSeconds float64 `json:"grace_seconds"`
	// Reclaiming has the clients for which the grace period runs.
	Reclaiming  []netip.Addr `json:"reclaiming"`
	Locks       []Lock       `json:"locks"`
	Delegations []Delegation `json:"delegations"`
}

// A Lock is held or waited for.
type Lock struct {
	Path    string     `json:"path"`
	Inode   uint64     `json:"inode"`
	Client  netip.Addr `json:"client"`
	Name    string     `json:"name"`
	Process uint32     `json:"process"`
	Waiting bool       `json:"waiting"`
	// Version is 3 or 4. A lock of NFSv4 has no Process.
	Version string `json:"nfs_version"`
	// Mode is "shared", "exclusive" or "reservation" (NLM_SHARE). Only that has Access and Deny.
	Mode   string `json:"mode"`
	Access string `json:"access,omitempty"`
	Deny   string `json:"deny,omitempty"`
	// A Length of 0 reaches to the end of the file.
	Offset int64 `json:"offset"`
	Length int64 `json:"length"`
}

// A Delegation lets an NFSv4 client read a file from its cache without asking.
type Delegation struct {
	Path   string     `json:"path"`
	Inode  uint64     `json:"inode"`
	Client netip.Addr `json:"client"`
	Name   string     `json:"name"`
	// Recalled says that the client has been asked to return it.
	Recalled bool `json:"recalled"`
}

// An AdoptionOrder says whose holders to take over.
type AdoptionOrder struct {
	// StateDir is the other server's, as an absolute path.
	StateDir string
	// Coming are addresses of that server's that this host is about to get.
	Coming []netip.Addr
}

// An Adoption is the outcome of [LockActions.Adopt].
type Adoption struct {
	Clients      int     `json:"clients"`
	GraceSeconds float64 `json:"grace_seconds"`
	// Missing has the other server's addresses that this host lacks. Their clients
	// are not adopted.
	Missing []netip.Addr `json:"missing"`
}

// ListLocks asks the server that runs on stateDir for its locks.
func ListLocks(ctx context.Context, stateDir string) (LockReport, error) {
	return ask[LockReport](ctx, stateDir, locksRequest, "")
}

// ReleaseLocks asks it to free a client's.
func ReleaseLocks(ctx context.Context, stateDir string, client netip.Addr) (int, error) {
	return ask[int](ctx, stateDir, releaseRequest, client.String())
}

// AdoptLocks asks it to take over another server's holders.
func AdoptLocks(ctx context.Context, stateDir string, order AdoptionOrder) (Adoption, error) {
	text, err := json.Marshal(order)
	if err != nil {
		return Adoption{}, err
	}
	return ask[Adoption](ctx, stateDir, adoptRequest, string(text))
}
