package rig

import (
	"context"
	"errors"
	"fmt"
	"strings"
	"syscall"

	"github.com/nfsrdma/nfsrdma/e2e/internal/agent"
	"github.com/nfsrdma/nfsrdma/e2e/internal/sandbox"
)

// Workload is the program that does file I/O in a guest.
var Workload = sandbox.Build("workload", "build", "-ldflags=-s", sandbox.Module+"/e2e/internal/cmd/workload")

// A Steady is a user who reads or writes until told to end.
type Steady struct{ *agent.Process }

// A Reading is the work so far, by the client's clock.
type Reading struct{ Seconds, Calls float64 }

// RateSince returns the calls a second.
func (r Reading) RateSince(earlier Reading) float64 {
	return (r.Calls - earlier.Calls) / (r.Seconds - earlier.Seconds)
}

// StartSteady makes direct transfers. way is "read" or "write". The numbers are the callers,
// the bytes of a transfer and, if given, the most calls a second.
func (n *Node) StartSteady(ctx context.Context, user uint32, way, path string, numbers ...int) (*Steady, error) {
	program, err := Workload()
	if err != nil {
		return nil, err
	}
	args := []string{program, "steady-" + way, path}
	for _, number := range numbers {
		args = append(args, fmt.Sprint(number))
	}
	p, err := n.Start(ctx, agent.Command{User: user, Args: args})
	if err != nil {
		return nil, err
	}
	return &Steady{p}, p.Until(ctx, func() bool { return strings.Contains(p.Stdout(), "\n") })
}

// Read asks how far the work has come.
func (w *Steady) Read(ctx context.Context) (r Reading, err error) {
	before := len(w.Stdout())
	if err = w.Signal(ctx, syscall.SIGUSR1); err == nil {
		err = w.Until(ctx, func() bool { return strings.Contains(w.Stdout()[before:], "\n") })
	}
	if err == nil {
		_, err = fmt.Sscan(w.Stdout()[before:], &r.Seconds, &r.Calls)
	}
	return r, err
}

// End stops the work, and fails unless the file has the right data.
func (w *Steady) End(ctx context.Context) error {
	return errors.Join(w.Signal(ctx, syscall.SIGTERM), w.Wait(ctx))
}
