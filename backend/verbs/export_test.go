//go:build verbs && cgo

package verbs

// Stats is a snapshot of a provider's counters.
type Stats struct {
	// QueuePairs, Domains and RegisteredBytes are what exists now.
	QueuePairs, Domains, RegisteredBytes int64
	// WaitingListeners have lost their device, and wait for its return.
	WaitingListeners int64
	// Transfers counts the Sends, Writes and Reads given to devices, and Posts
	// the calls that carried them.
	Transfers, Posts uint64
	// SinkRegistrations counts the registrations made for single bundles.
	SinkRegistrations uint64
}

// Stats returns the current counters.
func (p *Provider) Stats() Stats {
	return Stats{
		QueuePairs:        p.queuePairs.Load(),
		Domains:           p.domains.Load(),
		RegisteredBytes:   p.registeredBytes.Load(),
		WaitingListeners:  p.waitingListeners.Load(),
		Transfers:         p.transfers.Load(),
		Posts:             p.posts.Load(),
		SinkRegistrations: p.sinks.Load(),
	}
}
