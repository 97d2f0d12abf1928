package main

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/nfsrdma/nfsrdma/e2e/internal/agent"
	"github.com/nfsrdma/nfsrdma/e2e/internal/mountstats"
	"github.com/nfsrdma/nfsrdma/e2e/internal/rig"
)

const (
	perfData     = "/tmp/perf.data"
	perfStop     = "/tmp/perf.stop"
	samplePeriod = 1009 * time.Microsecond // out of step with the kernel's tick
)

// A profile is where the server's guest spends its time, in µs for each call or file.
type profile struct {
	// These are nfsrdmad's threads.
	Own     figure `json:"own_us"`
	Runtime figure `json:"runtime_us"`
	Kernel  figure `json:"kernel_us"`
	// Nfsd is the threads of the kernel's server.
	Nfsd figure `json:"nfsd_us"`
	// Elapsed is by the client's clock, for each side.
	Elapsed [2]figure `json:"elapsed_us"`
}

// ceiling is the ratio if our own code took no time, but asked the same of the runtime and the kernel.
func (p *profile) ceiling() figure { return p.Elapsed[peer] / (p.Elapsed[ours] - p.Own) }

// profiled has the jobs of small calls, which cost a process most.
var profiled = []struct {
	mountJob
	label string
}{
	{loneReads, "a read of 4 KiB, depth 1"},
	{smallWrites, "a write of 4 KiB, depth 32"},
	{filesJob, "the life of a small file"},
}

func profiledJobs() (jobs []mountJob) {
	for _, j := range profiled {
		jobs = append(jobs, mountJob{name: j.name, run: j.profile})
	}
	return jobs
}

// profile runs the job under perf. It reports a profile, and has no results.
func (j mountJob) profile(ctx context.Context, c *contest, dirs [2]string) ([]result, error) {
	if rig.UseKernelServer() {
		return nil, nil
	}
	var results []result
	report, err := sampleGuest(ctx, c.server, func() (err error) {
		results, err = j.run(ctx, c, dirs)
		return err
	})
	if err != nil {
		return nil, err
	}
	stats, err := c.client.ReadFile(ctx, mountstats.Path)
	if err != nil {
		return nil, err
	}
	var calls [2]int
	for side, dir := range dirs {
		if calls[side], err = mountstats.Calls(stats, dir, j.procedure); err != nil {
			return nil, err
		}
	}
	p, err := parseProfile(report, calls)
	if err != nil {
		return nil, err
	}
	for side, rates := range results[0].rates {
		p.Elapsed[side] = figure(1e6 / mean(rates))
	}
	c.report(finding{Job: j.name, Rounds: c.rounds, Profile: p})
	return nil, nil
}

// sampleGuest returns perf's report of all that n does while f runs.
func sampleGuest(ctx context.Context, n *rig.Node, f func() error) (string, error) {
	if _, err := n.Shell(ctx, `rm -f "$1" "$2"; mkfifo "$2"`, perfData, perfStop); err != nil {
		return "", err
	}
	perf, err := n.Start(ctx, agent.Command{Args: []string{
		"perf", "record", "--all-cpus", "--no-buildid", "--event", "cpu-clock", "--count", fmt.Sprint(samplePeriod.Nanoseconds()), "--output", perfData,
		"--", "sh", "-c", `echo sampling; cat "$0"`, perfStop,
	}})
	if err != nil {
		return "", err
	}
	if err := perf.Until(ctx, func() bool { return perf.Stdout() != "" }); err != nil {
		return "", err
	}
	if err := f(); err != nil {
		return "", err
	}
	if _, err := n.Shell(ctx, `: > "$1"`, perfStop); err != nil {
		return "", err
	}
	if err := perf.Wait(ctx); err != nil {
		return "", err
	}
	return n.Run(ctx, "perf", "report", "--input", perfData, "--stdio", "--quiet", "--fields", "sample,comm,dso,sym", "--field-separator", "\t")
}

// runtimePrefixes start the names of the Go functions that schedule, and enter the kernel or C.
var runtimePrefixes = []string{"runtime.", "internal/runtime/", "internal/poll.", "syscall."}

// parseProfile reads lines of samples, thread, object and symbol. calls are each side's.
func parseProfile(report string, calls [2]int) (*profile, error) {
	var p profile
	for line := range strings.Lines(report) {
		fields := strings.Split(line, "\t")
		if len(fields) != 4 {
			continue
		}
		for i := range fields {
			fields[i] = strings.TrimSpace(fields[i])
		}
		samples, err := strconv.Atoi(fields[0])
		if err != nil {
			return nil, fmt.Errorf("perf printed %q: %w", line, err)
		}
		thread, object := fields[1], fields[2]
		symbol, inUserMode := strings.CutPrefix(fields[3], "[.] ")
		part, whose := &p.Own, ours
		switch {
		case thread == "nfsd":
			part, whose = &p.Nfsd, peer
		case thread != "nfsrdmad":
			continue
		case !inUserMode:
			part = &p.Kernel
		case object != "nfsrdmad", slices.ContainsFunc(runtimePrefixes, func(prefix string) bool { return strings.HasPrefix(symbol, prefix) }):
			part = &p.Runtime
		}
		*part += micros(time.Duration(samples)*samplePeriod, float64(calls[whose]))
	}
	if min(p.Own, p.Runtime, p.Kernel, p.Nfsd) == 0 {
		return nil, errors.New("perf's report lacks a server, or the names of nfsrdmad's functions")
	}
	return &p, nil
}

func profileTable(get func(job string) finding) table {
	t := table{name: "profile", head: []string{
		"µs for", "nfsrdmad's own code", "Go's runtime, and C libraries", "The kernel, for nfsrdmad", "All `nfsd` threads",
		"Elapsed", "Ratio", "Ratio less our own code's time",
	}}
	for _, j := range profiled {
		if p := get(j.name).Profile; p == nil {
			t.add(j.label)
		} else {
			t.add(j.label, p.Own.String(), p.Runtime.String(), p.Kernel.String(), p.Nfsd.String(),
				fmt.Sprintf("%v : %v", p.Elapsed[ours], p.Elapsed[peer]), (p.Elapsed[peer] / p.Elapsed[ours]).String(), p.ceiling().String())
		}
	}
	return t
}
