package activity

import (
	"fmt"
	"math"
	"net/netip"
	"strconv"
	"testing"
	"time"

	"github.com/nfsrdma/nfsrdma/internal/nfs/nfsproto"
	"github.com/nfsrdma/nfsrdma/internal/ops/limit"
	"github.com/nfsrdma/nfsrdma/internal/rpc/caps"
	"github.com/nfsrdma/nfsrdma/internal/storage/localfs"
	"github.com/nfsrdma/nfsrdma/oncrpc"
)

func TestUsageNamesTheBusiestAndLosesNothing(t *testing.T) {
	const crowd = 3 * maxNamed
	r := newRig()
	r.fakeClock()
	u := r.Usage(names.Export)
	for i := range crowd {
		_ = r.do(1+i, call(nfsproto.ProcRead, fmt.Sprintf("192.0.2.%d:%d", i, 1+i), oncrpc.UID(i), handle(localfs.ExportID(1+i%2), 1)))
	}
	const calls = crowd * (crowd + 1) / 2
	got := u.Totals()
	for what, totals := range map[string]map[string]Counts{"clients": got.Clients, "users": got.Users, "exports": got.Exports} {
		var sum uint64
		for _, c := range totals {
			sum += c.ReadBytes
		}
		if sum != calls*readSize || len(totals) > maxNamed+1 {
			t.Errorf("%d %s have read %d bytes", len(totals), what, sum)
		}
	}
	busiest := strconv.Itoa(crowd - 1)
	if got.Users[busiest].Calls != crowd || got.Clients["192.0.2."+busiest].Calls != crowd || got.Users["0"].Calls != 0 {
		t.Errorf("got %+v", got)
	}

	// An hour later, a few calls outweigh all of those.
	r.now += time.Hour
	_ = r.do(2, call(nfsproto.ProcWrite, "192.0.2.0:1", 0, handle(1, 1)))
	later := u.Totals()
	if later.Users["0"].WrittenBytes != 200 || later.Users[busiest] != got.Users[busiest] || later.Users[others] != got.Users[others] ||
		len(later.Users) != maxNamed+1 || later.Exports["/a"].Calls != got.Exports["/a"].Calls+2 {
		t.Errorf("later: %+v", later)
	}
}

// watchPaths gives each inode a path.
func (r *rig) watchPaths(t *testing.T, pathOf func(inode uint64) string) *Watch {
	w := r.watch(t)
	w.names.File = func(h *localfs.Handle) (string, uint64) {
		_, inode := names.File(h)
		return pathOf(inode), inode
	}
	return w
}

func TestADataLoaderShowsAsItsDirectory(t *testing.T) {
	const files = 20000
	for name, c := range map[string]struct {
		classes uint64
		want    Directory
	}{"flat": {1, Directory{Path: "/a/set/0"}}, "by class": {1000, Directory{Path: "/a/set", Subdirectories: true}}} {
		t.Run(name, func(t *testing.T) {
			r := newRig()
			w := r.watchPaths(t, func(inode uint64) string {
				if inode%4 == 0 {
					return fmt.Sprint("/a/home/", inode)
				}
				return fmt.Sprintf("/a/set/%d/%d", inode%c.classes, inode)
			})
			for i := range uint64(files) {
				_ = r.do(1, call(nfsproto.ProcRead, "192.0.2.1:1", 0, handle(1, i)))
			}
			got := w.Report().Directories
			if len(got) != 2 || got[0].Path != c.want.Path || got[0].Subdirectories != c.want.Subdirectories || got[1].Path != "/a/home" ||
				got[0].Calls+got[1].Calls != files || math.Abs(float64(got[0].Calls)/files-0.75) > 0.2 { // seven standard deviations
				t.Errorf("got %+v", got)
			}
		})
	}
}

func TestNamesOutlastTheirDescriptors(t *testing.T) {
	r, path := newRig(), "/a/dir/file"
	w := r.watchPaths(t, func(uint64) string { return path })
	_ = r.do(3, call(nfsproto.ProcRead, "192.0.2.1:1", 0, handle(1, 1)))
	w.Gather()
	path = ""
	_ = r.do(1, call(nfsproto.ProcRead, "192.0.2.1:1", 0, handle(1, 2)))
	got := w.Report()
	if d := got.Directories; got.Files[0].Path != "/a/dir/file" || len(d) != 2 || d[0].Path != "/a/dir" || d[0].Calls != 3 || d[1].Path != "" || d[1].Calls != 1 {
		t.Errorf("got %+v", got)
	}
}

func TestUsersShowTheirPrincipalsAndCaps(t *testing.T) {
	r := newRig()
	w := r.watch(t)
	wide, narrow := netip.MustParsePrefix("192.0.0.0/8"), netip.MustParsePrefix("192.0.2.0/24")
	w.names.Caps = func() []limit.Cap {
		return []limit.Cap{{Target: limit.Target{UID: new(oncrpc.UID(7))}}, {Target: limit.Target{Client: wide}}, {Target: limit.Target{Client: narrow}}}
	}
	c := call(nfsproto.ProcRead, "192.0.2.1:1", 7, handle(1, 1))
	_ = r.do(3, c)
	c.Cred = oncrpc.Credential{Flavor: oncrpc.Krb5i, UID: 7, Principal: &oncrpc.Principal{Name: "ada@LAB", User: new(oncrpc.User)}}
	_ = r.do(2, c)
	c.Cred = oncrpc.Credential{Flavor: oncrpc.Krb5p, UID: math.MaxUint32, Principal: &oncrpc.Principal{Name: "guest@LAB"}}
	_ = r.do(1, c)
	c.TurnedAway = caps.ErrComeBack // it counts when it comes again
	_ = r.do(9, c)

	report := w.Report()
	var got string
	for _, u := range report.Users {
		got += fmt.Sprintln(u.UID != nil, u.Flavor, u.Principal, u.Cap != nil, u.Calls)
	}
	if want := "true sys  true 3\ntrue krb5i ada@LAB true 2\nfalse krb5p guest@LAB false 1\n"; got != want {
		t.Errorf("got\n%s", got)
	}
	if report.Clients[0].Cap.Client != narrow || report.Exports[0].Cap != nil {
		t.Errorf("got %+v", report)
	}
}
