package oncrpc

import (
	"testing"
	"time"

	"pgregory.net/rapid"

	"github.com/nfsrdma/nfsrdma/internal/testing/seeded"
)

func TestSequenceWindowAgreesWithASet(t *testing.T) {
	seeded.Check(t, func(t *rapid.T) {
		var c gssContext
		seen, highest := make(map[int64]bool), rapid.SampledFrom([]int64{0, sequenceLimit - 5*sequenceWindow}).Draw(t, "start")
		for range 200 {
			windows, near := rapid.Int64Range(-2, 2).Draw(t, "windows"), rapid.Int64Range(-3, 3).Draw(t, "near")
			n := min(max(highest+windows*sequenceWindow+near, 0), sequenceLimit-1)
			want := len(seen) == 0 || !seen[n] && n > highest-sequenceWindow
			if got := c.use(&gssCredential{sequence: uint32(n)}, time.Time{}); got != want {
				t.Fatalf("%d, with %d the highest: got %v", n, highest, got)
			}
			if len(seen) == 0 || n > highest {
				highest = n
			}
			seen[n] = true
		}
	})
}
