package export_test

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"math"
	"net/netip"
	"os"
	"slices"
	"strings"
	"syscall"
	"testing"

	"github.com/nfsrdma/nfsrdma/internal/export"
	"github.com/nfsrdma/nfsrdma/internal/export/exporttest"
	"github.com/nfsrdma/nfsrdma/internal/nfs/mount"
	"github.com/nfsrdma/nfsrdma/internal/nfs/nfs3"
	"github.com/nfsrdma/nfsrdma/internal/nfs/nfsproto"
	"github.com/nfsrdma/nfsrdma/internal/storage/localfs"
	"github.com/nfsrdma/nfsrdma/oncrpc"
)

var from = exporttest.From

const home = "192.0.2.1:700"

// do returns the status that NFSv3 gives a call that runs op.
func do(s *exporttest.Site, call *oncrpc.Call, h nfsproto.Handle, op func(*export.Access) error) nfsproto.Status {
	if err := s.Do(call, h, op); err != nil {
		return nfs3.StatusOf(err)
	}
	return nfsproto.OK
}

func open(a *export.Access) error {
	f, err := a.Open()
	if err == nil {
		f.Close()
	}
	return err
}

func tryMount(s *exporttest.Site, call *oncrpc.Call, path string) (localfs.Handle, nfsproto.Status) {
	root, _, err := s.Policy.Mount(call, path)
	return root, mount.StatusOf(err)
}

// try returns the status of a call, and what the filesystem would have been told.
func try(t *testing.T, s *exporttest.Site, call *oncrpc.Call, h nfsproto.Handle) (nfsproto.Status, localfs.Call) {
	t.Helper()
	var told localfs.Call
	ran := false
	status := do(s, call, h, func(r *export.Access) error {
		ran, told = true, r.Call
		told.Groups = slices.Clone(told.Groups)
		return nil
	})
	if ran != (status == nfsproto.OK) {
		t.Errorf("status %q, but ran is %v", status, ran)
	}
	return status, told
}

func TestAddressAndPortAreChecked(t *testing.T) {
	s := exporttest.NewSite(t, "$D/a 192.0.2.1(rw) 192.0.2.2(ro,insecure) 2001:db8::/64(rw,async)\n$D/b 192.0.2.3(rw)", export.Config{})
	root := s.Mount(from(home), "a")
	for _, tc := range []struct {
		peer            string
		transport       oncrpc.Transport
		want            nfsproto.Status
		readOnly, async bool
	}{
		{"192.0.2.1:1023", oncrpc.TCP, nfsproto.OK, false, false},
		{"192.0.2.1:1024", oncrpc.TCP, nfsproto.ErrPerm, false, false},
		{"192.0.2.1:1024", oncrpc.UDP, nfsproto.ErrPerm, false, false},
		{"192.0.2.1:40000", oncrpc.RDMA, nfsproto.OK, false, false},
		{"192.0.2.2:40000", oncrpc.TCP, nfsproto.OK, true, false},
		{"[2001:db8::5]:700", oncrpc.TCP, nfsproto.OK, false, true},
		{"192.0.2.3:700", oncrpc.TCP, nfsproto.ErrAccess, false, false},
		{"192.0.2.9:700", oncrpc.RDMA, nfsproto.ErrAccess, false, false},
	} {
		call := from(tc.peer)
		call.Transport = tc.transport
		if status, told := try(t, s, call, root); status != tc.want || told.ReadOnly != tc.readOnly || told.Async != tc.async {
			t.Errorf("%s over %v: %q with %+v", tc.peer, tc.transport, status, told)
		}
	}
	if got := s.Policy.Stats().RefusedCalls; got != 4 {
		t.Errorf("counted %d refusals, want 4", got)
	}
	if !s.Policy.Admits(netip.MustParseAddr("192.0.2.3")) || s.Policy.Admits(netip.MustParseAddr("192.0.2.9")) {
		t.Error("Admits disagrees with the table")
	}
}

