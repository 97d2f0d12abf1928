package wait_test

import (
	"context"
	"errors"
	"fmt"
	"testing"
	"testing/synctest"
	"time"

	"github.com/nfsrdma/nfsrdma/internal/testing/wait"
)

// A recorder keeps the failure that would end a test.
type recorder struct {
	testing.TB
	failure string
}

func (r *recorder) Fatalf(format string, args ...any) { r.failure = fmt.Sprintf(format, args...) }

func TestGivingUpSaysWhy(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		r, start := &recorder{TB: t}, time.Now()
		wait.Eventually(r, "it rains", func() bool { return false })
		if waited := time.Since(start); r.failure != "gave up waiting until it rains" || waited != wait.Patience {
			t.Errorf("Eventually says %q after %v", r.failure, waited)
		}
		dry := errors.New("dry")
		if wait.NoError(r, func() error { return dry }); r.failure != "gave up waiting: dry" {
			t.Errorf("NoError says %q", r.failure)
		}
		ctx, cancel := context.WithTimeoutCause(t.Context(), time.Minute, dry)
		defer cancel()
		if err := wait.Until(ctx, time.Second, func() bool { return false }); !errors.Is(err, dry) {
			t.Errorf("Until returns %v", err)
		}
	})
}

func TestBlockedSeesOnlyAWaitingGoroutine(t *testing.T) {
	if wait.Blocked("wait.Until") || wait.Blocked("wait.Blocked") {
		t.Error("a goroutine is blocked before any waits")
	}
	go func() { _ = wait.Until(t.Context(), time.Hour, func() bool { return false }) }()
	wait.Eventually(t, "the goroutine is blocked", func() bool { return wait.Blocked("wait.Until") })
}
