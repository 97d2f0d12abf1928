package bulkhead

import (
	"testing"
)

func TestCallsDoNotWaitForTheLock(t *testing.T) {
	onDisks(t, Config{}, func(t *testing.T, all *site, _ func()) {
		// With two credits one call fits, so the second Enter needs the Leave before it.
		v, call, resumed := all.newVolume(), all.connect(1, Claim{Credits: 2}), make(chan error)
		ticket := call.NewTicket(func(err error) { resumed <- err })
		if waits, err := ticket.Enter(v, call.claim); waits || err != nil {
			t.Fatalf("alone: %v, %v", waits, err)
		}
		all.mu.Lock()
		ticket.Leave()
		waits, _ := ticket.Enter(v, call.claim)
		all.mu.Unlock()
		if !waits {
			t.Fatal("a call was decided without the lock")
		}
		if err := <-resumed; err != nil || ticket.Waited() != 0 {
			t.Errorf("%v, after %v", err, ticket.Waited())
		}
		ticket.Leave()
	})
}
