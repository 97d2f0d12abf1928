package soft

import "time"

// Wait returns once the peers of closed connections have taken all that was sent to
// them, or have had ten seconds for it. A program that exits sooner may lose Sends
// that had completed.
func (p *Provider) Wait() {
	for !p.lingering.empty() {
		time.Sleep(10 * leastLingerPause)
	}
}

func (r *waitList) empty() bool {
	r.mu.Lock()
	defer r.mu.Unlock()
	return r.members.Len() == 0
}
