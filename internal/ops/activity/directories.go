package activity

import (
	"cmp"
	"maps"
	"math/rand/v2"
	"path"
	"slices"
	"strings"

	"github.com/nfsrdma/nfsrdma/internal/storage/localfs"
)

const (
	// maxDirectories is the number of directories in a report.
	maxDirectories = 50
	// maxGathered bounds the files, and the directories, that a watch keeps until its next report.
	maxGathered = 4096
	// A directory with a part of 1/notable of the load is not merged into its parent.
	notable = 20
)

// A Directory is the calls on a directory and on its files.
type Directory struct {
	// Path is empty for the files of the export whose names the server does not know.
	Path   string `json:"path,omitempty"`
	Export string `json:"export"`
	// Subdirectories says that the counts include those beneath it that have no row.
	Subdirectories bool `json:"with_subdirectories,omitempty"`
	Counts
}

// A fileSample stands for all the files that a [fileTable] had no room for. Each entry has the
// calls of several files, and the handle of one of them, drawn by their load. So the sum
// is exact, and that of any directory is right on average (Ting's unbiased Space-Saving).
type fileSample fileTable

func (s *fileSample) add(e *fileEntry) {
	set := (*fileTable)(s).setOf(e.handle.Bytes())
	into := &set[0]
	for i := range set {
		if set[i].handle == e.handle {
			into = &set[i]
			break
		}
		if set[i].load() < into.load() {
			into = &set[i]
		}
	}
	if into.add(&e.callSum); rand.Uint64N(into.load()) < e.load() {
		into.handle, into.served = e.handle, true
	}
}

type directoryKey struct {
	export localfs.ExportID
	path   string
}

func (a directoryKey) compare(b directoryKey) int {
	return cmp.Or(strings.Compare(a.path, b.path), cmp.Compare(a.export, b.export))
}

// A fileName is what [Names.File] returns.
type fileName struct {
	path  string
	inode uint64
}

// gathered is the files and directories of a report that is under way.
type gathered struct {
	files       grouping[localfs.Handle]
	names       map[localfs.Handle]fileName
	directories grouping[directoryKey]
}

// Gather names the files that have been used so far. The server forgets a name within seconds,
// so call it each second between reports. It must not overlap with them.
func (w *Watch) Gather() {
	g := &w.gathered
	if g.files == nil {
		*g = gathered{grouping[localfs.Handle]{}, map[localfs.Handle]fileName{}, grouping[directoryKey]{}}
	}
	files, sampled := grouping[localfs.Handle]{}, grouping[localfs.Handle]{}
	for i := range w.shards {
		w.shards[i].takeFiles(files, sampled)
	}
	for h, sum := range files {
		g.files.add(h, sum)
		sampled.add(h, sum)
	}
	for h, sum := range sampled {
		name := g.names[h]
		if name.path == "" {
			name.path, name.inode = w.names.File(&h)
			g.names[h] = name
		}
		dir := name.path
		if dir != "" && h.Type() != localfs.Directory {
			dir = path.Dir(dir)
		}
		g.directories.add(directoryKey{h.Export(), dir}, sum)
	}
	for _, h := range g.files.busiest(compareHandles)[min(len(g.files), maxGathered):] {
		delete(g.files, h)
	}
	maps.DeleteFunc(g.names, func(h localfs.Handle, _ fileName) bool { return g.files[h] == nil })
	w.foldDirectories()
}

// foldDirectories bounds the directories, by leaving the calls of the least busy without a name.
func (w *Watch) foldDirectories() {
	all := w.gathered.directories
	for _, key := range all.busiest(directoryKey.compare)[min(len(all), maxGathered):] {
		sum := all[key]
		delete(all, key)
		all.add(directoryKey{export: key.export}, sum)
	}
}

func compareHandles(a, b localfs.Handle) int { return slices.Compare(a.Bytes(), b.Bytes()) }

// takeFiles returns those lists of a report.
func (w *Watch) takeFiles() ([]File, []Directory) {
	w.Gather()
	g := w.gathered
	w.gathered = gathered{}
	files := rank(g.files, maxFiles, compareHandles, func(h localfs.Handle, c Counts) File {
		return File{Printable(g.names[h].path), Printable(w.names.Export(h.Export())), g.names[h].inode, c}
	})
	merged := mergeSubdirectories(g.directories)
	return files, rank(g.directories, maxDirectories, directoryKey.compare, func(k directoryKey, c Counts) Directory {
		return Directory{Printable(k.path), Printable(w.names.Export(k.export)), merged[k], c}
	})
}

// mergeSubdirectories shortens a list that is too long for a report, as that of a data set with a
// directory for each class is. Wherever half a report's worth of minor directories lie
// beneath one, the deepest such takes their calls. It returns those that did.
func mergeSubdirectories(all grouping[directoryKey]) map[directoryKey]bool {
	var total uint64
	for _, sum := range all {
		total += sum.load()
	}
	merged, beneath := map[directoryKey]bool{}, map[directoryKey][]directoryKey{}
	for key, sum := range all {
		for above := key; sum.load() < total/notable && path.IsAbs(above.path) && above.path != "/"; {
			above.path = path.Dir(above.path)
			beneath[above] = append(beneath[above], key)
		}
	}
	longestFirst := func(a, b directoryKey) int { return cmp.Or(len(b.path)-len(a.path), a.compare(b)) }
	for _, parent := range slices.SortedFunc(maps.Keys(beneath), longestFirst) {
		minor := slices.DeleteFunc(beneath[parent], func(key directoryKey) bool { return all[key] == nil || merged[key] })
		if len(all) <= maxDirectories || len(minor) < maxDirectories/2 {
			continue
		}
		for _, key := range minor {
			all.add(parent, all[key])
			delete(all, key)
		}
		merged[parent] = true
	}
	return merged
}
