package main

import (
	"context"
	"fmt"
	"strings"

	"github.com/nfsrdma/nfsrdma/e2e/internal/rig"
)

// chores are the phases of "workload everyday".
var chores = []string{"create", "first-read", "second-read", "list", "remove"}

const manyThreads = 8

var everydayJobs = []mountJob{everydayJob(1), everydayJob(manyThreads)}

// everydayJob gives a result for each chore. Its turns are a number of files, not a time.
func everydayJob(threads int) mountJob {
	name := fmt.Sprint("everyday-", threads)
	return mountJob{name: name, results: len(chores), run: func(ctx context.Context, c *contest, dirs [2]string, rounds int) ([]result, error) {
		program, err := rig.Workload()
		if err != nil {
			return nil, err
		}
		args := []string{program, "everyday", dirs[ours] + ":" + dirs[peer], fmt.Sprint(user), fmt.Sprint(threads)}
		turns := afterWarmUp(rounds)
		for _, side := range turns {
			args = append(args, fmt.Sprint(side))
		}
		out, err := c.client.Run(ctx, args...)
		if err != nil {
			return nil, err
		}
		rates := map[string][]float64{}
		for line := range strings.Lines(out) {
			var chore string
			var rate float64
			if _, err := fmt.Sscan(line, &chore, &rate); err != nil {
				return nil, fmt.Errorf("workload printed %q: %w", line, err)
			}
			rates[chore] = append(rates[chore], rate)
		}
		var results []result
		for _, chore := range chores {
			if len(rates[chore]) != len(turns) {
				return nil, fmt.Errorf("workload timed %s in %d of %d turns", chore, len(rates[chore]), len(turns))
			}
			results = append(results, resultByTurn(name+"/"+chore, "files/s", rates[chore][warmUpTurns:]))
		}
		return results, nil
	}}
}

func everydayClaims() (claims []claim) {
	for _, chore := range chores {
		claims = append(claims,
			claim{everydayJobs[0].name + "/" + chore, "small files: " + strings.ReplaceAll(chore, "-", " "), levelWithKernel},
			claim{everydayJobs[1].name + "/" + chore, fmt.Sprintf("… with %d threads", manyThreads), levelWithKernel})
	}
	return claims
}
