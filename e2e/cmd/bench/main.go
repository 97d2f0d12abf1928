// Bench compares nfsrdmad with other servers, and prints the ratios. It needs
// what the tests in e2e need; see docs/testing.md.
package main

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"log"
	"path/filepath"
	"slices"
	"time"

	"github.com/nfsrdma/nfsrdma/e2e"
	"github.com/nfsrdma/nfsrdma/e2e/internal/kernel"
	"github.com/nfsrdma/nfsrdma/e2e/internal/rig"
	"github.com/nfsrdma/nfsrdma/e2e/internal/sandbox"
)

// A row is one set-up, with its jobs.
type row struct {
	name    string
	heading string // in the chart; a row without one is not drawn
	pace
	needsPeers bool // from packages-bench.txt
	// run measures the jobs that o selects, and reports each as it ends.
	run    func(ctx context.Context, r *rig.Rig, o *options, report func(finding)) error
	claims []claim
	more   []tableMaker
}

// A tableMaker lays out those of a row's findings that are no ratios.
type tableMaker func(get func(job string) finding) table

var guestPace = pace{turn: time.Second, limit: 50 * time.Second}

func hostPace(limit time.Duration) pace { return pace{turn: 500 * time.Millisecond, limit: limit} }

var rows = []row{
	{
		name: "rxe", heading: "verbs against the kernel's server, both on rdma_rxe", pace: guestPace,
		run:    againstKernel(rig.OverRXE, rig.V3, slices.Concat(fioJobs, everydayJobs)),
		claims: slices.Concat(fioClaims(aheadOfKernel), everydayClaims()),
	},
	{
		name: "nfs4", heading: "the same, by NFS 4.2", pace: guestPace,
		run:    againstKernel(rig.OverRXE, rig.V42, slices.Concat(fioJobs, everydayJobs)),
		claims: slices.Concat(fioClaims(levelWithKernel), everydayClaims()),
	},
	{name: "kerberos", pace: pace{turn: 3 * time.Second, limit: 50 * time.Second}, run: againstKernel(rig.OverRXE, rig.V42, kerberosJobs()), claims: kerberosClaims()},
	{
		name: "soft", heading: "soft --optional-crc against the kernel's server on siw", pace: guestPace,
		run: againstKernel(rig.OverSoft, rig.V3, fioJobs, "--optional-crc"), claims: fioClaims(levelWithKernel),
	},
	{
		name: "crc", heading: "soft with default flags, and so with CRC, against the same", pace: guestPace,
		run: againstKernel(rig.OverSoft, rig.V3, fioJobs[:2]), claims: fioClaims(target{})[:2],
	},
	{name: "ganesha", heading: "TCP against NFS-Ganesha", pace: hostPace(30 * time.Second), needsPeers: true, run: againstGanesha, claims: ganeshaClaims},
	{name: "loader", heading: "a data loader, for the same server CPU", pace: pace{limit: 2 * time.Minute}, needsPeers: true, run: measureLoader, claims: loaderClaims},
	{name: "disk", heading: "TCP against local fio", pace: hostPace(45 * time.Second), run: againstLocalFio, claims: diskClaims()},
	{name: "loopback", heading: "soft against bare TCP", pace: pace{turn: time.Second, limit: 30 * time.Second}, needsPeers: true, run: againstLoopback, claims: loopbackClaims},
	{name: "scale", heading: "256 connections against 4", pace: hostPace(30 * time.Second), run: againstFewConnections, claims: scaleClaims, more: []tableMaker{sharingTable}},
	{name: "growth", pace: pace{limit: time.Minute}, run: againstATenth, claims: growthClaims},
	{name: "cliffs", pace: hostPace(20 * time.Second), run: againstEasySides, claims: cliffClaims, more: []tableMaker{extremesTable}},
	{name: "shares", pace: pace{turn: 4 * time.Second, limit: 3 * time.Minute}, run: besideHeavyUsers, claims: shareClaims},
	{name: "caps", pace: pace{turn: time.Second, limit: 3 * time.Minute}, run: besideCappedUsers, claims: capClaims()},
	{name: "calls", run: countCalls, more: []tableMaker{callsTable}},
	{name: "cost", pace: pace{turn: time.Second, rounds: 2}, run: measureCosts, more: []tableMaker{costTable, contentionTable}},
}

