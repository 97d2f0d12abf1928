//go:build e2e

package e2e

import (
	"context"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/nfsrdma/nfsrdma/e2e/internal/rig"
	"github.com/nfsrdma/nfsrdma/e2e/internal/trace"
)

// TestLocks has two Linux clients lock files over RDMA mounts.
func TestLocks(t *testing.T) {
	if !ours() {
		t.Skip("the checks read the locks from nfsrdmad")
	}
	s := newSession(t, true, bootLockRig)
	run := func(name string, check func(*lockRig, context.Context) error) {
		s.run(t, name, func(ctx context.Context, c *lockRig) error {
			return trace.InTurn(
				func() error { return c.both(ctx, c.mount) },
				func() error { return check(c, ctx) },
				func() error { return c.lists(ctx) },
			)
		})
	}
	run("exclusion", (*lockRig).exclusion)
	run("hand-over", (*lockRig).handOver)
	run("interrupted-wait", (*lockRig).interruptedWait)
	run("counter", (*lockRig).counter)
	run("sqlite", (*lockRig).sqlite)
	run("upgrade", (*lockRig).upgrade)
	run("server-killed", (*lockRig).serverKilled)
	if long() {
		run("takeover", (*lockRig).takeover)
	}
	run("client-killed", (*lockRig).clientKilled)
	locksByV4(t, s)
}

func (c *lockRig) exclusion(ctx context.Context) error {
	for _, turn := range []struct {
		holder *lockNode
		call   string
		others []*lockNode
	}{
		{c.a, "fcntl", []*lockNode{c.b, c.server}},
		{c.b, "flock", []*lockNode{c.a, c.server}},
		{c.server, "fcntl", []*lockNode{c.a}},
	} {
		all := func(want string) (err error) {
			for _, m := range turn.others {
				err = trace.Join(err, m.finds(ctx, want, "try", "fcntl", "f"))
				if m != c.server { // where flock and fcntl do not see each other
					err = trace.Join(err, m.finds(ctx, want, "try", "flock", "f"), m.finds(ctx, want, "test", "fcntl", "f"))
				}
			}
			return err
		}
		l, err := turn.holder.holds(ctx, turn.call, "f")
		if err != nil {
			return err
		}
		if err := trace.Join(all("taken"), l.release(ctx), all("free")); err != nil {
			return fmt.Errorf("with %s on %s: %w", turn.call, turn.holder.name, err)
		}
	}
	return nil
}

// handOver allows three tries, as a busy host may stall a guest for two seconds.
// Without a callback each would take 30.
func (c *lockRig) handOver(ctx context.Context) error {
	for _, pair := range [][2]*lockNode{{c.a, c.b}, {c.b, c.a}, {c.server, c.a}} {
		var times []time.Duration
		for len(times) == 0 || slices.Min(times) > 2*time.Second {
			if len(times) == 3 {
				return fmt.Errorf("from %s to %s, a lock took %v", pair[0].name, pair[1].name, times)
			}
			holder, waiter, err := c.contend(ctx, pair[0], pair[1], "fcntl")
			if err != nil {
				return err
			}
			start := time.Now()
			if err := trace.Join(holder.Signal(ctx, syscall.SIGUSR1), waiter.acquires(ctx)); err != nil {
				return err
			}
			times = append(times, time.Since(start))
			if err := trace.Join(holder.Wait(ctx), waiter.release(ctx)); err != nil {
				return err
			}
		}
		fmt.Fprintf(os.Stderr, "hand-over from %s to %s: %v\n", pair[0].name, pair[1].name, times)
	}
	return nil
}

func (c *lockRig) interruptedWait(ctx context.Context) error {
	for _, turn := range []struct {
		holder, waiter *lockNode
		call           string
		signal         syscall.Signal
	}{{c.a, c.b, "fcntl", syscall.SIGTERM}, {c.b, c.a, "flock", syscall.SIGKILL}} {
		holder, waiter, err := c.contend(ctx, turn.holder, turn.waiter, turn.call)
		if err != nil {
			return err
		}
		err = trace.InTurn(
			func() error { return waiter.Signal(ctx, turn.signal) },
			func() error { return c.lists(ctx, turn.holder.name+" holds f") },
			func() error { return holder.release(ctx) },
			func() error { return c.server.finds(ctx, "free", "try", "fcntl", "f") },
		)
		if err != nil {
			return err
		}
	}
	return nil
}

