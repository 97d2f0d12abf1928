package main

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync/atomic"
	"time"

	"github.com/nfsrdma/nfsrdma/e2e/internal/rig"
	"github.com/nfsrdma/nfsrdma/internal/client"
	"github.com/nfsrdma/nfsrdma/internal/nfs/nfsproto"
	"github.com/nfsrdma/nfsrdma/oncrpc"
)

// A cliff is a load with a hard side and an easy one, on two exports of one server.
type cliff struct {
	name string
	// files, users and hosts are by side, and at least one. The calls go round the first two.
	files, users, hosts [2]int
	call                fileCall
	withoutRoot         bool
	// slowDisk also gives each turn a new server, and a neighbour who reads from the cache.
	slowDisk bool
	// upset, if set, turns on --manage-gids. It happens to the server as a hard turn begins.
	upset func(ctx context.Context, server *rig.Daemon, turn contender) (sample, error)
}

type fileCall func(ctx context.Context, v *client.Volume, name nfsproto.DirOp, file nfsproto.Handle) error

const hard, easy = ours, peer

// longTurns times the row's turn is for loads that take a while to reach their cliff, or to recover.
const longTurns = 4

func writePage(ctx context.Context, v *client.Volume, _ nfsproto.DirOp, file nfsproto.Handle) error {
	_, err := v.Write(ctx, file, 0, smallFile[:4096], nfsproto.Unstable)
	return err
}

func lookUpName(ctx context.Context, v *client.Volume, name nfsproto.DirOp, _ nfsproto.Handle) error {
	_, err := v.Lookup(ctx, name)
	return err
}

func getAttributes(ctx context.Context, v *client.Volume, _ nfsproto.DirOp, file nfsproto.Handle) error {
	_, err := v.Getattr(ctx, file)
	return err
}

func cliffs(o *options) []cliff {
	crowd, managed := [2]int{hard: 5000, easy: 32}, [2]int{managedUsers, managedUsers}
	return []cliff{
		{name: "uncommitted", files: [2]int{hard: 9000, easy: 2000}, call: writePage, slowDisk: true},
		{name: "without-root", files: [2]int{hard: 140 * o.files, easy: 125 * o.files}, call: getAttributes, withoutRoot: true},
		{name: "millions", files: [2]int{hard: 1000 * o.files, easy: 125 * o.files}, call: getAttributes, withoutRoot: true},
		{name: "users-write", users: crowd, call: writePage},
		{name: "users-lookup", users: crowd, call: lookUpName},
		{name: "hosts", hosts: [2]int{hard: 5000}, call: getAttributes},
		{name: "groups-reload", users: managed, call: lookUpName, upset: duringReload},
		{name: "groups-start", users: managed, call: lookUpName, upset: afterStart},
	}
}

var cliffClaims = []claim{
	{"uncommitted", "unstable WRITEs to 9,000 files, against 2,000, on a disk of 500 IOPS", atLeast(0.5)},
	{"uncommitted" + neighbourSuffix, "… another host's cached READs beside them", atLeast(0.5)},
	{"without-root", "GETATTR of 280,000 files without root, against 250,000", atLeast(0.5)},
	{"millions", "… of 2,000,000", atLeast(0.5)},
	{"users-write", "WRITEs of 5,000 users to one file, against 32", atLeast(0.5)},
	{"users-lookup", "LOOKUPs of 5,000 users in one directory, against 32", atLeast(0.5)},
	{"hosts", "GETATTR on an export with 5,000 hosts, against one", atLeast(0.5)},
	{"groups-reload", "LOOKUPs of 1,000 users with `--manage-gids`, in the 2 s from a reload", atLeast(0.5)},
	{"groups-start", "… from a start", atLeast(0.5)},
	{slowReadersJob, "READ 1 MiB beside 1,000 slow readers, against alone", atLeast(0.5)},
}

func againstEasySides(ctx context.Context, r *rig.Rig, o *options, report func(finding)) error {
	for _, c := range cliffs(o) {
		if !o.jobs.MatchString(c.name) || c.slowDisk && !canThrottle(c.name) {
			continue
		}
		for side := range c.files {
			c.files[side], c.users[side] = max(c.files[side], 1), max(c.users[side], 1)
		}
		var err error
		if measure := func(dir string) error { return c.measure(ctx, r, o, dir, report) }; c.slowDisk {
			err = onSlowDisk(ctx, r, c.prepare, measure)
		} else {
			err = onDisk(ctx, r, xfs, func(dir string) error {
				if err := c.prepare(dir); err != nil {
					return err
				}
				return measure(dir)
			})
		}
		if err != nil {
			return fmt.Errorf("%s: %w", c.name, err)
		}
	}
	if err := besideSlowReaders(ctx, r, o, report); err != nil {
		return err
	}
	return measureExtremes(ctx, r, o, report)
}

