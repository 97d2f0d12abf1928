package main

import (
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"slices"
	"strconv"

	"golang.org/x/sys/unix"

	"github.com/nfsrdma/nfsrdma/e2e/internal/rig"
	"github.com/nfsrdma/nfsrdma/internal/client"
	"github.com/nfsrdma/nfsrdma/internal/nfs/nfsproto"
	"github.com/nfsrdma/nfsrdma/oncrpc"
)

const (
	loaderGanesha, loaderRoot = "ganesha", "root"
	// loaderScale times the option files is what each side reads: 150,000 by default.
	loaderScale    = 75
	loaderFileSize = 4 << 10
)

// A loader goes round the files of a directory, a share in each turn, with the
// calls of a Linux client that has not seen them.
type loader struct {
	*meter
	url    string
	dir    string
	caller *oncrpc.Credential
	// settle, if set, waits for work that the server has put off.
	settle func() (int, error)
}

func measureLoader(ctx context.Context, r *rig.Rig, o *options, report func(finding)) error {
	if !slices.ContainsFunc([]string{loaderGanesha, loaderRoot}, o.jobs.MatchString) {
		return nil
	}
	return onDisk(ctx, r, ext4, func(dir string) error {
		dirs, n := sidesOf(dir), loaderScale*o.files
		for _, dir := range dirs {
			if err := makeFiles(dir, n, smallFile[:loaderFileSize]); err != nil {
				return err
			}
		}
		if _, err := r.Host.Run(ctx, "sync", "--file-system", dir); err != nil {
			return err
		}
		compare := func(job string, o *options, other func(*nativeServer) (loader, error)) error {
			if !o.jobs.MatchString(job) {
				return nil
			}
			return withNativeServer(ctx, r, o, "loader-"+job, dir, func(s *nativeServer) error {
				second, err := other(s)
				if err != nil {
					return err
				}
				samples, err := o.alternate([2]contender{s.loader(dirs[ours], asUser).contender(ctx, n), second.contender(ctx, n)}, sample.perCPU)
				if err == nil {
					report(resultOf(job, "files/CPU s", samples, sample.perCPU).finding())
				}
				return err
			})
		}
		unsquashed := *o
		unsquashed.serveFlags = append(slices.Clone(o.serveFlags), "--no-root-squash")
		rootErr := compare(loaderRoot, &unsquashed, func(s *nativeServer) (loader, error) { return s.loader(dirs[peer], asRoot), nil })
		return errors.Join(rootErr, compare(loaderGanesha, o, func(*nativeServer) (loader, error) {
			t, err := startGanesha(ctx, r.Host, dirs[peer])
			url := fmt.Sprintf("nfs://%s:%d%s?mountport=%d", t.Addr, t.TCPPort, t.Dir, t.MountPort)
			return loader{meter: t.meter, url: url, dir: t.Dir, caller: asUser}, err
		}))
	})
}

func (s *nativeServer) loader(dir string, caller *oncrpc.Credential) loader {
	return loader{s.meter, fmt.Sprintf("nfs://%s%s", s.Node.Addr, s.Dir), dir, caller, s.awaitCloses}
}

// contender counts a file as a call.
func (l loader) contender(ctx context.Context, files int) contender {
	next, share := 0, files/leastRounds
	return func() (sample, error) {
		v, err := openVolume(ctx, l.url, l.caller)
		if err != nil {
			return sample{}, err
		}
		defer v.Close()
		dir, err := v.Locate(ctx, l.dir, true)
		if err != nil {
			return sample{}, err
		}
		first := next
		next += share
		// A host may reclaim idle pages although it has memory to spare, and both servers would then time the disk.
		for i := range share {
			if err := cacheFile(filepath.Join(l.dir, strconv.Itoa((first+i)%files))); err != nil {
				return sample{}, err
			}
		}
		return l.during(func() (float64, error) {
			err := forEach(share, callsDepth, func(i int) error { return loadFile(ctx, v, nthFile(dir.File.Handle, (first+i)%files)) })
			if err == nil && l.settle != nil {
				_, err = l.settle()
			}
			return float64(share), err
		})
	}
}

// cacheFile leaves the change of the file's atime to the server.
func cacheFile(path string) error {
	f, err := os.OpenFile(path, os.O_RDONLY|unix.O_NOATIME, 0)
	if err != nil {
		return err
	}
	_, err = io.Copy(io.Discard, f)
	return errors.Join(err, f.Close())
}

func loadFile(ctx context.Context, v *client.Volume, name nfsproto.DirOp) error {
	found, err := v.Lookup(ctx, name)
	if err != nil {
		return err
	}
	if _, err := v.Access(ctx, nfsproto.AccessArgs{File: found.File, Access: fileRights}); err != nil {
		return err
	}
	if _, err := v.Getattr(ctx, found.File); err != nil {
		return err
	}
	return readAll(ctx, v, found.File, 0, make([]byte, loaderFileSize))
}

// readAll fails unless one READ fills buf.
func readAll(ctx context.Context, v *client.Volume, file nfsproto.Handle, offset uint64, buf []byte) error {
	res, err := v.Read(ctx, file, offset, buf)
	if err == nil && int(res.Count) != len(buf) {
		err = fmt.Errorf("a READ gave %d of %d bytes", res.Count, len(buf))
	}
	return err
}
