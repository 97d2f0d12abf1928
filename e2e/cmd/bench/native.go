package main

import (
	"context"
	"errors"
	"fmt"
	"path/filepath"
	"slices"
	"strings"
	"time"

	"golang.org/x/sys/unix"

	"github.com/nfsrdma/nfsrdma/backend"
	"github.com/nfsrdma/nfsrdma/backend/soft"
	"github.com/nfsrdma/nfsrdma/e2e/internal/agent"
	"github.com/nfsrdma/nfsrdma/e2e/internal/rig"
	"github.com/nfsrdma/nfsrdma/internal/client"
	"github.com/nfsrdma/nfsrdma/internal/client/load"
	"github.com/nfsrdma/nfsrdma/oncrpc"
)

// The native rows need no guest: servers and load run on the host, at full speed.

const (
	mebibyte = 1 << 20
	// scratchMiB is the size of the file that our own client works in.
	scratchMiB = 64
)

// A nativeJob is one call, repeated.
type nativeJob struct {
	op          load.Operation
	size, depth int
}

func (j nativeJob) String() string {
	size := ""
	if j.size >= mebibyte {
		size = fmt.Sprintf("-%dM", j.size/mebibyte)
	} else if j.size > 0 {
		size = fmt.Sprintf("-%dk", j.size>>10)
	}
	return fmt.Sprintf("%s%s-depth-%d", j.op, size, j.depth)
}

// A sample is what one turn did, and what that cost the server.
type sample struct {
	calls   float64
	elapsed time.Duration
	usage
	generator    time.Duration // its CPU time; only the rows ganesha and disk have it
	clientSystem time.Duration // our own client's time in the kernel
	neighbour    float64       // calls a second, of another host; only the row cliffs has it
	grownKiB     int           // resident, at the peak; only the row growth has it
}

func (s sample) perSecond() float64 { return s.calls / s.elapsed.Seconds() }
func (s sample) perCPU() float64    { return s.calls / s.cpu.Seconds() }

// A contender takes one turn.
type contender func() (sample, error)

func (c contender) take() (sample, error) {
	s, err := c()
	if err == nil && (s.calls <= 0 || s.elapsed <= 0) {
		err = errors.New("a turn did no work")
	}
	return s, err
}

func resultOf(job, unit string, samples [2][]sample, rate func(sample) float64) result {
	res := result{job: job, unit: unit}
	for side, turns := range samples {
		for _, s := range turns {
			res.rates[side] = append(res.rates[side], rate(s))
		}
	}
	return res
}

// speed compares the samples in the job's natural unit.
func (j nativeJob) speed(name string, samples [2][]sample) finding {
	unit, scale := "op/s", 1.0
	if j.size >= mebibyte {
		unit, scale = "MiB/s", float64(j.size)/mebibyte
	}
	return resultOf(name, unit, samples, func(s sample) float64 { return s.perSecond() * scale }).finding()
}

// generatorBusy returns the load generator's CPU time in the turns, as a percentage of their length.
func generatorBusy(turns []sample) figure {
	var busy []float64
	for _, s := range turns {
		busy = append(busy, 100*s.generator.Seconds()/s.elapsed.Seconds())
	}
	return figure(mean(busy))
}

// A nativeServer is nfsrdmad on the host, with the soft backend.
type nativeServer struct {
	rig.Daemon
	*meter
}

// withNativeServer serves dir while f runs. A profile covers all of that.
func withNativeServer(ctx context.Context, r *rig.Rig, o *options, name, dir string, f func(*nativeServer) error) (err error) {
	s := &nativeServer{Daemon: rig.Daemon{Node: r.Host, Dir: dir, Backend: "soft", SquashRoot: true, Flags: slices.Concat([]string{"--portmap", "off"}, o.serveFlags)}}
	if o.profiles != "" {
		if err := r.Host.Mkdir(ctx, o.profiles); err != nil {
			return err
		}
		s.Flags = append(s.Flags, "--cpu-profile", filepath.Join(o.profiles, name+".pprof"))
	}
	if err := s.Start(ctx); err != nil {
		return err
	}
	if s.meter, err = meterFor(s.StateDir); err == nil {
		err = f(s)
	}
	if err != nil {
		return fmt.Errorf("%s: %w", name, err)
	}
	return s.Stop(ctx)
}