func TestSquashing(t *testing.T) {
	s := exporttest.NewSite(t, "$D/a *(rw)", export.Config{})
	root := s.Mount(from(home), "a")
	sys := func(uid oncrpc.UID, gid oncrpc.GID, groups ...oncrpc.GID) oncrpc.Credential {
		return oncrpc.Credential{Flavor: oncrpc.AuthSys, UID: uid, GID: gid, Groups: groups}
	}
	for _, tc := range []struct {
		options string
		cred    oncrpc.Credential
		want    string
	}{
		{"rw", sys(5, 6, 7, 8), "{5 6 [7 8]}"},
		{"rw", sys(0, 0, 0, 8), "{65534 65534 [65534 8]}"},
		{"rw", sys(5, 0), "{5 65534 []}"},
		{"no_root_squash", sys(0, 0, 0), "{0 0 [0]}"},
		{"no_root_squash", sys(math.MaxUint32, math.MaxUint32, math.MaxUint32), "{65534 65534 [65534]}"},
		{"no_root_squash,anonuid=11,anongid=12", oncrpc.Credential{Flavor: oncrpc.AuthNone}, "{11 12 []}"},
		{"all_squash,anonuid=11,anongid=12", sys(5, 6, 7), "{11 12 []}"},
	} {
		s.Reload("$D/a *(" + tc.options + ")")
		call := from(home)
		call.Cred = tc.cred
		if _, told := try(t, s, call, root); fmt.Sprintf("{%d %d %v}", told.UID, told.GID, told.Groups) != tc.want {
			t.Errorf("%s: %+v acts as %v, want %s", tc.options, tc.cred, told.Cred, tc.want)
		}
	}
}

func TestManagedGroups(t *testing.T) {
	many := make([]oncrpc.GID, 100)
	for i := range many {
		many[i] = oncrpc.GID(i)
	}
	s := exporttest.NewSite(t, "$D/a *(rw)", export.Config{Groups: func(_ context.Context, uids []oncrpc.UID) (map[oncrpc.UID][]oncrpc.GID, error) {
		if slices.Equal(uids, []oncrpc.UID{5}) {
			return map[oncrpc.UID][]oncrpc.GID{5: many}, nil
		}
		return nil, errors.New("down")
	}})
	root, call := s.Mount(from(home), "a"), from(home)
	call.Cred.UID, call.Cred.GID, call.Cred.Groups = 5, 6, []oncrpc.GID{999}
	if a := new(export.Access); s.Policy.Check(call, root, a) != nil || a.Ready() {
		t.Error("a call that needs a look-up is decided without one")
	}
	if _, told := try(t, s, call, root); told.GID != 6 || len(told.Groups) != 100 || told.Groups[0] != 65534 || slices.Contains(told.Groups, 999) {
		t.Errorf("acts as %v", told.Cred)
	}
	call.Cred.UID = 6
	if status, _ := try(t, s, call, root); status != nfsproto.ErrJukebox {
		t.Errorf("a failed look-up: %q", status)
	}
}

func TestReloadReachesMountedClients(t *testing.T) {
	s := exporttest.NewSite(t, "$D/a 192.0.2.1(rw)", export.Config{})
	root := s.Mount(from(home), "a")
	for _, tc := range []struct {
		text string
		want nfsproto.Status
	}{
		{"$D/a 192.0.2.2(rw)", nfsproto.ErrAccess},
		{"$D/b 192.0.2.1(rw)", nfsproto.ErrStale},
		{"$D/b 192.0.2.2(rw)\n$D/a 192.0.2.1(rw)", nfsproto.OK},
	} {
		s.Reload(tc.text)
		status := do(s, from(home), root, open)
		if status != tc.want {
			t.Errorf("under %q: %q, want %q", tc.text, status, tc.want)
		}
	}
}

func TestCrossingIntoAnotherExport(t *testing.T) {
	s := exporttest.NewSite(t, "$D *(rw)", export.Config{})
	root, inner := s.Mount(from(home), ""), localfs.Export{Path: s.Path("a")}.ID()
	for text, want := range map[string]bool{
		"$D *(rw,insecure)\n$D/a *(rw,insecure)":                         false,
		"$D *(rw,insecure)\n$D/a *(rw,insecure,nohide)":                  true,
		"$D *(rw,insecure,crossmnt)\n$D/a *(rw,insecure)":                true,
		"$D *(rw,insecure,crossmnt)\n$D/a *(rw,secure)":                  false,
		"$D *(rw,insecure,crossmnt)\n$D/a 192.0.2.2(rw,insecure,nohide)": false,
		"$D *(rw,insecure,crossmnt)":                                     false,
	} {
		s.Reload(text)
		got := !want
		_ = do(s, from("192.0.2.1:40000"), root, func(r *export.Access) error {
			got = r.Call.Nested.Enters(inner)
			return nil
		})
		if got != want {
			t.Errorf("under %q the caller enters: %v", text, got)
		}
	}
}

