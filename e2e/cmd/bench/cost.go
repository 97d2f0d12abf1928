package main

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"syscall"
	"time"

	"github.com/nfsrdma/nfsrdma/e2e/internal/agent"
	"github.com/nfsrdma/nfsrdma/e2e/internal/rig"
	"github.com/nfsrdma/nfsrdma/e2e/internal/sandbox"
	"github.com/nfsrdma/nfsrdma/internal/client/load"
)

// A cost is what the server spends on one call.
type cost struct {
	UserMicros   figure `json:"user_us"`
	SystemMicros figure `json:"system_us"`
	Syscalls     figure `json:"syscalls"`
}

func (c *cost) seconds() figure { return (c.UserMicros + c.SystemMicros) / 1e6 }

var costJobs = []nativeJob{
	{load.Getattr, 0, 32},
	{load.Read, 4096, 32},
	{load.Write, 4096, 32},
	{load.Read, mebibyte, 8},
	{load.Write, mebibyte, 8},
}

// The routes by an ideal card stand for verbs. No client takes them.
var (
	overIdealCard = route{name: "card", label: "an ideal card"}
	overDirectIO  = route{name: "direct", label: "an ideal card, with `--direct-io`"}
)

var costRoutes = []route{overTCP, overSoft, overIdealCard, overDirectIO}

func costJobsOf(via route) []nativeJob {
	if via == overDirectIO {
		return slices.DeleteFunc(slices.Clone(costJobs), func(j nativeJob) bool { return j.size < mebibyte })
	}
	return costJobs
}

// portGbps is the rate for which cores are projected.
const portGbps = 400

func measureCosts(ctx context.Context, r *rig.Rig, o *options, report func(finding)) error {
	return onDisk(ctx, r, xfs, func(dir string) error {
		for _, via := range costRoutes {
			for _, j := range costJobsOf(via) {
				name := via.job(j)
				if !o.jobs.MatchString(name) {
					continue
				}
				measure := func(m *meter, turn contender) error {
					c, err := costOf(m, turn, o.rounds)
					if err == nil {
						report(finding{Job: name, Rounds: o.rounds, Cost: c})
					}
					return err
				}
				var err error
				if via.scheme == "" {
					err = withIdealCard(ctx, r.Host, dir, j, via == overDirectIO, o.turn, measure)
				} else {
					err = withNativeServer(ctx, r, o, "cost-"+name, dir, func(s *nativeServer) error {
						return measure(s.meter, s.contender(ctx, offer{via: via, nativeJob: j, connections: 1, length: o.turn}))
					})
				}
				if err != nil {
					return err
				}
			}
		}
		return measureContention(ctx, r, o, dir, report)
	})
}

// costOf counts system calls in a turn of their own, since that takes time.
func costOf(m *meter, turn contender, rounds int) (*cost, error) {
	var counted, total sample
	if err := m.counting(func() (err error) { counted, err = turn.take(); return err }); err != nil {
		return nil, err
	}
	for range rounds {
		s, err := turn.take()
		if err != nil {
			return nil, err
		}
		total.calls, total.cpu = total.calls+s.calls, total.cpu+s.cpu
		total.userTicks, total.systemTicks = total.userTicks+s.userTicks, total.systemTicks+s.systemTicks
	}
	return &cost{micros(total.cpu-total.system(), total.calls), micros(total.system(), total.calls), figure(float64(counted.syscalls) / counted.calls)}, nil
}

func micros(d time.Duration, calls float64) figure { return figure(d.Seconds() * 1e6 / calls) }

var idealCard = sandbox.Build("idealcard", "build", sandbox.Module+"/e2e/internal/cmd/idealcard")

// withIdealCard runs the program idealcard while f runs.
func withIdealCard(ctx context.Context, host *rig.Node, dir string, j nativeJob, direct bool, length time.Duration, f func(*meter, contender) error) error {
	program, err := idealCard()
	if err != nil {
		return err
	}
	file := filepath.Join(dir, "card.dat")
	if _, err := host.Run(ctx, "dd", "if=/dev/urandom", "of="+file, "bs=1M", fmt.Sprint("count=", scratchMiB), "status=none"); err != nil {
		return err
	}
	if err := os.Chown(file, user, user); err != nil {
		return err
	}
	p, err := host.Start(ctx, agent.Command{Args: []string{program, fmt.Sprint("--direct-io=", direct), file, string(j.op), strconv.Itoa(j.size), strconv.Itoa(j.depth)}})
	if err != nil {
		return err
	}
	lines := 0
	nextLine := func() (string, error) {
		lines++
		if err := p.Until(ctx, func() bool { return strings.Count(p.Stdout(), "\n") >= lines }); err != nil {
			return "", err
		}
		return strings.Split(p.Stdout(), "\n")[lines-1], nil
	}
	if _, err := nextLine(); err != nil {
		return err
	}
	m, err := meterFor(file)
	if err != nil {
		return err
	}
	err = f(m, func() (sample, error) {
		return m.during(func() (calls float64, err error) {
			if err := p.Signal(ctx, syscall.SIGUSR1); err != nil {
				return 0, err
			}
			time.Sleep(length)
			if err := p.Signal(ctx, syscall.SIGUSR1); err != nil {
				return 0, err
			}
			line, err := nextLine()
			if err != nil {
				return 0, err
			}
			return strconv.ParseFloat(line, 64)
		})
	})
	return errors.Join(err, p.Kill(ctx))
}

func costTable(get func(job string) finding) table {
	t := table{name: "cost", head: []string{"Call", "User µs", "System µs", "System calls", "CPU s per GiB", fmt.Sprintf("Cores for %d Gb/s, projected", portGbps)}}
	for _, via := range costRoutes {
		for _, j := range costJobsOf(via) {
			var cells []string
			if c := get(via.job(j)).Cost; c != nil {
				cells = []string{c.UserMicros.String(), c.SystemMicros.String(), c.Syscalls.String()}
				if j.size > 0 {
					calls := figure(1<<30) / figure(j.size)
					cells = append(cells, (c.seconds() * calls).String(), (c.seconds() * portGbps * 1e9 / 8 / figure(j.size)).String())
				}
			}
			t.add(via.describe(j), cells...)
		}
	}
	return t
}
