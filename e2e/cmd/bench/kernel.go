package main

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/nfsrdma/nfsrdma/e2e/internal/kernel"
	"github.com/nfsrdma/nfsrdma/e2e/internal/mountstats"
	"github.com/nfsrdma/nfsrdma/e2e/internal/rig"
	"github.com/nfsrdma/nfsrdma/e2e/internal/vm"
)

// A mountJob is work for Linux's client.
type mountJob struct {
	name string
	// run takes the turns of afterWarmUp. dirs has each side's mount.
	run func(ctx context.Context, c *contest, dirs [2]string, rounds int) ([]result, error)
	// results is how many it gives. It has the row's time for each.
	results int
	// flavor is that of Kerberos, if the mounts use it. A row's jobs all do, or none.
	flavor string
}

var fioJobs = []mountJob{
	fioJob("write", "1M", 8), fioJob("read", "1M", 8), fioJob("randread", "4k", 1), fioJob("randread", "4k", 32), fioJob("randwrite", "4k", 32),
}

// Each side has an ext4 of its own, so that neither waits for the other's journal.
var served, devices = [2]string{"/mnt/ours", "/mnt/peer"}, [2]string{"/dev/vda", "/dev/vdb"}

const guestDiskMiB = 2048

// The emulator translates code when it first runs, so each side has a turn that does not count.
const warmUpTurns = 2

func afterWarmUp(rounds int) []side { return append(order(warmUpTurns/2), order(rounds)...) }

// A contest is both servers in one guest, and a client in another.
type contest struct {
	*options
	fabric         rig.Fabric
	version        rig.Version
	client, server *rig.Node
	knfsd          *rig.KernelServer
	kerberos       bool
	report         func(finding)
}

func againstKernel(f rig.Fabric, v rig.Version, jobs []mountJob, flags ...string) func(context.Context, *rig.Rig, *options, func(finding)) error {
	return func(ctx context.Context, r *rig.Rig, o *options, report func(finding)) error {
		o.serveFlags = slices.Concat(flags, o.serveFlags)
		jobs := slices.DeleteFunc(slices.Clone(jobs), func(j mountJob) bool { return !o.jobs.MatchString(j.name) })
		if len(jobs) == 0 {
			return nil
		}
		c := &contest{options: o, fabric: f, version: v, kerberos: jobs[0].flavor != "", report: report}
		if err := c.boot(ctx, r); err != nil {
			return err
		}
		if c.kerberos {
			if err := c.joinRealm(ctx, r); err != nil {
				return err
			}
		}
		for _, job := range jobs {
			results, err := c.measure(ctx, job)
			if err != nil {
				return fmt.Errorf("%s: %w", job.name, err)
			}
			for _, res := range results {
				report(res.finding())
			}
		}
		return nil
	}
}

func (c *contest) boot(ctx context.Context, r *rig.Rig) error {
	group, ctx := errgroup.WithContext(ctx)
	group.Go(func() (err error) {
		c.client, err = r.BootClient(ctx, vm.Config{Name: "client", Kernel: kernel.Linux612}, c.fabric.Client)
		return err
	})
	group.Go(func() (err error) {
		disks := make([]string, len(devices))
		for i := range disks {
			if disks[i], err = r.NewDisk(guestDiskMiB, string(ext4)); err != nil {
				return err
			}
		}
		// The kernel's server needs the client's kind of device, even beside soft.
		if c.server, err = r.Boot(ctx, vm.Config{Name: "server", Kernel: kernel.Linux612, Disks: disks}, c.fabric.Client); err != nil {
			return err
		}
		var exports string
		for i, dir := range served {
			_, err := c.server.Shell(ctx, `mkdir $1; mount -t ext4 $2 $1
				dd if=/dev/zero of=$1/$3 bs=1M count=$4 conv=fsync status=none; chown $5:$5 $1 $1/$3`,
				dir, devices[i], fioFile, fmt.Sprint(fioMiB), fmt.Sprint(user))
			if err != nil {
				return err
			}
			exports += rig.Line(dir, fmt.Sprint(c.exportOptions(), ",fsid=", int(peer)-i)) // the peer's is the root of NFSv4
		}
		c.knfsd = rig.KernelBeside(c.server, served[peer])
		c.knfsd.Exports, c.knfsd.V4 = "/tmp/exports", c.version != rig.V3
		if err := c.server.WriteFile(ctx, c.knfsd.Exports, exports); err != nil {
			return err
		}
		if c.kerberos {
			return nil // joinRealm starts it
		}
		return c.knfsd.Start(ctx)
	})
	return group.Wait()
}

