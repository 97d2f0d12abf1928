//go:build e2e

package e2e

import (
	"context"
	"fmt"
	"path/filepath"
	"slices"
	"testing"

	"github.com/nfsrdma/nfsrdma/e2e/internal/kernel"
	"github.com/nfsrdma/nfsrdma/e2e/internal/mountstats"
	"github.com/nfsrdma/nfsrdma/e2e/internal/rig"
	"github.com/nfsrdma/nfsrdma/e2e/internal/trace"
)

var rows = []struct {
	fabric rig.Fabric
	kernel kernel.Series
	full   bool
	v4     []rig.Version // after NFSv3; unless the tests are long, only 4.2 on soft gets the full list
}{
	{rig.OverRXE, kernel.Linux612, true, []rig.Version{rig.V42}},
	{rig.OverSoft, kernel.Linux612, true, []rig.Version{rig.V42, rig.V41}},
	{rig.OverRXE, kernel.Linux61, false, []rig.Version{rig.V42}},
	{rig.OverSIW, kernel.Linux612, false, nil},
	{rig.OverTCP, kernel.Linux612, false, []rig.Version{rig.V42}},
}

type workload struct {
	name    string
	run     func(*workloadRun, context.Context) error
	applies func(*workloadRun) bool // nil means everywhere
}

// everyVersion runs with each version of a row.
var everyVersion = []workload{
	{"sizes", (*workloadRun).sizes, nil},
	{"sizes-small-inline", (*workloadRun).sizesSmallInline, func(j *workloadRun) bool { return j.full && j.rdma() }},
	{"fio", (*workloadRun).fio, func(j *workloadRun) bool { return long() || j.full && j.version == rig.V3 }},
	{"window", (*workloadRun).window, func(j *workloadRun) bool { return j.rdma() && j.series == kernel.Linux612 }},
	{"directory", (*workloadRun).directory, func(j *workloadRun) bool { return long() || j.version == rig.V3 || j.fabric == rig.OverSoft }},
	{"untar", (*workloadRun).untar, nil},
	{"git", (*workloadRun).git, func(j *workloadRun) bool { return j.full }},
	// Linux 6.1 ignores nconnect for NFSv4 over RDMA.
	{"nconnect", (*workloadRun).nconnect, func(j *workloadRun) bool { return j.version == rig.V3 || j.series != kernel.Linux61 }},
	{"restart", (*workloadRun).restart, nil},
	{"tshark", (*workloadRun).tshark, func(j *workloadRun) bool { return j.fabric == rig.OverSoft && j.version != rig.V41 }},
	{"shutdown", (*workloadRun).shutdown, func(*workloadRun) bool { return ours() }},
}

// lastly runs once for each row.
var lastly = []workload{
	// With siw at both ends, each new connection may stall for a minute.
	{"negotiation", (*workloadRun).negotiation, func(j *workloadRun) bool { return ours() && j.fabric != rig.OverSIW }},
	{"paste", (*workloadRun).paste, func(*workloadRun) bool { return ours() }},
	{"strict-registration", (*workloadRun).strictRegistration, func(j *workloadRun) bool { return ours() && j.fabric.Backend == "verbs" && j.series == kernel.Linux612 }},
	{"our-client", (*workloadRun).ourClient, func(j *workloadRun) bool { return j.fabric == rig.OverSIW }},
	{"host-path", (*workloadRun).hostPath, func(j *workloadRun) bool { return j.onRXE() || ours() && j.fabric == rig.OverTCP }},
	{"selftest", (*workloadRun).selftest, func(j *workloadRun) bool { return ours() && j.fabric.Backend == "verbs" && j.series == kernel.Linux612 }},
	{"selftest-link", (*workloadRun).selftestLink, (*workloadRun).onRXE},
	{"selftest-user", (*workloadRun).selftestUser, (*workloadRun).onRXE},
	{"selftest-faulty", (*workloadRun).selftestFaulty, (*workloadRun).onRXE},
	// Last, because it takes the server's device away for a moment.
	{"contract", (*workloadRun).contract, func(j *workloadRun) bool {
		return j.series == kernel.Linux612 && (j.fabric == rig.OverRXE || j.fabric == rig.OverSIW && long())
	}},
}

// TestLinuxClient runs the workloads through Linux's own client, with one boot
// for each row.
func TestLinuxClient(t *testing.T) {
	for _, row := range rows {
		t.Run(fmt.Sprintf("%s-%s", row.fabric.Name, row.kernel), func(t *testing.T) {
			s := newSession(t, row.fabric.Client == rig.SIW, func(ctx context.Context, r *rig.Rig) (*rig.Pair, error) {
				return r.Pair(ctx, row.fabric, row.kernel)
			})
			run := func(version rig.Version, workloads []workload) {
				for _, w := range workloads {
					j := &workloadRun{
						name: versioned(w.name, version), version: version, fabric: row.fabric, series: row.kernel,
						full: long() || row.full && (version == rig.V3 || version == rig.V42 && row.fabric == rig.OverSoft),
					}
					if w.applies != nil && !w.applies(j) {
						continue
					}
					s.run(t, j.name, func(ctx context.Context, p *rig.Pair) error {
						j.Pair, j.stored, p.Version = p, filepath.Join(p.Server.Export().Dir, j.name), version
						if err := p.ServerNode.Mkdir(ctx, j.stored); err != nil {
							return err
						}
						return w.run(j, ctx)
					})
				}
			}
			run(rig.V3, everyVersion)
			if ours() { // the rig starts the kernel's server without NFSv4
				for _, version := range row.v4 {
					run(version, slices.Concat(onlyV4, everyVersion))
				}
			}
			run(rig.V3, lastly)
		})
	}
}

