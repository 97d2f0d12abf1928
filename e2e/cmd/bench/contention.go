package main

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"os"
	"path"
	"path/filepath"
	"strconv"
	"strings"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/nfsrdma/nfsrdma/e2e/internal/rig"
	"github.com/nfsrdma/nfsrdma/internal/client/load"
)

// A contention is how long the server's goroutines wait for locks.
type contention struct {
	WaitMicros figure `json:"wait_us"` // for each call
	CPUMicros  figure `json:"cpu_us"`
	// Holder is the function whose lock is waited for most, and Share its part of all waiting.
	Holder string `json:"holder,omitempty"`
	Share  figure `json:"share,omitempty"`
}

var (
	contentionJobs   = []nativeJob{{load.Getattr, 0, 8}, {load.Read, 4096, 8}, {load.Write, 4096, 8}}
	contentionRoutes = []route{overTCP, overSoft}
)

const contentionPrefix = "locks-"

func measureContention(ctx context.Context, r *rig.Rig, o *options, dir string, report func(finding)) error {
	for _, via := range contentionRoutes {
		for _, j := range contentionJobs {
			name := contentionPrefix + via.job(j)
			if !o.jobs.MatchString(name) {
				continue
			}
			if err := withNativeServer(ctx, r, o, "cost-"+name, dir, func(s *nativeServer) error {
				c, profile, err := s.contention(ctx, via, j, max(int(2*o.turn/time.Second), 1))
				if err != nil {
					return err
				}
				report(finding{Job: name, Contention: c})
				if o.profiles == "" {
					return nil
				}
				return os.WriteFile(filepath.Join(o.profiles, "cost-"+name+".mutex.pprof"), profile, 0o644)
			}); err != nil {
				return err
			}
		}
	}
	return nil
}

// contention has a fresh server record its mutex profile in the midst of a load.
func (s *nativeServer) contention(ctx context.Context, via route, j nativeJob, seconds int) (_ *contention, profile []byte, err error) {
	var recording errgroup.Group
	got, _, err := s.turn(ctx, offer{
		via: via, nativeJob: j, connections: manyConnections, length: time.Duration(seconds+1) * time.Second,
		underWay: func() {
			recording.Go(func() (err error) {
				profile, err = s.mutexProfile(ctx, "seconds="+strconv.Itoa(seconds))
				return err
			})
		},
	})
	if err := errors.Join(err, recording.Wait()); err != nil {
		return nil, nil, err
	}
	text, err := s.mutexProfile(ctx, "debug=1")
	if err != nil {
		return nil, nil, err
	}
	waits, err := parseWaits(string(text))
	if err != nil {
		return nil, nil, err
	}
	c := &contention{CPUMicros: figure(got.cpu.Seconds() * 1e6 / got.calls)}
	var total float64
	for holder, wait := range waits {
		if total += wait; wait > waits[c.Holder] {
			c.Holder = holder
		}
	}
	if total > 0 {
		c.Share = figure(waits[c.Holder] / total)
	}
	c.WaitMicros = figure(total * 1e6 / (got.calls / got.elapsed.Seconds() * float64(seconds)))
	return c, profile, nil
}

func (s *nativeServer) mutexProfile(ctx context.Context, query string) ([]byte, error) {
	control := http.Transport{DisableKeepAlives: true, DialContext: func(ctx context.Context, _, _ string) (net.Conn, error) {
		return new(net.Dialer).DialContext(ctx, "unix", filepath.Join(s.StateDir, "control.sock"))
	}}
	req, err := http.NewRequestWithContext(ctx, http.MethodGet, "http://localhost/debug/pprof/mutex?"+query, nil)
	if err != nil {
		return nil, err
	}
	res, err := control.RoundTrip(req)
	if err != nil {
		return nil, err
	}
	defer res.Body.Close()
	body, err := io.ReadAll(res.Body)
	if err == nil && res.StatusCode != http.StatusOK {
		err = fmt.Errorf("the mutex profile: %s: %s", res.Status, body)
	}
	return body, err
}

// runtimeLocks stands for the scheduler's and the allocator's.
const runtimeLocks = "Go's runtime"

// parseWaits returns the seconds of waiting that each function caused, from a
// mutex profile as text. A sample is "CYCLES COUNT @ PC...", and then a line
// "# PC FUNCTION+OFFSET FILE" for each frame.
func parseWaits(text string) (map[string]float64, error) {
	var perSecond, period float64
	if _, err := fmt.Sscanf(text, "--- mutex:\ncycles/second=%g\nsampling period=%g\n", &perSecond, &period); err != nil {
		return nil, fmt.Errorf("the mutex profile: %w", err)
	}
	if period == 0 {
		return nil, errors.New("this server records no mutex profile")
	}
	waits := map[string]float64{}
	var cycles float64 // of the sample whose holder is not yet known
	settle := func(holder string) {
		if cycles > 0 {
			waits[holder] += cycles / perSecond
		}
		cycles = 0
	}
	for line := range strings.Lines(text) {
		switch f := strings.Fields(line); {
		case len(f) > 2 && f[2] == "@":
			settle(runtimeLocks)
			var err error
			if cycles, err = strconv.ParseFloat(f[0], 64); err != nil {
				return nil, fmt.Errorf("the mutex profile: %w", err)
			}
		case len(f) > 2 && strings.HasPrefix(f[2], "runtime."):
			settle(runtimeLocks)
		case len(f) > 2 && f[0] == "#":
			if function, _, _ := strings.Cut(path.Base(f[2]), "+"); !strings.HasPrefix(function, "sync.") {
				settle("`" + function + "`")
			}
		}
	}
	settle(runtimeLocks)
	return waits, nil
}

func contentionTable(get func(job string) finding) table {
	t := table{name: "locks", head: []string{"Call", "CPU µs", "Waiting for locks, µs", "Most of that for"}}
	for _, via := range contentionRoutes {
		for _, j := range contentionJobs {
			var cells []string
			if c := get(contentionPrefix + via.job(j)).Contention; c != nil {
				cells = []string{c.CPUMicros.String(), c.WaitMicros.String()}
				if c.WaitMicros >= mostWaiting*c.CPUMicros {
					cells[1] += ", " + missed.markdown()
				}
				if c.Holder != "" {
					cells = append(cells, fmt.Sprintf("%s, %.0f%%", c.Holder, 100*c.Share))
				}
			}
			t.add(via.describe(j), cells...)
		}
	}
	return t
}
