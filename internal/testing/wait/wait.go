// Package wait is how tests wait for what must happen.
package wait

import (
	"context"
	"runtime"
	"strings"
	"testing"
	"time"
)

// Patience bounds every wait. It is long, since a slow machine is no failure.
const Patience = 2 * time.Minute

// Eventually returns once holds does, and ends the test if that takes too long.
func Eventually(tb testing.TB, what string, holds func() bool) {
	tb.Helper()
	ctx, cancel := context.WithTimeout(context.Background(), Patience) // tb's context has ended in a clean-up
	defer cancel()
	if Until(ctx, time.Millisecond, holds) != nil {
		tb.Fatalf("gave up waiting until %s", what)
	}
}

// NoError is [Eventually] for a costly check that explains its own failure.
func NoError(tb testing.TB, check func() error) {
	tb.Helper()
	ctx, cancel := context.WithTimeout(context.Background(), Patience)
	defer cancel()
	var last error
	if Until(ctx, 100*time.Millisecond, func() bool { last = check(); return last == nil }) != nil {
		tb.Fatalf("gave up waiting: %v", last)
	}
}

// Until calls holds, with a pause between calls, until it returns true. If ctx ends
// first, Until returns the cause. It is for code that must not end the test itself.
func Until(ctx context.Context, pause time.Duration, holds func() bool) error {
	for !holds() {
		select {
		case <-ctx.Done():
			return context.Cause(ctx)
		case <-time.After(pause):
		}
	}
	return nil
}

// Blocked reports whether some goroutine waits, in a select or for a socket, inside
// a function such as "net.(*conn).Read". It is for tests on real sockets, which
// cannot use synctest.Wait. It sees the goroutines of parallel tests too.
func Blocked(function string) bool {
	stacks := make([]byte, 1<<20)
	for stack := range strings.SplitSeq(string(stacks[:runtime.Stack(stacks, true)]), "\n\n") {
		state, frames, _ := strings.Cut(stack, "\n")
		if (strings.Contains(state, "[select") || strings.Contains(state, "[IO wait")) && strings.Contains(frames, function+"(") {
			return true
		}
	}
	return false
}
