package export_test

import (
	"testing"

	"github.com/nfsrdma/nfsrdma/internal/export"
	"github.com/nfsrdma/nfsrdma/internal/export/exporttest"
	"github.com/nfsrdma/nfsrdma/internal/nfs/nfsproto"
	"github.com/nfsrdma/nfsrdma/internal/storage/localfs"
)

func TestHandlesOfWhatIsLeftOutWait(t *testing.T) {
	for _, tc := range []struct {
		sound, mistaken string
		want            nfsproto.Status
	}{
		{"$D/a *(rw)", "$D/a *(rw,no_root_sqash)", nfsproto.ErrJukebox},
		{"$D/a *(rw)", "$D/a *(rw,xprtsec=tls)", nfsproto.ErrJukebox},
		{"$D/a *(rw)", "$D/a 192.0.2.0/33(rw)", nfsproto.ErrJukebox},
		{"$D/a *(rw)", "$D/a 192.0.2.1(r0) *(rw)", nfsproto.ErrJukebox},
		{"$D/a *(rw)", "$D *(rw)\n$D/a *(r0)", nfsproto.ErrJukebox},
		{"$D/a *(rw)", "a *(rw)", nfsproto.ErrJukebox},
		{"$D/a *(rw)", "\x00\x00\x00", nfsproto.ErrJukebox},
		{"$D/a *(rw,fsid=7)", "$D/a *(r0,fsid=7)", nfsproto.ErrJukebox},
		{"$D/a *(rw,fsid=7)", "$D/a *(rw,fsdi=7)", nfsproto.ErrJukebox},
		{"$D/a *(rw,fsid=7)", "$D/a *(rw,fsid=7", nfsproto.ErrJukebox},
		{"$D/a *(rw,fsid=7)", "$D/a 192.0.2.1 (rw,fsid=7)", nfsproto.ErrJukebox},
		{"$D/a *(rw,fsid=7)", "“$D/a” *(rw,fsid=7)", nfsproto.ErrJukebox},
		{"$D/a *(rw)", "$D/b *(fsid=7)\n$D/a *(rw,fsid=7)", nfsproto.ErrJukebox},
		{"$D/a *(rw)", "$D/b *(r0)", nfsproto.ErrStale},
	} {
		s := exporttest.NewSite(t, tc.sound, export.Config{})
		root := s.Mount(from(home), "a")
		s.Restart(tc.mistaken)
		if status, _ := try(t, s, from(home), root); status != tc.want {
			t.Errorf("under %q: %q, want %q", tc.mistaken, status, tc.want)
		}
		if _, status := tryMount(s, from(home), s.Path("a")); status != nfsproto.ErrAccess {
			t.Errorf("a mount under %q: %q", tc.mistaken, status)
		}
		if tc.want == nfsproto.ErrJukebox && !s.Policy.Admits(from(home).Peer.Addr()) {
			t.Errorf("under %q the transports would cut the client's long calls", tc.mistaken)
		}
		s.Reload(tc.sound)
		if status, _ := try(t, s, from(home), root); status != nfsproto.OK {
			t.Errorf("after %q is corrected: %q", tc.mistaken, status)
		}
	}
}

func TestCrossingIntoWhatIsLeftOut(t *testing.T) {
	s := exporttest.NewSite(t, "$D *(rw)", export.Config{})
	root, inner := s.Mount(from(home), ""), localfs.Export{Path: s.Path("a")}.ID()
	for text, want := range map[string]nfsproto.Status{
		"$D *(rw,crossmnt)\n$D/a *(r0)":       nfsproto.ErrJukebox,
		"$D *(rw)\n$D/a *(r0,nohide)":         nfsproto.ErrJukebox,
		"$D *(rw)\n$D/a *(r0)":                nfsproto.OK,
		"$D *(rw,crossmnt)\n$D/a *(sec=krb5)": nfsproto.OK,
	} {
		s.Restart(text)
		entered := true
		status := do(s, from(home), root, func(r *export.Access) error {
			entered = r.Call.Nested.Enters(inner)
			return nil
		})
		if entered || status != want {
			t.Errorf("under %q: entered is %v, with %q", text, entered, status)
		}
	}
}

func TestHandlesWaitWhenAnotherExportTakesTheirFSID(t *testing.T) {
	s := exporttest.NewSite(t, "$D/a *(rw,fsid=7)", export.Config{})
	root := s.Mount(from(home), "a")
	s.Restart("$D/b *(rw,fsid=7)\n$D/a *(rw,fsid=7)")
	s.Mount(from(home), "b")
	status := do(s, from(home), root, open)
	if status != nfsproto.ErrJukebox {
		t.Errorf("got %q", status)
	}
}
