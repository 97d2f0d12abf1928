//go:build e2e

package e2e

import (
	"context"
	"fmt"
	"os"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/nfsrdma/nfsrdma/e2e/internal/rig"
	"github.com/nfsrdma/nfsrdma/e2e/internal/trace"
)

// The least lease makes idle clients notice a restart soon. Within the long one, nothing runs out.
const shortLease, longLease = 10 * time.Second, 10 * time.Minute

// usualLease is the longest that gets delegations, with the kernel's default for fs.lease-break-time.
const usualLease = 45 * time.Second

// A way is how a client mounts.
type way struct {
	version rig.Version
	proto   rig.Proto
}

// locksByV4 is the part of TestLocks in which at least one client uses NFSv4.
func locksByV4(t *testing.T, s *session[*lockRig]) {
	v3, v4, v4TCP := way{rig.V3, rig.RDMA}, way{rig.V42, rig.RDMA}, way{rig.V42, rig.TCP}
	run := func(name string, a, b way, lease time.Duration, check func(*lockRig, context.Context) error) {
		s.run(t, fmt.Sprintf("%s-v%s-v%s", name, a.version, b.version), func(ctx context.Context, base *lockRig) error {
			c := &lockRig{Pair: base.Pair, server: base.server, a: base.a.by(a), b: base.b.by(b)}
			return trace.InTurn(
				func() error { return c.leaseFor(ctx, lease) },
				func() error { return c.both(ctx, c.mount) },
				func() error { return check(c, ctx) },
				func() error { return c.lists(ctx) },
				func() error {
					return c.both(ctx, func(ctx context.Context, m *lockNode) error { return m.mounted().Unmount(ctx) })
				},
			)
		})
	}
	run("recall", v4, v4, usualLease, (*lockRig).recall)
	run("exclusion", v4, v3, longLease, (*lockRig).exclusion)
	run("hand-over", v4, v3, longLease, (*lockRig).handOver)
	run("hand-over", v4, v4TCP, longLease, (*lockRig).handOver)
	run("sqlite", v4, v3, longLease, (*lockRig).sqlite)
	run("client-killed", v4, v4, longLease, (*lockRig).clientRestarts)
	run("lost-lease", v4TCP, v4, shortLease, (*lockRig).lostLease)
	run("missing-client", v4TCP, v4TCP, shortLease, (*lockRig).missingClient)
	if long() {
		run("delegated-lock", v4, v3, shortLease, (*lockRig).delegatedLock)
		run("exclusion", v4, v4, shortLease, (*lockRig).exclusion)
		run("counter", v4, v3, shortLease, (*lockRig).counter)
		run("server-killed", v4, v3, shortLease, (*lockRig).serverKilled)
		run("server-killed", v3, v4, shortLease, (*lockRig).serverKilled)
		run("takeover", v4, v4, shortLease, (*lockRig).takeover)
	}
}

// by returns the same machine, for a mount of its own.
func (m *lockNode) by(w way) *lockNode { return &lockNode{Node: m.Node, name: m.name, way: w} }

func (m *lockNode) mounted() *rig.Mount { return &rig.Mount{Node: m.Node, Dir: m.dir} }

// leaseFor restarts the server if it has another lease, and waits until it is out of its grace period.
func (c *lockRig) leaseFor(ctx context.Context, lease time.Duration) error {
	flags := []string{"--grace-period", lockGrace.String(), "--lease-time", lease.String()}
	if !slices.Equal(c.Daemon.Flags, flags) {
		if err := c.Serve(ctx, "", flags...); err != nil {
			return err
		}
	}
	return awaitGraceEnd(ctx, c.Daemon)
}

func awaitGraceEnd(ctx context.Context, d *rig.Daemon) error {
	var failure error
	err := waitUntil(ctx, func() bool {
		r, err := lockReport(ctx, d)
		failure = err
		return err != nil || r.GraceSeconds == 0
	})
	return trace.Join(err, failure)
}

