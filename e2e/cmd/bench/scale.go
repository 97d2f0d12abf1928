package main

import (
	"context"
	"fmt"
	"slices"
	"time"

	"github.com/nfsrdma/nfsrdma/e2e/internal/rig"
	"github.com/nfsrdma/nfsrdma/internal/client"
	"github.com/nfsrdma/nfsrdma/internal/client/load"
)

const (
	manyConnections, fewConnections = 256, 4
	idleConnections                 = 1000
	// settleTime lets the server finish starting before its memory is read.
	settleTime = time.Second
)

var scaleJob = nativeJob{load.Getattr, 0, 8}

// A sharing is what many connections do to each other, and to the server's memory.
type sharing struct {
	// LeastShare is of the connection that got least, in any turn. 1 is an even share.
	LeastShare       figure `json:"least_share"`
	IdleMiB          figure `json:"idle_mib"`
	KiBPerConnection figure `json:"kib_per_connection"`
}

const sharingSuffix = "/sharing"

// leanJob is scaleJob on soft, from a client that leaves most of the CPU to the server.
const leanJob = "lean-getattr-depth-8"

// A crowd is a way to load many connections.
type crowd struct {
	job  string
	via  route
	turn func(*nativeServer, context.Context, offer) (sample, load.Result, error)
	// shares says that the job also has a [sharing].
	shares bool
}

var crowds = []crowd{
	{overTCP.job(scaleJob), overTCP, (*nativeServer).turn, true},
	{leanJob, overSoft, (*nativeServer).leanTurn, false},
	{overSoft.job(scaleJob), overSoft, (*nativeServer).turn, true},
}

// againstFewConnections has the server as its own peer.
func againstFewConnections(ctx context.Context, r *rig.Rig, o *options, report func(finding)) error {
	return onDisk(ctx, r, xfs, func(dir string) error {
		for _, c := range crowds {
			if !o.jobs.MatchString(c.job) {
				continue
			}
			if err := withNativeServer(ctx, r, o, "scale-"+c.job, dir, func(s *nativeServer) error { return c.measure(ctx, s, o, report) }); err != nil {
				return err
			}
		}
		return nil
	})
}

func (c crowd) measure(ctx context.Context, s *nativeServer, o *options, report func(finding)) error {
	var idle, each int
	if c.shares {
		var err error
		if idle, each, err = s.idleMemory(ctx, c.via); err != nil {
			return err
		}
	}
	least := 1.0
	on := func(connections int) contender {
		return func() (sample, error) {
			got, res, err := c.turn(s, ctx, offer{via: c.via, nativeJob: scaleJob, connections: connections, length: o.turn})
			if err == nil && c.shares && connections == manyConnections {
				least = min(least, float64(slices.Min(res.PerConnection))*manyConnections/float64(res.Calls))
			}
			return got, err
		}
	}
	samples, err := o.alternate([2]contender{on(manyConnections), on(fewConnections)}, sample.perSecond)
	if err != nil {
		return err
	}
	report(scaleJob.speed(c.job, samples))
	if c.shares {
		report(finding{Job: c.job + sharingSuffix, Rounds: len(samples[ours]), Sharing: &sharing{figure(least), figure(idle) / 1024, figure(each)}})
	}
	return nil
}

// idleMemory returns the KiB that a fresh server has resident, and those that it
// adds for a connection which has made a few calls.
func (s *nativeServer) idleMemory(ctx context.Context, via route) (idle, each int, err error) {
	time.Sleep(settleTime)
	if idle, err = s.memoryKiB(resident); err != nil {
		return 0, 0, err
	}
	v, err := s.open(ctx, via)
	if err != nil {
		return 0, 0, err
	}
	defer v.Close()
	var loaded int
	err = whileConnected(ctx, v, idleConnections, 0, func() (err error) {
		loaded, err = s.memoryKiB(resident)
		return err
	})
	return idle, (loaded - idle) / idleConnections, err
}

// whileConnected runs f beside n more connections, each made after a pause. It fails unless all hold.
func whileConnected(ctx context.Context, v *client.Volume, n int, pause time.Duration, f func() error) error {
	var clients []*client.Client
	for i := range n {
		time.Sleep(pause)
		c, err := v.Another(ctx)
		if err == nil {
			defer c.Close()
			_, err = c.Fsinfo(ctx, v.Root.Handle)
		}
		if err != nil {
			return fmt.Errorf("connection %d: %w", i+1, err)
		}
		clients = append(clients, c)
	}
	for i, c := range clients {
		if _, err := c.Getattr(ctx, v.Root.Handle); err != nil {
			return fmt.Errorf("connection %d: %w", i+1, err)
		}
		if c.Stats().Reconnects > 0 {
			return fmt.Errorf("connection %d did not hold", i+1)
		}
	}
	return f()
}

func sharingTable(get func(job string) finding) table {
	t := table{name: "sharing", head: []string{
		"Transport",
		fmt.Sprintf("Least share of a connection (≥ %v)", leastShare),
		fmt.Sprintf("MiB resident when idle (< %v)", mostIdleMiB),
		fmt.Sprintf("KiB more for each idle connection (< %v)", mostKiBPerConnection),
	}}
	cell := func(f figure, ok bool) string {
		if ok {
			return f.String()
		}
		return f.String() + ", " + missed.markdown()
	}
	for _, via := range []route{overTCP, overSoft} {
		if s := get(via.job(scaleJob) + sharingSuffix).Sharing; s == nil {
			t.add(via.label)
		} else {
			t.add(via.label, cell(s.LeastShare, s.LeastShare >= leastShare), cell(s.IdleMiB, s.IdleMiB < mostIdleMiB),
				cell(s.KiBPerConnection, s.KiBPerConnection < mostKiBPerConnection))
		}
	}
	return t
}