// A route is a way for our own client to reach a nativeServer.
type route struct{ name, label, scheme string }

var overTCP, overSoft = route{"tcp", "TCP", "nfs"}, route{"soft", "soft", "nfs+rdma"}

func (via route) job(j nativeJob) string { return via.name + "-" + j.String() }

func (via route) describe(j nativeJob) string {
	size := ""
	if j.size >= mebibyte {
		size = fmt.Sprintf(" %d MiB", j.size/mebibyte)
	} else if j.size > 0 {
		size = fmt.Sprintf(" %d KiB", j.size>>10)
	}
	return fmt.Sprintf("%s%s on %s", strings.ToUpper(string(j.op)), size, via.label)
}

// An offer is a load from our own client.
type offer struct {
	nativeJob
	via         route
	connections int
	length      time.Duration
	underWay    func() // if set, it is called as the sample begins
}

func (s *nativeServer) contender(ctx context.Context, o offer) contender {
	return func() (sample, error) {
		got, _, err := s.turn(ctx, o)
		return got, err
	}
}

func (s *nativeServer) open(ctx context.Context, via route) (*client.Volume, error) {
	return openVolume(ctx, fmt.Sprintf("%s://%s%s", via.scheme, s.Node.Addr, s.Dir), asUser)
}

func openVolume(ctx context.Context, url string, caller *oncrpc.Credential) (*client.Volume, error) {
	u, err := client.ParseURL(url)
	if err != nil {
		return nil, err
	}
	return client.Open(ctx, u, client.Config{Credential: caller, Providers: []backend.Provider{soft.New(soft.Config{})}})
}

// turn loads the server from our own client. The sample runs from the first
// report of progress to the last, and so leaves out making the scratch file.
func (s *nativeServer) turn(ctx context.Context, o offer) (sample, load.Result, error) {
	v, err := s.open(ctx, o.via)
	if err != nil {
		return sample{}, load.Result{}, err
	}
	defer v.Close()
	var marks []sample
	var meterErr error
	res, err := load.Run(ctx, v, s.Dir, load.Config{
		Operation: o.op, Size: o.size, FileSize: scratchMiB * mebibyte, Depth: o.depth, Connections: o.connections,
		Duration: o.length, ProgressEvery: o.length / 8,
		Progress: func(t load.Totals) {
			if len(marks) == 0 && o.underWay != nil {
				o.underWay()
			}
			u, err := s.read()
			var self unix.Rusage
			meterErr = errors.Join(meterErr, err, unix.Getrusage(unix.RUSAGE_SELF, &self))
			marks = append(marks, sample{calls: float64(t.Calls), elapsed: t.Elapsed, usage: u, clientSystem: time.Duration(self.Stime.Nano())})
		},
	})
	switch err = errors.Join(err, meterErr); {
	case err != nil:
		return sample{}, res, err
	case res.Reconnects > 0 || len(marks) < 2:
		return sample{}, res, errors.New("the client reconnected or stood still, which spoils the figures")
	}
	first, last := marks[0], marks[len(marks)-1]
	return sample{
		calls: last.calls - first.calls, elapsed: last.elapsed - first.elapsed,
		usage: last.since(first.usage), clientSystem: last.clientSystem - first.clientSystem,
	}, res, nil
}

// startAndAwait starts a program that ends with the rig, and waits until it prints text.
func startAndAwait(ctx context.Context, host *rig.Node, text string, args ...string) error {
	p, err := host.Start(ctx, agent.Command{Args: args})
	if err != nil {
		return err
	}
	return p.Until(ctx, func() bool { return strings.Contains(p.Stdout()+p.Stderr(), text) })
}
