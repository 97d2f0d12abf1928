//go:build e2e

package e2e

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"

	"github.com/nfsrdma/nfsrdma/e2e/internal/rig"
	"github.com/nfsrdma/nfsrdma/e2e/internal/trace"
	"github.com/nfsrdma/nfsrdma/internal/ops/doctor"
)

// doctorOnServer causes each fault of a server. A stale key must also refuse a mount at once, and be logged.
func (s *realmStep) doctorOnServer(ctx context.Context, v rig.Version) error {
	run := (&doctorRig{Pair: s.Pair}).onServer()
	hasKeysOf := func(principal string) func() error {
		return func() error { return s.ServerNode.Upload(ctx, s.realm.Keytab(principal), rig.Keytab) }
	}
	return trace.InTurn(
		shellStep(ctx, s.ServerNode, `rm $1`, rig.Keytab), run.step(ctx, "keytab-missing"),
		hasKeysOf(rig.ClientPrincipal), run.step(ctx, "service-name"),
		hasKeysOf(rig.ServerPrincipal),
		func() error { return trace.Join(s.newServerKeys(), s.forgetTickets(ctx)) },
		run.step(ctx, "keytab-stale"),
		func() error {
			_, err := s.Client.Mount(ctx, s.Server.Export().By(v), rig.RDMA, "retry=0,sec=krb5")
			if err == nil {
				return errors.New("a server with a stale key was mounted")
			}
			log := s.Daemon.Process
			return log.Until(ctx, func() bool { return strings.Contains(log.Stderr(), "keytab is likely out of date") })
		},
		hasKeysOf(rig.ServerPrincipal),
		shellStep(ctx, s.ServerNode, `date -s '+10 minutes'`), run.step(ctx, "clock-skew"), shellStep(ctx, s.ServerNode, `date -s '-10 minutes'`),
		func() error { return findsNothingIn(ctx, run, "Kerberos") },
	)
}

// findsNothingIn expects no finding, and that a check was made.
func findsNothingIn(ctx context.Context, run doctorRun, check string) error {
	report, err := run.finds(ctx)
	if err != nil {
		return err
	}
	return expect(slices.ContainsFunc(report.Checks, func(c doctor.Check) bool { return c.Name == check && c.Status == doctor.OK }),
		"%s has not passed: %+v", check, report.Checks)
}

// doctorOnClient runs the command that doctor gives, and then causes each fault of the way.
func (s *realmStep) doctorOnClient(ctx context.Context, _ rig.Version) error {
	const alias, closed = "fast." + rig.Domain, "ipproto tcp dport 2049 prohibit"
	from, dir := (&doctorRig{Pair: s.Pair}).fromClient, s.Server.Export().Dir
	return trace.InTurn(
		func() error {
			report, err := from(rig.ServerName + ":" + dir).finds(ctx)
			if err != nil {
				return err
			}
			m, err := s.Client.NewMountPoint(ctx)
			if err != nil {
				return err
			}
			return trace.Join(shellStep(ctx, s.Client, strings.TrimSuffix(report.Mount, "/mnt")+m.Dir)(),
				m.Expect(ctx, "vers=4.2", "proto=rdma", "sec=krb5"), m.Unmount(ctx))
		},
		func() error { return s.Client.AppendFile(ctx, "/etc/hosts", fmt.Sprintln(s.ServerNode.Addr, alias)) },
		func() error { return s.stopGSSD(ctx) },
		shellStep(ctx, s.Client, `ip rule add $1`, closed),
		from(alias+":"+dir).step(ctx, "no-mount-service", "no-gssd", "context-port-closed", "service-name"),
		shellStep(ctx, s.Client, `ip rule del $1`, closed),
		func() error { return s.forgetTickets(ctx) },
	)
}
