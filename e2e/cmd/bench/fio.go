package main

import (
	"context"
	"encoding/json"
	"fmt"
	"path/filepath"
	"strings"

	"github.com/nfsrdma/nfsrdma/e2e/internal/agent"
	"github.com/nfsrdma/nfsrdma/e2e/internal/rig"
)

// Each side's directory has this file.
const (
	fioFile = "fio.dat"
	fioMiB  = 64
)

type fioRate struct {
	IOPS float64 `json:"iops"`
}

// runFio runs fio as the user, and returns the calls per second of each job that made any.
func runFio(ctx context.Context, n *rig.Node, args []string) (rates []float64, err error) {
	out, err := n.Exec(ctx, agent.Command{Args: append([]string{"fio", "--output-format=json", "--thread"}, args...), User: user})
	if err != nil {
		return nil, err
	}
	var report struct {
		Jobs []struct{ Read, Write fioRate }
	}
	if err := json.Unmarshal([]byte(out[max(0, strings.IndexByte(out, '{')):]), &report); err != nil {
		return nil, fmt.Errorf("fio's report: %w", err)
	}
	for _, job := range report.Jobs {
		if rate := job.Read.IOPS + job.Write.IOPS; rate > 0 {
			rates = append(rates, rate)
		}
	}
	return rates, nil
}

// fioJob is direct I/O with depth calls in flight.
func fioJob(rw, size string, depth int) mountJob {
	job, unit := mountJob{name: fmt.Sprintf("%s-%s-%d", rw, size, depth), results: 1}, "op/s"
	if size == "1M" {
		unit = "MiB/s"
	}
	job.run = func(ctx context.Context, c *contest, dirs [2]string, rounds int) ([]result, error) {
		args := []string{
			"--direct=1", "--ioengine=libaio", "--time_based",
			fmt.Sprintf("--size=%dM", fioMiB), fmt.Sprintf("--runtime=%dms", c.turn.Milliseconds()),
			"--rw=" + rw, "--bs=" + size, fmt.Sprint("--iodepth=", depth),
		}
		turns := afterWarmUp(rounds)
		for i, side := range turns {
			args = append(args, fmt.Sprint("--name=turn", i), "--filename="+filepath.Join(dirs[side], fioFile), "--stonewall")
		}
		rates, err := runFio(ctx, c.client, args)
		if err != nil {
			return nil, err
		}
		if len(rates) != len(turns) {
			return nil, fmt.Errorf("fio did I/O in %d of %d turns", len(rates), len(turns))
		}
		return []result{resultByTurn(job.name, unit, rates[warmUpTurns:])}, nil
	}
	return job
}
