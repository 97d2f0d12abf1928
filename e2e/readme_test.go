//go:build e2e

package e2e

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"

	"github.com/nfsrdma/nfsrdma/e2e/internal/agent"
	"github.com/nfsrdma/nfsrdma/e2e/internal/rig"
	"github.com/nfsrdma/nfsrdma/e2e/internal/trace"
)

var commandBlock = regexp.MustCompile("(?ms)^```sh\n(.*?)\n```")

// readme runs every line of the README's sh blocks but 'go test', in a fresh clone.
func (p *installRig) readme(ctx context.Context) error {
	repository, err := published()
	if err != nil {
		return err
	}
	r := &reader{installRig: p, clone: filepath.Join(repository, "clone")}
	text, err := os.ReadFile(filepath.Join(r.clone, "README.md"))
	if err != nil {
		return err
	}
	plans := map[string]func(context.Context, []string) error{"Mount it": r.mountIt, "Try it with only Go": r.onlyGo}
	for section := range strings.SplitSeq(string(text), "\n## ") {
		heading, _, _ := strings.Cut(section, "\n")
		var commands []string
		for _, block := range commandBlock.FindAllStringSubmatch(section, -1) {
			commands = append(commands, strings.Split(block[1], "\n")...)
		}
		if len(commands) == 0 {
			continue
		}
		if plans[heading] == nil {
			return fmt.Errorf("no test runs the commands under %q", heading)
		}
		if err := plans[heading](ctx, commands); err != nil {
			return fmt.Errorf("under %q: %w", heading, err)
		}
		delete(plans, heading)
	}
	return expect(len(plans) == 0, "the README has no commands for %v", plans)
}

// A reader follows the README.
type reader struct {
	*installRig
	clone string
	// stops end the commands that run until they are interrupted.
	stops []func() error
}

// enter gives a command to a shell, which the words of wrapper start. If until is not empty,
// it waits for that output and leaves the command running. The shell has no need of sudo.
func (r *reader) enter(ctx context.Context, n *rig.Node, command, until string, wrapper ...string) (*agent.Process, error) {
	const prelude = `echo $$; cd "$0"; sudo() { "$@"; }; `
	p, err := n.Start(ctx, agent.Command{Args: append(wrapper, "sh", "-ec", prelude+command, r.clone), Env: []string{"GOPROXY=off"}})
	if err != nil {
		return nil, err
	}
	if until == "" {
		return p, p.Wait(ctx)
	}
	r.stops = append(r.stops, func() error {
		group, _, _ := strings.Cut(p.Stdout(), "\n")
		if _, err := n.Shell(ctx, `kill -TERM -$1`, group); err != nil {
			return err
		}
		if err := p.Wait(ctx); !errors.As(err, new(*agent.ExitError)) {
			return err
		}
		return nil
	})
	return p, p.Until(ctx, func() bool { return strings.Contains(p.Stdout(), until) })
}

func (r *reader) interruptAll() error {
	defer func() { r.stops = nil }()
	slices.Reverse(r.stops) // top would end with its server
	return trace.InTurn(r.stops...)
}

// mountIt builds on the host, since a guest would take an hour.
func (r *reader) mountIt(ctx context.Context, commands []string) error {
	simulate := filepath.Join(r.Host.Dir, "apt.conf")
	err := trace.Join(
		r.equip(ctx, rig.RXE, r.server, r.client), r.client.StartStatd(ctx),
		r.Host.WriteFile(ctx, simulate, `APT::Get::Simulate "true";`))
	if err != nil {
		return err
	}
	if _, err := r.client.Shell(ctx, `echo "127.0.0.1 localhost\n$1 SERVER" >/tmp/hosts; mount --bind /tmp/hosts /etc/hosts`, r.server.Addr.String()); err != nil {
		return err
	}
	for _, command := range commands {
		switch has := func(s string) bool { return strings.Contains(command, s) }; {
		case has("apt-get "):
			_, err = r.enter(ctx, r.Host, command, "", "env", "APT_CONFIG="+simulate)
		case has("go build "):
			_, err = r.enter(ctx, r.Host, command, "")
		case has("SERVER"):
			_, err = r.enter(ctx, r.client, command, "")
		case has("nfsrdmad serve "):
			_, err = r.enter(ctx, r.server, command, "backend=verbs")
		case has("nfsrdmad top"):
			_, err = r.enter(ctx, r.server, command, "calls/s")
		default:
			_, err = r.enter(ctx, r.server, command, "")
		}
		if err != nil {
			return err
		}
	}
	m := &rig.Mount{Node: r.client, Dir: "/mnt"}
	return trace.Join(carries(ctx, m, r.server, servedDir), m.Unmount(ctx), r.interruptAll())
}

// onlyGo runs on the host, as a user without privileges who owns root's files, and
// so can use what Go has compiled already.
func (r *reader) onlyGo(ctx context.Context, commands []string) error {
	home := filepath.Join(r.Host.Dir, "home")
	settings, err := r.Host.Shell(ctx, `mkdir "$1"; for name in GOCACHE GOMODCACHE GOENV; do echo "$name=$(go env $name)"; done`, home)
	if err != nil {
		return err
	}
	user := append([]string{"unshare", "--map-user=4001", "--map-group=4001", "env", "HOME=" + home, "XDG_STATE_HOME="},
		strings.Split(strings.TrimSpace(settings), "\n")...)
	var last *agent.Process
	for _, command := range commands {
		if strings.HasPrefix(command, "go test ") {
			continue // 'make test' runs it
		}
		until := ""
		if strings.Contains(command, " serve ") {
			until = "backend=soft"
		}
		if last, err = r.enter(ctx, r.Host, command, until, user...); err != nil {
			return err
		}
	}
	_, err = r.Host.Run(ctx, "cmp", filepath.Join(r.clone, "README.md"), filepath.Join(home, "copy.md"))
	return trace.Join(err, expect(strings.Contains(last.Stdout(), " README.md\n"), "the listing is:\n%s", last.Stdout()), r.interruptAll())
}
