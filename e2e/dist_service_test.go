//go:build e2e

package e2e

import (
	"context"
	"fmt"
	"strings"
	"time"

	"github.com/nfsrdma/nfsrdma/e2e/internal/agent"
	"github.com/nfsrdma/nfsrdma/e2e/internal/rig"
	"github.com/nfsrdma/nfsrdma/e2e/internal/trace"
	"github.com/nfsrdma/nfsrdma/internal/testing/wait"
)

// A packageFormat holds scripts, which get a release's directory as $1.
type packageFormat struct{ prepare, install, purge string }

var (
	debFormat = packageFormat{
		// An emulated dpkg would take minutes over the host's database and triggers.
		// This one knows only what the package depends on.
		prepare: `
			dpkg-query -s $(dpkg-deb -f $1/*.deb Depends | sed 's/([^)]*)//g; s/,/ /g') >/tmp/status
			mount -t tmpfs dpkg /var/lib/dpkg
			mkdir /var/lib/dpkg/info /var/lib/dpkg/updates
			echo 1 >/var/lib/dpkg/info/format
			cp /tmp/status /var/lib/dpkg`,
		install: `dpkg -i $1/*.deb`,
		purge:   `dpkg --purge nfsrdmad`,
	}
	rpmFormat = packageFormat{
		prepare: `rpm --initdb`,
		install: `rpm -U --nodeps $1/*.rpm`, // on Debian, rpm knows of no library
		purge:   `rpm -e nfsrdmad`,
	}
)

// deviceDelay is how long after the server's start its device appears.
const deviceDelay = 30 * time.Second

// A service is nfsrdmad.service in the server guest.
type service struct {
	*installRig
	format  packageFormat
	export  rig.Export
	started time.Time
	pid     string
	mount   *rig.Mount
}

// lifeOf follows a package from its installation to its removal.
func (p *installRig) lifeOf(ctx context.Context, format packageFormat) error {
	s := &service{installRig: p, format: format, export: (&rig.Daemon{Node: p.server, Dir: servedDir}).Export()}
	for _, step := range []func(context.Context) error{
		s.install, s.start, s.verify, s.reload, s.lateDevice, s.twoUsers, s.altersNothing, s.upgrade, s.watchdog, s.exportfs, s.purge,
	} {
		if err := step(ctx); err != nil {
			ctx, cancel := context.WithTimeout(p.Context(), time.Minute)
			defer cancel()
			journal, _ := p.server.Run(ctx, "journalctl", "-n", "40", "-u", "nfsrdmad")
			return fmt.Errorf("%w\n%s", err, journal)
		}
	}
	return nil
}

// says runs a script on the server, and compares its words.
func (s *service) says(ctx context.Context, want, script string, args ...string) error {
	out, err := s.server.Shell(ctx, script, args...)
	if got := strings.Join(strings.Fields(out), " "); err == nil && got != want {
		err = fmt.Errorf("%s\nprints %q, want %q", script, got, want)
	}
	return err
}

func (s *service) property(ctx context.Context, name string) (string, error) {
	out, err := s.server.Run(ctx, "systemctl", "show", "--value", "-p", name, "nfsrdmad")
	return strings.TrimSpace(out), err
}

// await waits until the unit's property is as wanted.
func (s *service) await(ctx context.Context, name string, wanted func(value string) bool) error {
	var value string
	var err error
	late := wait.Until(ctx, time.Second, func() bool { // systemctl is costly here
		value, err = s.property(ctx, name)
		return err != nil || wanted(value)
	})
	if err := trace.Join(late, err); err != nil {
		return fmt.Errorf("waiting on %s: %w", name, err)
	}
	return nil
}

func (s *service) writeExports(ctx context.Context, options string) error {
	return s.server.WriteFile(ctx, "/etc/exports", rig.Line(servedDir, options))
}

