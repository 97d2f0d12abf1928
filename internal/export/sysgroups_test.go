package export

import (
	"context"
	"errors"
	"os"
	"path/filepath"
	"reflect"
	"slices"
	"strconv"
	"strings"
	"sync"
	"sync/atomic"
	"testing"

	"github.com/nfsrdma/nfsrdma/internal/export/exports"
	"github.com/nfsrdma/nfsrdma/internal/rpc/lograte"
	"github.com/nfsrdma/nfsrdma/oncrpc"
)

func FuzzGetent(f *testing.F) {
	f.Add("ada:x:7:70::/home/ada:/bin/sh\n", "ada    8 9\n")
	f.Add("a 1:x:7:70\n", "a 1 8\n")
	f.Add("ada:x", "bob 1")
	f.Add("ada:x:7:70\nbob:x:8:80\nroot:x:0:0\n", "ada 1\nbob 2 3\n")
	f.Fuzz(func(t *testing.T, entries, lines string) {
		for _, uids := range [][]string{{"7"}, {"7", "8"}} {
			groups, _ := groupsByGetent(t.Context(), uids, func(_ context.Context, database string, _ ...string) (string, error) {
				return map[string]string{"passwd": entries, "initgroups": lines}[database], nil
			})
			for uid, gids := range groups {
				invented := func(gid string) bool { return !strings.Contains(lines, gid) }
				if !slices.Contains(uids, uid) || !strings.Contains(entries, ":"+gids[0]) || slices.ContainsFunc(gids[1:], invented) {
					t.Errorf("got %q", groups)
				}
			}
		}
	})
}

type groupMap = map[oncrpc.UID][]oncrpc.GID

func TestSystemGroupsAsksGetent(t *testing.T) {
	bin := t.TempDir()
	script := `#!/bin/sh
shift
echo >>"$0.runs"
case "$*" in
"passwd 7 8 6 0") printf 'ann lee:x:7:70::/:\nbob:x:6:60::/:\nroot:x:0:0::/:\n'; exit 2 ;;
"initgroups ann lee bob") printf 'ann lee      71 72\nbob    \n' ;;
"passwd 8 7 0") exit 2 ;;
"passwd 7") echo 'ann lee:x:7:70::/:/bin/sh' ;;
"initgroups ann lee") echo 'ann lee      71 72' ;;
"passwd 8") exit 2 ;;
*) exit 9 ;;
esac
`
	if err := os.WriteFile(filepath.Join(bin, "getent"), []byte(script), 0o700); err != nil {
		t.Fatal(err)
	}
	t.Setenv("PATH", bin)
	for _, tc := range []struct {
		uids []oncrpc.UID
		want groupMap // nil for a failure
		runs int
	}{
		{[]oncrpc.UID{7}, groupMap{7: {70, 71, 72}}, 2},
		{[]oncrpc.UID{8}, groupMap{}, 1},
		{[]oncrpc.UID{9}, nil, 1},
		{[]oncrpc.UID{7, 8, 6}, groupMap{7: {70, 71, 72}, 6: {60}}, 2},
		{[]oncrpc.UID{8, 7}, nil, 1}, // it has stopped at the unknown user
	} {
		log := filepath.Join(bin, "getent.runs")
		_ = os.Remove(log)
		got, err := SystemGroups(t.Context(), tc.uids)
		runs, _ := os.ReadFile(log)
		if !reflect.DeepEqual(got, tc.want) || (err != nil) != (tc.want == nil) || len(runs) != tc.runs {
			t.Errorf("%v: got %v, %v from %d processes", tc.uids, got, err, len(runs))
		}
	}
}

func TestSystemGroupsOfThisHost(t *testing.T) {
	for i, path := range []string{os.Getenv("PATH"), t.TempDir()} {
		t.Run(strconv.Itoa(i), func(t *testing.T) {
			t.Setenv("PATH", path)
			if got, err := SystemGroups(t.Context(), []oncrpc.UID{0, 1987654321}); err != nil || len(got) != 1 || !slices.Contains(got[0], 0) {
				t.Errorf("root and an unknown user are in %v, %v", got, err)
			}
		})
	}
}

// BenchmarkGroups has 64 callers make one call for each of 1,000 users, or for "reload" as
// many as fit into one. The system's getent runs, but is asked about root in place of each.
func BenchmarkGroups(b *testing.B) {
	const users, callers = 1000, 64
	var processes, failures atomic.Int64
	source := func(ctx context.Context, uids []oncrpc.UID) (groupMap, error) {
		groups := make(groupMap)
		for _, uid := range uids {
			groups[uid] = []oncrpc.GID{1}
		}
		processes.Add(2)
		_, err1 := exports.Getent(ctx, "passwd", slices.Repeat([]string{"0"}, len(uids))...)
		_, err2 := exports.Getent(ctx, "initgroups", slices.Repeat([]string{"root"}, len(uids))...)
		return groups, errors.Join(err1, err2)
	}
	round := func(c *exports.GroupCache, callers int) {
		var calls sync.WaitGroup
		for first := range callers {
			calls.Go(func() {
				var call oncrpc.Call
				for uid := first; uid < users; uid += callers {
					call.Cred.UID = oncrpc.UID(uid)
					if _, err := c.Get(&call, true); err != nil {
						failures.Add(1)
					}
				}
			})
		}
		calls.Wait()
	}
	for _, side := range []string{"warm", "reload", "start"} {
		b.Run(side, func(b *testing.B) {
			c := exports.NewGroupCache(source, lograte.New(nil))
			round(c, callers)
			processes.Store(0)
			failures.Store(0)
			rounds := 0
			for b.Loop() {
				var reloading atomic.Bool
				switch side {
				case "start":
					c = exports.NewGroupCache(source, lograte.New(nil))
				case "reload":
					reloading.Store(true)
					go func() { c.Renew(); reloading.Store(false) }()
				}
				for more := true; more; rounds++ {
					more = reloading.Load() // and one round after it
					round(c, callers)
				}
			}
			b.ReportMetric(float64(rounds*users)/b.Elapsed().Seconds(), "calls/s")
			b.ReportMetric(float64(processes.Load())/float64(b.N), "processes/op")
			b.ReportMetric(float64(failures.Load()), "jukebox")
		})
	}
}
