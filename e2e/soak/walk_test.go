//go:build e2e

package soak

import (
	"fmt"
	"os"
	"testing"

	"golang.org/x/sync/errgroup"

	"github.com/nfsrdma/nfsrdma/internal/client"
	"github.com/nfsrdma/nfsrdma/internal/nfs/nfsproto"
	"github.com/nfsrdma/nfsrdma/oncrpc"
)

// One client visits more files than the server can remember, while another
// holds handles.
func TestWalkMakesNoHandleStale(t *testing.T) {
	const perDir, mostResidentMiB = 1000, 256
	dirs, flags := 20, []string{"--max-path-hints", "8000"}
	if os.Getenv("NFSRDMA_E2E_LONG") != "" {
		dirs, flags = 1000, nil
	}
	for name, user := range map[string]int{"root": 0, "user": 1000} {
		t.Run(name, func(t *testing.T) {
			s := startServerAs(t, user, flags...)
			holder, walker := s.mount(t, oncrpc.RDMA), s.mount(t, oncrpc.TCP)
			var held []client.File
			for d := range dirs {
				dir := fmt.Sprint(s.dir, "/", d)
				err := os.Mkdir(dir, 0o755)
				for f := 0; f < perDir && err == nil; f++ {
					err = os.WriteFile(fmt.Sprint(dir, "/", f), nil, 0o644)
				}
				if err != nil {
					t.Fatal(err)
				}
				held = append(held, must(holder.Locate(t.Context(), dir+"/7", false)).File)
			}

			var walk errgroup.Group
			walk.SetLimit(2) // so that a directory's hints last until its files are visited
			for _, dir := range must(walker.List(t.Context(), walker.Root.Handle)) {
				walk.Go(func() error { return visit(t, walker, dir.File, perDir) })
			}
			if err := walk.Wait(); err != nil {
				t.Fatal(err)
			}
			var check errgroup.Group
			check.SetLimit(32)
			for _, file := range held {
				check.Go(func() error {
					attr, err := holder.Getattr(t.Context(), file.Handle)
					if err == nil && attr.FileID != file.FileID {
						return fmt.Errorf("the handle of file %d leads to file %d", file.FileID, attr.FileID)
					}
					return err
				})
			}
			if err := check.Wait(); err != nil {
				t.Error(err)
			}
			u := s.usage(t)
			if t.Logf("after %d files: %+v", dirs*perDir, u); u.ResidentMiB > mostResidentMiB {
				t.Error("the server's memory is not bounded")
			}
		})
	}
}

func visit(t *testing.T, v *client.Volume, dir nfsproto.Handle, want int) error {
	entries, err := v.List(t.Context(), dir)
	if err == nil && len(entries) != want {
		return fmt.Errorf("%d entries are listed, want %d", len(entries), want)
	}
	for i := 0; i < len(entries) && err == nil; i++ {
		_, err = v.Getattr(t.Context(), entries[i].File)
	}
	return err
}