func main() {
	log.SetFlags(0)
	o, err := parseFlags()
	if err != nil {
		log.Fatal(err)
	}
	if o.draw {
		if err := publish(docsDir, func(*findings) {}); err != nil {
			log.Fatal(err)
		}
		return
	}
	packages := e2e.Packages()
	if slices.ContainsFunc(o.rows, func(r row) bool { return r.needsPeers }) {
		packages = append(packages, e2e.BenchPackages()...)
	}
	sandbox.Main(sandbox.Needs{Packages: packages, Kernels: []kernel.Series{kernel.Linux612}}, func() int {
		if err := run(o); err != nil {
			log.Print(err)
			return 1
		}
		return 0
	})
}

// run goes on after a row has failed, as the others take long to repeat.
func run(o *options) error {
	m, err := thisMachine()
	if err != nil {
		return err
	}
	if o.save {
		if err := checkSaved(); err != nil {
			return err
		}
	}
	about, err := describeRun()
	if err != nil {
		return err
	}
	fmt.Printf("%s\n%s\n", m.table().markdown(), about)

	measured := findings{Machine: m}
	var errs []error
	for _, row := range o.rows {
		err := row.measure(*o, func(f finding) {
			measured.put(f)
			if o.save {
				errs = append(errs, publish(docsDir, func(saved *findings) { saved.save(f, m) }))
			}
		})
		if err != nil {
			errs = append(errs, fmt.Errorf("row %s: %w", row.name, err))
			fmt.Println("failed; the reason follows the last row")
		}
		for _, t := range row.tables(&measured) {
			if t.lines = slices.DeleteFunc(t.lines, func(l tableLine) bool { return l.cells == nil }); len(t.lines) > 0 {
				fmt.Print("\n", t.markdown())
			}
		}
	}
	if err := errors.Join(errs...); err != nil || len(measured.Jobs) > 0 {
		return err
	}
	return fmt.Errorf("no job matches %q", o.jobs)
}

// checkSaved fails now if figures could not be saved later.
func checkSaved() error {
	saved, err := loadFindings(docsDir)
	if err != nil {
		return err
	}
	_, err = documents(docsDir, saved)
	return err
}

func (row row) measure(o options, report func(finding)) error {
	o.pace = pace{cmp.Or(o.turn, row.turn), cmp.Or(o.limit, row.limit), cmp.Or(o.rounds, row.rounds)}
	logs, err := filepath.Abs(filepath.Join("e2e", "logs", "bench-"+row.name))
	if err != nil {
		return err
	}
	r, err := rig.New(logs)
	if err != nil {
		return err
	}
	// This only ends a hang.
	limit := 10*time.Minute + 25*(o.limit+time.Duration(o.rounds)*o.turn)
	ctx, cancel := context.WithTimeoutCause(r.Context(), limit, fmt.Errorf("still running after %v", limit))
	defer cancel()

	fmt.Printf("\nRow %s\n\n", row.name)
	start := time.Now()
	err = row.run(ctx, r, &o, func(f finding) {
		f.Row = row.name
		fmt.Printf("%5.0fs  %s", time.Since(start).Seconds(), f.Job)
		if f.Ratio != nil {
			fmt.Print("  ", target{}.interval(f.Ratio), " in ", f.Rounds, " rounds")
		}
		if f.Syscalls > 0 {
			fmt.Print("  ", f.Syscalls)
		}
		fmt.Println()
		report(f)
	})
	if err != nil {
		r.DumpState()
		return errors.Join(fmt.Errorf("%w\nconsoles and transcript: %s", err, logs), r.Close(true))
	}
	return r.Close(false)
}