// prepare makes each side's files, the neighbour's, and the exports file.
func (c cliff) prepare(dir string) error {
	var exports strings.Builder
	for side, dir := range sidesOf(dir) {
		if err := errors.Join(makeFiles(dir, c.files[side], nil), os.Chmod(filepath.Join(dir, "0"), 0o666)); err != nil {
			return err
		}
		for i := 1; i < c.hosts[side]; i++ {
			fmt.Fprintf(&exports, "%s 198.18.%d.%d(rw,no_subtree_check)\n", dir, i/256, i%256)
		}
		exports.WriteString(rig.Line(dir, "rw"))
	}
	exports.WriteString(loopbackLine(neighbourDir(dir)))
	return errors.Join(makeFiles(neighbourDir(dir), neighbourFiles, smallFile), os.WriteFile(filepath.Join(dir, "exports"), []byte(exports.String()), 0o644))
}

// loopbackLine exports dir to the sandbox's loopback addresses, which stand for other hosts.
func loopbackLine(dir string) string { return dir + " 127.0.0.0/8(rw,insecure,no_subtree_check)\n" }

// exportsServer serves the file dir/exports on TCP. Its state is beside the mount point, on a fast disk.
func exportsServer(r *rig.Rig, o *options, dir string) *rig.Daemon {
	return &rig.Daemon{
		Node: r.Host, Exports: filepath.Join(dir, "exports"), StateDir: dir + ".state",
		Backend: "off", Flags: slices.Concat([]string{"--portmap", "off"}, o.serveFlags),
	}
}

func (c cliff) measure(ctx context.Context, r *rig.Rig, o *options, dir string, report func(finding)) (err error) {
	server, p := exportsServer(r, o, dir), o.pace
	if c.withoutRoot {
		server.User, server.StateDir = user, filepath.Join(dir, "state")
	}
	if c.upset != nil || c.slowDisk {
		p.turn, p.limit = longTurns*p.turn, longTurns*p.limit
	}
	if c.upset != nil {
		server.Flags = append(server.Flags, "--manage-gids")
		remove, addErr := addUsers(r.Host.Dir)
		if addErr != nil {
			return addErr
		}
		defer func() { err = errors.Join(err, remove()) }()
	}
	if err := server.Start(ctx); err != nil {
		return err
	}
	defer func() { err = errors.Join(err, server.Stop(context.WithoutCancel(ctx))) }()
	var contenders [2]contender
	for s, sideDir := range sidesOf(dir) {
		turn, err := c.contender(ctx, fmt.Sprintf("nfs://%s%s", r.Host.Addr, sideDir), side(s), p.turn)
		if err == nil && c.slowDisk {
			turn, err = withNeighbour(ctx, server, dir, turn, p.turn)
		}
		if err != nil {
			return err
		}
		if contenders[s] = turn; c.upset != nil && side(s) == hard {
			contenders[s] = func() (sample, error) { return c.upset(ctx, server, turn) }
		}
	}
	rates := []func(sample) float64{sample.perSecond}
	if c.slowDisk {
		rates = append(rates, sample.neighbourPerSecond)
	}
	samples, err := p.alternate(contenders, rates...)
	if err != nil {
		return err
	}
	if report(nativeJob{}.speed(c.name, samples)); c.slowDisk {
		report(resultOf(c.name+neighbourSuffix, "op/s", samples, sample.neighbourPerSecond).finding())
	}
	return nil
}

// lookUpFiles returns the handles of the first n files at url, and the name of the first.
func lookUpFiles(ctx context.Context, url string, n int) ([]nfsproto.Handle, nfsproto.DirOp, error) {
	v, err := openVolume(ctx, url, asUser)
	if err != nil {
		return nil, nfsproto.DirOp{}, err
	}
	defer v.Close()
	files := make([]nfsproto.Handle, n)
	err = forEach(n, 4*callsDepth, func(i int) error {
		found, err := v.Lookup(ctx, nthFile(v.Root.Handle, i))
		files[i] = found.File
		return err
	})
	return files, nthFile(v.Root.Handle, 0), err
}

// contender looks a side's files up once. Each turn goes on where the last one ended,
// and fails if a call gets JUKEBOX.
func (c cliff) contender(ctx context.Context, url string, s side, length time.Duration) (contender, error) {
	files, name, err := lookUpFiles(ctx, url, c.files[s])
	var calls atomic.Int64
	return func() (sample, error) {
		before, began := calls.Load(), time.Now()
		err := forEach(callsDepth, callsDepth, func(int) error {
			caller := *asUser // of this connection, which makes one call at a time
			v, err := openVolume(ctx, url, &caller)
			if err != nil {
				return err
			}
			defer v.Close()
			for err == nil && time.Since(began) < length {
				i := int(calls.Add(1))
				caller.UID = oncrpc.UID(user + i%c.users[s])
				err = c.call(ctx, v, name, files[i%len(files)])
			}
			if n := v.Stats().Jukeboxes; err == nil && n > 0 {
				err = fmt.Errorf("a connection got JUKEBOX %d times", n)
			}
			return err
		})
		return sample{calls: float64(calls.Load() - before), elapsed: time.Since(began)}, err
	}, err
}