// install must export nothing, even with an exports file in place.
func (s *service) install(ctx context.Context) error {
	release, err := firstRelease()
	if err := trace.Join(err, s.equip(ctx, rig.NoDevice, s.server), s.writeExports(ctx, "ro")); err != nil {
		return err
	}
	return s.says(ctx, "disabled inactive", `{ `+s.format.prepare+`; `+s.format.install+`; } >&2
		systemctl start multi-user.target
		systemctl is-enabled nfsrdmad || systemctl is-active nfsrdmad || ss -Hltn`, release)
}

// start enables the unit, and lets the target start it, as a boot does.
func (s *service) start(ctx context.Context) (err error) {
	err = s.says(ctx, "active", `
		echo NFSRDMAD_METRICS=127.0.0.1:9749 >>/etc/default/nfsrdmad
		systemctl -q enable nfsrdmad
		systemctl start multi-user.target
		systemctl is-active nfsrdmad`)
	if err != nil {
		return err
	}
	s.started = time.Now()
	if s.pid, err = s.property(ctx, "MainPID"); err != nil {
		return err
	}
	return s.says(ctx, "/usr/bin/nfsrdmad serve --exports /etc/exports --backend verbs; unlimited; 1; waiting for RDMA", `
		echo "$(tr '\0' ' ' </proc/$1/cmdline | sed 's/ $//');" "$(awk '/locked memory/ {print $4}' /proc/$1/limits);"
		echo "$(ss -Hltn sport 9749 | wc -l);"
		test -e /sys/module/rdma_ucm
		systemctl show --value -p StatusText nfsrdmad | cut -d';' -f1`, s.pid)
}

func (s *service) verify(ctx context.Context) error {
	return s.says(ctx, "", `systemd-analyze verify nfsrdmad.service 2>&1`)
}

// reload reaches a client that is mounted, over TCP for lack of a device.
func (s *service) reload(ctx context.Context) error {
	m, err := s.client.Mount(ctx, s.export, rig.TCP)
	if err != nil {
		return err
	}
	if _, err := s.client.Shell(ctx, `mkdir $1/reloaded 2>&1 | grep 'Read-only'`, m.Dir); err != nil {
		return err
	}
	if err := s.says(ctx, "refused", `echo '/srv/data *(nonsense' >/etc/exports; systemctl reload nfsrdmad || echo refused`); err != nil {
		return err
	}
	if err := trace.Join(s.writeExports(ctx, "rw,no_root_squash,crossmnt"), s.says(ctx, "", `systemctl reload nfsrdmad`)); err != nil {
		return err
	}
	_, err = s.client.Shell(ctx, `mkdir $1/reloaded; rmdir $1/reloaded`, m.Dir)
	return trace.Join(err, m.Unmount(ctx))
}

// lateDevice also shows that one process has lasted so far, and has fed the watchdog.
func (s *service) lateDevice(ctx context.Context) (err error) {
	if err := s.equip(ctx, rig.RXE, s.client); err != nil {
		return err
	}
	fed, err := s.property(ctx, "WatchdogTimestampMonotonic")
	if err != nil {
		return err
	}
	time.Sleep(time.Until(s.started.Add(deviceDelay)))
	err = trace.InTurn(
		func() error { return s.equip(ctx, rig.RXE, s.server) },
		func() error {
			return s.await(ctx, "StatusText", func(text string) bool { return strings.HasPrefix(text, "RDMA on ") })
		},
		func() error { s.mount, err = s.client.Mount(ctx, s.export, rig.RDMA); return err },
		func() error { return carries(ctx, s.mount, s.server, servedDir) },
		func() error {
			return s.await(ctx, "WatchdogTimestampMonotonic", func(at string) bool { return at != fed })
		},
	)
	if err != nil {
		return err
	}
	return s.says(ctx, s.pid, `systemctl show --value -p MainPID nfsrdmad`)
}

