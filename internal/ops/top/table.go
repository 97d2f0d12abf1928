// Package top shows a server's activity, live on a terminal or as plain text.
package top

import (
	"cmp"
	"fmt"
	"os/user"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/nfsrdma/nfsrdma/internal/ops/activity"
	"github.com/nfsrdma/nfsrdma/internal/ops/limit"
	"github.com/nfsrdma/nfsrdma/oncrpc"
)

// A table is one of a report's lists.
type table struct {
	title string
	rows  []row
}

type row struct {
	// The end of name may be cut off, unless it is a path. note shows whole, or not at all.
	name, note string
	activity.Counts
}

// tables is the number of lists.
const tables = 6

// userNames remembers the names of users, since a look-up can be slow.
type userNames map[oncrpc.UID]string

// maxUserNames bounds them: a client can claim any id.
const maxUserNames = 4096

func (names userNames) of(uid *oncrpc.UID) string {
	if uid == nil {
		return "anonymous"
	}
	if name, ok := names[*uid]; ok {
		return name
	}
	name := strconv.FormatUint(uint64(*uid), 10)
	if len(names) < maxUserNames {
		if u, err := user.LookupId(name); err == nil {
			name += " " + activity.Printable(u.Username)
		}
		names[*uid] = name
	}
	return name
}

func tablesOf(r *activity.Report, users userNames) [tables]table {
	return [...]table{
		tableOf("CLIENT", r.Clients, func(c activity.Client) row {
			return row{strings.TrimSpace(c.Address.String() + " " + c.Name), withCap(c.Transport, c.Cap), c.Counts}
		}),
		tableOf("USER", r.Users, func(u activity.User) row {
			return row{strings.TrimSpace(users.of(u.UID) + " " + u.Principal), withCap(u.Flavor, u.Cap), u.Counts}
		}),
		tableOf("EXPORT", r.Exports, func(e activity.Export) row { return row{e.Path, withCap("", e.Cap), e.Counts} }),
		tableOf("PROCEDURE", r.Procedures, func(p activity.Procedure) row { return row{p.Name, p.Program + p.Version, p.Counts} }),
		tableOf("DIRECTORY", r.Directories, func(d activity.Directory) row {
			if d.Subdirectories {
				return row{d.Path, "and below", d.Counts}
			}
			return row{name: cmp.Or(d.Path, d.Export+" (unnamed files)"), Counts: d.Counts}
		}),
		tableOf("FILE", r.Files, func(f activity.File) row {
			return row{name: cmp.Or(f.Path, fmt.Sprintf("%s (inode %d)", f.Export, f.Inode)), Counts: f.Counts}
		}),
	}
}

// withCap marks the note of a row that has a cap.
func withCap(note string, c *limit.Cap) string {
	if c == nil {
		return note
	}
	return strings.TrimSpace("[capped] " + note)
}

func tableOf[T any](title string, items []T, convert func(T) row) table {
	t := table{title: title}
	for _, item := range items {
		t.rows = append(t.rows, convert(item))
	}
	return t
}

// A column is a figure of every row.
type column struct {
	title  string
	value  func(*activity.Counts) uint64
	format func(value uint64, seconds float64) string
}

// columns is in the order in which a narrow terminal keeps them.
var columns = [...]column{
	{"CALLS/s", func(c *activity.Counts) uint64 { return c.Calls }, formatCount},
	{"READ/s", func(c *activity.Counts) uint64 { return c.ReadBytes }, formatBytes},
	{"WRITE/s", func(c *activity.Counts) uint64 { return c.WrittenBytes }, formatBytes},
	{"LATENCY", func(c *activity.Counts) uint64 { return uint64(c.Latency) }, formatLatency},
	{"ERRORS/s", func(c *activity.Counts) uint64 { return c.Errors }, formatCount},
}

// sorted returns the rows with the highest in a column first.
func (t table) sorted(by *column) table {
	t.rows = slices.SortedStableFunc(slices.Values(t.rows), func(a, b row) int { return cmp.Compare(by.value(&b.Counts), by.value(&a.Counts)) })
	return t
}

func formatCount(n uint64, seconds float64) string {
	rate := float64(n) / seconds
	if n > 0 && rate < 10 {
		return strconv.FormatFloat(rate, 'f', 1, 64)
	}
	return strconv.FormatFloat(rate, 'f', 0, 64)
}

func formatBytes(n uint64, seconds float64) string {
	if n == 0 {
		return "0"
	}
	return scaled(float64(n)/seconds, 1024, "B", "KiB", "MiB", "GiB", "TiB")
}

func formatLatency(nanoseconds uint64, _ float64) string {
	if nanoseconds == 0 {
		return "-"
	}
	return scaled(float64(nanoseconds)/float64(time.Microsecond), 1000, "us", "ms", "s")
}

// scaled gives three figures of v, in the first unit in which that is enough.
func scaled(v, step float64, units ...string) string {
	for v >= 999.5 && len(units) > 1 {
		v, units = v/step, units[1:]
	}
	decimals := 0
	switch {
	case v < 9.995:
		decimals = 2
	case v < 99.95:
		decimals = 1
	}
	return strconv.FormatFloat(v, 'f', decimals, 64) + " " + units[0]
}
