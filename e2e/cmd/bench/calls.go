package main

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"path/filepath"
	"slices"
	"time"

	"github.com/nfsrdma/nfsrdma/e2e/internal/rig"
	"github.com/nfsrdma/nfsrdma/internal/client"
	"github.com/nfsrdma/nfsrdma/internal/nfs/nfsproto"
)

const (
	callsDepth    = 16
	smallFileSize = 8 << 10
	// closingTime is enough for the server to close the files that it is done with.
	closingTime = 4 * time.Second
)

// A folder is a directory of numbered files, as a client knows it.
type folder struct {
	*client.Volume
	dir   nfsproto.Handle
	n     int
	files []nfsproto.Handle
}

func (f *folder) name(i int) nfsproto.DirOp { return nthFile(f.dir, i) }

// A callJob makes one call for each file of a folder of its own.
type callJob struct {
	name, label string
	most        figure // system calls
	fs          filesystem
	// contents is what each file starts with. If it is nil, there are no files.
	contents []byte
	// byHandle says that the files are looked up beforehand.
	byHandle bool
	run      func(context.Context, *folder) error
}

var smallFile = make([]byte, smallFileSize)

func eachFile(call func(ctx context.Context, f *folder, i int) error) func(context.Context, *folder) error {
	return func(ctx context.Context, f *folder) error {
		return forEach(f.n, callsDepth, func(i int) error { return call(ctx, f, i) })
	}
}

func errorOf[T any](_ T, err error) error { return err }

var callJobs = []callJob{
	{"create", "CREATE", 11, xfs, nil, false, eachFile(func(ctx context.Context, f *folder, i int) error {
		attr := nfsproto.SetAttr{Mode: nfsproto.Some[nfsproto.Mode](0o644)}
		return errorOf(f.Create(ctx, nfsproto.CreateArgs{Where: f.name(i), How: nfsproto.Unchecked, Attr: attr}))
	})},
	{"commit", "COMMIT", 4, xfs, smallFile, true, eachFile(func(ctx context.Context, f *folder, i int) error {
		return errorOf(f.Commit(ctx, nfsproto.RangeArgs{File: f.files[i]}))
	})},
	{"setattr", "SETATTR", 8, xfs, smallFile, true, eachFile(func(ctx context.Context, f *folder, i int) error {
		attr := nfsproto.SetAttr{Mode: nfsproto.Some[nfsproto.Mode](0o640)}
		return errorOf(f.Setattr(ctx, nfsproto.SetattrArgs{File: f.files[i], Attr: attr}))
	})},
	{"remove", "REMOVE", 9, xfs, smallFile, true, eachFile(func(ctx context.Context, f *folder, i int) error {
		return errorOf(f.Remove(ctx, f.name(i)))
	})},
	{"lookup", "LOOKUP", 5, xfs, smallFile, false, eachFile(func(ctx context.Context, f *folder, i int) error {
		return errorOf(f.Lookup(ctx, f.name(i)))
	})},
	{"access", "ACCESS", 5, xfs, smallFile, true, eachFile(func(ctx context.Context, f *folder, i int) error {
		return errorOf(f.Access(ctx, nfsproto.AccessArgs{File: f.files[i], Access: fileRights}))
	})},
	{"getattr", "GETATTR", 3, xfs, smallFile, true, eachFile(func(ctx context.Context, f *folder, i int) error {
		return errorOf(f.Getattr(ctx, f.files[i]))
	})},
	{"read", "first READ", 6, xfs, smallFile, true, eachFile(func(ctx context.Context, f *folder, i int) error {
		return errorOf(f.Read(ctx, f.files[i], 0, make([]byte, smallFileSize)))
	})},
	// It is the last on its server, which keeps the files open for a COMMIT.
	{"write", "first WRITE", 6, xfs, []byte{}, true, eachFile(func(ctx context.Context, f *folder, i int) error {
		return errorOf(f.Write(ctx, f.files[i], 0, smallFile, nfsproto.Unstable))
	})},
	{"readdirplus", "READDIRPLUS, for each entry", 2.5, ext4, smallFile, false, func(ctx context.Context, f *folder) error {
		entries, err := f.List(ctx, f.dir)
		entries = slices.DeleteFunc(entries, func(e nfsproto.EntryPlus) bool { return len(e.File) == 0 })
		if err == nil && len(entries) != f.n {
			err = fmt.Errorf("%d of %d files are listed with a handle", len(entries), f.n)
		}
		return err
	}},
}

