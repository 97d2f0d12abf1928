//go:build e2e

package e2e

import (
	"context"
	"fmt"
	"time"

	"github.com/nfsrdma/nfsrdma/e2e/internal/agent"
	"github.com/nfsrdma/nfsrdma/e2e/internal/rig"
	"github.com/nfsrdma/nfsrdma/e2e/internal/trace"
	"github.com/nfsrdma/nfsrdma/internal/testing/wait"
)

// waitUntil polls slowly, since most conditions ask a guest.
func waitUntil(ctx context.Context, done func() bool) error {
	return trace.Error(wait.Until(ctx, 100*time.Millisecond, done))
}

func expect(ok bool, otherwise string, args ...any) error {
	if ok {
		return nil
	}
	return trace.Error(fmt.Errorf(otherwise, args...))
}

// startWork starts a command of internal/cmd/workload.
func startWork(ctx context.Context, n *rig.Node, command, path string, numbers ...int) (*agent.Process, error) {
	program, err := rig.Workload()
	if err != nil {
		return nil, err
	}
	args := []string{program, command, path}
	for _, number := range numbers {
		args = append(args, fmt.Sprint(number))
	}
	return n.Start(ctx, agent.Command{Args: args})
}

// workOutput runs such a command and returns what it printed.
func workOutput(ctx context.Context, n *rig.Node, command, path string, numbers ...int) (string, error) {
	p, err := startWork(ctx, n, command, path, numbers...)
	if err != nil {
		return "", err
	}
	err = p.Wait(ctx)
	return p.Stdout(), err
}

func work(ctx context.Context, n *rig.Node, command, path string, numbers ...int) error {
	_, err := workOutput(ctx, n, command, path, numbers...)
	return err
}
