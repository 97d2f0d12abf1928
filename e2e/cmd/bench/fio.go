package main

import (
	"context"
	"encoding/json"
	"fmt"
	"path/filepath"
	"strings"
)

// Each side's directory has this file.
const (
	fioFile = "fio.dat"
	fioMiB  = 64
)

type fioRate struct {
	IOPS float64 `json:"iops"`
}

// fioJob is direct I/O with depth calls in flight.
func fioJob(rw, size string, depth int) mountJob {
	job, unit := mountJob{name: fmt.Sprintf("%s-%s-%d", rw, size, depth), procedure: strings.ToUpper(strings.TrimPrefix(rw, "rand"))}, "op/s"
	if size == "1M" {
		unit = "MiB/s"
	}
	job.run = func(ctx context.Context, c *contest, dirs [2]string) ([]result, error) {
		args := []string{
			"fio", "--output-format=json", "--thread", "--direct=1", "--ioengine=libaio", "--time_based",
			fmt.Sprintf("--size=%dM", fioMiB), fmt.Sprintf("--runtime=%dms", c.turn.Milliseconds()),
			"--rw=" + rw, "--bs=" + size, fmt.Sprint("--iodepth=", depth),
		}
		// The emulator translates code when it first runs, so each side has a
		// turn that does not count.
		turns := append(order(1), order(c.rounds)...)
		for i, side := range turns {
			args = append(args, fmt.Sprint("--name=turn", i), "--filename="+filepath.Join(dirs[side], fioFile), "--stonewall")
		}
		out, err := c.client.Run(ctx, args...)
		if err != nil {
			return nil, err
		}
		var report struct {
			Jobs []struct{ Read, Write fioRate }
		}
		if err := json.Unmarshal([]byte(out[max(0, strings.IndexByte(out, '{')):]), &report); err != nil {
			return nil, fmt.Errorf("fio's report: %w", err)
		}
		var rates []float64
		for _, turn := range report.Jobs {
			if rate := turn.Read.IOPS + turn.Write.IOPS; rate > 0 {
				rates = append(rates, rate)
			}
		}
		if len(rates) != len(turns) {
			return nil, fmt.Errorf("fio did I/O in %d of %d turns", len(rates), len(turns))
		}
		return []result{resultByTurn(job.name, unit, rates[2:])}, nil
	}
	return job
}
