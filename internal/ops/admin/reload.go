package admin

import (
	"context"
	"net/netip"
)

// Reloaded is the outcome of a reload that has applied the exports.
type Reloaded struct {
	Warnings []string `json:"warnings"`
	Losses   []Loss   `json:"losses"`
	// Busy lists the exports that are removed, and that the reload has waited for in vain.
	Busy []string `json:"busy"`
}

// A Loss is what one client had in an export that is removed.
type Loss struct {
	Export string     `json:"export"`
	Client netip.Addr `json:"client"`
	// Name is the client's own choice, quoted unless it is plain text.
	Name    string `json:"name"`
	Version string `json:"nfs_version"`
	// Locks includes those that it waited for.
	Locks       int `json:"locks"`
	Opens       int `json:"opens"`
	Delegations int `json:"delegations"`
}

// Reload asks the server that runs on stateDir to read its exports again.
func Reload(ctx context.Context, stateDir string) (Reloaded, error) {
	return ask[Reloaded](ctx, stateDir, reloadRequest, "")
}
