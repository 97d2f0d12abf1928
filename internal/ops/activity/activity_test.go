package activity

import (
	"bytes"
	"encoding/binary"
	"encoding/json"
	"errors"
	"fmt"
	"maps"
	"math"
	"net/netip"
	"strconv"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/nfsrdma/nfsrdma/internal/nfs/nfsproto"
	"github.com/nfsrdma/nfsrdma/internal/storage/localfs"
	"github.com/nfsrdma/nfsrdma/internal/testing/direct"
	"github.com/nfsrdma/nfsrdma/oncrpc"
	"github.com/nfsrdma/nfsrdma/xdr"
)

// handle returns a well-formed handle of a regular file.
func handle(export localfs.ExportID, inode uint64) []byte {
	for flags := range byte(8) {
		for proof := range 16 {
			b := binary.BigEndian.AppendUint64([]byte{1, byte(localfs.Regular)<<4 | flags, 0, 0}, uint64(export))
			b = append(binary.BigEndian.AppendUint64(append(b, 0, 0, 0, 0), inode), make([]byte, proof)...)
			b = binary.LittleEndian.AppendUint64(b, inode)
			if _, err := localfs.ParseHandle(b); err == nil {
				return b
			}
		}
	}
	panic("the format of handles has changed")
}

var names = Names{
	Export: func(id localfs.ExportID) string { return map[localfs.ExportID]string{1: "/a", 2: "/b"}[id] },
	File: func(h *localfs.Handle) (string, uint64) {
		inode := binary.LittleEndian.Uint64(h.Bytes()[len(h.Bytes())-8:])
		return fmt.Sprint("/a/\x1b", inode), inode
	},
}

// A rig is a metered NFS program whose answers the test chooses.
type rig struct {
	*Meter
	program oncrpc.Program
	status  nfsproto.Status
	err     error
	// With a fake clock, a call takes took, and reads counts the clock's readings.
	now, took time.Duration
	reads     int
}

const readSize = 4096

func newRig() *rig {
	r := &rig{Meter: NewMeter()}
	handler := oncrpc.HandlerFunc(func(_ *oncrpc.Call, reply *oncrpc.Reply) error {
		if r.took > 0 {
			r.now += r.took
		}
		reply.Results = xdr.AppendUint32(xdr.AppendUint32(reply.Results[:0], r.status), uint32(readSize))
		return r.err
	})
	r.program = r.Wrap(oncrpc.Program{Name: "nfs", Number: nfsproto.Program, Version: nfsproto.Version, Procedures: []oncrpc.Procedure{
		nfsproto.ProcNull:    {Name: "NULL", Handler: handler},
		nfsproto.ProcGetattr: {Name: "GETATTR", Handler: handler},
		nfsproto.ProcRead:    {Name: "READ", Handler: handler},
		nfsproto.ProcWrite:   {Name: "WRITE", Handler: handler},
	}})[0]
	return r
}

func (r *rig) fakeClock() {
	r.clock = func() time.Duration {
		r.reads++
		return r.now
	}
}

func (r *rig) watch(tb testing.TB) *Watch {
	w, err := r.Watch(names)
	if err != nil {
		tb.Fatal(err)
	}
	tb.Cleanup(w.Close)
	return w
}

func call(proc oncrpc.ProcedureNumber, peer string, uid oncrpc.UID, handle []byte) *oncrpc.Call {
	return &oncrpc.Call{
		CallHeader: oncrpc.CallHeader{Procedure: proc, Cred: oncrpc.Credential{Flavor: oncrpc.AuthSys, UID: uid, Machine: []byte("node")}},
		Origin:     oncrpc.Origin{Transport: oncrpc.RDMA, Peer: netip.MustParseAddrPort(peer)},
		Args:       xdr.AppendOpaque(nil, handle), Bulk: make([]byte, 100),
	}
}

func (r *rig) do(times int, c *oncrpc.Call) (err error) {
	var reply oncrpc.Reply
	task := r.program.Procedures[c.Procedure].NewTask()
	for range times {
		err = task.ServeRPC(c, &reply)
	}
	return err
}

