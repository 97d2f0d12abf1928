package export_test

import (
	"context"
	"errors"
	"syscall"
	"testing"

	"github.com/nfsrdma/nfsrdma/internal/export"
	"github.com/nfsrdma/nfsrdma/internal/export/exporttest"
)

// A lazySource applies its next table only when a call waits for that.
type lazySource struct {
	site *exporttest.Site
	next string
}

func (s *lazySource) Changed() bool { return s.next != "" }

func (s *lazySource) CatchUp(context.Context) {
	s.site.Reload(s.next)
	s.next = ""
}

func TestNothingIsRefusedByAnOutdatedTable(t *testing.T) {
	const served, otherHost, otherExport = "$D/a 192.0.2.1(rw)", "$D/a 192.0.2.2(rw)", "$D/b 192.0.2.1(rw)"
	source, call := new(lazySource), exporttest.From("192.0.2.1:700")
	s := exporttest.NewSite(t, served, export.Config{Source: source})
	source.site = s
	root := s.Mount(call, "a")
	use := func() error { return s.Do(call, root, func(*export.Access) error { return nil }) }
	for _, before := range []string{otherHost, otherExport} {
		for what, try := range map[string]func() error{
			"a call":  use,
			"a mount": func() error { _, _, err := s.Policy.Mount(call, s.Path("a")); return err },
			"a walk": func() error {
				place, err := s.Policy.Root(call)
				if source.Changed() || place.Node != s.Policy.RootNode() {
					err = errors.New("it starts from the earlier table")
				}
				return err
			},
		} {
			s.Reload(before)
			source.next = served
			if err := try(); err != nil {
				t.Errorf("%s, after %s: %v", what, before, err)
			}
		}
	}
	s.Reload(otherHost)
	if source.next = otherExport; !errors.Is(use(), syscall.ESTALE) {
		t.Error("an export that the new table lacks is not stale")
	}
}
