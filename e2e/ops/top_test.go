//go:build e2e

package ops

import (
	"fmt"
	"math"
	"os/exec"
	"path/filepath"
	"regexp"
	"strconv"
	"strings"
	"testing"

	"github.com/nfsrdma/nfsrdma/e2e/internal/rig"
	"github.com/nfsrdma/nfsrdma/internal/testing/wait"
	"github.com/nfsrdma/nfsrdma/oncrpc"
)

// A terminal is a tmux server of its own, with one window.
type terminal struct {
	t      *testing.T
	socket string
}

func openTerminal(t *testing.T, command string) terminal {
	term := terminal{t, filepath.Join(t.TempDir(), "tmux")}
	term.tmux("new-session", "-d", "-x", "80", "-y", "24", command)
	t.Cleanup(func() { term.tmux("kill-server") })
	return term
}

func (term terminal) tmux(args ...string) string {
	out, err := exec.Command("tmux", append([]string{"-u", "-f", "/dev/null", "-S", term.socket}, args...)...).CombinedOutput()
	if err != nil {
		term.t.Fatalf("tmux %q: %v: %s", args, err, out)
	}
	return string(out)
}

// await waits until the screen matches pattern, and its groups satisfy the checks.
func (term terminal) await(pattern string, checks ...func(groups []string) error) (screen string) {
	term.t.Helper()
	wait.NoError(term.t, func() error {
		screen = term.tmux("capture-pane", "-p")
		m := regexp.MustCompile(pattern).FindStringSubmatch(screen)
		if m == nil {
			return fmt.Errorf("nothing matches %s in:\n%s", pattern, screen)
		}
		for _, check := range checks {
			if err := check(m[1:]); err != nil {
				return fmt.Errorf("%w in:\n%s", err, screen)
			}
		}
		return nil
	})
	return screen
}

// agreeWith checks a pair of groups for each load: its calls, and its MiB, per second.
func agreeWith(loads ...*load) func([]string) error {
	return func(groups []string) error {
		for i, l := range loads {
			for j, want := range []float64{l.rate(), l.rate() * readSize / (1 << 20)} {
				if got := must(strconv.ParseFloat(groups[2*i+j], 64)); math.Abs(got/want-1) > 0.05 {
					return fmt.Errorf("%q has measured %.1f and not %v", l.name, want, got)
				}
			}
		}
		return nil
	}
}

func TestTop(t *testing.T) {
	s := startServer(t)
	// The busier client has the higher address, and connects second.
	quiet := (&load{host: loopback, transport: oncrpc.TCP, name: "q\x1b[2J", uid: 4001, perSecond: 100}).start(t, s)
	busy := (&load{host: bridge, transport: oncrpc.RDMA, name: "busy", uid: 4002, perSecond: 400}).start(t, s)
	term := openTerminal(t, fmt.Sprintf("echo before; %s top --state-dir %s; echo ended $?; stty -a; sleep 600", must(rig.Binary()), s.stateDir))

	// overview matches a whole screen of that size, with the clients in order.
	overview := func(width, height int) string {
		const figures = ` +(\d+) +([\d.]+) MiB .*\n`
		return fmt.Sprintf(`\A.* calls/s.*\nCLIENT.{%d}\n%v busy +rdma%s%v "q\\x1b\[2J" +tcp%s(?:.*\n){%d}q:quit.*\n\z`,
			width-len("CLIENT"), bridge, figures, loopback, figures, height-5)
	}
	t.Log("\n" + term.await(overview(80, 24), agreeWith(busy, quiet)))
	term.await(`USER.*\n4002 .*\n4001 .*\nEXPORT.*\n` + s.dir + ` .*\nPROCEDURE.*\nREAD +nfs3 .* [um]s +0\nDIRECTORY.*\n` + s.dir + ` .*\nFILE.*\n` + s.dir + `/busy .*\n.*q\\x1b\[2J" `)

	for _, size := range [][2]int{{120, 40}, {58, 16}} {
		term.tmux("resize-window", "-x", strconv.Itoa(size[0]), "-y", strconv.Itoa(size[1]))
		pattern := overview(size[0], size[1])
		if size[0] < 80 { // the quiet client's name no longer fits
			pattern = strings.Replace(pattern, `"q\\x1b\[2J" +`, `.*\.\.\. `, 1)
		}
		term.await(pattern, agreeWith(busy, quiet))
	}

	term.tmux("send-keys", "f")
	term.await(`\A.*\nFILE.*\n.*/busy .*\n.*\n\n`)
	term.tmux("send-keys", "d")
	term.await(`\A.*\nDIRECTORY.*\n/.*\n\n`)
	term.tmux("send-keys", "c")
	s.stop()
	term.await(`\Awaiting: `)
	s.start(t)
	term.await(`CLIENT.*\n.* busy +rdma `)

	term.tmux("resize-window", "-x", "120", "-y", "40")
	term.tmux("send-keys", "q")
	term.await(`\Abefore\nended 0\n(?s:.*) icanon(?s:.*) echo `)
}
