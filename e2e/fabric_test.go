//go:build e2e

package e2e

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"regexp"
	"slices"
	"strings"
	"syscall"
	"testing"

	"github.com/nfsrdma/nfsrdma/e2e/internal/agent"
	"github.com/nfsrdma/nfsrdma/e2e/internal/kernel"
	"github.com/nfsrdma/nfsrdma/e2e/internal/rig"
	"github.com/nfsrdma/nfsrdma/e2e/internal/sandbox"
	"github.com/nfsrdma/nfsrdma/e2e/internal/trace"
)

// TestFabric breaks the fabric under a copy, and serves with little memory.
func TestFabric(t *testing.T) {
	if !ours() {
		t.Skip("looks into nfsrdmad's own process")
	}
	s := newSession(t, false, func(ctx context.Context, r *rig.Rig) (*rig.Pair, error) {
		p, err := r.Pair(ctx, rig.OverRXE, kernel.Linux612)
		if err != nil {
			return nil, err
		}
		return p, netem(ctx, p, "add", "0%")
	})
	run := pairCheckRunner(t, s)
	run("memlock", (*pairCheck).smallMemlock)
	run("cgroup", (*pairCheck).smallCgroup)
	run("no-relaxed-ordering", (*pairCheck).noRelaxedOrdering)
	run("late-device", (*pairCheck).lateDevice)
	run("device-removed", copyThrough((*watchedServer).deviceRemoved))
	run("packet-loss", copyThrough((*watchedServer).packetLoss))
	run("power-cut", copyThrough((*watchedServer).powerCut))
	run("upgrade", (*pairCheck).upgrade)
	if !long() {
		return
	}
	run("link-down", copyThrough((*watchedServer).carrierLost, (*watchedServer).interfaceDown))
	// Last, because it takes rdma_rxe away for good.
	s.siw = true
	run("link-down-soft", func(s *pairCheck, ctx context.Context) error {
		s.Fabric = rig.OverSoft
		if err := trace.Join(s.ServerNode.ReplaceDevice(ctx, s.Fabric.Server), s.Client.ReplaceDevice(ctx, s.Fabric.Client)); err != nil {
			return err
		}
		return copyThrough((*watchedServer).carrierLost, (*watchedServer).interfaceDown)(s, ctx)
	})
}

// A watchedServer is a server that is watched from outside, and a copy through it.
type watchedServer struct {
	*pairCheck
	pid, ready  string
	descriptors int // of the server when it has no client
	mount       *rig.Mount
	copying     *agent.Process
}

// launch replaces the server. The shell runs setup, and then the server as user.
func (s *pairCheck) launch(ctx context.Context, setup string, user int, flags ...string) (*watchedServer, error) {
	binary, err := rig.Binary()
	if err != nil {
		return nil, err
	}
	_ = s.Server.Kill(ctx) // fails if the last one has stopped by itself
	script := fmt.Sprintf(`%s; echo $$; exec setpriv --reuid=%d --regid=%[2]d --clear-groups "$@"`, setup, user)
	p, err := s.ServerNode.Start(ctx, agent.Command{Args: slices.Concat([]string{
		"sh", "-ec", script, "sh", binary, "serve", s.dir, "--backend", s.Fabric.Backend, "--portmap", "off",
		"--allow", sandbox.Subnet.String(), "--no-root-squash", "--state-dir", s.dir + ".state",
	}, flags)})
	if err != nil {
		return nil, err
	}
	s.Daemon.Process = p
	if err := p.Until(ctx, func() bool { return strings.Count(p.Stdout(), "\n") >= 2 }); err != nil {
		return nil, err
	}
	o := &watchedServer{pairCheck: s}
	o.pid, o.ready, _ = strings.Cut(p.Stdout(), "\n")
	return o, nil
}

// until waits for check to pass, and otherwise returns its last failure. It gives
// up at once if the server has gone.
func (o *watchedServer) until(ctx context.Context, check func() error) (err error) {
	late := waitUntil(ctx, func() bool {
		if now := check(); ctx.Err() == nil {
			err = now
		}
		if err == nil {
			return ctx.Err() == nil
		}
		_, gone := o.ServerNode.ReadFile(ctx, "/proc/"+o.pid+"/stat")
		return gone != nil
	})
	return trace.Join(late, err)
}

var nothingPinned = regexp.MustCompile(`VmPin:\s+0 kB`)

// unused waits until the server holds no memory for a client and none of the
// copy's files, and has at most limit descriptors. It returns their number.
func (o *watchedServer) unused(ctx context.Context, limit int) (descriptors int, err error) {
	err = o.until(ctx, func() error {
		status, err := o.ServerNode.ReadFile(ctx, "/proc/"+o.pid+"/status")
		if err != nil || !nothingPinned.MatchString(status) {
			return trace.Join(errors.New("memory is still pinned"), err)
		}
		open, err := o.ServerNode.Run(ctx, "find", "/proc/"+o.pid+"/fd", "-type", "l", "-printf", `%l\n`)
		if err != nil {
			return err
		}
		descriptors = strings.Count(open, "\n") - strings.Count(open, o.dir+"\n")
		if descriptors > limit || strings.Contains(open, o.dir+"/") {
			return fmt.Errorf("the server had %d descriptors, and now has\n%s", limit, open)
		}
		if _, err := o.Daemon.Counters(ctx); err != nil {
			return err
		}
		counters := struct {
			OnLoan int `json:"bytes_on_loan"`
			Panics int `json:"panics"`
		}{-1, -1}
		for line := range strings.Lines(o.Daemon.Process.Stderr()) {
			_ = json.Unmarshal([]byte(line), &counters) // the last line that has them counts
		}
		return expect(counters.OnLoan == 0 && counters.Panics == 0, "the counters are %+v", counters)
	})
	return descriptors, err
}

