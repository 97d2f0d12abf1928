package admin_test

import (
	"context"
	"errors"
	"strings"
	"testing"
	"time"

	"go.uber.org/goleak"

	"github.com/nfsrdma/nfsrdma/internal/ops/activity"
	"github.com/nfsrdma/nfsrdma/internal/ops/admin"
)

func watched(t *testing.T, watch func() (*activity.Watch, error)) (dir string, control *admin.Control) {
	t.Helper()
	before := goleak.IgnoreCurrent()
	dir = t.TempDir()
	control, err := admin.Listen(dir, admin.Actions{Watch: watch})
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() {
		control.Close()
		goleak.VerifyNone(t, before)
	})
	return dir, control
}

func idleWatch() (*activity.Watch, error) { return activity.NewMeter().Watch(activity.Names{}) }

func TestWatchEndsWithItsContext(t *testing.T) {
	dir, _ := watched(t, idleWatch)
	ctx, cancel := context.WithCancel(t.Context())
	defer cancel()
	reports := 0
	for r, err := range admin.Watch(ctx, dir, admin.MinInterval) {
		if err != nil || r.Seconds <= 0 {
			t.Fatalf("got %+v, %v", r, err)
		}
		if reports++; reports == 2 {
			cancel()
		}
	}
	if reports < 2 {
		t.Errorf("%d reports", reports)
	}
}

func TestWatchEndsWithTheServer(t *testing.T) {
	dir, control := watched(t, idleWatch)
	var last error
	for _, last = range admin.Watch(t.Context(), dir, admin.MinInterval) {
		control.Close()
	}
	if !errors.Is(last, admin.ErrWatchEnded) {
		t.Errorf("got %v", last)
	}
}

func TestWatchRefused(t *testing.T) {
	dir, _ := watched(t, func() (*activity.Watch, error) { return nil, errors.New("too many") })
	for interval, want := range map[time.Duration]string{time.Second: "too many", 0: "the interval must be", 2 * admin.MaxInterval: "the interval must be"} {
		var last error
		for _, err := range admin.Watch(t.Context(), dir, interval) {
			last = err
		}
		if last == nil || !strings.Contains(last.Error(), want) {
			t.Errorf("every %v: got %v, want %q", interval, last, want)
		}
	}
}