// recall changes files that alpha has delegated, in every way and from every side.
// Nothing else would make alpha return them, or look again.
func (c *lockRig) recall(ctx context.Context) error {
	changes := []struct{ script, then string }{
		{`printf new 1<>$f`, "644 new"},
		{`: >$f`, "644 "},
		{`printf other >$f.new; mv $f.new $f`, "644 other"},
		{`rm $f`, "ENOENT"},
		{`chmod 600 $f`, "600 old"},
	}
	oldClient, holder := c.b.by(way{rig.V3, rig.RDMA}), c.a.mounted()
	const prepare = `cd $1; umask 022; for d in recall0 recall1 recall2; do mkdir $d; for f in $(seq 0 $2); do printf old >$d/$f; done; done`
	if err := trace.Join(shellStep(ctx, c.server.Node, prepare, c.server.dir, fmt.Sprint(len(changes)-1))(), c.mount(ctx, oldClient)); err != nil {
		return err
	}
	for i, changer := range []*lockNode{oldClient, c.b, c.server} {
		dir := fmt.Sprint("/recall", i)
		script, before, after := "cd $1\n", "", ""
		for file, change := range changes {
			script += fmt.Sprintf("f=%d; %s\n", file, change.script)
			before, after = before+"644 old\n", after+change.then+"\n"
		}
		sees := func(want string) error {
			got, err := workOutput(ctx, c.a.Node, "look", c.a.dir+dir, len(changes))
			return trace.Join(err, sameLines(got, want))
		}
		err := trace.InTurn(
			func() error { return sees(before) },
			func() error {
				calls, _, err := callsDuring(ctx, holder, func() error { return sees(before) })
				return trace.Join(err, expect(calls["OPEN"]+calls["OPEN_NOATTR"] == 0, "the files are not delegated: %v", calls))
			},
			shellStep(ctx, changer.Node, script, changer.dir+dir),
			// A local rename, unlink or chmod does not wait for the recall.
			func() error {
				ctx, cancel := context.WithTimeout(ctx, lockLimit)
				defer cancel()
				return waitUntil(ctx, func() bool {
					calls, _ := holder.Calls(ctx)
					return calls["DELEGRETURN"] >= int64((i+1)*len(changes))
				})
			},
			func() error { return sees(after) },
		)
		if err != nil {
			return fmt.Errorf("with changes on %s, version %q: %w", changer.name, changer.way.version, err)
		}
	}
	return oldClient.mounted().Unmount(ctx)
}

// delegatedLock has shared locks that only their holder knows of, since it has the files delegated.
// They must keep others out all the same, also if the server restarts first.
func (c *lockRig) delegatedLock(ctx context.Context) error {
	rivals := map[string]*lockNode{"against-local": c.server, "against-v3": c.b, "across-restart": c.server}
	var holders []locker
	calls, _, err := callsDuring(ctx, c.a.mounted(), func() error {
		for file := range rivals {
			if err := c.server.WriteFile(ctx, c.server.dir+"/"+file, ""); err != nil {
				return err
			}
			l, err := c.a.locker(ctx, "share", "fcntl", file)
			if err == nil {
				holders, err = append(holders, l), l.acquires(ctx)
			}
			if err != nil {
				return err
			}
		}
		return nil
	})
	if err != nil {
		return err
	}
	keepsOut := func(file string) func() error {
		return trace.Step(func() error { return rivals[file].finds(ctx, "taken", "try", "fcntl", file) })
	}
	err = trace.InTurn(
		func() error { return expect(calls["LOCK"] == 0, "the files are not delegated: %v", calls) },
		keepsOut("against-local"),
		keepsOut("against-v3"),
		func() error { return c.Server.Kill(ctx) },
		func() error { return c.Server.Start(ctx) },
		func() error { return awaitGraceEnd(ctx, c.Daemon) },
		keepsOut("across-restart"),
	)
	for _, l := range holders {
		err = trace.Join(err, l.release(ctx))
	}
	return err
}