func (o *watchedServer) awaitUnused(ctx context.Context) error {
	_, err := o.unused(ctx, o.descriptors)
	return err
}

// copyThrough strikes a copy with one fault after another. The copy must see no error
// and arrive whole, and the server must end up with what it had.
func copyThrough(faults ...func(*watchedServer, context.Context) error) func(*pairCheck, context.Context) error {
	return func(s *pairCheck, ctx context.Context) error {
		o, err := s.idleServer(ctx)
		if err != nil {
			return err
		}
		if err := o.startCopy(ctx); err != nil {
			return err
		}
		for _, fault := range faults {
			if err := fault(o, ctx); err != nil {
				return err
			}
		}
		if err := o.finishCopy(ctx); err != nil {
			return err
		}
		return o.awaitUnused(ctx)
	}
}

// idleServer starts a server, and counts its descriptors.
func (s *pairCheck) idleServer(ctx context.Context) (*watchedServer, error) {
	// Short timeouts, at both ends, only make the test quicker.
	o, err := s.launch(ctx, ":", 0, "--stall-timeout", "5s", "--idle-timeout", "5s")
	if err != nil {
		return nil, err
	}
	m, err := s.MountAt(ctx, s.dir) // makes the library open the device
	if err != nil {
		return nil, err
	}
	if err := trace.Join(m.Unmount(ctx), work(ctx, s.ServerNode, "copy-source", s.dir)); err != nil {
		return nil, err
	}
	o.descriptors, err = o.unused(ctx, 100)
	return o, err
}

func (o *watchedServer) startCopy(ctx context.Context) (err error) {
	if o.mount, err = o.MountAt(ctx, o.dir, "timeo=100"); err != nil {
		return err
	}
	if o.copying, err = startWork(ctx, o.Client, "copy", o.mount.Dir); err != nil {
		return err
	}
	return awaitLine(ctx, o.copying)
}

func (o *watchedServer) finishCopy(ctx context.Context) error {
	if err := trace.Join(o.copying.Signal(ctx, syscall.SIGUSR1), o.copying.Wait(ctx)); err != nil {
		return err
	}
	return trace.Join(work(ctx, o.ServerNode, "copy-check", o.dir, lineCount(o.copying)), o.mount.Unmount(ctx))
}

// deviceRemoved also checks that the client, which reconnects at once, is not let
// back onto a device that is being removed.
func (o *watchedServer) deviceRemoved(ctx context.Context) error {
	if err := trace.Join(o.ServerNode.DeleteDevice(ctx), o.awaitUnused(ctx)); err != nil {
		return err
	}
	drops := strings.Count(o.Daemon.Process.Stderr(), "the RDMA device was removed")
	c, err := o.Daemon.Counters(ctx)
	return trace.Join(err, expect(drops > 0 && c.Connections < 5, "%d drops were logged, and the counters are %+v", drops, c), o.ServerNode.AddDevice(ctx))
}

// netem sets the loss at both ends. The queue is added once, before any traffic, and
// stays: while one is replaced, packets are refused, which rdma_rxe does not survive.
func netem(ctx context.Context, p *rig.Pair, verb, loss string) error {
	const script = "modprobe sch_netem; tc qdisc $1 dev eth0 root netem limit 100000 loss $2"
	_, serverErr := p.ServerNode.Shell(ctx, script, verb, loss)
	_, clientErr := p.Client.Shell(ctx, script, verb, loss)
	return trace.Join(serverErr, clientErr)
}

// packetLoss lasts until the server has lost some packets.
func (o *watchedServer) packetLoss(ctx context.Context) error {
	if err := netem(ctx, o.Pair, "change", "0.5%"); err != nil {
		return err
	}
	several := regexp.MustCompile(`dropped \d\d+,`)
	err := o.until(ctx, func() error {
		stats, err := o.ServerNode.Shell(ctx, "sleep 1; tc -s qdisc show dev eth0")
		return trace.Join(err, expect(several.MatchString(stats), "too few packets were lost:\n%s", stats))
	})
	return trace.Join(err, netem(ctx, o.Pair, "change", "0%"))
}

// carrierLost pulls the server's cable.
func (o *watchedServer) carrierLost(ctx context.Context) error {
	return o.outage(ctx, func(up bool) error { return o.ServerNode.SetCarrier(ctx, up) })
}

