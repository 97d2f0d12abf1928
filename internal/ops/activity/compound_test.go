package activity

import (
	"testing"

	"github.com/nfsrdma/nfsrdma/internal/nfs/nfs4"
	"github.com/nfsrdma/nfsrdma/internal/nfs/nfs4proto"
	"github.com/nfsrdma/nfsrdma/internal/storage/localfs"
)

func TestCompoundIsOneCall(t *testing.T) {
	r := newRig()
	w, o := r.watch(t), r.Compounds()()
	file, _ := localfs.ParseHandle(handle(1, 7)) // handle has tried that
	c := call(nfs4proto.ProcCompound, "192.0.2.1:700", 5, nil)
	steps := []nfs4.Outcome{
		{Code: nfs4proto.OpSequence}, {Code: nfs4proto.OpPutFH},
		{Code: nfs4proto.OpWrite, File: file, Bytes: 10}, {Code: nfs4proto.OpGetattr, File: file},
	}
	write := func() {
		o.Begin(c)
		o.Step(&steps[0]) // this attempt is given up
		o.Begin(c)
		for i := range steps {
			o.Step(&steps[i])
		}
		o.End(c, 2, nfs4proto.OK, nil)
	}
	const runs = 100 // and one to warm up
	if n := testing.AllocsPerRun(runs, write); n > 0 {
		t.Errorf("a call allocates %v times", n)
	}
	if got := r.Totals(); len(got) != 1 || got[0].Procedure != "WRITE" || got[0].Version != "4.2" || got[0].Calls != runs+1 || got[0].BytesWritten != 10*(runs+1) {
		t.Errorf("the calls are %+v", got)
	}
	for _, op := range r.Operations() {
		if op.Calls != runs+1 || op.Latency.Count == 0 {
			t.Errorf("got %+v", op)
		}
	}
	if report := w.Report(); report.Files[0].Inode != 7 || report.Exports[0].Calls != runs+1 {
		t.Errorf("got %+v", report)
	}
}

func TestCompoundFaults(t *testing.T) {
	for status, want := range map[nfs4proto.Status]string{nfs4proto.ErrDenied: "", nfs4proto.ErrDelay: "JUKEBOX", nfs4proto.ErrGrace: "GRACE"} {
		r := newRig()
		o, c := r.Compounds()(), call(nfs4proto.ProcCompound, "192.0.2.1:700", 5, nil)
		o.Begin(c)
		o.Step(&nfs4.Outcome{Code: 1 << 30, Status: status})
		o.End(c, 1<<30, status, nil)
		for _, got := range append(r.Totals(), r.Operations()...) {
			if got.Procedure != "ILLEGAL" || (len(got.Errors) == 0) != (want == "") || want != "" && got.Errors[want] != 1 {
				t.Errorf("after %v: %+v", status, got)
			}
		}
	}
}
