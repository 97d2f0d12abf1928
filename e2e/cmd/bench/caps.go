package main

import (
	"context"
	"errors"
	"fmt"
	"net"
	"slices"
	"syscall"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/nfsrdma/nfsrdma/e2e/internal/kernel"
	"github.com/nfsrdma/nfsrdma/e2e/internal/rig"
	"github.com/nfsrdma/nfsrdma/e2e/internal/vm"
	"github.com/nfsrdma/nfsrdma/internal/nfs/nfsproto"
	"github.com/nfsrdma/nfsrdma/oncrpc"
	"github.com/nfsrdma/nfsrdma/xdr"
)

const (
	cappedUser, cappedCalls, cappedPage = user + 1, 20, 4096
	// manyCalls are more than an RDMA connection has credits, so that the server sends some back.
	manyCalls = 132
	// settling is how long a client takes to send, or to finish, all of the capped user's calls.
	settling = 400 * time.Millisecond

	cappedOnHost = "host"
)

// A capJob has two users read pages through one mount of Linux's client.
type capJob struct {
	proto   rig.Proto
	version rig.Version
	depth   int // of the second user
	// unaided has that user keep to the rate by itself, without a cap. It shows what those calls cost the client.
	unaided bool
}

var capJobs = []capJob{
	{rig.TCP, rig.V3, manyCalls, true},
	{rig.TCP, rig.V3, manyCalls, false},
	{rig.TCP, rig.V42, manyCalls, false},
	{rig.RDMA, rig.V3, manyCalls, false},
	{rig.RDMA, rig.V42, 64, false},
	{rig.RDMA, rig.V42, manyCalls, false},
}

func (j capJob) name() string {
	if j.unaided {
		return "unaided"
	}
	return fmt.Sprintf("%s-%s-%d", j.proto, j.version, j.depth)
}

func capClaims() []claim {
	claims := []claim{{cappedOnHost, fmt.Sprintf("a client on the host, by TCP, beside %d capped callers", manyCalls), unchanged}}
	for _, j := range capJobs {
		mount, callers := fmt.Sprintf("Linux, `proto=%s,vers=%s`", j.proto, j.version), "capped callers"
		if j.unaided {
			callers = "callers who keep to that rate with no cap"
		}
		claims = append(claims, claim{job: j.name(), label: fmt.Sprintf("%s, beside %d %s", mount, j.depth, callers)})
	}
	return claims
}

// besideCappedUsers times a user with one call at a time, beside a capped one and alone.
func besideCappedUsers(ctx context.Context, r *rig.Rig, o *options, report func(finding)) error {
	return onDisk(ctx, r, xfs, func(dir string) (err error) {
		server := &rig.Daemon{
			Node: r.Host, Dir: dir, StateDir: dir + ".state", Backend: rig.OverSoft.Backend, SquashRoot: true,
			Flags: slices.Concat([]string{"--portmap", "off"}, o.serveFlags),
		}
		if _, err := r.Host.Run(ctx, "chmod", "777", dir); err != nil {
			return err
		}
		if err := errors.Join(makeFiles(dir, 1, noise(cappedPage)), server.Start(ctx)); err != nil {
			return err
		}
		defer func() { err = errors.Join(err, server.Stop(context.WithoutCancel(ctx))) }()
		if o.jobs.MatchString(cappedOnHost) {
			samples, err := shareConnection(ctx, o.pace, server)
			if err != nil {
				return err
			}
			report(resultOf(cappedOnHost, "op/s", samples, sample.perSecond).finding())
		}
		jobs := slices.DeleteFunc(slices.Clone(capJobs), func(j capJob) bool { return !o.jobs.MatchString(j.name()) })
		if len(jobs) == 0 {
			return nil
		}
		client, err := r.BootClient(ctx, vm.Config{Name: "client", Kernel: kernel.Linux612}, rig.OverSoft.Client)
		if err != nil {
			return err
		}
		for _, j := range jobs {
			samples, err := j.shareMount(ctx, o.pace, client, server)
			if err != nil {
				return fmt.Errorf("%s: %w", j.name(), err)
			}
			report(resultOf(j.name(), "op/s", samples, sample.perSecond).finding())
		}
		return nil
	})
}

