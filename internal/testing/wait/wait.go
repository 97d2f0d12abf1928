// Package wait is how tests wait for what must happen.
package wait

import (
	"testing"
	"time"
)

// Patience bounds every wait. It is long, since a slow machine is no failure.
const Patience = 2 * time.Minute

// Eventually returns once holds does, and ends the test if that takes too long.
func Eventually(tb testing.TB, what string, holds func() bool) {
	tb.Helper()
	for deadline := time.Now().Add(Patience); !holds(); time.Sleep(time.Millisecond) {
		if time.Now().After(deadline) {
			tb.Fatalf("gave up waiting until %s", what)
		}
	}
}
