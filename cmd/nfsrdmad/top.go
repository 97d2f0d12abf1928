package main

import (
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"time"

	"github.com/spf13/cobra"

	"github.com/nfsrdma/nfsrdma/internal/ops/activity"
	"github.com/nfsrdma/nfsrdma/internal/ops/admin"
	"github.com/nfsrdma/nfsrdma/internal/ops/top"
)

type topOptions struct {
	interval time.Duration
	count    int
	json     bool
}

func newTopCommand() *cobra.Command {
	var o topOptions
	cmd := onServer(&cobra.Command{
		Use:   "top",
		Short: "Watch who uses the running server, and for what",
		Long: `Show calls, throughput and latency by client, user, export and procedure, and the
busiest directories and files. Latency is the mean time in the server, less the transfer.
A row that 'nfsrdmad limit' has capped is marked.

On a terminal the view is live. The keys c, u, e, p, d and f show one list and a all,
s changes the order, space pauses, and q quits. Piped, or with --count, top prints
plain text after each interval.`,
		Example: `  nfsrdmad top
  nfsrdmad top --count 1 --interval 10s
  nfsrdmad top --json | jq '.clients[0]'`,
		Args: cobra.NoArgs,
	}, o.run)
	f := cmd.Flags()
	f.DurationVar(&o.interval, "interval", time.Second, "`TIME` between reports")
	f.IntVarP(&o.count, "count", "n", 0, "print `N` reports and end (default: go on)")
	f.BoolVar(&o.json, "json", false, "print each report as a line of JSON")
	return cmd
}

func (o *topOptions) run(cmd *cobra.Command, dir string, _ []string) error {
	switch {
	case o.interval < admin.MinInterval || o.interval > admin.MaxInterval:
		return fmt.Errorf("--interval must be from %v to %v", admin.MinInterval, admin.MaxInterval)
	case o.count < 0:
		return errors.New("--count must not be negative")
	}
	// The live view would wait for a server, where a wrong directory deserves an error.
	if _, err := readStatus(cmd.Context(), dir); err != nil {
		return err
	}

	out := cmd.OutOrStdout()
	write := top.Printer(out)
	if o.json {
		write = func(r *activity.Report) error { return json.NewEncoder(out).Encode(r) }
	} else if o.count == 0 && isTerminal(out) && os.Getenv("TERM") != "dumb" {
		if err := top.Run(cmd.Context(), dir, o.interval); err != nil {
			return fmt.Errorf("cannot draw on this terminal: %w; for plain text, use 'nfsrdmad top | cat'", err)
		}
		return nil
	}
	printed := 0
	for report, err := range admin.Watch(cmd.Context(), dir, o.interval) {
		if err == nil {
			err = write(report)
		}
		if printed++; err != nil || printed == o.count {
			return err
		}
	}
	return nil
}
