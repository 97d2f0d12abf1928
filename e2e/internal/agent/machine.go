package agent

import (
	"context"
	"errors"
	"fmt"
	"io"
	"log"
	"net"
	"net/rpc"
	"strings"

	"github.com/nfsrdma/nfsrdma/e2e/internal/trace"
)

// A Machine is the caller's end of an agent. Its methods may be called
// concurrently. When ctx ends they return its cause.
type Machine struct {
	client *rpc.Client
	log    *log.Logger
	why    func() error
	served chan struct{} // closed when a local service has stopped
}

// Connect drives the agent behind conn, and records every command and its
// output in transcript. If conn breaks, calls fail with the result of why.
func Connect(conn io.ReadWriteCloser, transcript *log.Logger, why func() error) *Machine {
	return &Machine{client: rpc.NewClient(conn), log: transcript, why: why}
}

// Local returns a Machine whose commands run beside the caller.
func Local(transcript *log.Logger) *Machine {
	near, far := net.Pipe()
	m := Connect(near, transcript, func() error { return net.ErrClosed })
	m.served = make(chan struct{})
	go func() {
		defer close(m.served)
		if err := Serve(far); err != nil {
			transcript.Print(err)
			far.Close()
		}
	}()
	return m
}

// Close disconnects, which kills the machine's processes. On a local machine
// it waits until they are gone.
func (m *Machine) Close() {
	m.client.Close()
	if m.served != nil {
		<-m.served
	}
}

func call[Reply, Args any](ctx context.Context, m *Machine, method string, args Args) (Reply, error) {
	var reply, none Reply
	done := make(chan error, 1)
	go func() { done <- m.client.Call("Agent."+method, args, &reply) }()
	select {
	case <-ctx.Done():
		return none, trace.Error(context.Cause(ctx))
	case err := <-done:
		if _, refused := errors.AsType[rpc.ServerError](err); err != nil && !refused {
			err = m.why()
		}
		return reply, trace.Error(err)
	}
}

// ReadFile returns a file's contents.
func (m *Machine) ReadFile(ctx context.Context, path string) (string, error) {
	data, err := call[[]byte](ctx, m, "ReadFile", path)
	return string(data), err
}

// WriteFile creates or replaces a file.
func (m *Machine) WriteFile(ctx context.Context, path, data string) error {
	_, err := call[bool](ctx, m, "WriteFile", File{path, []byte(data)})
	return err
}

// Mkdir creates a directory, with its parents, in which every user may write.
func (m *Machine) Mkdir(ctx context.Context, path string) error {
	_, err := call[bool](ctx, m, "Mkdir", path)
	return err
}

// Run runs a program as root and returns its standard output. An exit status
// other than 0 is an error, which quotes the output.
func (m *Machine) Run(ctx context.Context, args ...string) (string, error) {
	return m.Exec(ctx, Command{Args: args})
}

// Exec is Run for any Command.
func (m *Machine) Exec(ctx context.Context, c Command) (string, error) {
	p, err := m.Start(ctx, c)
	if err != nil {
		return "", err
	}
	err = p.Wait(ctx)
	return p.Stdout(), err
}

// RunAll runs programs in turn, up to the first that fails.
func (m *Machine) RunAll(ctx context.Context, commands ...[]string) error {
	for _, args := range commands {
		if _, err := m.Run(ctx, args...); err != nil {
			return err
		}
	}
	return nil
}

// Start starts a process, which runs until it exits or m is closed.
func (m *Machine) Start(ctx context.Context, c Command) (*Process, error) {
	name := strings.Join(c.Args, " ")
	id, err := call[int](ctx, m, "Start", c)
	if err != nil {
		return nil, fmt.Errorf("%s: %w", name, err)
	}
	m.log.Printf("[%d] $ %s", id, name)
	p := &Process{machine: m, id: id, name: name, changed: make(chan struct{})}
	go p.follow()
	return p, nil
}