func TestErrorsBecomeStatuses(t *testing.T) {
	s := exporttest.NewSite(t, "$D/a *(rw)", export.Config{})
	root := s.Mount(from(home), "a")
	for err, want := range map[error]nfsproto.Status{
		syscall.ENOSPC: 28, syscall.ENAMETOOLONG: 63, syscall.ENOTEMPTY: 66, syscall.EDQUOT: 69, syscall.ESTALE: 70,
		syscall.EOPNOTSUPP: 10004, syscall.EAGAIN: 10008, syscall.EMFILE: 10008, syscall.ETXTBSY: 5, syscall.EIO: 5,
		localfs.ErrBadHandle: 10001, localfs.ErrNotSync: 10002, nfsproto.ErrTooSmall: 10005, errors.New("odd"): 5,
	} {
		if got := do(s, from(home), root, func(*export.Access) error { return err }); got != want {
			t.Errorf("%v gives %d, want %d", err, got, want)
		}
	}
}

// The limits of a volume count its calls, which may outlast a reload.
func TestEachExportIsOneVolumeThroughReloads(t *testing.T) {
	s := exporttest.NewSite(t, "$D/a *(rw)\n$D/b *(rw)", export.Config{})
	volume := func(h nfsproto.Handle) oncrpc.Volume {
		var access export.Access
		_ = s.Policy.Check(from(home), h, &access)
		return access.Volume()
	}
	a, b := s.Mount(from(home), "a"), s.Mount(from(home), "b")
	ofA, ofB := volume(a), volume(b)
	s.Reload("$D/a 192.0.2.9(ro)")
	if ofA == 0 || ofA == ofB || volume(a) != ofA || s.Policy.MountVolume(s.Path("a/x")) != ofA {
		t.Errorf("a has %x and then %x, and b has %x", ofA, volume(a), ofB)
	}
	if gone := volume(b); gone == 0 || gone == ofB || gone != volume(nil) || gone != s.Policy.MountVolume("/elsewhere") {
		t.Errorf("what is no export has the volumes %x and %x", gone, volume(nil))
	}
}

func TestMountPaths(t *testing.T) {
	s := exporttest.NewSite(t, "$D/a 192.0.2.1(rw)\n$D/a/own 192.0.2.2(rw)\n$D/b 192.0.2.2(rw)\n$D/gone *(rw)", export.Config{})
	exporttest.Must(t, errors.Join(
		os.MkdirAll(s.Path("a/group/ann"), 0o700), os.Mkdir(s.Path("a/own"), 0o755), os.Mkdir(s.Path("ab"), 0o755),
		os.WriteFile(s.Path("a/file"), nil, 0o644),
		os.Symlink("group/ann", s.Path("a/in")), os.Symlink("../b", s.Path("a/out")), os.Symlink("/", s.Path("a/top")),
	))
	for name, want := range map[string]nfsproto.Status{
		"a": nfsproto.OK, "a/": nfsproto.OK, "a//group/./ann": nfsproto.OK, "a/in": nfsproto.OK, "a/own": nfsproto.OK,
		"a/file": nfsproto.ErrNotDir, "a/none": nfsproto.ErrNoEnt, "gone": nfsproto.ErrNoEnt,
		"a/" + strings.Repeat("x", 256): nfsproto.ErrNameTooLong, "a/group\x00/x": nfsproto.ErrInval,
		"": nfsproto.ErrAccess, "ab": nfsproto.ErrAccess, "b": nfsproto.ErrAccess, "b/none": nfsproto.ErrAccess,
		"a/..": nfsproto.ErrAccess, "a/../b": nfsproto.ErrAccess, "a/out": nfsproto.ErrAccess, "a/top": nfsproto.ErrAccess,
	} {
		if root, status := tryMount(s, from(home), s.Dir+"/"+name); status != want || root.Valid() != (want == nfsproto.OK) {
			t.Errorf("%q: %q, want %q", name, status, want)
		}
	}
	if !bytes.Equal(s.Mount(from(home), "a/in"), s.Mount(from(home), "a/group/ann")) {
		t.Error("a link and its target have different handles")
	}
	// The outer export's handle of a directory gives nothing to the inner one's client.
	if status, _ := try(t, s, from("192.0.2.2:700"), s.Mount(from(home), "a/own")); status != nfsproto.ErrAccess {
		t.Errorf("another export's handle: %q", status)
	}
}

