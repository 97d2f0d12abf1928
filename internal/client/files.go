package client

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io/fs"
	"path"
	"slices"
	"strings"

	"github.com/nfsrdma/nfsrdma/internal/nfs/nfsproto"
)

const (
	maxSymlinks = 40
	listingSize = 64 << 10
	// maxRelistings bounds how often a listing starts again after BAD_COOKIE.
	maxRelistings = 3
)

// A File is a file of any type, as it was when it was looked up.
type File struct {
	Handle nfsproto.Handle
	nfsproto.Attr
}

// FileMode returns the file's type and mode as package fs has them.
func (f *File) FileMode() fs.FileMode {
	mode := fs.FileMode(f.Mode) & fs.ModePerm
	for i, bit := range [...]fs.FileMode{fs.ModeSticky, fs.ModeSetgid, fs.ModeSetuid} {
		if f.Mode&(0o1000<<i) != 0 {
			mode |= bit
		}
	}
	switch f.Type {
	case nfsproto.TypeRegular:
		return mode
	case nfsproto.TypeDirectory:
		return mode | fs.ModeDir
	case nfsproto.TypeSymlink:
		return mode | fs.ModeSymlink
	case nfsproto.TypeBlock:
		return mode | fs.ModeDevice
	case nfsproto.TypeChar:
		return mode | fs.ModeDevice | fs.ModeCharDevice
	case nfsproto.TypeSocket:
		return mode | fs.ModeSocket
	case nfsproto.TypeFIFO:
		return mode | fs.ModeNamedPipe
	}
	return mode | fs.ModeIrregular
}

// Stat looks a name up, and does not follow a symlink.
func (c *Client) Stat(ctx context.Context, where nfsproto.DirOp) (File, error) {
	return c.Complete(ctx, where, nil, nfsproto.PostOpAttr{})
}

// Complete returns the file at where. It asks for the handle or the attributes
// only if an earlier reply has left them out.
func (c *Client) Complete(ctx context.Context, where nfsproto.DirOp, handle nfsproto.Handle, attr nfsproto.PostOpAttr) (_ File, err error) {
	if len(where.Name) > nfsproto.MaxName {
		return File{}, nfsproto.ErrNameTooLong
	}
	if len(handle) == 0 {
		res, err := c.Lookup(ctx, where)
		if err != nil {
			return File{}, err
		}
		handle, attr = res.File, res.Attr
	}
	if !attr.Present {
		attr.Attr, err = c.Getattr(ctx, handle)
	}
	return File{Handle: handle, Attr: attr.Attr}, err
}

// List returns a directory's entries in order of name, each once, without "." and
// "..". No name holds a slash. [Client.Complete] fills in what an entry lacks.
func (c *Client) List(ctx context.Context, dir nfsproto.Handle) ([]nfsproto.EntryPlus, error) {
	page := c.Readdirplus
	entries, err := list(ctx, dir, page)
	if errors.Is(err, nfsproto.ErrNotSupp) {
		page = c.plainPage
		entries, err = list(ctx, dir, page)
	}
	for i := 0; i < maxRelistings && errors.Is(err, nfsproto.ErrBadCookie); i++ {
		entries, err = list(ctx, dir, page)
	}
	entries = slices.DeleteFunc(entries, func(e nfsproto.EntryPlus) bool { return string(e.Name) == "." || string(e.Name) == ".." })
	slices.SortFunc(entries, func(a, b nfsproto.EntryPlus) int { return bytes.Compare(a.Name, b.Name) })
	return slices.CompactFunc(entries, func(a, b nfsproto.EntryPlus) bool { return bytes.Equal(a.Name, b.Name) }), err
}

type pager func(context.Context, nfsproto.ReaddirplusArgs) (nfsproto.ReaddirplusResult, error)

