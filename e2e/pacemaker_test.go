//go:build e2e

package e2e

import (
	"context"
	"fmt"
	"strings"
	"testing"

	"github.com/nfsrdma/nfsrdma/e2e/internal/agent"
	"github.com/nfsrdma/nfsrdma/e2e/internal/rig"
	"github.com/nfsrdma/nfsrdma/e2e/internal/trace"
)

// TestPacemaker has an address moved under clients that hold locks, on CephFS and rdma_rxe.
func TestPacemaker(t *testing.T) {
	if !long() || !ours() {
		t.Skip("needs NFSRDMA_E2E_LONG=1, and nfsrdmad as the server")
	}
	s := newSession(t, false, bootPacemaker)
	s.run(t, "planned", func(ctx context.Context, c *pacemakerRig) error {
		return c.survives(ctx, "planned", 0, func() error {
			for _, node := range []int{1, 0} {
				if _, err := c.servers[1].Node.Run(ctx, "crm_resource", "--move", "--resource", "nfs", "--node", fmt.Sprint("node", node)); err != nil {
					return err
				}
				if err := trace.InTurn(func() error { return c.arrives(ctx, node) }, func() error { return c.reclaimedOn(ctx, node) }); err != nil {
					return err
				}
			}
			return nil
		})
	})
	s.run(t, "killed", func(ctx context.Context, c *pacemakerRig) error {
		return c.survives(ctx, "killed", 1, func() error {
			c.servers[0].Node.PowerCut()
			return trace.InTurn(func() error { return c.arrives(ctx, 1) }, func() error { return c.reclaimedOn(ctx, 1) })
		})
	})
}

// reclaimedOn waits until a node lists the lock that each client holds on a whole file.
func (c *pacemakerRig) reclaimedOn(ctx context.Context, node int) error {
	d := c.servers[node]
	binary, err := rig.Binary()
	if err != nil {
		return err
	}
	limited, cancel := context.WithTimeout(ctx, lockLimit)
	defer cancel()
	_, err = d.Node.Shell(limited, `until [ "$($1 locks --state-dir $2 | grep -Ec '^held +exclusive +0-end ')" = 2 ]; do sleep 2; done`, binary, d.StateDir)
	if err != nil {
		r, _ := lockReport(ctx, d)
		return fmt.Errorf("node%d does not get both locks, and has %+v: %w", node, r, err)
	}
	return nil
}

// survives runs move while each client holds a lock by the address that moves, and the other
// waits for it by the one that stays. Both also add to a database: mover by the address that moves.
func (c *pacemakerRig) survives(ctx context.Context, database string, mover int, move func() error) (err error) {
	var holders, waiters [2]locker
	for i, m := range c.moving {
		if holders[i], err = m.holds(ctx, "fcntl", m.name); err != nil {
			return err
		}
		if waiters[i], err = c.staying[1-i].locker(ctx, "hold", "fcntl", m.name); err != nil {
			return err
		}
	}
	local := &lockNode{Node: c.servers[1].Node, dir: cephExport}
	if _, err := local.Run(ctx, "sqlite3", local.dir+"/"+database, "create table t(who, n, padding); create index i on t(n);"); err != nil {
		return err
	}
	var writers [2]rowWriter
	for i, m := range []*lockNode{c.moving[mover], c.staying[1-mover]} {
		if writers[i], err = m.addRows(ctx, database); err != nil {
			return err
		}
	}
	progress := func() error { return trace.Join(writers[0].progress(ctx), writers[1].progress(ctx)) }
	if err := trace.InTurn(progress, move, progress); err != nil {
		return err
	}
	if err := trace.Join(writers[0].stop(ctx, local), writers[1].stop(ctx, local)); err != nil {
		return err
	}
	// New locks are granted again, so the waiters would have any that was lost.
	for i, m := range c.moving {
		if waiters[i].locked() {
			return fmt.Errorf("the lock of %s is granted twice", m.name)
		}
		if err := c.staying[1-i].finds(ctx, "taken", "try", "fcntl", m.name); err != nil {
			return err
		}
	}
	return trace.InTurn(
		func() error { return trace.Join(holders[0].release(ctx), holders[1].release(ctx)) },
		func() error { return trace.Join(waiters[0].acquires(ctx), waiters[1].acquires(ctx)) },
		func() error { return trace.Join(waiters[0].release(ctx), waiters[1].release(ctx)) },
	)
}

// A rowWriter adds numbered rows to an SQLite database, and prints a line for each that is committed.
type rowWriter struct {
	*agent.Process
	node     *lockNode
	database string
}

func (m *lockNode) addRows(ctx context.Context, database string) (rowWriter, error) {
	// The pause lets the other writer in, since SQLite's waiters only poll.
	p, err := m.Start(ctx, agent.Command{Args: []string{"sh", "-ec", `
		n=0
		until [ -e /tmp/stop-$2 ]; do
			sqlite3 -bail -cmd '.timeout 600000' $1/$2 "insert into t values('$0', $n, randomblob(900));"
			echo $n; n=$((n+1)); sleep 0.5
		done`, m.name, m.dir, database}})
	return rowWriter{p, m, database}, err
}

func (w rowWriter) rows() int { return strings.Count(w.Stdout(), "\n") }

// progress waits for some more rows.
func (w rowWriter) progress(ctx context.Context) error {
	want := w.rows() + 5
	return w.Until(ctx, func() bool { return w.rows() >= want })
}

// stop ends the writer, and has reader find each of its rows once.
func (w rowWriter) stop(ctx context.Context, reader *lockNode) error {
	if err := trace.Join(w.node.WriteFile(ctx, "/tmp/stop-"+w.database, ""), w.Wait(ctx)); err != nil {
		return err
	}
	got, err := reader.Run(ctx, "sqlite3", "-cmd", ".timeout 600000", reader.dir+"/"+w.database,
		"pragma integrity_check; select count(*), count(distinct n) from t where who = '"+w.node.name+"';")
	want := fmt.Sprintf("ok\n%d|%[1]d\n", w.rows())
	return trace.Join(err, expect(got == want, "of the rows of %s, the database says %q, want %q", w.node.name, got, want))
}
