package main

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net/netip"
	"strings"
	"time"

	"github.com/spf13/cobra"

	"github.com/nfsrdma/nfsrdma/internal/client"
)

// pingTimeout is short, since ping is asked whether the server is there now.
const pingTimeout = 10 * time.Second

type pingOptions struct {
	remoteOptions
	count    uint
	interval time.Duration
}

func newPingCommand() *cobra.Command {
	var o pingOptions
	cmd := &cobra.Command{
		Use:   "ping URL",
		Short: "Check that a server answers, and time its round trips",
		Long: `Ping makes NULL calls to the NFS service, and fails if one gets no answer.
It mounts nothing, so the URL needs no path, and HOST alone will do.

` + urlHelp,
		Example: "  nfsrdmad ping nfs+rdma://server",
		Args:    argumentCount(1),
		RunE: o.run(func(cmd *cobra.Command, args []string) error {
			u, err := o.resolve(cmd.Context(), withPath(args[0]))
			if err != nil {
				return err
			}
			c, err := client.Dial(cmd.Context(), u, o.client)
			if err != nil {
				return err
			}
			defer c.Close()
			return o.ping(cmd.Context(), cmd.OutOrStdout(), c)
		}),
	}
	o.register(cmd, pingTimeout)
	cmd.Flags().UintVarP(&o.count, "count", "c", 3, "how many calls to make; 0 goes on until interrupted")
	cmd.Flags().DurationVarP(&o.interval, "interval", "i", 200*time.Millisecond, "the pause between calls")
	return cmd
}

// withPath makes HOST:/ of a host alone.
func withPath(server string) string {
	if addr, err := netip.ParseAddr(server); err == nil && addr.Is6() {
		return "[" + server + "]:/"
	}
	if _, ok := client.ParseHostPath(server + ":/"); ok && !strings.Contains(server, "/") {
		return server + ":/"
	}
	return server
}

func (o *pingOptions) ping(ctx context.Context, out io.Writer, c *client.Client) (err error) {
	fmt.Fprintln(out, "connected to", c.Route())
	var replies uint
	var least, most, sum time.Duration
	for err == nil {
		start, before := time.Now(), c.Stats().Reconnects
		if err = c.Null(ctx); err != nil {
			break
		}
		took := time.Since(start)
		if replies++; replies == 1 {
			least = took
		}
		least, most, sum = min(least, took), max(most, took), sum+took
		note := ""
		if c.Stats().Reconnects != before {
			note = ", after reconnecting"
		}
		fmt.Fprintf(out, "reply %d: %s%s\n", replies, formatLatency(took), note)
		if replies == o.count {
			break
		}
		select {
		case <-time.After(o.interval):
		case <-ctx.Done():
			err = ctx.Err()
		}
	}
	if replies == 0 {
		return err
	}
	fmt.Fprintf(out, "%d answered: min %s, mean %s, max %s\n", replies, formatLatency(least), formatLatency(sum/time.Duration(replies)), formatLatency(most))
	if o.count == 0 && errors.Is(err, context.Canceled) {
		return nil
	}
	return err
}

// formatLatency gives three figures.
func formatLatency(d time.Duration) string {
	unit := time.Nanosecond
	for d >= 1000*unit {
		unit *= 10
	}
	return d.Round(unit).String()
}
