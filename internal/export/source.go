package export

import "context"

// A Source changes the table by itself, some time after another program has asked for that.
// That program's user may mount at once, so a call that could be refused for it waits.
type Source interface {
	// Changed reports whether a change has yet to be applied. It does not wait.
	Changed() bool
	// CatchUp returns once the changes up to now are applied or rejected, or it has given up.
	CatchUp(context.Context)
}

// CatchUp waits for the changes that the source has yet to apply. It comes before a mount.
func (p *Policy) CatchUp(ctx context.Context) {
	if p.source != nil && p.source.Changed() {
		p.source.CatchUp(ctx)
	}
}

// unlessOutdated leaves a refusal to [Access.Await] if a newer table may not agree with it.
// Calls that are let through never ask the source.
func (a *Access) unlessOutdated(refusal error) error {
	p := a.policy
	if refusal == nil || p.source == nil || !p.source.Changed() && p.current.Load() == a.view {
		return refusal
	}
	a.pending, a.outdated = true, true
	return nil
}

// catchUp moves to the newest table, and reports whether that has the export.
func (a *Access) catchUp() bool {
	a.policy.CatchUp(a.rpc.Context())
	a.view, a.outdated = a.policy.current.Load(), false
	a.export = a.view.byID[a.Handle.Export()]
	return a.export != nil
}