// fileRights is what Linux's client asks about a regular file.
const fileRights = nfsproto.AccessRead | nfsproto.AccessModify | nfsproto.AccessExtend | nfsproto.AccessExecute

func countCalls(ctx context.Context, r *rig.Rig, o *options, report func(finding)) error {
	var errs []error
	for _, fs := range []filesystem{xfs, ext4} {
		jobs := slices.DeleteFunc(slices.Clone(callJobs), func(j callJob) bool { return j.fs != fs || !o.jobs.MatchString(j.name) })
		if len(jobs) == 0 {
			continue
		}
		errs = append(errs, onDisk(ctx, r, fs, func(dir string) error {
			return withNativeServer(ctx, r, o, "calls-"+jobs[0].name, dir, func(s *nativeServer) error { return s.countCalls(ctx, o, jobs, report) })
		}))
	}
	return errors.Join(errs...)
}

func (s *nativeServer) countCalls(ctx context.Context, o *options, jobs []callJob, report func(finding)) error {
	v, err := s.open(ctx, overTCP)
	if err != nil {
		return err
	}
	defer v.Close()
	folders := make([]*folder, len(jobs))
	for i, j := range jobs {
		if folders[i], err = j.prepare(ctx, v, o.files); err != nil {
			return fmt.Errorf("prepare %s: %w", j.name, err)
		}
	}
	left, err := s.awaitCloses()
	if err != nil {
		return err
	}
	for i, j := range jobs {
		if left > 0 {
			return fmt.Errorf("the server still has %d files open before %s", left, j.name)
		}
		counts, err := s.tracing(func() (err error) {
			if err = j.run(ctx, folders[i]); err == nil {
				left, err = s.awaitCloses()
			}
			return err
		})
		if err != nil {
			return fmt.Errorf("%s: %w", j.name, err)
		}
		counts["close"] += left
		total := 0
		for _, n := range counts {
			total += n
		}
		report(finding{Job: j.name, Syscalls: figure(total) / figure(o.files)})
		if o.verbose {
			fmt.Println(breakdown(counts, o.files))
		}
	}
	return nil
}

func (j callJob) prepare(ctx context.Context, v *client.Volume, n int) (*folder, error) {
	existing := n
	if j.contents == nil {
		existing = 0
	}
	if err := makeFiles(filepath.Join(v.Path, j.name), existing, j.contents); err != nil {
		return nil, err
	}
	dir, err := v.Stat(ctx, nfsproto.DirOp{Dir: v.Root.Handle, Name: nfsproto.Name(j.name)})
	f := &folder{Volume: v, dir: dir.Handle, n: n, files: make([]nfsproto.Handle, n)}
	if err != nil || !j.byHandle {
		return f, err
	}
	return f, forEach(n, callsDepth, func(i int) error {
		file, err := v.Stat(ctx, f.name(i))
		f.files[i] = file.Handle
		return err
	})
}

// awaitCloses waits for at most closingTime, and returns how many of the export's files are then open.
func (s *nativeServer) awaitCloses() (int, error) {
	for end := time.Now().Add(closingTime); ; time.Sleep(closingTime / 20) {
		if n, err := s.openFiles(s.Dir); err != nil || n == 0 || time.Now().After(end) {
			return n, err
		}
	}
}

// breakdown lists the system calls for one call, the most frequent first.
func breakdown(counts map[string]int, calls int) string {
	names := slices.Sorted(maps.Keys(counts))
	slices.SortStableFunc(names, func(a, b string) int { return counts[b] - counts[a] })
	text := "       "
	for _, name := range names {
		if each := float64(counts[name]) / float64(calls); each >= 0.01 {
			text += fmt.Sprintf(" %s=%.2f", name, each)
		}
	}
	return text
}

func callsTable(get func(job string) finding) table {
	t := table{name: "calls", head: []string{"Call", "System calls", "Target", "Verdict"}}
	for _, j := range callJobs {
		if n := get(j.name).Syscalls; n == 0 {
			t.add(j.label)
		} else {
			v := met
			if n > j.most {
				v = missed
			}
			t.add(j.label, n.String(), fmt.Sprintf("≤ %g", j.most), v.markdown())
		}
	}
	return t
}
