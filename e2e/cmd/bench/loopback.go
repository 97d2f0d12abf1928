package main

import (
	"context"
	"encoding/json"
	"fmt"
	"regexp"
	"runtime"
	"time"

	"github.com/nfsrdma/nfsrdma/e2e/internal/rig"
	"github.com/nfsrdma/nfsrdma/internal/client/load"
)

// The peers here do no work but move bytes, so they show the limit of the host's TCP.
var loopbackJobs = []struct {
	nativeJob
	peer func(ctx context.Context, host *rig.Node, seconds string) (sample, error)
}{
	{nativeJob{load.Read, mebibyte, 8}, iperf},
	{nativeJob{load.Write, mebibyte, 8}, iperf},
	{nativeJob{load.Getattr, 0, 1}, pingPong},
}

func againstLoopback(ctx context.Context, r *rig.Rig, o *options, report func(finding)) error {
	addr := r.Host.Addr.String()
	if err := startAndAwait(ctx, r.Host, "listening", "iperf3", "--server", "--bind", addr, "--interval", "0", "--forceflush"); err != nil {
		return err
	}
	if err := startAndAwait(ctx, r.Host, "to block on", "stdbuf", "-oL", "sockperf", "server", "--tcp", "--ip", addr); err != nil {
		return err
	}
	seconds := fmt.Sprint(max(int(o.turn/time.Second), 1))
	return onDisk(ctx, r, xfs, func(dir string) error {
		for _, j := range loopbackJobs {
			if !o.jobs.MatchString(j.String()) {
				continue
			}
			if err := withNativeServer(ctx, r, o, "loopback-"+j.String(), dir, func(s *nativeServer) error {
				turn := s.contender(ctx, offer{via: overSoft, nativeJob: j.nativeJob, connections: 1, length: o.turn})
				samples, err := o.alternate([2]contender{turn, func() (sample, error) { return j.peer(ctx, r.Host, seconds) }}, sample.perSecond)
				if err != nil {
					return err
				}
				report(j.speed(j.String(), samples))
				if j.op.MovesData() {
					report(j.speed(j.String()+ceilingSuffix, [2][]sample{ours: kernelOnly(samples[ours]), peer: samples[peer]}))
				}
				return nil
			}); err != nil {
				return err
			}
		}
		return nil
	})
}

const ceilingSuffix = "/ceiling"

// kernelOnly returns the turns as they would be if the server and its client took no
// time outside the kernel, and kept every core busy.
func kernelOnly(turns []sample) (ideal []sample) {
	for _, s := range turns {
		ideal = append(ideal, sample{calls: s.calls, elapsed: (s.system() + s.clientSystem) / time.Duration(runtime.NumCPU())})
	}
	return ideal
}

// iperf counts a mebibyte as a call.
func iperf(ctx context.Context, host *rig.Node, seconds string) (sample, error) {
	out, err := host.Run(ctx, "iperf3", "--client", host.Addr.String(), "--time", seconds, "--json")
	if err != nil {
		return sample{}, err
	}
	var report struct {
		End struct {
			Sum struct{ Bytes, Seconds float64 } `json:"sum_received"`
		}
	}
	err = json.Unmarshal([]byte(out), &report)
	return sample{calls: report.End.Sum.Bytes / mebibyte, elapsed: time.Duration(report.End.Sum.Seconds * 1e9)}, err
}

var totalRun = regexp.MustCompile(`\[Total Run\] RunTime=([0-9.]+) sec;.* ReceivedMessages=([0-9]+)`)

func pingPong(ctx context.Context, host *rig.Node, seconds string) (sample, error) {
	out, err := host.Run(ctx, "sockperf", "ping-pong", "--tcp", "--ip", host.Addr.String(), "--msg-size", "160", "--time", seconds)
	if err != nil {
		return sample{}, err
	}
	found := totalRun.FindStringSubmatch(out)
	if found == nil {
		return sample{}, fmt.Errorf("sockperf printed no total:\n%s", out)
	}
	var elapsed, trips float64
	_, err = fmt.Sscan(found[1]+" "+found[2], &elapsed, &trips)
	return sample{calls: trips, elapsed: time.Duration(elapsed * 1e9)}, err
}