func TestTotals(t *testing.T) {
	r := newRig()
	read := call(nfsproto.ProcRead, "192.0.2.1:1", 0, handle(1, 1))
	for _, outcome := range []struct {
		status nfsproto.Status
		err    error
	}{
		{}, {}, {status: nfsproto.ErrStale}, {status: 4242}, {err: oncrpc.GarbageArgs}, {err: oncrpc.ErrNoReply},
	} {
		r.status, r.err = outcome.status, outcome.err
		if err := r.do(1, read); !errors.Is(err, r.err) {
			t.Errorf("got %v, want %v", err, r.err)
		}
	}
	r.err = nil
	write := call(nfsproto.ProcWrite, "192.0.2.1:1", 0, handle(1, 1))
	write.Transport = oncrpc.TCP
	_ = r.do(3, write)

	totals := r.Totals()
	if len(totals) != 2 {
		t.Fatalf("got %+v", totals)
	}
	if got := totals[0]; got.Procedure != "READ" || got.Transport != oncrpc.RDMA || got.Calls != 6 || got.BytesRead != 2*readSize ||
		got.BytesWritten != 0 || !maps.Equal(got.Errors, map[string]uint64{"STALE": 1, "OTHER": 1, "RPC": 1}) {
		t.Errorf("got %+v", got)
	}
	if got := totals[1]; got.Procedure != "WRITE" || got.Transport != oncrpc.TCP || got.Calls != 3 || got.BytesWritten != 300 {
		t.Errorf("got %+v", got)
	}
}

// A cachedTask's cache answers every other call, and its arguments must not be empty.
type cachedTask struct {
	oncrpc.Task
	hit bool
}

func (t *cachedTask) Plan(call *oncrpc.Call) (oncrpc.Plan, error) {
	if len(call.Args) == 0 {
		return oncrpc.Plan{}, oncrpc.GarbageArgs
	}
	return oncrpc.Plan{Cache: t}, nil
}

func (t *cachedTask) Answer(*oncrpc.Call, *oncrpc.Reply) bool {
	t.hit = !t.hit
	return t.hit
}

func TestEachCallCountsOnceWhoeverAnswers(t *testing.T) {
	m, task := NewMeter(), &cachedTask{Task: oncrpc.Null().Tasks()()}
	mux := oncrpc.NewMux(m.Wrap(oncrpc.Program{Procedures: []oncrpc.Procedure{{NewTask: func() oncrpc.Task { return task }}}})...)
	conn := direct.Dial(t.Context(), mux, oncrpc.Origin{Transport: oncrpc.TCP})
	for _, args := range []string{"hit ", "miss", ""} {
		if _, _, err := conn.Call(append(new(oncrpc.CallHeader).Append(nil), args...)); errors.Is(err, oncrpc.GarbageArgs) != (args == "") {
			t.Errorf("%q: %v", args, err)
		}
	}
	if got := m.Totals()[0]; got.Calls != 3 || !maps.Equal(got.Errors, map[string]uint64{"RPC": 1}) {
		t.Errorf("got %+v", got)
	}
}

func TestVersionsShareTheirSeries(t *testing.T) {
	m := NewMeter()
	v1 := oncrpc.Program{Name: "status", Number: 100024, Version: 1, Procedures: []oncrpc.Procedure{oncrpc.Null(), {}}}
	v2 := v1
	v2.Version = 2
	for _, p := range m.Wrap(v1, v2) {
		if err := p.Procedures[0].NewTask().ServeRPC(call(0, "192.0.2.1:1", 0, nil), new(oncrpc.Reply)); err != nil || p.Procedures[1].Tasks() != nil {
			t.Errorf("got %v, and the missing procedure is %+v", err, p.Procedures[1])
		}
	}
	if totals := m.Totals(); len(totals) != 1 || totals[0].Calls != 2 {
		t.Errorf("got %+v", totals)
	}
}

func TestRareCallsAreAllTimed(t *testing.T) {
	r := newRig()
	r.fakeClock()
	r.took = 5 * time.Millisecond
	_ = r.do(100, call(nfsproto.ProcGetattr, "192.0.2.1:1", 0, handle(1, 1)))
	if l := r.Totals()[0].Latency; l.Count != 100 || l.AtMost[0.003] != 0 || l.AtMost[0.01] != 100 || math.Abs(l.Seconds-0.5) > 1e-9 {
		t.Errorf("got %+v", l)
	}
}

