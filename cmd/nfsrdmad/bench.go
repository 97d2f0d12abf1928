package main

import (
	"cmp"
	"errors"
	"fmt"
	"math"
	"regexp"
	"strconv"
	"strings"
	"time"

	"github.com/spf13/cobra"

	"github.com/nfsrdma/nfsrdma/internal/client"
	"github.com/nfsrdma/nfsrdma/internal/client/load"
	"github.com/nfsrdma/nfsrdma/internal/nfs/nfsproto"
)

const mebibyte = 1 << 20

// These keep a slip of the finger from taking all of this host's memory.
const (
	maxBenchDepth   = 1024
	maxBenchCalls   = 1 << 16
	maxBenchBuffers = 4 << 30
)

type benchOptions struct {
	remoteOptions
	load.Config
	size, fileSize byteCount
	json           bool
}

func newBenchCommand() *cobra.Command {
	o := benchOptions{size: mebibyte, fileSize: 256 * mebibyte}
	cmd := &cobra.Command{
		Use:   "bench URL",
		Short: "Measure any NFSv3 server's rate and latency",
		Long: `Bench repeats one operation on a scratch file, which it makes in the URL's directory and removes.
If the URL names an existing file, bench reads that, and writes nothing.
Unless the file is larger than the server's memory, or writes are made with --sync,
it measures the server and the network, not the disk.

` + urlHelp,
		Example: `  nfsrdmad bench nfs+rdma://server/data
  nfsrdmad bench --op write --size 4k --depth 32 --connections 4 nfs+rdma://server/data
  nfsrdmad bench --random --size 128k server:/datasets/train.tar
  nfsrdmad bench --op getattr --depth 1 --json nfs://server/data`,
		Args: argumentCount(1),
		RunE: o.run(func(cmd *cobra.Command, args []string) error {
			if err := o.check(cmd); err != nil {
				return err
			}
			o.client.RDMA.Credits = o.Depth
			return o.withVolume(cmd.Context(), args[0], func(v *client.Volume, dir string) error { return o.bench(cmd, v, dir) })
		}),
	}
	o.register(cmd, client.DefaultTimeout)
	f := cmd.Flags()
	f.Var(newChoiceFlag(&o.Operation, load.Read, load.Write, load.Getattr, load.Null), "op", "the operation")
	f.Var(&o.size, "size", "`BYTES` in each read or write, as in 4096, 4k or 1M")
	f.Var(&o.fileSize, "file-size", "`BYTES` in the scratch file; of an existing file, read only that many")
	f.BoolVar(&o.Random, "random", false, "read or write at random offsets")
	f.BoolVar(&o.Sync, "sync", false, "make each write reach stable storage")
	f.IntVar(&o.Depth, "depth", 8, "`N` calls at once on each connection")
	f.IntVar(&o.Connections, "connections", 1, "`N` connections")
	f.DurationVar(&o.Duration, "duration", 5*time.Second, "measure for `TIME`")
	f.BoolVar(&o.json, "json", false, "print the result as JSON")
	return cmd
}

func (o *benchOptions) check(cmd *cobra.Command) error {
	if !o.Operation.MovesData() {
		for _, name := range []string{"size", "file-size", "random"} {
			if cmd.Flags().Changed(name) {
				return fmt.Errorf("--%s goes with --op read or --op write", name)
			}
		}
		o.size, o.fileSize = 0, 0
	}
	o.Size, o.FileSize = int(o.size), int64(o.fileSize)
	switch {
	case o.Sync && o.Operation != load.Write:
		return errors.New("--sync goes with --op write")
	case o.Duration <= 0:
		return errors.New("--duration must be more than zero, as in --duration 5s")
	case o.Depth < 1 || o.Depth > maxBenchDepth:
		return fmt.Errorf("--depth must be from 1 to %d", maxBenchDepth)
	case o.Connections < 1 || o.Connections > maxBenchCalls/o.Depth:
		return fmt.Errorf("at this depth, --connections must be from 1 to %d", maxBenchCalls/o.Depth)
	case o.fileSize < o.size:
		return errors.New("--file-size must be at least --size")
	case o.Size > maxBenchBuffers/o.Depth/o.Connections:
		return fmt.Errorf("the calls in progress would hold more than %v; lower --size, --depth or --connections", byteCount(maxBenchBuffers))
	}
	return nil
}

// takeFile makes the run use the file that has the name, if there is one.
func (o *benchOptions) takeFile(cmd *cobra.Command, v *client.Volume, name string) error {
	if o.Operation == load.Null {
		return nil
	}
	place, err := v.Locate(cmd.Context(), name, true)
	if err != nil {
		return fmt.Errorf("%s: %w", v.Name(name), client.Advise(err))
	}
	if place.File.Type != nfsproto.TypeRegular {
		return nil
	}
	if o.Operation == load.Write {
		return fmt.Errorf("%s is a file, which writing would destroy; name a directory, in which a scratch file is made", v.Name(name))
	}
	if o.File = place.File.Handle; o.Operation != load.Read {
		return nil
	}
	size := int64(min(place.File.Size, math.MaxInt64))
	if size < int64(o.Size) {
		return fmt.Errorf("%s has %d bytes, which is less than one read; lower --size, or name a larger file", v.Name(name), size)
	}
	if !cmd.Flags().Changed("file-size") || size < o.FileSize {
		o.FileSize = size
	}
	return nil
}

func (o *benchOptions) bench(cmd *cobra.Command, v *client.Volume, dir string) error {
	if err := o.takeFile(cmd, v, dir); err != nil {
		return err
	}
	stderr := cmd.ErrOrStderr()
	if isTerminal(stderr) {
		fmt.Fprint(stderr, "preparing")
		o.Progress = benchProgress(stderr, o.Duration)
	}
	res, err := load.Run(cmd.Context(), v, dir, o.Config)
	if o.Progress != nil {
		fmt.Fprint(stderr, eraseLine)
	}
	// A script must not take the figures of a broken run for a result.
	if err != nil && (o.json || res.Calls == 0) {
		return err
	}
	write := writeBenchText
	if o.json {
		write = writeBenchJSON
	}
	return cmp.Or(write(cmd.OutOrStdout(), v.Route(), &o.Config, &res), err)
}

// A byteCount is a flag whose units are powers of 1024.
type byteCount int64

var byteCountForm = regexp.MustCompile(`^(?i)(\d+) ?(?:([kmgt])i?)?b?$`)

func (*byteCount) Type() string { return "bytes" }

func (n byteCount) String() string {
	unit := 0
	for ; n >= 1024 && n%1024 == 0 && unit < 4; unit++ {
		n /= 1024
	}
	return fmt.Sprintf("%d %s", int64(n), [...]string{"B", "KiB", "MiB", "GiB", "TiB"}[unit])
}

func (n *byteCount) Set(text string) error {
	if m := byteCountForm.FindStringSubmatch(text); m != nil {
		shift := 10 * strings.Index(" kmgt", strings.ToLower(m[2]))
		if count, err := strconv.ParseInt(m[1], 10, 63-shift); err == nil && count > 0 {
			*n = byteCount(count << shift)
			return nil
		}
	}
	return errors.New("give a whole number above zero, as in 4096, 4k, 1M or 2G")
}