// versioned names a step that uses a version.
func versioned(name string, v rig.Version) string {
	if v == rig.V3 {
		return name
	}
	return name + "-v" + string(v)
}

// A workloadRun is one workload on one pair, in a directory of its own. It leaves
// nothing mounted.
type workloadRun struct {
	*rig.Pair
	name    string
	version rig.Version
	fabric  rig.Fabric
	series  kernel.Series
	full    bool   // run at full size
	stored  string // the run's directory, on the server's disk
}

func (j *workloadRun) rdma() bool { return j.fabric.Proto == rig.RDMA }

// onRXE picks one row, for steps that are about nfsrdmad's own commands.
func (j *workloadRun) onRXE() bool {
	return ours() && j.fabric == rig.OverRXE && j.series == kernel.Linux612
}

// A mountSpec describes one mount, from mount to unmount. The mount starts with empty
// caches and new connections.
type mountSpec struct {
	options []string
	uses    chunks // the kinds that must be used, if the fabric is RDMA
	conns   int    // default 1
	breaks  bool   // the workload cuts the connection and restarts the server
}

type chunks int

const (
	readChunks  chunks = 1 << iota // carry WRITE data
	writeChunks                    // carry READ data
	replyChunks                    // carry long replies
)

// mounted calls use with the run's directory on a fresh mount. Then it checks,
// from both ends, how the calls have travelled.
func (j *workloadRun) mounted(ctx context.Context, v mountSpec, use func(dir string) error) error {
	before, err := j.counters(ctx)
	if err != nil {
		return err
	}
	m, err := j.Mount(ctx, v.options...)
	if err != nil {
		return err
	}
	if err := m.Expect(ctx, "rsize=1048576", "wsize=1048576", "hard"); err != nil {
		return err
	}
	if err := use(filepath.Join(m.Dir, j.name)); err != nil {
		return err
	}
	transports, err := m.Transports(ctx)
	if err != nil {
		return err
	}
	if err := j.checkClient(v, transports); err != nil {
		return fmt.Errorf("mountstats %+v: %w", transports, err)
	}
	if j.Daemon != nil {
		after, err := j.counters(ctx)
		if err != nil {
			return err
		}
		if v.breaks {
			before = rig.Counters{}
		}
		if err := j.checkServer(v, before, after); err != nil {
			return fmt.Errorf("the server's counters went from %+v to %+v: %w", before, after, err)
		}
	}
	return m.Unmount(ctx)
}

func (j *workloadRun) counters(ctx context.Context) (rig.Counters, error) {
	if j.Daemon == nil {
		return rig.Counters{}, nil
	}
	return j.Daemon.Counters(ctx)
}

// checkClient also refuses a reconnect: a hard mount survives a dropped
// connection so well that the bug behind it would go unseen.
func (j *workloadRun) checkClient(v mountSpec, transports []mountstats.Transport) error {
	var first, spare int64 = 1, 0
	switch {
	case !j.rdma():
		first = 2 // as the client counts, with the kernel's server too
	case j.fabric.Server == rig.SIW || j.fabric.Client == rig.SIW && !ours():
		// With siw at both ends, a new connection now and then stalls, also
		// under the kernel's server. The client tries again after a minute.
		spare = 1
	}
	errs := []error{expect(len(transports) == max(v.conns, 1), "wrong number of connections")}
	for _, t := range transports {
		// Around a reconnect the client may send a call twice on the new connection,
		// and then finds no call for the second reply.
		var repeats int64
		if t.Connects > first {
			repeats = t.Surplus()
		}
		errs = append(errs,
			expect(t.Proto == string(j.fabric.Proto), "wrong transport"),
			expect(t.Sends > 0, "a connection carried no call"),
			expect(v.breaks || t.Connects <= first+spare, "the client had to reconnect"),
			expect(!v.breaks || t.Connects > first, "the client did not reconnect"),
			expect(t.BadXIDs <= repeats && t.BadReplies == 0, "the client saw bad replies"),
		)
		if j.rdma() {
			errs = append(errs, v.uses.check(t.ReadChunks, t.WriteChunks, t.ReplyChunks))
		}
	}
	return trace.Join(errs...)
}

func (j *workloadRun) checkServer(v mountSpec, before, after rig.Counters) error {
	if !j.rdma() {
		return expect(after.TCPCalls > before.TCPCalls && after.Calls == 0, "the calls did not come by TCP")
	}
	pulled := after.ReadChunks - before.ReadChunks
	return trace.Join(
		expect(after.Calls > before.Calls, "no call came by RDMA"),
		expect(after.Connections-before.Connections >= int64(max(v.conns, 1)), "too few connections"),
		expect(after.Bundles-before.Bundles >= pulled, "a Read chunk was pulled without a bundle"),
		expect(v.breaks || after.Errors == before.Errors, "the transport counted errors"),
		v.uses.check(pulled, after.WriteChunks-before.WriteChunks, after.ReplyChunks-before.ReplyChunks),
	)
}

func (c chunks) check(read, write, reply int64) error {
	return trace.Join(
		expect(c&readChunks == 0 || read > 0, "no Read chunk was used"),
		expect(c&writeChunks == 0 || write > 0, "no Write chunk was used"),
		expect(c&replyChunks == 0 || reply > 0, "no Reply chunk was used"),
	)
}