// whileCapped runs f with the cap set. Afterwards the calls that wait end at once.
func whileCapped(ctx context.Context, server *rig.Daemon, f contender) (sample, error) {
	limit := []string{"limit", "--state-dir", server.StateDir, "--user", fmt.Sprint(cappedUser)}
	if _, err := server.Node.Nfsrdmad(ctx, slices.Concat(limit, []string{"--calls", fmt.Sprint(cappedCalls)})...); err != nil {
		return sample{}, err
	}
	s, err := f()
	_, clearErr := server.Node.Nfsrdmad(ctx, slices.Concat(limit, []string{"--clear"})...)
	return s, errors.Join(err, clearErr)
}

func (j capJob) shareMount(ctx context.Context, p pace, client *rig.Node, server *rig.Daemon) (samples [2][]sample, err error) {
	m, err := client.Mount(ctx, server.Export().By(j.version), j.proto)
	if err != nil {
		return samples, err
	}
	light, err := client.StartSteady(ctx, user, "read", m.Dir+"/light", 1, cappedPage)
	if err != nil {
		return samples, err
	}
	numbers := []int{j.depth, cappedPage}
	if j.unaided {
		numbers = append(numbers, cappedCalls)
	}
	heavy, err := client.StartSteady(ctx, cappedUser, "read", m.Dir+"/heavy", numbers...)
	if err != nil {
		return samples, err
	}
	alone := func() (sample, error) {
		time.Sleep(settling)
		first, firstErr := light.Read(ctx)
		time.Sleep(p.turn)
		last, lastErr := light.Read(ctx)
		return sample{calls: last.Calls - first.Calls, elapsed: time.Duration((last.Seconds - first.Seconds) * float64(time.Second))}, errors.Join(firstErr, lastErr)
	}
	beside := func() (sample, error) {
		resumeErr := heavy.Signal(ctx, syscall.SIGCONT)
		s, err := alone()
		return s, errors.Join(resumeErr, err, heavy.Signal(ctx, syscall.SIGSTOP))
	}
	contenders := [2]contender{easy: alone, hard: func() (sample, error) { return whileCapped(ctx, server, beside) }}
	if j.unaided {
		contenders[hard] = beside
	}
	if err = heavy.Signal(ctx, syscall.SIGSTOP); err == nil {
		samples, err = p.alternate(contenders, sample.perSecond)
	}
	return samples, errors.Join(err, heavy.Signal(ctx, syscall.SIGCONT), heavy.End(ctx), light.End(ctx), m.Unmount(ctx))
}

// shareConnection leaves the emulator out.
func shareConnection(ctx context.Context, p pace, server *rig.Daemon) (samples [2][]sample, err error) {
	files, _, err := lookUpFiles(ctx, fmt.Sprintf("nfs://%s%s", server.Node.Addr, server.Dir), 1)
	if err != nil {
		return samples, err
	}
	conn, err := new(net.Dialer).DialContext(ctx, "tcp", net.JoinHostPort(server.Node.Addr.String(), fmt.Sprint(rig.TCPPort)))
	if err != nil {
		return samples, err
	}
	client := oncrpc.NewClient(conn, oncrpc.ClientConfig{})
	defer client.Close()
	alone := func() (sample, error) {
		time.Sleep(settling)
		return readPages(ctx, client, user, files[0], p.turn)
	}
	return p.alternate([2]contender{easy: alone, hard: func() (sample, error) {
		var heavy errgroup.Group
		s, err := whileCapped(ctx, server, func() (sample, error) {
			for range manyCalls {
				heavy.Go(func() error {
					_, err := readPages(ctx, client, cappedUser, files[0], settling+p.turn)
					return err
				})
			}
			return alone()
		})
		return s, errors.Join(err, heavy.Wait())
	}}, sample.perSecond)
}

// readPages makes one READ at a time, and fails unless each brings a page.
func readPages(ctx context.Context, client *oncrpc.Client, uid oncrpc.UID, file nfsproto.Handle, length time.Duration) (s sample, err error) {
	args := xdr.Encoding(nil)
	(&nfsproto.RangeArgs{File: file, Count: cappedPage}).XDR(&args)
	header := oncrpc.CallHeader{Program: nfsproto.Program, Version: nfsproto.Version, Procedure: nfsproto.ProcRead, Cred: *asUser}
	header.Cred.UID = uid
	var reply oncrpc.Reply
	for began := time.Now(); err == nil && s.elapsed < length; s.calls, s.elapsed = s.calls+1, time.Since(began) {
		reply.Results = reply.Results[:0]
		if err = client.Do(ctx, &oncrpc.Request{CallHeader: header, Args: args.Out}, &reply); err == nil && len(reply.Results) < cappedPage {
			err = fmt.Errorf("a READ got the results %x", reply.Results)
		}
	}
	return s, err
}
