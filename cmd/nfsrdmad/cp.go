package main

import (
	"context"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"strings"
	"syscall"

	"github.com/spf13/cobra"

	"github.com/nfsrdma/nfsrdma/internal/client"
	"github.com/nfsrdma/nfsrdma/internal/client/transfer"
)

type cpOptions struct {
	remoteOptions
	transfer transfer.Options
	quiet    bool
}

func newCpCommand() *cobra.Command {
	var o cpOptions
	cmd := &cobra.Command{
		Use:   "cp SOURCE... TARGET",
		Short: "Copy files to or from a server, without mounting it",
		Long: `Cp copies local files to a URL, or URLs to a local path, by the rules of cp(1).
A file takes its name only once it is complete, so a copy that fails leaves the target as it was.

` + urlHelp,
		Example: `  nfsrdmad cp results.h5 nfs+rdma://server/data/
  nfsrdmad cp -r server:/data/run7 .
  nfsrdmad cp nfs://server/data/notes.txt /dev/stdout`,
		Args: func(_ *cobra.Command, args []string) error {
			if len(args) < 2 {
				return errors.New("cp takes a source and a target, as in 'cp FILE nfs+rdma://HOST/PATH'")
			}
			return nil
		},
		RunE: o.run(func(cmd *cobra.Command, args []string) error {
			return o.copy(cmd.Context(), cmd.ErrOrStderr(), args[:len(args)-1], args[len(args)-1])
		}),
	}
	o.register(cmd, client.DefaultTimeout)
	cmd.Flags().BoolVarP(&o.transfer.Recursive, "recursive", "r", false, "copy directories, and symlinks as symlinks")
	cmd.Flags().BoolVarP(&o.transfer.Preserve, "preserve", "p", false, "keep permissions and modification times")
	cmd.Flags().BoolVarP(&o.quiet, "quiet", "q", false, "show no progress bar")
	return cmd
}

func (o *cpOptions) copy(ctx context.Context, stderr io.Writer, sources []string, target string) error {
	if err := checkDirection(sources, target); err != nil {
		return err
	}
	progress := &byteProgress{out: stderr}
	o.transfer.Umask, o.transfer.IntoDirectory, o.transfer.Report = currentUmask(), len(sources) > 1, progress.report
	if isTerminal(stderr) && !o.quiet && !isTerminalPath(target) {
		o.transfer.Progress = progress
	}
	if isRemote(target) {
		return o.withVolume(ctx, target, func(v *client.Volume, path string) error {
			return copyEach(sources, progress, func(source string) error { return transfer.Upload(ctx, source, v, path, o.transfer) })
		})
	}
	download := func(v *client.Volume, path string) error { return transfer.Download(ctx, v, path, target, o.transfer) }
	return copyEach(sources, progress, func(source string) error { return o.withVolume(ctx, source, download) })
}

// copyEach goes on to the next source after a failure, as cp(1) does.
func copyEach(sources []string, progress *byteProgress, copyOne func(source string) error) (last error) {
	for _, source := range sources {
		err := copyOne(source)
		progress.end(err != nil)
		if err == nil {
			continue
		}
		if last != nil {
			progress.report(last)
		}
		if last = err; transfer.IsFatal(err) {
			break
		}
	}
	return last
}

// isRemote reports whether name is a URL or HOST:/PATH. If a local name is "HOST:", the path leads through that.
func isRemote(name string) bool {
	if _, ok := client.ParseHostPath(name); !ok {
		return client.IsURL(name)
	}
	first, _, _ := strings.Cut(name, "/")
	_, err := os.Lstat(first)
	return err != nil
}

func checkDirection(sources []string, target string) error {
	for _, source := range sources {
		switch from, to := isRemote(source), isRemote(target); {
		case from && to:
			return errors.New("cp cannot copy from one URL to another; copy to this host first")
		case !from && !to:
			return fmt.Errorf("neither %s nor %s is on a server; write the server's side as HOST:/PATH, nfs+rdma://HOST/PATH or nfs://HOST/PATH",
				client.Printable(source), client.Printable(target))
		case client.IsURL(source):
			if _, err := client.ParseURL(source); err != nil {
				return err
			}
		}
	}
	return nil
}

// isTerminalPath reports whether a file is copied to where the bar would be drawn.
func isTerminalPath(target string) bool {
	there, err := os.Stat(target)
	here, stderrErr := os.Stderr.Stat()
	return err == nil && stderrErr == nil && os.SameFile(here, there)
}

// currentUmask changes the mask for a moment, so no file may be made meanwhile.
func currentUmask() fs.FileMode {
	mask := syscall.Umask(0o077)
	syscall.Umask(mask)
	return fs.FileMode(mask)
}