func TestSamplesEstimateAllCalls(t *testing.T) {
	const rounds, fast = 100_000, 7
	r := newRig()
	r.fakeClock()
	c := call(nfsproto.ProcGetattr, "192.0.2.1:1", 0, handle(1, 1))
	for range rounds { // a fixed stride would see only one kind
		r.took = time.Microsecond
		_ = r.do(fast, c)
		r.took = 20 * time.Microsecond
		_ = r.do(1, c)
	}
	// The margins are over six standard deviations.
	l := r.Totals()[0].Latency
	if quick := l.AtMost[3e-6]; math.Abs(float64(quick)/(fast*rounds)-1) > 0.15 || math.Abs(float64(l.Count-quick)/rounds-1) > 0.35 {
		t.Errorf("got %+v", l)
	}
	if r.reads > (fast+1)*rounds/50 {
		t.Errorf("the clock was read %d times", r.reads)
	}

	r.took = 2 * time.Second
	_ = r.do(50*maxStride, c)
	r.reads = 0
	if _ = r.do(10, c); r.reads != 20 {
		t.Errorf("once calls were rare again, the clock was read %d times for 10", r.reads)
	}
}

func TestReport(t *testing.T) {
	r := newRig()
	r.fakeClock()
	r.took = 50 * time.Millisecond
	_ = r.do(9, call(nfsproto.ProcRead, "192.0.2.9:1", 9, handle(1, 9))) // before the watch
	w := r.watch(t)
	_ = r.do(2, call(nfsproto.ProcRead, "192.0.2.1:1", 1000, handle(1, 7)))
	_ = r.do(3, call(nfsproto.ProcRead, "192.0.2.1:2", 1000, handle(1, 7)))
	hostile := call(nfsproto.ProcWrite, "[2001:db8::1]:1", 0, handle(2, 8))
	hostile.Transport, hostile.Cred.Machine = oncrpc.TCP, []byte("\x1b[2J\xff\u009b")
	_ = r.do(2, hostile)
	r.status = nfsproto.ErrStale
	forged := call(nfsproto.ProcGetattr, "192.0.2.3:1", 0, handle(1, 666))
	forged.Cred = oncrpc.Credential{}
	_ = r.do(1, forged)

	report := w.Report()
	report.Time = time.Time{}
	got, _ := json.Marshal(report)
	want := strings.NewReplacer("\n", "", "\t", "",
		"$R", `"calls":5,"errors":0,"read_bytes":20480,"written_bytes":0,"mean_latency_ns":50000000`,
		"$W", `"calls":2,"errors":0,"read_bytes":0,"written_bytes":200,"mean_latency_ns":50000000`,
		"$G", `"calls":1,"errors":1,"read_bytes":0,"written_bytes":0,"mean_latency_ns":50000000`,
	).Replace(`{"time":"0001-01-01T00:00:00Z","seconds":0.4,
		"total":{"calls":8,"errors":1,"read_bytes":20480,"written_bytes":200,"mean_latency_ns":50000000},
		"clients":[{"address":"192.0.2.1","transport":"rdma","name":"node",$R},
			{"address":"2001:db8::1","transport":"tcp","name":"\"\\x1b[2J\\xff\\u009b\"",$W},{"address":"192.0.2.3","transport":"rdma",$G}],
		"users":[{"uid":1000,"flavor":"sys",$R},{"uid":0,"flavor":"sys",$W},{"uid":null,"flavor":"none",$G}],
		"exports":[{"path":"/a",$R},{"path":"/b",$W}],
		"procedures":[{"program":"nfs","procedure":"READ","nfs_version":"3",$R},{"program":"nfs","procedure":"WRITE","nfs_version":"3",$W},{"program":"nfs","procedure":"GETATTR","nfs_version":"3",$G}],
		"directories":[{"path":"/a","export":"/a",$R},{"path":"/a","export":"/b",$W}],
		"files":[{"path":"\"/a/\\x1b7\"","export":"/a","inode":7,$R},{"path":"\"/a/\\x1b8\"","export":"/b","inode":8,$W}],
		"unlisted_calls":0,"delegations":0}`)
	if string(got) != want {
		t.Errorf("got  %s\nwant %s", got, want)
	}
	if next, _ := json.Marshal(w.Report()); bytes.Count(next, []byte(":[]")) != 6 || !bytes.Contains(next, []byte(`"calls":0`)) {
		t.Errorf("the next report is %s", next)
	}
}

