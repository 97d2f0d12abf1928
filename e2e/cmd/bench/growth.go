package main

import (
	"context"
	"fmt"
	"os"
	"strconv"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/nfsrdma/nfsrdma/e2e/internal/rig"
	"github.com/nfsrdma/nfsrdma/internal/client"
	"github.com/nfsrdma/nfsrdma/internal/nfs/nfsproto"
)

const (
	// growthDepth is the calls in progress.
	growthDepth = 32
	// connectPause keeps to the rate at which the server admits one address. In a
	// burst, only the larger side would be delayed, and pay for waking up.
	connectPause = 5 * time.Millisecond
)

// A growthJob makes a fresh server deal with n things.
type growthJob struct {
	name string
	via  route
	few  int
	// prepare, if set, fills the empty directory that is served.
	prepare func(dir string, n int) error
	work    func(ctx context.Context, v *client.Volume, n int) error
}

// againstATenth has the server as its own peer, with a tenth of the things.
func againstATenth(ctx context.Context, r *rig.Rig, o *options, report func(finding)) error {
	for _, j := range []growthJob{
		{"files", overTCP, o.files, nil, liveFiles},
		{"handles", overTCP, o.files, func(dir string, n int) error { return makeFiles(dir, n, []byte{1}) }, holdHandles},
		{"tcp-connections", overTCP, idleConnections / 10, nil, connectAndLeave},
		{"soft-connections", overSoft, idleConnections / 10, nil, connectAndLeave},
	} {
		if !o.jobs.MatchString(j.name) {
			continue
		}
		with := func(n int) contender { return func() (sample, error) { return j.turn(ctx, r, o, n) } }
		samples, err := o.alternate([2]contender{with(10 * j.few), with(j.few)}, sample.perCPU, sample.perMiB)
		if err != nil {
			return err
		}
		report(resultOf(j.name, "per CPU s", samples, sample.perCPU).finding())
		report(resultOf(j.name+"/memory", "per MiB", samples, sample.perMiB).finding())
	}
	return nil
}

func (s sample) perMiB() float64 { return s.calls / float64(s.grownKiB) * 1024 }

// turn counts each thing as a call.
func (j growthJob) turn(ctx context.Context, r *rig.Rig, o *options, n int) (got sample, err error) {
	err = onDisk(ctx, r, xfs, func(dir string) error {
		if j.prepare != nil {
			if err := j.prepare(dir, n); err != nil {
				return err
			}
		}
		return withNativeServer(ctx, r, o, fmt.Sprint("growth-", j.name, "-", n), dir, func(s *nativeServer) error {
			v, err := s.open(ctx, j.via)
			if err != nil {
				return err
			}
			defer v.Close()
			before, err := s.memoryKiB(resident)
			if err != nil {
				return err
			}
			if got, err = s.during(func() (float64, error) { return float64(n), j.work(ctx, v, n) }); err != nil {
				return err
			}
			peak, err := s.memoryKiB(peakResident)
			got.grownKiB = max(peak-before, os.Getpagesize()>>10)
			return err
		})
	})
	return got, err
}

// forEach runs do on the numbers below n, depth at a time.
func forEach(n, depth int, do func(i int) error) error {
	var group errgroup.Group
	for first := range depth {
		group.Go(func() (err error) {
			for i := first; i < n && err == nil; i += depth {
				err = do(i)
			}
			return err
		})
	}
	return group.Wait()
}

func nthFile(dir nfsproto.Handle, i int) nfsproto.DirOp {
	return nfsproto.DirOp{Dir: dir, Name: nfsproto.Name(strconv.Itoa(i))}
}

// liveFiles creates, lists and removes the files of one directory.
func liveFiles(ctx context.Context, v *client.Volume, n int) error {
	if err := forEach(n, growthDepth, func(i int) error {
		_, err := v.Create(ctx, nfsproto.CreateArgs{Where: nthFile(v.Root.Handle, i), How: nfsproto.Guarded})
		return err
	}); err != nil {
		return err
	}
	entries, err := v.List(ctx, v.Root.Handle)
	if err != nil {
		return err
	}
	if len(entries) != n {
		return fmt.Errorf("%d of %d files are listed", len(entries), n)
	}
	return forEach(n, growthDepth, func(i int) error {
		_, err := v.Remove(ctx, nthFile(v.Root.Handle, i))
		return err
	})
}

// holdHandles gets every file's handle, and then reads through each.
func holdHandles(ctx context.Context, v *client.Volume, n int) error {
	files := make([]client.File, n)
	if err := forEach(n, growthDepth, func(i int) (err error) {
		files[i], err = v.Stat(ctx, nthFile(v.Root.Handle, i))
		return err
	}); err != nil {
		return err
	}
	return forEach(n, growthDepth, func(i int) error {
		_, err := v.Read(ctx, files[i].Handle, 0, make([]byte, 1))
		return err
	})
}

func connectAndLeave(ctx context.Context, v *client.Volume, n int) error {
	return whileConnected(ctx, v, n, connectPause, func() error { return nil })
}
