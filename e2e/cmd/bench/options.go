package main

import (
	"errors"
	"flag"
	"fmt"
	"regexp"
	"slices"
	"strings"
	"time"

	"github.com/nfsrdma/nfsrdma/e2e/internal/rig"
)

const defaultFiles = 2000

type options struct {
	rows []row
	jobs *regexp.Regexp
	pace
	files      int
	profiles   string
	serveFlags []string
	save, draw bool
	verbose    bool
}

func parseFlags() (*options, error) {
	var names []string
	for _, r := range rows {
		names = append(names, r.name)
	}
	var o options
	chosen := flag.String("rows", strings.Join(names, ","), "comma-separated `rows`")
	jobs := flag.String("jobs", "", "run only the jobs whose names match this `regexp`")
	serveFlags := flag.String("serve-flags", "", "further `flags` of nfsrdmad serve, separated by spaces")
	flag.IntVar(&o.rounds, "rounds", 0, "turns of each server at each job (default: until the interval is within 10%, or -limit)")
	flag.DurationVar(&o.limit, "limit", 0, "time after which a job ends with a wider interval (default: the row's)")
	flag.DurationVar(&o.turn, "turn", 0, "length of a turn (default: the row's)")
	flag.IntVar(&o.files, "files", defaultFiles, "how many files the rows calls and growth work on; loader has 75 times as many")
	flag.StringVar(&o.profiles, "profiles", "", "write a profile of nfsrdmad for each job to this `directory`; that slows it down")
	flag.BoolVar(&o.save, "save", false, "put each job's figures in "+docsDir+"/"+dataFile+", the page and the chart")
	flag.BoolVar(&o.draw, "draw", false, "measure nothing, and make the page's tables and the chart anew from the saved figures")
	flag.BoolVar(&o.verbose, "v", false, "in the row calls, name the system calls")
	flag.Parse()

	o.serveFlags = strings.Fields(*serveFlags)
	switch {
	case flag.NArg() > 0 || o.rounds != 0 && o.rounds < 2 || o.turn != 0 && o.turn < 100*time.Millisecond || o.files < 1:
		return nil, errors.New("bench takes only flags, with at least 2 rounds, 1 file and turns of 100ms")
	case o.save && o.rounds != 0 && o.rounds < leastRounds:
		return nil, fmt.Errorf("-save takes at least %d rounds", leastRounds)
	case o.save && (o.profiles != "" || len(o.serveFlags) > 0 || o.files != defaultFiles || rig.UseKernelServer()):
		return nil, errors.New("the page is about nfsrdmad as it comes, so -save does not go with -profiles, -serve-flags, -files or the kernel's server")
	}
	for name := range strings.SplitSeq(*chosen, ",") {
		i := slices.Index(names, name)
		if i < 0 {
			return nil, fmt.Errorf("no row is called %q; choose from %s", name, strings.Join(names, ", "))
		}
		o.rows = append(o.rows, rows[i])
	}
	var err error
	o.jobs, err = regexp.Compile(*jobs)
	return &o, err
}