func TestWatchStaysBoundedAndKeepsTheBusiestFile(t *testing.T) {
	const walk = 10 * maxFlows
	r := newRig()
	w := r.watch(t)
	hot := call(nfsproto.ProcRead, "192.0.2.1:1", 0, handle(1, 0))
	for i := range uint64(walk) {
		if i%100 == 0 {
			_ = r.do(2, hot)
		}
		_ = r.do(1, call(nfsproto.ProcGetattr, "192.0.2.1:1", oncrpc.UID(i+1), handle(1, i+1)))
	}
	const hotCalls = (walk + 99) / 100 * 2
	report := w.Report()
	if len(report.Users) != maxFlows || report.Total.Calls != walk+hotCalls || report.Unlisted != walk-(maxFlows-1) {
		t.Errorf("%d users, %d calls, %d unlisted", len(report.Users), report.Total.Calls, report.Unlisted)
	}
	if len(report.Files) != maxFiles || report.Files[0].Inode != 0 || report.Files[0].Calls != hotCalls {
		t.Errorf("%d files, of which the first is %+v", len(report.Files), report.Files[0])
	}
}

func TestWatchesAreLimited(t *testing.T) {
	r := newRig()
	t.Run("open", func(t *testing.T) {
		for range maxWatches {
			r.watch(t)
		}
		if _, err := r.Watch(names); err == nil {
			t.Error("one more was allowed")
		}
	})
	if r.watches.Load() != nil {
		t.Error("calls still pay for watches that are closed")
	}
}

func TestNoCallIsLostBetweenReports(t *testing.T) {
	const callers, each = 8, 5000
	r := newRig()
	watches := []*Watch{r.watch(t), r.watch(t)}
	var calling sync.WaitGroup
	for i := range callers {
		calling.Go(func() { _ = r.do(each, call(nfsproto.ProcRead, "192.0.2.1:"+strconv.Itoa(i/2), 0, handle(1, 1))) })
	}
	var seen [2]uint64
	for i := range 20 {
		seen[i%2] += watches[i%2].Report().Total.Calls
	}
	calling.Wait()
	for i, w := range watches {
		if seen[i] += w.Report().Total.Calls; seen[i] != callers*each {
			t.Errorf("watch %d saw %d calls", i, seen[i])
		}
	}
	if got := r.Totals()[0].Calls; got != callers*each {
		t.Errorf("the total is %d", got)
	}
}

func TestCountingDoesNotAllocate(t *testing.T) {
	r := newRig()
	r.watch(t)
	var calls []*oncrpc.Call
	for i := range uint64(1000) {
		calls = append(calls, call(nfsproto.ProcRead, "192.0.2.1:1", oncrpc.UID(i), handle(1, i)))
	}
	var reply oncrpc.Reply
	task := r.program.Procedures[nfsproto.ProcRead].NewTask()
	if n := testing.AllocsPerRun(10, func() {
		for _, c := range calls {
			_ = task.ServeRPC(c, &reply)
		}
	}); n != 0 {
		t.Errorf("%v allocations", n)
	}
}

func FuzzHostileCall(f *testing.F) {
	f.Add(xdr.AppendOpaque(nil, handle(1, 1)), []byte("node"))
	f.Add([]byte{0xff, 0xff, 0xff, 0xff, 1}, []byte("a\u202eb\x7f"))
	f.Add([]byte{0, 0, 0, 0}, bytes.Repeat([]byte(`"é`), 85))
	f.Fuzz(func(t *testing.T, args, machine []byte) {
		r := newRig()
		w := r.watch(t)
		c := call(nfsproto.ProcRead, "192.0.2.1:1", 0, nil)
		c.Args, c.Cred.Machine = args, machine
		_ = r.do(1, c)
		name := w.Report().Clients[0].Name
		if strings.ContainsFunc(name, func(r rune) bool { return !strconv.IsPrint(r) }) {
			t.Errorf("%q is not printable", name)
		}
		if strings.HasPrefix(name, `"`) {
			name, _ = strconv.Unquote(name)
		}
		if want := machine[:min(len(machine), maxMachine)]; name != string(want) {
			t.Errorf("got %q back, want %q", name, want)
		}
	})
}

// BenchmarkCounting is the cost of the meter by itself.
func BenchmarkCounting(b *testing.B) {
	for _, mode := range []string{"bare", "counted", "watched"} {
		b.Run(mode, func(b *testing.B) {
			r, c := newRig(), call(nfsproto.ProcRead, "192.0.2.1:1", 0, handle(1, 1))
			h := r.program.Procedures[c.Procedure].NewTask()
			switch mode {
			case "bare":
				h = h.(*counted).Task
			case "watched":
				r.watch(b)
			}
			var reply oncrpc.Reply
			for b.Loop() {
				_ = h.ServeRPC(c, &reply)
			}
		})
	}
}
