package doctor

import (
	"fmt"
	"io"
	"slices"
	"strings"

	"github.com/dustin/go-humanize/english"
	"github.com/mitchellh/go-wordwrap"
)

// A Printer writes a report for people: first each check as it ends, and then
// the findings.
type Printer struct {
	Out io.Writer
	// Width is where sentences are wrapped. Commands never are.
	Width  int
	Colour bool
}

// A style is a parameter of the terminal's Select Graphic Rendition.
type style string

const (
	bold    style = "1"
	faint   style = "2"
	command style = "36"
)

var marks = map[Status]struct {
	word  string
	style style
}{OK: {"ok", "32"}, Skipped: {"--", faint}, Warning: {"warn", "1;33"}, Problem: {"FAIL", "1;31"}}

const (
	markWidth = 6
	nameWidth = 20
)

func (p *Printer) styled(s style, text string) string {
	if !p.Colour {
		return text
	}
	return "\x1b[" + string(s) + "m" + text + "\x1b[0m"
}

func (p *Printer) mark(s Status) string {
	m := marks[s]
	return p.styled(m.style, m.word) + strings.Repeat(" ", markWidth-len(m.word))
}

// wrap breaks text into lines that begin at column indent, which the first has reached.
func (p *Printer) wrap(indent int, text string) string {
	lines := wordwrap.WrapString(text, uint(p.Width-indent))
	return strings.ReplaceAll(lines, "\n", "\n"+strings.Repeat(" ", indent))
}

// Title opens the report.
func (p *Printer) Title(text string) { fmt.Fprintf(p.Out, "%s\n\n", p.styled(bold, plain(text))) }

// Check writes the line of one check.
func (p *Printer) Check(c Check) {
	text := fmt.Sprintf("%-*s%s", nameWidth, c.Name, p.wrap(markWidth+nameWidth, c.Detail))
	if c.Status == Skipped {
		text = p.styled(faint, text)
	}
	fmt.Fprintln(p.Out, p.mark(c.Status)+text)
}

// Conclude writes the findings, with the problems first, and the verdict.
func (p *Printer) Conclude(r *Report) {
	margin := strings.Repeat(" ", markWidth)
	var totals []string
	for _, severity := range []Status{Problem, Warning} {
		findings := slices.DeleteFunc(slices.Clone(r.Findings), func(f Finding) bool { return f.Severity != severity })
		for _, f := range findings {
			fmt.Fprintf(p.Out, "\n%s%s\n%s%s\n", p.mark(severity), p.styled(bold, string(f.ID)), margin, p.wrap(markWidth, f.Cause))
			for _, fix := range f.Fixes {
				fmt.Fprintf(p.Out, "\n%s%s\n", margin, p.wrap(markWidth, fix.Advice+":"))
				for _, c := range fix.Commands {
					fmt.Fprintf(p.Out, "%s    %s\n", margin, p.styled(command, c))
				}
			}
		}
		if len(findings) > 0 {
			totals = append(totals, english.Plural(len(findings), string(severity), ""))
		}
	}
	verdict := p.styled(bold, "Found nothing wrong.")
	if len(totals) > 0 {
		verdict = p.styled(bold, "Found "+enumerate(totals)+".") + " The commands need root."
	}
	if r.Mount != "" {
		verdict += " To mount:\n    " + p.styled(command, r.Mount)
	}
	fmt.Fprintf(p.Out, "\n%s\n", verdict)
}
