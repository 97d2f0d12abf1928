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
	// files, users and hosts are by side. The calls go round the first two.
	files, users, hosts [2]int
	withoutRoot         bool
	call                func(ctx context.Context, v *client.Volume, name nfsproto.DirOp, file nfsproto.Handle) error
}

const hard, easy = ours, peer

func cliffs(o *options) []cliff {
	one := [2]int{1, 1}
	write := func(ctx context.Context, v *client.Volume, _ nfsproto.DirOp, file nfsproto.Handle) error {
		_, err := v.Write(ctx, file, 0, smallFile[:4096], nfsproto.Unstable)
		return err
	}
	lookup := func(ctx context.Context, v *client.Volume, name nfsproto.DirOp, _ nfsproto.Handle) error {
		_, err := v.Lookup(ctx, name)
		return err
	}
	getattr := func(ctx context.Context, v *client.Volume, _ nfsproto.DirOp, file nfsproto.Handle) error {
		_, err := v.Getattr(ctx, file)
		return err
	}
	return []cliff{
		{"uncommitted", [2]int{hard: 9000, easy: 2000}, one, one, false, write},
		{"without-root", [2]int{hard: 140 * o.files, easy: 25_000}, one, one, true, getattr},
		{"users-write", one, [2]int{hard: 5000, easy: 32}, one, false, write},
		{"users-lookup", one, [2]int{hard: 5000, easy: 32}, one, false, lookup},
		{"hosts", one, one, [2]int{hard: 5000, easy: 1}, false, getattr},
	}
}

var cliffClaims = []claim{
	{"uncommitted", "unstable WRITEs to 9,000 files, against 2,000", atLeast(0.5)},
	{"without-root", "GETATTR of 280,000 files without root, against 25,000", atLeast(0.5)},
	{"users-write", "WRITEs of 5,000 users to one file, against 32", atLeast(0.5)},
	{"users-lookup", "LOOKUPs of 5,000 users in one directory, against 32", atLeast(0.5)},
	{"hosts", "GETATTR on an export with 5,000 hosts, against one", atLeast(0.5)},
}

func againstEasySides(ctx context.Context, r *rig.Rig, o *options, report func(finding)) error {
	for _, c := range cliffs(o) {
		if !o.jobs.MatchString(c.name) {
			continue
		}
		if err := onDisk(ctx, r, xfs, func(dir string) error { return c.measure(ctx, r, o, dir, report) }); err != nil {
			return fmt.Errorf("%s: %w", c.name, err)
		}
	}
	return nil
}

func (c cliff) measure(ctx context.Context, r *rig.Rig, o *options, dir string, report func(finding)) error {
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
	server := rig.Daemon{
		Node: r.Host, Exports: filepath.Join(dir, "exports"), StateDir: filepath.Join(dir, "state"),
		Backend: "off", Flags: slices.Concat([]string{"--portmap", "off"}, o.serveFlags),
	}
	if c.withoutRoot {
		server.User = user
	}
	if err := errors.Join(os.WriteFile(server.Exports, []byte(exports.String()), 0o644), server.Start(ctx)); err != nil {
		return err
	}
	var contenders [2]contender
	for s, dir := range sidesOf(dir) {
		var err error
		if contenders[s], err = c.contender(ctx, fmt.Sprintf("nfs://%s%s", r.Host.Addr, dir), side(s), o.turn); err != nil {
			return err
		}
	}
	samples, err := o.alternate(contenders, sample.perSecond)
	if err != nil {
		return err
	}
	report(nativeJob{}.speed(c.name, samples))
	return server.Stop(ctx)
}

// contender looks a side's files up once. Each turn goes on where the last one ended.
func (c cliff) contender(ctx context.Context, url string, s side, length time.Duration) (contender, error) {
	v, err := openVolume(ctx, url, asUser)
	if err != nil {
		return nil, err
	}
	defer v.Close()
	files := make([]nfsproto.Handle, c.files[s])
	err = forEach(len(files), callsDepth, func(i int) error {
		found, err := v.Lookup(ctx, nthFile(v.Root.Handle, i))
		files[i] = found.File
		return err
	})
	name := nthFile(v.Root.Handle, 0)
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
			return err
		})
		return sample{calls: float64(calls.Load() - before), elapsed: time.Since(began)}, err
	}, err
}