func TestRefusedMountIsLogged(t *testing.T) {
	var log bytes.Buffer
	s := exporttest.NewSite(t, "$D/a 192.0.2.0/24(rw)", export.Config{Logger: slog.New(slog.NewJSONHandler(&log, nil))})
	for _, tc := range []struct{ peer, path, want string }{
		{"192.0.2.1:700", "/\x1b[2J\n\u009b\xff", `"path":"/\\x1b[2J\\n\\u009b\\xff","reason":"the path is in no export"`},
		{"192.0.2.2:40000", s.Path("a"), "or with the option insecure"},
		{"198.51.100.1:700", s.Path("a"), "not exported to this address"},
	} {
		log.Reset()
		for range 10 {
			if _, status := tryMount(s, from(tc.peer), tc.path); status != nfsproto.ErrAccess {
				t.Errorf("%s: %q", tc.peer, status)
			}
		}
		if got := log.String(); !strings.Contains(got, tc.want) || strings.Count(got, "\n") != 1 {
			t.Errorf("logged %s, want one line with %s", got, tc.want)
		}
	}
	if got := s.Policy.Stats().RefusedMounts; got != 30 {
		t.Errorf("counted %d refusals", got)
	}
}

// brokenNames is a name service that is down.
type brokenNames struct{}

var errDown = errors.New("down")

func (brokenNames) Addresses(context.Context, string) ([]netip.Addr, error) { return nil, errDown }
func (brokenNames) Names(context.Context, netip.Addr) ([]string, error)     { return nil, errDown }
func (brokenNames) Netgroup(context.Context, string) ([]string, error)      { return nil, errDown }

func TestNameOutageSparesWhomItCouldOnlyFavour(t *testing.T) {
	s := exporttest.NewSite(t, "", export.Config{})
	s.Names = brokenNames{}
	for text, want := range map[string]nfsproto.Status{
		"$D/a retired.example(rw,no_root_squash) 192.0.2.0/24(rw)":     nfsproto.OK,
		"$D/a retired.example(rw,no_root_squash)\n$D 192.0.2.0/24(rw)": nfsproto.OK,
		"$D/a retired.example(ro)\n$D 192.0.2.0/24(rw)":                nfsproto.ErrServerFault,
		"$D/a retired.example(ro) *(rw)\n$D 192.0.2.0/24(ro)":          nfsproto.ErrServerFault,
	} {
		s.Reload(text)
		if _, status := tryMount(s, from(home), s.Path("a")); status != want {
			t.Errorf("under %q: %q, want %q", text, status, want)
		}
	}
}

func TestNameOutageMakesClientsWait(t *testing.T) {
	s := exporttest.NewSite(t, "$D *(rw)\n$D/a *(rw)", export.Config{})
	outer, inner := s.Mount(from(home), ""), s.Mount(from(home), "a")
	s.Names = brokenNames{}
	s.Reload("$D *(rw,crossmnt)\n$D/a gpu01(rw)")
	if status, _ := try(t, s, from(home), inner); status != nfsproto.ErrJukebox {
		t.Errorf("a call: %q", status)
	}
	if _, status := tryMount(s, from(home), s.Path("a")); status != nfsproto.ErrServerFault {
		t.Errorf("a mount: %q", status)
	}
	status := do(s, from(home), outer, func(r *export.Access) error {
		r.Call.Nested.Enters(localfs.Export{Path: s.Path("a")}.ID())
		return nil
	})
	if status != nfsproto.ErrJukebox {
		t.Errorf("a look-up that reaches the export: %q", status)
	}
	s.Reload("$D/a gpu01(rw)")
	if !s.Policy.Admits(netip.MustParseAddr("192.0.2.1")) {
		t.Error("the transports are told to refuse the client")
	}
}
