package main

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strconv"
	"time"

	"github.com/nfsrdma/nfsrdma/e2e/internal/rig"
	"github.com/nfsrdma/nfsrdma/internal/nfs/nfsproto"
)

// The extremes are cliffs that have no easy side, but a count or a time to keep to.
const (
	stopJob, stopFiles, mostStopSeconds = "stop", 4500, 10
	fleetJob, fleetConnections          = "fleet", 500 * connsPerHost
)

func measureExtremes(ctx context.Context, r *rig.Rig, o *options, report func(finding)) error {
	if o.jobs.MatchString(stopJob) && canThrottle(stopJob) {
		c := cliff{files: [2]int{hard: stopFiles, easy: 1}}
		if err := onSlowDisk(ctx, r, c.prepare, func(dir string) error { return timeStop(ctx, r, o, dir, report) }); err != nil {
			return fmt.Errorf("%s: %w", stopJob, err)
		}
	}
	if !o.jobs.MatchString(fleetJob) {
		return nil
	}
	return withLoopbackExport(ctx, r, o, nil, func(_ string, file nfsproto.Handle) error { return connectFleet(ctx, file, report) })
}

// timeStop fails unless the files have their data, and the next server has the client send it again.
func timeStop(ctx context.Context, r *rig.Rig, o *options, dir string, report func(finding)) error {
	server, export, data := exportsServer(r, o, dir), sidesOf(dir)[hard], noise(4096)
	if err := server.Start(ctx); err != nil {
		return err
	}
	url := fmt.Sprintf("nfs://%s%s", r.Host.Addr, export)
	files, _, err := lookUpFiles(ctx, url, stopFiles)
	if err != nil {
		return err
	}
	v, err := openVolume(ctx, url, asUser)
	if err != nil {
		return err
	}
	defer v.Close()
	var written nfsproto.WriteResult
	for _, file := range files {
		if written, err = v.Write(ctx, file, 0, data, nfsproto.Unstable); err != nil {
			return err
		}
	}
	began := time.Now()
	if err := server.Stop(ctx); err != nil {
		return err
	}
	elapsed := time.Since(began)
	for i := range files {
		if got, err := os.ReadFile(filepath.Join(export, strconv.Itoa(i))); err != nil || !bytes.Equal(got, data) {
			return errors.Join(fmt.Errorf("file %d lacks its data", i), err)
		}
	}
	if err := server.Start(ctx); err != nil {
		return err
	}
	committed, err := v.Commit(ctx, nfsproto.RangeArgs{File: files[0]})
	if err == nil && committed.Verifier == written.Verifier {
		err = errors.New("the next server vouches for the uncommitted writes")
	}
	if err == nil {
		report(finding{Job: stopJob, Amount: figure(elapsed.Seconds())})
	}
	return errors.Join(err, server.Stop(ctx))
}

// connectFleet counts the connections that are answered while all the earlier ones are open.
func connectFleet(ctx context.Context, file nfsproto.Handle, report func(finding)) error {
	call, answered := appendCall(nil, 1, nfsproto.ProcGetattr, &nfsproto.HandleArgs{File: file}), 0
	for i := range fleetConnections {
		conn, err := dialAsHost(ctx, i)
		if err != nil {
			return err
		}
		defer conn.Close()
		if _, err = conn.Write(call); err == nil {
			_, err = conn.Read(make([]byte, 256))
		}
		if err == nil {
			answered++
		}
	}
	report(finding{Job: fleetJob, Amount: figure(answered)})
	return nil
}

func extremesTable(get func(job string) finding) table {
	t := table{name: "extremes", head: []string{"Job", "Result", "Target", "Verdict"}}
	add := func(label string, amount figure, target string, ok bool) {
		switch {
		case amount == 0:
			t.add(label)
		case ok:
			t.add(label, amount.String(), target, met.markdown())
		default:
			t.add(label, amount.String(), target, missed.markdown())
		}
	}
	seconds, connections := get(stopJob).Amount, get(fleetJob).Amount
	add("Seconds from SIGTERM to the exit, with 4,500 uncommitted files on a disk of 500 IOPS", seconds, fmt.Sprint("≤ ", mostStopSeconds), seconds <= mostStopSeconds)
	add("TCP connections served at once, of 500 hosts with `nconnect=16`", connections, figure(fleetConnections).String(), connections >= fleetConnections)
	waited := get(slowReadersWait).Amount
	add("Seconds that the longest turn beside the slow readers took, with its mount", waited, fmt.Sprint("< ", mostWaitSeconds), waited < mostWaitSeconds)
	return t
}
