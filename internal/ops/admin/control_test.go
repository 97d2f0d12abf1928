package admin_test

import (
	"errors"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/nfsrdma/nfsrdma/internal/ops/admin"
)

func TestReload(t *testing.T) {
	// The path is too long for a socket address, and a killed server left its socket.
	dir := filepath.Join(t.TempDir(), strings.Repeat("d", 120))
	socket := filepath.Join(dir, "control.sock")
	if err := errors.Join(os.Mkdir(dir, 0o700), os.WriteFile(socket, nil, 0o600)); err != nil {
		t.Fatal(err)
	}
	wantError := func(text string) {
		t.Helper()
		if _, err := admin.Reload(t.Context(), dir); err == nil || !strings.Contains(err.Error(), text) {
			t.Errorf("got %v, want %q", err, text)
		}
	}
	wantError("no server runs")

	outcomes := make(chan error, 2)
	outcomes <- nil
	outcomes <- errors.New("line 3 is bad")
	control, err := admin.Listen(dir, admin.Actions{Reload: func() (admin.Reloaded, error) {
		return admin.Reloaded{Warnings: []string{"mind line 2"}}, <-outcomes
	}})
	if err != nil {
		t.Fatal(err)
	}
	if info, err := os.Stat(socket); err != nil || info.Mode() != os.ModeSocket|0o600 {
		t.Errorf("the socket: %v, %v", info, err)
	}
	if r, err := admin.Reload(t.Context(), dir); err != nil || !slices.Equal(r.Warnings, []string{"mind line 2"}) {
		t.Errorf("got %+v, %v", r, err)
	}
	wantError("the exports stay as they were: line 3 is bad")
	if err := control.Close(); err != nil {
		t.Error(err)
	}
	wantError("no server runs")
}
