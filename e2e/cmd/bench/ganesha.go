package main

import (
	"context"
	_ "embed"
	"fmt"
	"path/filepath"

	"github.com/nfsrdma/nfsrdma/e2e/internal/agent"
	"github.com/nfsrdma/nfsrdma/e2e/internal/rig"
	"github.com/nfsrdma/nfsrdma/internal/client/load"
)

//go:embed libnfs/load.c
var libnfsLoad string

var ganeshaJobs = []nativeJob{
	{load.Getattr, 0, 1},
	{load.Getattr, 0, 32},
	{load.Read, 4096, 32},
	{load.Write, 4096, 32},
	{load.Read, mebibyte, 8},
	{load.Write, mebibyte, 8},
}

const (
	ganeshaPort, ganeshaMountPort = 2050, 20048
	ganeshaConfig                 = `
NFS_CORE_PARAM { Protocols = 3; NFS_Port = %d; MNT_Port = %d; Enable_NLM = false; Enable_RQUOTA = false; }
NFSV4 { Graceless = true; RecoveryRoot = %q; }
EXPORT { Export_Id = 1; Path = %q; Protocols = 3; Access_Type = RW; Squash = Root_Squash; SecType = sys; FSAL { Name = VFS; } }
`
	libnfsFile = "load.dat"
)

// A libnfsTarget is a server as the load program sees it.
type libnfsTarget struct {
	rig.Export
	*meter
}

// againstGanesha serves a directory each, on one ext4.
func againstGanesha(ctx context.Context, r *rig.Rig, o *options, report func(finding)) error {
	return onDisk(ctx, r, ext4, func(dir string) error { return loadWithLibnfs(ctx, r, o, sidesOf(dir), report) })
}

func sidesOf(dir string) [2]string {
	return [2]string{filepath.Join(dir, "ours"), filepath.Join(dir, "peer")}
}

func loadWithLibnfs(ctx context.Context, r *rig.Rig, o *options, dirs [2]string, report func(finding)) error {
	host := r.Host
	program := filepath.Join(host.Dir, "load")
	if err := host.WriteFile(ctx, program+".c", libnfsLoad); err != nil {
		return err
	}
	if _, err := host.Shell(ctx, `cc -O2 -o "$1" "$1.c" -lnfs; mkdir "$2" "$3"
		for dir in "$2" "$3"; do dd if=/dev/zero of="$dir/$4" bs=1M count=256 conv=fsync status=none; done; chown -R "$5:$5" "$2" "$3"`,
		program, dirs[ours], dirs[peer], libnfsFile, fmt.Sprint(user)); err != nil {
		return err
	}
	ganesha, err := startGanesha(ctx, host, dirs[peer])
	if err != nil {
		return err
	}
	for _, j := range ganeshaJobs {
		if !o.jobs.MatchString(j.String()) {
			continue
		}
		if err := withNativeServer(ctx, r, o, "ganesha-"+j.String(), dirs[ours], func(s *nativeServer) error {
			targets := [2]libnfsTarget{{s.Export(), s.meter}, ganesha}
			var contenders [2]contender
			for side, t := range targets {
				contenders[side] = func() (sample, error) { return t.turn(ctx, host, program, j, o) }
			}
			samples, err := o.alternate(contenders, sample.perSecond, sample.perCPU)
			if err != nil {
				return err
			}
			speed := j.speed(j.String(), samples)
			speed.Ratio.Generator = generatorBusy(samples[ours])
			report(speed)
			report(resultOf(j.String()+"/cpu", "op/CPU s", samples, sample.perCPU).finding())
			return nil
		}); err != nil {
			return err
		}
	}
	return nil
}

func startGanesha(ctx context.Context, host *rig.Node, dir string) (libnfsTarget, error) {
	t := libnfsTarget{Export: rig.Export{Addr: host.Addr, Dir: dir, TCPPort: ganeshaPort, MountPort: ganeshaMountPort}}
	config := filepath.Join(host.Dir, "ganesha.conf")
	if err := host.WriteFile(ctx, config, fmt.Sprintf(ganeshaConfig, ganeshaPort, ganeshaMountPort, host.Dir, dir)); err != nil {
		return t, err
	}
	// It does not start without a port mapper.
	if err := host.Mkdir(ctx, "/run/rpcbind"); err != nil {
		return t, err
	}
	if _, err := host.Start(ctx, agent.Command{Args: []string{"rpcbind", "-f"}}); err != nil {
		return t, err
	}
	if _, err := host.Shell(ctx, `for i in $(seq 300); do rpcinfo -p 127.0.0.1 && exit; sleep 0.1; done; exit 1`); err != nil {
		return t, err
	}
	err := startAndAwait(ctx, host, "NFS SERVER INITIALIZED", "ganesha.nfsd", "-F", "-f", config, "-L", "STDERR", "-p", config+".pid")
	if err == nil {
		t.meter, err = meterFor(config)
	}
	return t, err
}

func (t libnfsTarget) turn(ctx context.Context, host *rig.Node, program string, j nativeJob, o *options) (s sample, err error) {
	url := fmt.Sprintf("nfs://%s%s/%s?nfsport=%d&mountport=%d&auto-traverse-mounts=0", t.Addr, t.Dir, libnfsFile, t.TCPPort, t.MountPort)
	before, err := t.read()
	if err != nil {
		return s, err
	}
	out, err := host.Exec(ctx, agent.Command{
		Args: []string{program, url, string(j.op), fmt.Sprint(j.size), fmt.Sprint(j.depth), fmt.Sprint(o.turn.Milliseconds())}, User: user,
	})
	if err != nil {
		return s, err
	}
	after, err := t.read()
	if err != nil {
		return s, err
	}
	s.usage = after.since(before)
	if _, err := fmt.Sscan(out, &s.calls, &s.elapsed, &s.generator); err != nil {
		return s, fmt.Errorf("the load program printed %q: %w", out, err)
	}
	// The next turn must not pay for this one's writes.
	_, err = host.Run(ctx, "sync", filepath.Join(t.Dir, libnfsFile))
	return s, err
}