// interfaceDown switches the server's interface off.
func (o *watchedServer) interfaceDown(ctx context.Context) error {
	return o.outage(ctx, func(up bool) error {
		_, err := o.ServerNode.Run(ctx, "ip", "link", "set", "eth0", map[bool]string{true: "up", false: "down"}[up])
		return err
	})
}

// outage keeps the link down until the server has given up the connection, and returns
// when the copy has gone on.
func (o *watchedServer) outage(ctx context.Context, setLink func(up bool) error) error {
	var before rig.Counters
	return trace.InTurn(
		func() error { return setLink(false) },
		func() error { return o.awaitUnused(ctx) },
		func() (err error) { before, err = o.Daemon.Counters(ctx); return err },
		func() error { return setLink(true) },
		func() error {
			return o.until(ctx, func() error {
				now, err := o.Daemon.Counters(ctx)
				if err != nil || now.Calls > before.Calls {
					return err
				}
				return trace.Join(errors.New("the client has not come back"), o.reviveRXE(ctx))
			})
		},
	)
}

// reviveRXE applies the remedy of docs/backends.md if the kernel can make no more
// connections. That is certain after the interface was down, and possible after any
// packet that the interface refused. The kernel's server needs it too.
func (o *watchedServer) reviveRXE(ctx context.Context) error {
	state, err := o.ServerNode.Run(ctx, "rdma", "resource", "show", "qp")
	if err != nil || !strings.Contains(state, "GSI state ERR") {
		return err
	}
	return o.ServerNode.ReplaceDevice(ctx, rig.RXE)
}

// powerCut ends the copy with its client, which then starts it anew.
func (o *watchedServer) powerCut(ctx context.Context) error {
	if err := o.Client.Reboot(ctx); err != nil {
		return err
	}
	if err := o.awaitUnused(ctx); err != nil {
		return err
	}
	return o.startCopy(ctx)
}

func (s *pairCheck) lateDevice(ctx context.Context) error {
	if err := s.ServerNode.DeleteDevice(ctx); err != nil {
		return err
	}
	o, err := s.launch(ctx, ":", 0)
	if err != nil {
		return err
	}
	if err := trace.Join(expect(strings.Contains(o.ready, "rdma=none"), "without a device: %s", o.ready), s.ServerNode.AddDevice(ctx)); err != nil {
		return err
	}
	p := s.Daemon.Process
	if err := p.Until(ctx, func() bool { return strings.Contains(p.Stderr(), "listening for RDMA") }); err != nil {
		return err
	}
	return o.flood(ctx, 2, "waiting for an RDMA device")
}

// flood writes some MiB at once and reads them back. A shortage, which the server
// has announced, may slow that down but not cost a connection.
func (o *watchedServer) flood(ctx context.Context, mebibytes int, announced string) error {
	m, err := o.MountAt(ctx, o.dir)
	if err != nil {
		return err
	}
	const script = `
		head -c "$2"M /dev/urandom >/tmp/flood
		dd if=/tmp/flood of="$1/flood" bs="$2"M oflag=direct
		dd if="$1/flood" bs="$2"M iflag=direct | cmp - /tmp/flood`
	if _, err := o.Client.Shell(ctx, script, m.Dir, fmt.Sprint(mebibytes)); err != nil {
		return err
	}
	c, err := o.Daemon.Counters(ctx)
	if err != nil {
		return err
	}
	log := o.Daemon.Process.Stderr()
	return trace.Join(
		expect(c.Connections == 1 && c.Errors == 0 && c.Bundles >= int64(mebibytes), "the counters are %+v", c),
		expect(strings.Contains(log, announced), "the server did not say %q:\n%s", announced, log),
		m.Unmount(ctx),
	)
}

func (s *pairCheck) smallMemlock(ctx context.Context) error {
	const user = 1000
	if err := s.ServerNode.RunAll(ctx, []string{"install", "-d", "-m", "700", "-o", fmt.Sprint(user), s.dir + ".state"}); err != nil {
		return err
	}
	_, err := s.launch(ctx, "ulimit -l 64", user)
	if said := s.Daemon.Process.Stderr(); err == nil || !strings.Contains(said, "RLIMIT_MEMLOCK") || !strings.Contains(said, "ulimit -l") {
		return trace.Join(fmt.Errorf("with 64 KiB the server must stop and say what to raise, but said:\n%s", said), err)
	}
	for _, flags := range [][]string{nil, {"--strict-registration"}} {
		o, err := s.launch(ctx, "ulimit -l 8192", user, flags...)
		if err == nil {
			err = o.flood(ctx, 12, "RLIMIT_MEMLOCK")
		}
		if err != nil {
			return fmt.Errorf("with 8 MiB and flags %v: %w", flags, err)
		}
	}
	return nil
}

func (s *pairCheck) smallCgroup(ctx context.Context) error {
	const setup = `cd /sys/fs/cgroup; mount -t cgroup2 none "$PWD"; cd "$PWD"
		echo +memory >cgroup.subtree_control; mkdir small; echo 128M >small/memory.max; echo $$ >small/cgroup.procs`
	o, err := s.launch(ctx, setup, 0)
	if err != nil {
		return err
	}
	return o.flood(ctx, scale(40, 200), "128 MiB")
}
