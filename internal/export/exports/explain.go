package exports

import (
	"cmp"
	"context"
	"net/netip"
	"slices"
)

// A Finding is what one entry says about an address.
type Finding uint8

// The findings.
const (
	Excludes Finding = iota
	Includes
	// Undecided means that a look-up failed.
	Undecided
)

// Explain tests addr against every entry, in the order of [Export.Entries]. It waits for
// look-ups as [Export.Match] does, which alone says who is admitted.
func (e *Export) Explain(ctx context.Context, addr netip.Addr) []Finding {
	findings := make([]Finding, len(e.Entries()))
	// Giving up leaves Undecided where a look-up is pending, so the error adds nothing.
	_, _ = await(ctx, func() (_ *Client, wait <-chan struct{}, _ error) {
		for i, c := range e.Entries() {
			switch v := c.rule(addr.Unmap()); v.outcome {
			case yes:
				findings[i] = Includes
			case no:
				findings[i] = Excludes
			default:
				findings[i], wait = Undecided, cmp.Or(v.done, wait)
			}
		}
		return nil, wait, nil
	})
	return findings
}

// KnownNames returns the names of addr that patterns and netgroups are matched
// against. looked is false if no entry has needed them, or the look-up failed.
func (t *Table) KnownNames(addr netip.Addr) (known []string, looked bool) {
	if t.names == nil {
		return nil, false
	}
	a := t.names.peers.find(addr.Unmap().WithZone("")).latest.Load()
	if !a.succeeded() {
		return nil, false
	}
	return slices.Clone(a.value), true
}

// Addresses looks a host up as the names in the table's file are.
func (t *Table) Addresses(ctx context.Context, host string) ([]netip.Addr, error) {
	return t.names.addresses(ctx, host)
}