// clientRestarts frees a client's lock when it mounts again, long before its lease ends.
func (c *lockRig) clientRestarts(ctx context.Context) error {
	_, waiter, err := c.contend(ctx, c.a, c.b, "fcntl")
	if err != nil {
		return err
	}
	return trace.InTurn(
		func() error { return c.a.powerCycle(ctx) },
		func() error { return expect(!waiter.locked(), "the lock went before its holder said a word") },
		func() error { return c.mount(ctx, c.a) },
		func() error { return waiter.acquires(ctx) },
		func() error { return waiter.release(ctx) },
	)
}

// writer holds a lock, and writes under it when it is released.
func (m *lockNode) writer(ctx context.Context, file string) (locker, error) {
	l, err := m.locker(ctx, "write", "fcntl", file)
	if err != nil {
		return l, err
	}
	return l, l.acquires(ctx)
}

// isRefused checks that a writer learns that its lock is lost, and changes nothing.
func (c *lockRig) isRefused(ctx context.Context, writer locker, file string) error {
	err := writer.release(ctx)
	return trace.Join(
		expect(err != nil && strings.Contains(writer.Stderr(), "input/output error"), "a write under a lost lock ends with: %v", err),
		expectFile(ctx, c.server.Node, c.server.dir+"/"+file, ""),
	)
}

// lostLease pulls the cable of a client that has a lock.
func (c *lockRig) lostLease(ctx context.Context) error {
	var writer, waiter locker
	return trace.InTurn(
		func() (err error) { writer, err = c.a.writer(ctx, "leased"); return err },
		func() error { return c.a.SetCarrier(ctx, false) },
		func() (err error) { waiter, err = c.b.holds(ctx, "fcntl", "leased"); return err },
		func() error { return c.a.SetCarrier(ctx, true) },
		func() error { return c.isRefused(ctx, writer, "leased") },
		func() error { return waiter.release(ctx) },
		func() error { return c.a.finds(ctx, "free", "try", "fcntl", "leased") },
	)
}

// missingClient restarts the server while a client with a lock and a delegation is away.
// The other keeps its lock, and its programs go on without waiting for the grace period.
func (c *lockRig) missingClient(ctx context.Context) error {
	var missing, present locker
	return trace.InTurn(
		shellStep(ctx, c.server.Node, `echo text >$1/delegated`, c.server.dir),
		func() error { return expectFile(ctx, c.a.Node, c.a.dir+"/delegated", "text\n") },
		func() (err error) { missing, err = c.a.writer(ctx, "theirs"); return err },
		func() (err error) { present, err = c.b.writer(ctx, "ours"); return err },
		func() error { return c.a.SetCarrier(ctx, false) },
		func() error { return c.Server.Kill(ctx) },
		func() error { return c.Server.Start(ctx) },
		func() error {
			start := time.Now()
			_, err := c.b.Shell(ctx, `cd $1; read text <delegated; echo $text >made; mv made moved; rm moved`, c.b.dir)
			took := time.Since(start)
			fmt.Fprintf(os.Stderr, "after a restart without one client, the other's work was done in %.1f s\n", took.Seconds())
			return trace.Join(err, expect(took < 5*time.Second, "the work took %v", took))
		},
		func() error {
			r, err := c.report(ctx)
			return trace.Join(err, expect(r.GraceSeconds > 0, "the grace period is over without alpha"))
		},
		// This waits for the end of the grace period.
		shellStep(ctx, c.b.Node, `echo changed >$1/delegated`, c.b.dir),
		func() error { return c.lists(ctx, "beta holds ours") },
		func() error { return present.release(ctx) },
		func() error { return expectFile(ctx, c.server.Node, c.server.dir+"/ours", "written") },
		func() error { return c.a.SetCarrier(ctx, true) },
		func() error { return c.isRefused(ctx, missing, "theirs") },
		func() error { return expectFile(ctx, c.a.Node, c.a.dir+"/delegated", "changed\n") },
	)
}