func list(ctx context.Context, dir nfsproto.Handle, page pager) (entries []nfsproto.EntryPlus, err error) {
	args := nfsproto.ReaddirplusArgs{Dir: dir, DirCount: listingSize, MaxCount: listingSize}
	for asked := make(map[nfsproto.Cookie]bool); !asked[args.Cookie]; {
		asked[args.Cookie] = true
		res, err := page(ctx, args)
		if err != nil {
			return nil, err
		}
		if entries = append(entries, res.Entries...); res.EOF {
			return entries, nil
		}
		if n := len(res.Entries); n > 0 {
			args.Cookie, args.Verifier = res.Entries[n-1].Cookie, res.Verifier
		}
	}
	return nil, badReply(errors.New("the listing goes round in a circle"))
}

// plainPage stands in for READDIRPLUS on a server that lacks it.
func (c *Client) plainPage(ctx context.Context, args nfsproto.ReaddirplusArgs) (nfsproto.ReaddirplusResult, error) {
	res, err := c.Readdir(ctx, nfsproto.ReaddirArgs{Dir: args.Dir, Cookie: args.Cookie, Verifier: args.Verifier, Count: args.MaxCount})
	plus := nfsproto.ReaddirplusResult{ListingHead: res.ListingHead, EOF: res.EOF}
	for _, e := range res.Entries {
		plus.Entries = append(plus.Entries, nfsproto.EntryPlus{Entry: e})
	}
	return plus, err
}

// A Place is where a path leads.
type Place struct {
	// Where is a directory and a name in it, which is "." for the export's root.
	Where nfsproto.DirOp
	// Path is the place's own path, with no symlink on the way.
	Path string
	// File has no handle if the directory has no such name.
	File File
}

// Locate follows an absolute path on the server, with its symlinks as far as they
// stay within the export. The last name may be missing. If it is a symlink, it is
// followed only if follow is set.
func (v *Volume) Locate(ctx context.Context, name string, follow bool) (Place, error) {
	root := Place{Where: nfsproto.DirOp{Dir: v.Root.Handle, Name: nfsproto.Name(".")}, Path: v.Path, File: v.Root}
	trail := []Place{root}
	todo, ok := namesBelow(v.Path, path.Clean(name))
	for links := 0; ok && len(todo) > 0; {
		here, next := trail[len(trail)-1], todo[0]
		todo = todo[1:]
		if here.File.Type != nfsproto.TypeDirectory {
			return Place{}, nfsproto.ErrNotDir
		}
		if next == ".." {
			trail = trail[:len(trail)-1]
			ok = len(trail) > 0
			continue
		}
		place := Place{Where: nfsproto.DirOp{Dir: here.File.Handle, Name: nfsproto.Name(next)}, Path: path.Join(here.Path, next)}
		file, err := v.Stat(ctx, place.Where)
		if errors.Is(err, nfsproto.ErrNoEnt) && len(todo) == 0 {
			return place, nil
		}
		if err != nil {
			return Place{}, err
		}
		if place.File = file; file.Type != nfsproto.TypeSymlink || len(todo) == 0 && !follow {
			trail = append(trail, place)
			continue
		}
		if links++; links > maxSymlinks {
			return Place{}, errors.New("too many levels of symbolic links")
		}
		target, err := v.Readlink(ctx, file.Handle)
		if err != nil {
			return Place{}, err
		}
		names := splitPath(target)
		if path.IsAbs(target) {
			trail = trail[:1]
			names, ok = namesBelow(v.Path, target)
		}
		todo = append(names, todo...)
	}
	if !ok {
		return Place{}, fmt.Errorf("leads out of the export %s", Printable(v.Path))
	}
	return trail[len(trail)-1], nil
}

func splitPath(p string) []string {
	return slices.DeleteFunc(strings.Split(p, "/"), func(name string) bool { return name == "" || name == "." })
}

// namesBelow returns the names that lead from root to p, if p starts with root.
func namesBelow(root, p string) (names []string, ok bool) {
	prefix, names := splitPath(root), splitPath(p)
	if len(names) < len(prefix) || !slices.Equal(names[:len(prefix)], prefix) {
		return nil, false
	}
	return names[len(prefix):], true
}
