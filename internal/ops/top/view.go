package top

import (
	"strings"

	"github.com/nfsrdma/nfsrdma/internal/ops/activity"
)

// A view is what the terminal shows, and what the keys have chosen.
type view struct {
	users  userNames
	report *activity.Report // nil until the first one comes
	tables [tables]table
	// notice replaces the summary while there is no current report.
	notice string

	only   int // the one table that is shown, counted from 1; 0 for all
	sortBy int // a column, counted from 1; 0 for the server's order
	paused bool
}

// tableKeys choose all tables, or one.
const tableKeys = "acuepdf"

func (v *view) show(r *activity.Report) {
	if !v.paused {
		v.report, v.tables, v.notice = r, tablesOf(r, v.users), ""
	}
}

func (v *view) press(key rune) {
	switch i := strings.IndexRune(tableKeys, key); {
	case i >= 0:
		v.only = i
	case key == 's':
		v.sortBy = (v.sortBy + 1) % (len(columns) + 1)
	case key == ' ':
		v.paused = !v.paused
	}
}

// lines returns exactly height lines, of which the last is help.
func (v *view) lines(width, height int) []line {
	lines := []line{{text: v.notice}}
	if v.report != nil {
		if v.notice == "" {
			lines[0].text = summary(v.report)
		}
		lines = append(lines, v.body(gridFor(v.report, width), height-2)...)
	}
	lines = append(lines, make([]line, max(height-len(lines), 0))...)[:height]
	if height > 1 {
		lines[height-1] = line{text: v.help()}
	}
	return lines
}

func (v *view) body(g grid, room int) (lines []line) {
	// A table is worth showing only with a row beneath its heading.
	shown := v.tables[:min(max(room/2, 1), tables)]
	if v.only > 0 {
		shown = v.tables[v.only-1 : v.only]
	}
	for i, rows := range share(room-len(shown), shown) {
		t := shown[i]
		if v.sortBy > 0 {
			t = t.sorted(&columns[v.sortBy-1])
		}
		lines = append(lines, g.table(t, rows)...)
	}
	return lines
}

func (v *view) help() string {
	if v.paused {
		return "paused; press space to go on"
	}
	order := "busiest"
	if v.sortBy > 0 {
		order = strings.ToLower(strings.TrimSuffix(columns[v.sortBy-1].title, "/s"))
	}
	return "q:quit a:all c:clients u:users e:exports p:procs d:dirs f:files s:sort (" + order + ")"
}
