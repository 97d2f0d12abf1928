package agent

import (
	"context"
	"errors"
	"fmt"
	"strings"
	"sync"
	"syscall"

	"github.com/nfsrdma/nfsrdma/e2e/internal/trace"
)

// A Process is a program that was started on a Machine.
type Process struct {
	machine *Machine
	id      int
	name    string

	mu             sync.Mutex
	stdout, stderr strings.Builder
	ended          bool
	err            error         // why it ended
	changed        chan struct{} // closed and replaced at each change
}

// An ExitError says that a process ended by a signal or a status other than 0.
type ExitError struct{ How string }

func (e *ExitError) Error() string { return e.How }

func (p *Process) follow() {
	for ended := false; !ended; {
		out, err := call[Output](context.Background(), p.machine, "Poll", p.id)
		if out.Failure != "" {
			err = &ExitError{out.Failure}
		}
		ended = out.Exited || err != nil
		for _, text := range [][]byte{out.Stdout, out.Stderr} {
			if len(text) > 0 {
				p.machine.log.Printf("[%d] %s", p.id, tail(string(text), 16<<10))
			}
		}
		if ended {
			p.machine.log.Printf("[%d] ended: %v", p.id, err)
		}

		p.mu.Lock()
		p.stdout.Write(out.Stdout)
		p.stderr.Write(out.Stderr)
		p.ended, p.err = ended, err
		close(p.changed)
		p.changed = make(chan struct{})
		p.mu.Unlock()
	}
}

// Stdout returns the standard output so far.
func (p *Process) Stdout() string {
	p.mu.Lock()
	defer p.mu.Unlock()
	return p.stdout.String()
}

// Stderr returns the standard error so far.
func (p *Process) Stderr() string {
	p.mu.Lock()
	defer p.mu.Unlock()
	return p.stderr.String()
}

// Signal sends a signal.
func (p *Process) Signal(ctx context.Context, sig syscall.Signal) error {
	if _, err := call[bool](ctx, p.machine, "Signal", Signal{p.id, sig}); err != nil {
		return p.describe(fmt.Errorf("signal %d: %w", sig, err))
	}
	return nil
}

// Kill sends SIGKILL and waits until the process is gone.
func (p *Process) Kill(ctx context.Context) error {
	if err := p.Signal(ctx, syscall.SIGKILL); err != nil {
		return err
	}
	err := p.Wait(ctx)
	if _, killed := errors.AsType[*ExitError](err); killed {
		return nil
	}
	return err
}

var errExited = errors.New("exited before the awaited output")

// Wait waits for the process to end, and fails unless its status is 0.
func (p *Process) Wait(ctx context.Context) error {
	if err := p.Until(ctx, func() bool { return false }); !errors.Is(err, errExited) {
		return err
	}
	return nil
}

// Until waits until done, which looks at the output, returns true. It fails if
// the process ends first.
func (p *Process) Until(ctx context.Context, done func() bool) error {
	for {
		p.mu.Lock()
		ended, err, changed := p.ended, p.err, p.changed
		p.mu.Unlock()
		switch {
		case done():
			return nil
		case err != nil:
			return p.describe(err)
		case ended:
			return p.describe(errExited)
		}
		select {
		case <-changed:
		case <-ctx.Done():
			return p.describe(context.Cause(ctx))
		}
	}
}

func (p *Process) describe(err error) error {
	return trace.Error(fmt.Errorf("%s: %w\n%s%s", p.name, err, tail(p.Stdout(), 4<<10), tail(p.Stderr(), 4<<10)))
}

func tail(s string, limit int) string {
	if len(s) > limit {
		return "[...]" + s[len(s)-limit:]
	}
	return s
}
