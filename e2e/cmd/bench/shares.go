package main

import (
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"os"
	"path/filepath"
	"sync/atomic"
	"time"

	"golang.org/x/sync/errgroup"
	"golang.org/x/sys/unix"

	"github.com/nfsrdma/nfsrdma/e2e/internal/rig"
	"github.com/nfsrdma/nfsrdma/internal/nfs/nfsproto"
	"github.com/nfsrdma/nfsrdma/oncrpc"
)

const (
	sharesCPU, sharesDisk = "cpu", "disk"
	heavySuffix           = "/heavy"
	// The heavy user has so many connections, and calls on each.
	heavyConns, heavyDepth = 8, 32
	sharedFileSize         = 256 * mebibyte
)

var shareClaims = []claim{
	{sharesCPU, "one READ at a time beside 256 that fill the CPU, against alone", atLeast(1.0 / 3)},
	{job: sharesCPU + heavySuffix, label: "… those 256, against alone"},
	{sharesDisk, "one READ at a time beside 256 that fill a disk of 500 IOPS, against alone", atLeast(1.0 / 3)},
	{job: sharesDisk + heavySuffix, label: "… those 256, against alone"},
}

// besideHeavyUsers has two users read random pages of one file, together and each alone.
func besideHeavyUsers(ctx context.Context, r *rig.Rig, o *options, report func(finding)) error {
	export := func(dir string) string { return filepath.Join(dir, "export") }
	prepare := func(dir string) error {
		return errors.Join(makeFiles(export(dir), 1, noise(sharedFileSize)), os.WriteFile(filepath.Join(dir, "exports"), []byte(loopbackLine(export(dir))), 0o644))
	}
	measure := func(job, dir string) (err error) {
		server := exportsServer(r, o, dir)
		if err := server.Start(ctx); err != nil {
			return err
		}
		defer func() { err = errors.Join(err, server.Stop(context.WithoutCancel(ctx))) }()
		p := pageReaders{url: "nfs://127.0.0.1" + export(dir), length: o.turn}
		if job == sharesDisk {
			p.uncached = filepath.Join(export(dir), "0")
		}
		files, _, err := lookUpFiles(ctx, p.url, 1)
		if err = errors.Join(err, p.dropCache()); err != nil {
			return err
		}
		p.file = files[0]
		samples, err := o.alternate([2]contender{
			hard: func() (sample, error) { return p.together(ctx) },
			easy: func() (sample, error) { return p.apart(ctx) },
		}, sample.perSecond)
		if err == nil {
			report(resultOf(job, "op/s", samples, sample.perSecond).finding())
			report(resultOf(job+heavySuffix, "op/s", samples, sample.neighbourPerSecond).finding())
		}
		return err
	}
	var cpuErr, diskErr error
	if o.jobs.MatchString(sharesCPU) {
		cpuErr = onDisk(ctx, r, xfs, func(dir string) error {
			if err := prepare(dir); err != nil {
				return err
			}
			return measure(sharesCPU, dir)
		})
	}
	if o.jobs.MatchString(sharesDisk) && canThrottle(sharesDisk) {
		diskErr = onSlowDisk(ctx, r, prepare, func(dir string) error {
			// Reading ahead would soon have the whole file cached.
			if _, err := r.Host.Shell(ctx, `blockdev --setra 0 "$(findmnt -no SOURCE "$1")"`, dir); err != nil {
				return err
			}
			return measure(sharesDisk, dir)
		})
	}
	return errors.Join(cpuErr, diskErr)
}

// pageReaders are a light user and a heavy one. A sample is the light one's, with the heavy one as its neighbour.
type pageReaders struct {
	url    string
	file   nfsproto.Handle
	length time.Duration
	// uncached, if set, is the file's path. It leaves the page cache before each turn.
	uncached string
}

// together counts from the moment at which both begin, and so includes the server's time to react.
func (p pageReaders) together(ctx context.Context) (light sample, err error) {
	var heavy sample
	var group errgroup.Group
	group.Go(func() (err error) { heavy, err = p.read(ctx, user+1, heavyConns, heavyDepth, p.length); return err })
	light, err = p.read(ctx, user, 1, 1, p.length)
	err = errors.Join(err, group.Wait(), p.dropCache())
	if light.neighbour = heavy.perSecond(); err == nil && p.uncached != "" && light.perSecond()+light.neighbour > 2*slowIOPS {
		err = fmt.Errorf("%.0f READs a second did not come from the slow disk", light.perSecond()+light.neighbour)
	}
	return light, err
}

func (p pageReaders) apart(ctx context.Context) (sample, error) {
	light, lightErr := p.read(ctx, user, 1, 1, p.length/4)
	heavy, heavyErr := p.read(ctx, user+1, heavyConns, heavyDepth, p.length/4)
	light.neighbour = heavy.perSecond()
	return light, errors.Join(lightErr, heavyErr, p.dropCache())
}

func (p pageReaders) dropCache() error {
	if p.uncached == "" {
		return nil
	}
	f, err := os.Open(p.uncached)
	if err != nil {
		return err
	}
	defer f.Close()
	return os.NewSyscallError("fadvise", unix.Fadvise(int(f.Fd()), 0, 0, unix.FADV_DONTNEED))
}

// read counts the calls that end within length, and fails if one gets JUKEBOX.
func (p pageReaders) read(ctx context.Context, uid oncrpc.UID, conns, depth int, length time.Duration) (sample, error) {
	const page = 4096
	caller := *asUser
	caller.UID = uid
	var calls atomic.Int64
	end := time.Now().Add(length)
	err := forEach(conns, conns, func(int) error {
		v, err := openVolume(ctx, p.url, &caller)
		if err != nil {
			return err
		}
		defer v.Close()
		err = forEach(depth, depth, func(int) error {
			for buf, done := make([]byte, page), int64(0); ; done++ {
				if err := readAll(ctx, v, p.file, page*rand.Uint64N(sharedFileSize/page), buf); err != nil || time.Now().After(end) {
					calls.Add(done)
					return err
				}
			}
		})
		if n := v.Stats().Jukeboxes; err == nil && n > 0 {
			err = fmt.Errorf("a connection got JUKEBOX %d times", n)
		}
		return err
	})
	return sample{calls: float64(calls.Load()), elapsed: length}, err
}
