package main

import (
	"context"
	"fmt"
	"strconv"
	"strings"

	"github.com/nfsrdma/nfsrdma/e2e/internal/sandbox"
)

const (
	filesJobName = "files"
	// warmUpFiles let the emulator translate both servers' code.
	warmUpFiles = 30
)

var smallFiles = sandbox.Build("smallfiles", "build", sandbox.Module+"/e2e/internal/cmd/smallfiles")

// filesJob gives a result for the life of a file, and one for each phase of it.
// Its turns are a share of the files, not a time.
var filesJob = mountJob{filesJobName, "CREATE", func(ctx context.Context, c *contest, dirs [2]string) ([]result, error) {
	program, err := smallFiles()
	if err != nil {
		return nil, err
	}
	run := func(files, rounds int) (string, error) {
		args := []string{program, strconv.Itoa(files)}
		for _, side := range order(rounds) {
			args = append(args, dirs[side])
		}
		return c.client.Run(ctx, args...)
	}
	if _, err := run(warmUpFiles, 1); err != nil {
		return nil, err
	}
	out, err := run(c.files, c.rounds)
	if err != nil {
		return nil, err
	}
	return filesResults(out, c.rounds)
}}

// filesResults reads the output of smallfiles.
func filesResults(out string, rounds int) ([]result, error) {
	var phases []result
	lives := make([]float64, 2*rounds)
	for line := range strings.Lines(out) {
		fields := strings.Fields(line)
		if len(fields) != 1+len(lives) {
			return nil, fmt.Errorf("smallfiles printed %q", line)
		}
		var rates []float64
		for turn, field := range fields[1:] {
			seconds, err := strconv.ParseFloat(field, 64)
			if err != nil {
				return nil, fmt.Errorf("smallfiles printed %q: %w", line, err)
			}
			lives[turn] += seconds
			rates = append(rates, 1/seconds)
		}
		phases = append(phases, resultByTurn(filesJobName+"/"+fields[0], "files/s", rates))
	}
	for turn, seconds := range lives {
		lives[turn] = 1 / seconds
	}
	return append([]result{resultByTurn(filesJobName, "files/s", lives)}, phases...), nil
}
