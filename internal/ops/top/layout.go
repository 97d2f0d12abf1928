package top

import (
	"fmt"
	"io"
	"slices"
	"strings"
	"time"

	"github.com/rivo/uniseg"

	"github.com/nfsrdma/nfsrdma/internal/ops/activity"
)

const (
	columnWidth = 9
	// minNameWidth is kept at the cost of columns.
	minNameWidth = 22
	// maxNameWidth keeps the figures near their names on a wide terminal.
	maxNameWidth = 80
	ellipsis     = "..."
)

// A line is a row of the screen.
type line struct {
	text    string
	heading bool
}

// A grid lines the figures of a report up.
type grid struct {
	nameWidth, columns int
	seconds            float64
}

func gridFor(r *activity.Report, width int) grid {
	g := grid{columns: min(max((width-minNameWidth)/columnWidth, 1), len(columns)), seconds: r.Seconds}
	g.nameWidth = min(max(width-g.columns*columnWidth, 0), maxNameWidth)
	return g
}

func (g grid) line(name, note string, cell func(*column) string) string {
	if note != "" && len(note) < g.nameWidth {
		note = " " + note
	} else {
		note = ""
	}
	var b strings.Builder
	b.WriteString(fit(name, g.nameWidth-len(note)) + note)
	for i := range g.columns {
		fmt.Fprintf(&b, "%*s", columnWidth, cell(&columns[i]))
	}
	return b.String()
}

func (g grid) row(r *row) line {
	return line{text: g.line(r.name, r.note, func(c *column) string { return c.format(c.value(&r.Counts), g.seconds) })}
}

// table returns a heading and at most room rows.
func (g grid) table(t table, room int) []line {
	title := t.title
	if room < len(t.rows) {
		title = fmt.Sprintf("%s (%d of %d)", title, room, len(t.rows))
	}
	lines := []line{{g.line(title, "", func(c *column) string { return c.title }), true}}
	for i := range min(room, len(t.rows)) {
		lines = append(lines, g.row(&t.rows[i]))
	}
	return lines
}

// fit pads or cuts s to a number of cells. A path loses its start, and all else its end.
func fit(s string, width int) string {
	if excess := uniseg.StringWidth(s) - width; excess > 0 {
		var clusters []string
		for g := uniseg.NewGraphemes(s); g.Next(); {
			clusters = append(clusters, g.Str())
		}
		isPath := strings.HasPrefix(s, "/") || strings.HasPrefix(s, `"/`)
		if isPath {
			slices.Reverse(clusters)
		}
		for excess += len(ellipsis); excess > 0 && len(clusters) > 0; clusters = clusters[:len(clusters)-1] {
			excess -= uniseg.StringWidth(clusters[len(clusters)-1])
		}
		clusters = append(clusters, ellipsis[:min(max(width, 0), len(ellipsis))])
		if isPath {
			slices.Reverse(clusters)
		}
		s = strings.Join(clusters, "")
	}
	return s + strings.Repeat(" ", max(width-uniseg.StringWidth(s), 0))
}

// share deals room rows out to the tables, one at a time, while they want more.
func share(room int, ts []table) []int {
	shares := make([]int, len(ts))
	for dealt := true; dealt; {
		dealt = false
		for i := range ts {
			if room > 0 && shares[i] < len(ts[i].rows) {
				shares[i]++
				room--
				dealt = true
			}
		}
	}
	return shares
}

func summary(r *activity.Report) string {
	t, s := &r.Total, r.Seconds
	text := fmt.Sprintf("%s  %s calls/s, read %s/s, write %s/s, latency %s", r.Time.Local().Format(time.TimeOnly),
		formatCount(t.Calls, s), formatBytes(t.ReadBytes, s), formatBytes(t.WrittenBytes, s), formatLatency(uint64(t.Latency), s))
	if r.Delegations > 0 {
		text += fmt.Sprintf(", delegations %d", r.Delegations)
	}
	if r.Unlisted > 0 {
		text += fmt.Sprintf(", %s calls/s not listed", formatCount(r.Unlisted, s))
	}
	return text
}

// Printer returns a function that writes a report as plain text, with nothing cut off,
// and then an empty line.
func Printer(out io.Writer) func(*activity.Report) error {
	users := userNames{}
	return func(r *activity.Report) error {
		ts := tablesOf(r, users)
		g := grid{nameWidth: minNameWidth, columns: len(columns), seconds: r.Seconds}
		for _, t := range ts {
			for _, row := range t.rows {
				g.nameWidth = max(g.nameWidth, uniseg.StringWidth(row.name+" "+row.note))
			}
		}
		var b strings.Builder
		fmt.Fprintln(&b, summary(r))
		for _, t := range ts {
			if len(t.rows) > 0 {
				for _, l := range g.table(t, len(t.rows)) {
					fmt.Fprintln(&b, l.text)
				}
			}
		}
		_, err := fmt.Fprintln(out, b.String())
		return err
	}
}
