package export_test

import (
	"strings"
	"syscall"
	"testing"

	"github.com/nfsrdma/nfsrdma/internal/export"
	"github.com/nfsrdma/nfsrdma/internal/export/exporttest"
)

func TestMissingDiskExplainsItsCalls(t *testing.T) {
	s, call := exporttest.NewSite(t, "$D/a *(rw)", export.Config{}), exporttest.From("192.0.2.1:700")
	root := s.Mount(call, "a")
	for text, want := range map[string]string{"$D/a *(rw)": syscall.EAGAIN.Error(), "$D/a *(rw,mountpoint)": "/a is not mounted"} {
		s.Reload(text)
		if err := s.Do(call, root, func(a *export.Access) error { return a.Explain(syscall.EAGAIN) }); !strings.Contains(err.Error(), want) {
			t.Errorf("with %s: %v", text, err)
		}
	}
}
