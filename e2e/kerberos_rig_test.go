//go:build e2e

package e2e

import (
	"context"
	"errors"
	"fmt"
	"path/filepath"
	"regexp"
	"strings"
	"syscall"

	"github.com/nfsrdma/nfsrdma/e2e/internal/agent"
	"github.com/nfsrdma/nfsrdma/e2e/internal/kernel"
	"github.com/nfsrdma/nfsrdma/e2e/internal/rig"
	"github.com/nfsrdma/nfsrdma/e2e/internal/trace"
)

var alice, bob = rig.Account{Name: "alice", ID: 4101}, rig.Account{Name: "bob", ID: 4102}

// A flavor is a value of the option sec.
type flavor string

const (
	sys   flavor = "sys"
	krb5  flavor = "krb5"
	krb5i flavor = "krb5i"
	krb5p flavor = "krb5p"
)

var kerberosFlavors = []flavor{krb5, krb5i, krb5p}

const anyKerberos = "sec=krb5:krb5i:krb5p,rw"

// A realmRig is a pair on rdma_rxe in one realm. Between steps the export has the options
// anyKerberos, alice and bob have tickets, and nothing is mounted.
type realmRig struct {
	*rig.Pair
	realm *rig.Realm
	gssd  *agent.Process
}

func bootRealmRig(ctx context.Context, r *rig.Rig, series kernel.Series) (*realmRig, error) {
	realm, err := r.NewRealm(ctx, alice, bob)
	if err != nil {
		return nil, err
	}
	p, err := r.Pair(ctx, rig.OverRXE, series)
	if err != nil {
		return nil, err
	}
	k := &realmRig{Pair: p, realm: realm}
	return k, trace.InTurn(
		func() error { return realm.JoinServer(ctx, p.ServerNode) },
		func() error { return realm.JoinClient(ctx, p.Client, p.ServerNode.Addr) },
		func() error { return p.Serve(ctx, k.exports(anyKerberos)) },
		func() error {
			if ours() {
				return nil
			}
			return p.ServerNode.StartSvcGSSD(ctx)
		},
		func() error { return k.forgetTickets(ctx) },
	)
}

func (k *realmRig) exports(options string) string {
	return rig.Line(k.Server.Export().Dir, "fsid=1,"+options)
}

func (k *realmRig) export(ctx context.Context, options string) error {
	if err := k.WriteExports(ctx, k.exports(options)); err != nil {
		return err
	}
	return k.Server.Reload(ctx)
}

// forgetTickets makes the client and its users ask the KDC anew for their tickets to the server.
func (k *realmRig) forgetTickets(ctx context.Context) (err error) {
	if err := k.stopGSSD(ctx); err != nil {
		return err
	}
	k.gssd, err = k.Client.StartGSSD(ctx)
	return trace.Join(err, k.logIn(ctx, alice), k.logIn(ctx, bob))
}

// stopGSSD also removes the machine's tickets.
func (k *realmRig) stopGSSD(ctx context.Context) error {
	if k.gssd == nil {
		return nil
	}
	gssd := k.gssd
	k.gssd = nil
	if err := gssd.Kill(ctx); err != nil {
		return err
	}
	return shellStep(ctx, k.Client, `rm -f /tmp/krb5ccmachine_*`)()
}

func (k *realmRig) logIn(ctx context.Context, a rig.Account, options ...string) error {
	return k.realm.LogIn(ctx, k.Client, a.ID, a.Name, options...)
}

var contextKey = regexp.MustCompile(`serializing key with enctype (\d+)`)

// contexts returns the encryption type of each context that rpc.gssd has made, by its number.
func (k *realmRig) contexts() (enctypes []string) {
	for _, match := range contextKey.FindAllStringSubmatch(k.gssd.Stderr(), -1) {
		enctypes = append(enctypes, match[1])
	}
	return enctypes
}

// A realmStep is one step on a realmRig, in a directory of its own.
type realmStep struct {
	*realmRig
	name   string
	stored string // the directory, on the server's disk
}

// mounted calls use with the step's directory on a fresh mount, which has fresh contexts.
func (s *realmStep) mounted(ctx context.Context, v rig.Version, proto rig.Proto, f flavor, use func(m *rig.Mount, dir string) error) error {
	return s.mountedFrom(ctx, s.Server.Export().By(v), proto, f, use)
}

func (s *realmStep) mountedFrom(ctx context.Context, e rig.Export, proto rig.Proto, f flavor, use func(m *rig.Mount, dir string) error, options ...string) error {
	m, err := s.Client.Mount(ctx, e, proto, append(options, "sec="+string(f))...)
	if err == nil {
		err = trace.InTurn(
			func() error { return m.Expect(ctx, "sec="+string(f), "rsize=1048576", "wsize=1048576") },
			func() error { return use(m, filepath.Join(m.Dir, s.name)) },
			func() error { return m.Unmount(ctx) },
		)
	}
	if err != nil {
		return fmt.Errorf("vers=%s,proto=%s,sec=%s: %w", e.Version, proto, f, err)
	}
	return nil
}

// as returns a step that runs a script on the client with a uid.
func (k *realmRig) as(ctx context.Context, uid uint32, script string, args ...string) func() error {
	return trace.Step(func() error {
		_, err := k.Client.Exec(ctx, agent.Command{User: uid, Args: append([]string{"sh", "-ec", script, "sh"}, args...)})
		return err
	})
}

// refused is like as, for a script that must fail with a message that matches why.
func (k *realmRig) refused(ctx context.Context, uid uint32, why, script string, args ...string) func() error {
	run := k.as(ctx, uid, script, args...)
	return trace.Step(func() error {
		err := run()
		if _, exited := errors.AsType[*agent.ExitError](err); !exited {
			return trace.Join(err, fmt.Errorf("%s was not refused", script))
		}
		return expect(regexp.MustCompile(why).MatchString(err.Error()), "want %q: %v", why, err)
	})
}

// startWorkAs is startWork on the client, for an account.
func (k *realmRig) startWorkAs(ctx context.Context, a rig.Account, command, path string, numbers ...int) (*agent.Process, error) {
	program, err := rig.Workload()
	if err != nil {
		return nil, err
	}
	args := []string{program, command, path}
	for _, number := range numbers {
		args = append(args, fmt.Sprint(number))
	}
	return k.Client.Start(ctx, agent.Command{Args: args, User: a.ID})
}

func (k *realmRig) workAs(ctx context.Context, a rig.Account, command, path string, numbers ...int) (string, error) {
	p, err := k.startWorkAs(ctx, a, command, path, numbers...)
	if err != nil {
		return "", err
	}
	err = p.Wait(ctx)
	return p.Stdout(), err
}

// copying has alice copy a file without pause while event happens, and checks the copy on the server's disk.
func (s *realmStep) copying(ctx context.Context, dir string, event func() error) error {
	copying, err := s.startWorkAs(ctx, alice, "copy", dir)
	if err != nil {
		return err
	}
	passes := func() int { return strings.Count(copying.Stdout(), "\n") }
	return trace.InTurn(
		func() error { return copying.Until(ctx, func() bool { return passes() > 0 }) },
		event,
		func() error { return copying.Signal(ctx, syscall.SIGUSR1) },
		func() error { return copying.Wait(ctx) },
		func() error { return work(ctx, s.ServerNode, "copy-check", s.stored, passes()) },
	)
}
