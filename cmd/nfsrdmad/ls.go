package main

import (
	"bufio"
	"context"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"path"
	"slices"
	"strconv"
	"strings"
	"text/tabwriter"

	"github.com/spf13/cobra"

	"github.com/nfsrdma/nfsrdma/internal/client"
	"github.com/nfsrdma/nfsrdma/internal/nfs/nfsproto"
)

type lsOptions struct {
	remoteOptions
	long, all bool
}

func newLsCommand() *cobra.Command {
	var o lsOptions
	cmd := &cobra.Command{
		Use:   "ls URL",
		Short: "List a directory on a server, without mounting it",
		Long: `Ls lists a directory, or describes a file, one name on each line.
A name that is not plain text is shown in quotes, with escapes.

` + urlHelp,
		Example: "  nfsrdmad ls -l nfs+rdma://server/data",
		Args:    argumentCount(1),
		RunE: o.run(func(cmd *cobra.Command, args []string) error {
			return o.withVolume(cmd.Context(), args[0], func(v *client.Volume, name string) error {
				out := bufio.NewWriter(cmd.OutOrStdout())
				err := o.list(cmd.Context(), out, v, name)
				if err != nil {
					err = fmt.Errorf("%s: %w", v.Name(name), client.Advise(err))
				}
				return errors.Join(err, out.Flush())
			})
		}),
	}
	o.register(cmd, client.DefaultTimeout)
	cmd.Flags().BoolVarP(&o.long, "long", "l", false, "show mode, links, owner, group, size and modification time")
	cmd.Flags().BoolVarP(&o.all, "all", "a", false, "show names that start with a dot")
	return cmd
}

func (o *lsOptions) list(ctx context.Context, out io.Writer, v *client.Volume, name string) error {
	wantsDirectory := strings.HasSuffix(name, "/")
	place, err := v.Locate(ctx, name, !o.long || wantsDirectory)
	if err != nil {
		return err
	}
	file := place.File
	entries := []nfsproto.EntryPlus{{
		Entry: nfsproto.Entry{Name: nfsproto.Name(path.Base(name))},
		File:  file.Handle, Attr: nfsproto.PostOpAttr{Present: true, Attr: file.Attr},
	}}
	switch isDirectory := file.Type == nfsproto.TypeDirectory; {
	case len(file.Handle) == 0:
		return nfsproto.ErrNoEnt
	case isDirectory:
		if entries, err = v.List(ctx, file.Handle); err != nil {
			return err
		}
		if !o.all {
			entries = slices.DeleteFunc(entries, func(e nfsproto.EntryPlus) bool { return e.Name[0] == '.' })
		}
	case wantsDirectory:
		return nfsproto.ErrNotDir
	}
	if o.long {
		return listLong(ctx, out, v, file.Handle, entries)
	}
	for _, e := range entries {
		fmt.Fprintln(out, client.Printable(string(e.Name)))
	}
	return nil
}

// listLong shows what the server refuses to tell as question marks, and goes on.
func listLong(ctx context.Context, out io.Writer, v *client.Volume, dir nfsproto.Handle, entries []nfsproto.EntryPlus) (refusal error) {
	w := tabwriter.NewWriter(out, 0, 0, 0, ' ', tabwriter.AlignRight)
	defer w.Flush() // out keeps its own error
	for _, e := range entries {
		name := client.Printable(string(e.Name))
		file, err := v.Complete(ctx, nfsproto.DirOp{Dir: dir, Name: e.Name}, e.File, e.Attr)
		if err == nil && file.Type == nfsproto.TypeSymlink {
			var target string
			if target, err = v.Readlink(ctx, file.Handle); err == nil {
				name += " -> " + client.Printable(target)
			}
		}
		switch _, refused := errors.AsType[nfsproto.Status](err); {
		case err == nil:
			size := strconv.FormatUint(file.Size, 10)
			if file.FileMode()&fs.ModeDevice != 0 {
				size = fmt.Sprintf("%d,%d", file.Rdev.Major, file.Rdev.Minor)
			}
			fmt.Fprintf(w, "%s\t %d\t %d\t %d\t %s\t %s\t %s\n", lsMode(&file), file.Nlink, file.UID, file.GID, size, file.Mtime.Time().Format("2006-01-02 15:04"), name)
		case !refused || errors.Is(err, client.ErrUnavailable):
			return err
		case !errors.Is(err, nfsproto.ErrNoEnt) && !errors.Is(err, nfsproto.ErrStale): // those were removed meanwhile
			fmt.Fprintf(w, "??????????\t ?\t ?\t ?\t ?\t ?\t %s\n", name)
			refusal = fmt.Errorf("cannot examine %s: %w", name, err)
		}
	}
	return refusal
}

// lsMode spells a type and mode as ls(1) does, which [fs.FileMode] does not.
func lsMode(f *client.File) string {
	const types = "?-dbclsp" // in the order of nfsproto.FileType
	mode := []byte(f.FileMode().Perm().String())
	if mode[0] = types[0]; int(f.Type) < len(types) {
		mode[0] = types[f.Type]
	}
	for i, letters := range [...]string{"Ss", "Ss", "Tt"} {
		if execute := &mode[3*i+3]; f.Mode&(0o4000>>i) != 0 {
			*execute = letters[f.Mode>>(6-3*i)&1]
		}
	}
	return string(mode)
}