func (s *service) twoUsers(ctx context.Context) error {
	for _, user := range []struct {
		id     uint32
		script string
	}{
		{4001, `umask 077; head -c 100000 /dev/zero >4001`},
		{4002, `echo mine >4002; cat 4001 2>&1 | grep 'Permission denied'`},
	} {
		if _, err := s.client.Exec(ctx, agent.Command{User: user.id, Args: []string{"sh", "-ec", "cd $0; " + user.script, s.mount.Dir}}); err != nil {
			return err
		}
	}
	return s.says(ctx, "4001:4001 100000 4002:4002 5", `cd $1; stat -c '%u:%g %s' 4001 4002; rm 4001 4002`, servedDir)
}

// altersNothing tries what common options for hardening a unit would break.
func (s *service) altersNothing(ctx context.Context) error {
	err := s.says(ctx, "", `
		[ "$(readlink /proc/$2/ns/mnt)" = "$(readlink /proc/1/ns/mnt)" ] || echo the server has its own view of the mounts
		cd $1; mkdir late; mount -t tmpfs late late; echo late >late/file`, servedDir, s.pid)
	if err != nil {
		return err
	}
	_, err = s.client.Shell(ctx, `
		cd $1; grep late late/file
		mkdir odd; cd odd
		mknod -m 600 block b 7 99; mknod -m 600 char c 10 99
		: >program; chown 4001:4002 program; chmod 6755 program
		mkdir -m 2775 shared`, s.mount.Dir)
	if err != nil {
		return err
	}
	return s.says(ctx, "brw------- 7,63 crw------- a,63 -rwsr-sr-x 0,0 drwxrwsr-x 0,0",
		`cd $1; stat -c '%A %t,%T' odd/*; rm -r odd`, servedDir)
}

// upgrade must put the new version under the mounted client, and keep the settings.
func (s *service) upgrade(ctx context.Context) error {
	release, err := secondRelease()
	if err != nil {
		return err
	}
	err = s.says(ctx, secondVersion+", 1 enabled", s.format.install+` >&2
		nfsrdmad status | awk 'NR == 1 {print $2}'
		ss -Hltn sport 9749 | wc -l
		systemctl is-enabled nfsrdmad`, release)
	if err != nil {
		return err
	}
	return trace.Join(carries(ctx, s.mount, s.server, servedDir), s.mount.Unmount(ctx))
}

// watchdog freezes the server, which systemd must then replace.
func (s *service) watchdog(ctx context.Context) error {
	// A short WatchdogSec could end a healthy server on a slow machine. So a reload
	// freezes the process, and only then shortens its limit.
	err := s.says(ctx, "", `
		mkdir -p /run/systemd/system/nfsrdmad.service.d
		printf '[Service]\nNotifyAccess=all\nExecReload=\nExecReload=kill -STOP $MAINPID\nExecReload=systemd-notify WATCHDOG_USEC=1000000\n' \
			>/run/systemd/system/nfsrdmad.service.d/freeze.conf
		systemctl daemon-reload
		systemctl reload nfsrdmad`)
	if err != nil {
		return err
	}
	return trace.InTurn(
		func() error { return s.await(ctx, "NRestarts", func(n string) bool { return n != "0" }) },
		func() error { return s.await(ctx, "SubState", func(state string) bool { return state == "running" }) },
		func() error {
			return s.says(ctx, "", `
				rm -r /run/systemd/system/nfsrdmad.service.d
				journalctl --sync
				journalctl -u nfsrdmad -o cat >/tmp/journal
				grep -q "Failed with result 'watchdog'" /tmp/journal
				grep -q '^goroutine ' /tmp/journal`)
		},
	)
}

// purge must stop the server, and keep its state.
func (s *service) purge(ctx context.Context) error {
	return s.says(ctx, "", `
		cp /var/lib/nfsrdmad/key /tmp/key
		`+s.format.purge+` >&2
		cmp /var/lib/nfsrdmad/key /tmp/key
		ss -Hltn
		find /usr/bin/nfsrdmad /etc/default/nfsrdmad /etc/systemd -name 'nfsrdmad*' 2>/dev/null || true
		umount $1/late; rmdir $1/late`, servedDir)
}
