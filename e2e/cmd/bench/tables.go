package main

import (
	"fmt"
	"math"
	"strconv"
	"strings"
)

// A table is a part of the page, and of what a run prints. A job that has not
// run has no cells.
type table struct {
	name  string // in the page's markers
	head  []string
	lines []tableLine
}

type tableLine struct {
	label string
	cells []string
}

func (t *table) add(label string, cells ...string) {
	t.lines = append(t.lines, tableLine{label, cells})
}

func (t table) markdown() string {
	var b strings.Builder
	fmt.Fprintf(&b, "| %s |\n|%s\n", strings.Join(t.head, " | "), strings.Repeat("---|", len(t.head)))
	for _, line := range t.lines {
		cells := make([]string, len(t.head)-1)
		if copy(cells, line.cells) == 0 {
			cells[0] = "not measured"
		}
		fmt.Fprintf(&b, "| %s | %s |\n", line.label, strings.Join(cells, " | "))
	}
	return b.String()
}

func (r row) tables(all *findings) []table {
	var tables []table
	if len(r.claims) > 0 {
		tables = append(tables, r.ratioTable(all))
	}
	for _, more := range r.more {
		tables = append(tables, more(func(job string) finding { return all.get(r.name, job) }))
	}
	return tables
}

func (r row) ratioTable(all *findings) table {
	t := table{name: r.name, head: []string{"Job", "Ratio (95% interval)", "Target", "Verdict", "Rates"}}
	for _, c := range r.claims {
		if f := all.get(r.name, c.job); f.Ratio == nil {
			t.add(c.label)
		} else {
			t.add(c.label, c.interval(f.Ratio)+f.caveat(), c.String(), c.judge(f.Ratio).markdown(), f.Ratio.rates())
		}
	}
	return t
}

func (t target) interval(r *ratio) string {
	return fmt.Sprintf("%s (%s–%s)", t.show(r.Middle), t.show(r.Low), t.show(r.High))
}

// caveat marks a ratio whose job ended before it was precise.
func (f finding) caveat() string {
	if f.Ratio.precise() || f.Rounds == 0 {
		return ""
	}
	return fmt.Sprintf(", capped at %d rounds", f.Rounds)
}

func (v verdict) markdown() string {
	if v == missed || v == unproven {
		return "**" + string(v) + "**"
	}
	return string(v)
}

func (r *ratio) rates() string {
	if r.Unit == "" {
		return ""
	}
	rates := fmt.Sprintf("%v : %v %s", r.Ours, r.Peer, r.Unit)
	if r.Generator > 0 {
		rates += fmt.Sprintf("; generator %.0f%% busy", float64(r.Generator))
	}
	return rates
}

// String gives three significant digits, at most two of them decimals, with
// commas between thousands.
func (f figure) String() string {
	if f < 999.5 {
		decimals := 2
		for limit := figure(9.995); f >= limit; limit *= 10 {
			decimals--
		}
		return strconv.FormatFloat(float64(f), 'f', decimals, 64)
	}
	step := math.Pow(10, math.Floor(math.Log10(float64(f)))-2)
	text := fmt.Sprintf("%.0f", math.Round(float64(f)/step)*step)
	for i := len(text) - 3; i > 0; i -= 3 {
		text = text[:i] + "," + text[i:]
	}
	return text
}
