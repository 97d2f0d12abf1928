package selftest

import (
	"bytes"
	"context"
	"crypto/rand"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net/netip"
	"os"
	"path/filepath"
	"strings"
	"syscall"
	"time"

	"github.com/nfsrdma/nfsrdma/internal/ops/doctor"
)

// A worker reads its job from standard input, and writes a Result to standard output.
// The worker and its parent both remove the scratch directory, each also when the other
// is killed: the worker learns of that from the end of its input.

const (
	scratchPrefix = "nfsrdmad-selftest-"
	setTMPDIR     = "set TMPDIR to a directory for scratch files"
	// killTime is how long a killed worker may take to end. One that waits in a driver never does.
	killTime = 5 * time.Second
)

// A job is one step on one port.
type job struct {
	Step    string
	Device  string // empty for soft
	Addr    netip.Addr
	Peer    doctor.Target
	Timeout time.Duration
	Ports   int    // that share the run's time
	Dir     string // the worker makes it
}

// patience bounds one wait, so that a step has time to say what it waited for.
func (j *job) patience() time.Duration { return j.Timeout / 2 }

// supervise runs a job in a worker.
func (cfg *Config) supervise(ctx context.Context, j job) Result {
	start := time.Now()
	j.Dir = filepath.Join(os.TempDir(), scratchPrefix+rand.Text())
	res, err := cfg.await(ctx, &j)
	if err = errors.Join(err, os.RemoveAll(j.Dir)); err != nil {
		res = Result{Outcome: Failed, Detail: err.Error()}
	}
	res.Step, res.Elapsed, res.hung = j.Step, time.Since(start), errors.Is(err, errHung)
	res.Detail = strings.NewReplacer(j.Dir, "SCRATCH", "\n", "; ").Replace(res.Detail)
	return res
}

var errHung = errors.New("no result")

func (cfg *Config) await(ctx context.Context, j *job) (res Result, err error) {
	var stdout, stderr bytes.Buffer
	cmd := cfg.Worker()
	// In a group of its own, a signal to the terminal's does not end both at once.
	cmd.Stdout, cmd.Stderr, cmd.SysProcAttr = &stdout, &stderr, &syscall.SysProcAttr{Setpgid: true}
	stdin, err := cmd.StdinPipe()
	if err == nil {
		err = cmd.Start()
	}
	if err != nil {
		return res, fmt.Errorf("cannot start a worker: %w", err)
	}
	_ = json.NewEncoder(stdin).Encode(j) // Wait tells why a worker did not read it
	var exit error
	ended := make(chan struct{})
	go func() {
		defer close(ended)
		exit = cmd.Wait()
	}()

	ctx, cancel := context.WithTimeout(ctx, j.Timeout)
	defer cancel()
	select {
	case <-ended:
	case <-ctx.Done():
		_ = cmd.Process.Kill() // it may have ended just now
		select {
		case <-ended:
		case <-time.After(killTime):
		}
		return res, fmt.Errorf("%w after %v, so the device or its driver hangs; if this host is only slow, raise --timeout", errHung, j.Timeout)
	}
	if exit != nil {
		firstWords, _, _ := strings.Cut(strings.TrimSpace(stderr.String()), "\n\n") // a panic's stacks follow
		return res, fmt.Errorf("the test's process died (%w): %.300s", exit, firstWords)
	}
	// A device's library may have printed something before.
	err = json.Unmarshal(stdout.Bytes()[max(bytes.LastIndex(stdout.Bytes(), []byte("\n{")), 0):], &res)
	return res, err
}

// Work is the body of a worker. It ends the process if in does, so only a worker may call it.
func Work(ctx context.Context, in io.Reader, out io.Writer) error {
	var j job
	if err := json.NewDecoder(in).Decode(&j); err != nil {
		return err
	}
	if err := os.Mkdir(j.Dir, 0o700); err != nil {
		return fmt.Errorf("%w; %s", err, setTMPDIR)
	}
	go func() {
		_, _ = io.Copy(io.Discard, in)
		for { // the step may still be making files
			if err := os.RemoveAll(j.Dir); !errors.Is(err, syscall.ENOTEMPTY) {
				os.Exit(1)
			}
		}
	}()
	res := j.do(ctx)
	if err := os.RemoveAll(j.Dir); err != nil {
		return err
	}
	fmt.Fprintln(out)
	return json.NewEncoder(out).Encode(res)
}