// counter starts both clients from behind a lock, so that they do contend.
func (c *lockRig) counter(ctx context.Context) error {
	path := filepath.Join(c.server.dir, "counter")
	if err := c.server.WriteFile(ctx, path, "0"); err != nil {
		return err
	}
	gun, err := c.server.holds(ctx, "fcntl", "counter")
	if err != nil {
		return err
	}
	var a, b locker
	return trace.InTurn(
		func() (err error) { a, err = c.a.locker(ctx, "count", "fcntl", "counter", "500"); return err },
		func() error { return c.lists(ctx, "alpha awaits counter") },
		func() (err error) { b, err = c.b.locker(ctx, "count", "flock", "counter", "500"); return err },
		func() error { return c.lists(ctx, "alpha awaits counter", "beta awaits counter") },
		func() error { return trace.Join(gun.release(ctx), a.Wait(ctx), b.Wait(ctx)) },
		func() error { return expect(a.Stdout() != "0\n", "the clients never took turns") },
		func() error { return expectFile(ctx, c.server.Node, path, "1000") },
	)
}

func (c *lockRig) sqlite(ctx context.Context) error {
	db := fmt.Sprintf("/db-%v-%v", c.a.way.version, c.b.way.version) // the pairs of versions share a directory
	sql := func(ctx context.Context, m *lockNode, statements string) (string, error) {
		return m.Run(ctx, "sqlite3", "-bail", "-cmd", ".timeout 300000", m.dir+db, statements)
	}
	if _, err := sql(ctx, c.server, "create table t(who, n, padding); create index i on t(n);"); err != nil {
		return err
	}
	rows := scale(40, 500)
	err := c.both(ctx, func(ctx context.Context, m *lockNode) error {
		var inserts strings.Builder
		for n := range rows {
			fmt.Fprintf(&inserts, "insert into t values('%s', %d, randomblob(900));", m.name, n)
		}
		_, err := sql(ctx, m, inserts.String())
		return err
	})
	if err != nil {
		return err
	}
	want := fmt.Sprintf("ok\nalpha|%d|%[1]d\nbeta|%[1]d|%[1]d\n", rows)
	for _, m := range []*lockNode{c.server, c.a} {
		got, err := sql(ctx, m, "pragma integrity_check; select who, count(*), count(distinct n) from t group by who;")
		if err != nil || got != want {
			return trace.Join(err, fmt.Errorf("%s reads %q, want %q", m.name, got, want))
		}
	}
	return nil
}

func (c *lockRig) serverKilled(ctx context.Context) error {
	return c.survives(ctx, c.a, c.b, func() error { return c.Server.Start(ctx) })
}

// takeover has a server with a state of its own appear at the dead one's address.
func (c *lockRig) takeover(ctx context.Context) error {
	return c.survives(ctx, c.b, c.a, func() error {
		d := c.Daemon
		dead := d.StateDir
		d.StateDir, d.Flags = dead+"-survivor", append(d.Flags, "--key-file", filepath.Join(dead, "key"))
		start := func() error { return d.Start(ctx) }
		adopt := func() error {
			_, err := c.server.Nfsrdmad(ctx, "locks", "adopt", dead, c.server.Addr.String(), "--state-dir", d.StateDir)
			return err
		}
		if c.b.way.version != rig.V42 {
			return trace.InTurn(start, adopt)
		}
		// An NFSv4 client must not get through before it is adopted.
		reachable := d.Flags
		d.Flags = append(slices.Clone(reachable), "--listen", "127.0.0.1")
		return trace.InTurn(start, adopt, func() error { d.Flags = reachable; return d.Kill(ctx) }, start)
	})
}

// survives kills the server while one client holds a lock and the other waits.
func (c *lockRig) survives(ctx context.Context, first, second *lockNode, restart func() error) error {
	holder, waiter, err := c.contend(ctx, first, second, "fcntl")
	if err != nil {
		return err
	}
	return trace.InTurn(
		func() error { return c.Server.Kill(ctx) },
		restart,
		// A waiter is listed only once the grace period is over.
		func() error { return c.lists(ctx, first.name+" holds f", second.name+" awaits f") },
		func() error { return c.server.finds(ctx, "taken", "try", "fcntl", "f") },
		func() error { return expect(!waiter.locked(), "both clients have the lock") },
		func() error { return trace.Join(holder.release(ctx), waiter.acquires(ctx)) },
		func() error { return waiter.release(ctx) },
	)
}

func (c *lockRig) clientKilled(ctx context.Context) error {
	_, waiter, err := c.contend(ctx, c.a, c.b, "fcntl")
	if err != nil {
		return err
	}
	return trace.InTurn(
		func() error { return c.a.powerCycle(ctx) },
		func() error { return expect(!waiter.locked(), "the lock went before its holder said a word") },
		func() error { return c.a.RunAll(ctx, []string{"sm-notify"}) }, // as every boot does
		func() error { return waiter.acquires(ctx) },
		func() error { return waiter.release(ctx) },
	)
}