func (c *contest) exportOptions() string {
	if c.kerberos {
		return "sec=krb5:krb5i:krb5p,rw,sync,root_squash"
	}
	return "rw,sync,root_squash"
}

// measure starts nfsrdmad anew, so that a profile is of one job.
func (c *contest) measure(ctx context.Context, job mountJob) ([]result, error) {
	if rig.UseKernelServer() {
		return c.takeTurns(ctx, job, c.knfsd.Export().At(served[ours]))
	}
	const profile = "/tmp/cpu.pprof"
	d := &rig.Daemon{Node: c.server, Dir: served[ours], Backend: c.fabric.Backend, SquashRoot: true, Flags: []string{"--portmap", "off"}}
	d.Flags = append(d.Flags, c.serveFlags...)
	if c.kerberos {
		d.Exports, d.Flags = ourExports, append(d.Flags, "--listen", c.server.Addr.String())
	}
	if c.profiles != "" {
		d.Flags = append(d.Flags, "--cpu-profile", profile)
	}
	if err := d.Start(ctx); err != nil {
		return nil, err
	}
	res, err := c.takeTurns(ctx, job, d.Export())
	if err != nil {
		return res, err
	}
	if err := d.Stop(ctx); err != nil || c.profiles == "" {
		return res, err
	}
	data, err := c.server.ReadFile(ctx, profile)
	if err != nil {
		return res, err
	}
	path := filepath.Join(c.profiles, c.fabric.Name+"-"+job.name+".pprof")
	return res, errors.Join(os.MkdirAll(c.profiles, 0o755), os.WriteFile(path, []byte(data), 0o644))
}

func (c *contest) takeTurns(ctx context.Context, job mountJob, subject rig.Export) (res []result, err error) {
	var mounts [2]*rig.Mount
	// A listener on siw can miss a first call, which costs only the mount a reconnect.
	var mounted [2][]mountstats.Transport
	theirs := c.knfsd.Export()
	if c.knfsd.V4 {
		theirs = theirs.At("/")
	}
	sec := "sec=" + cmp.Or(job.flavor, "sys")
	for i, e := range [2]rig.Export{ours: subject, peer: theirs} {
		if mounts[i], err = c.client.Mount(ctx, e.By(c.version), c.fabric.Proto, sec); err != nil {
			return res, err
		}
		if err := mounts[i].Expect(ctx, sec, "rsize=1048576", "wsize=1048576"); err != nil {
			return res, err
		}
		if mounted[i], err = mounts[i].Transports(ctx); err != nil {
			return res, err
		}
	}
	p := c.pace
	p.limit *= time.Duration(job.results)
	res, err = p.repeat(func(rounds int) ([]result, error) {
		return job.run(ctx, c, [2]string{mounts[ours].Dir, mounts[peer].Dir}, rounds)
	})
	if err != nil {
		return res, err
	}
	for i, m := range mounts {
		transports, err := m.Transports(ctx)
		if err != nil {
			return res, err
		}
		if transports[0].Connects != mounted[i][0].Connects {
			return res, fmt.Errorf("the client had to reconnect %s, which spoils the figures", m.Dir)
		}
		if err := m.Unmount(ctx); err != nil {
			return res, err
		}
	}
	return res, nil
}
