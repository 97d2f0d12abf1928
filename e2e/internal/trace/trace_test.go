package trace_test

import (
	"errors"
	"fmt"
	"io"
	"log"
	"runtime"
	"strings"
	"testing"

	"github.com/nfsrdma/nfsrdma/e2e/internal/agent"
	"github.com/nfsrdma/nfsrdma/e2e/internal/trace"
)

// below names the line that is n lines below the caller's.
func below(n int) string {
	_, _, line, _ := runtime.Caller(1)
	return fmt.Sprint("trace_test.go:", line+n)
}

func wantText(t *testing.T, err error, want string) {
	t.Helper()
	if !errors.Is(err, io.EOF) || err.Error() != want {
		t.Errorf("got %q, want an io.EOF that says %q", err, want)
	}
}

func TestSuccessStaysNil(t *testing.T) {
	if err := trace.Join(nil, trace.Error(nil), trace.InTurn(trace.Step(func() error { return nil }))); err != nil {
		t.Error(err)
	}
}

func TestInTurnNamesTheFailingStepAndStops(t *testing.T) {
	chain, step := below(1), below(3)
	err := trace.InTurn(
		func() error { return nil },
		func() error { return io.EOF },
		func() error { t.Error("a step ran after the failure"); return nil },
	)
	wantText(t, err, "EOF\n\tat "+step+", "+chain)
}

func TestJoinKeepsTheInnermostLine(t *testing.T) {
	join, inner := below(1), below(3)
	err := trace.Join(
		io.EOF,
		trace.Error(errors.New("traced")),
	)
	wantText(t, err, "EOF\n\tat "+join+"\ntraced\n\tat "+inner)
}

func TestStepNamesTheLineThatMadeIt(t *testing.T) {
	helper := below(1)
	returning := func(err error) func() error { return trace.Step(func() error { return err }) }
	chain, made := below(1), below(3)
	err := trace.InTurn(
		returning(nil),
		returning(io.EOF),
	)
	wantText(t, err, "EOF\n\tat "+chain+"\n\tin the step made at "+helper+", "+made)
}

func TestAgentNamesTheCallingLine(t *testing.T) {
	m := agent.Local(log.New(io.Discard, "", 0))
	defer m.Close()
	run, read := below(1), below(2)
	_, runErr := m.Run(t.Context(), "false")
	_, readErr := m.ReadFile(t.Context(), t.TempDir()+"/missing")
	if _, exited := errors.AsType[*agent.ExitError](runErr); !exited || !strings.HasSuffix(runErr.Error(), "at "+run) {
		t.Errorf("got %q, want an exit at %s", runErr, run)
	}
	if readErr == nil || !strings.HasSuffix(readErr.Error(), "at "+read) {
		t.Errorf("got %q, want a failure at %s", readErr, read)
	}
}
