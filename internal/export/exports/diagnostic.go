package exports

import (
	"cmp"
	"fmt"
	"regexp"
	"slices"
	"strings"
)

// A Position is a line of a file.
type Position struct {
	File string
	Line int
}

func (p Position) String() string {
	if p.Line == 0 {
		return p.File
	}
	return fmt.Sprintf("%s:%d", p.File, p.Line)
}

// Severity says what a [Diagnostic] does to the table.
type Severity uint8

// The severities.
const (
	// Warning changes nothing.
	Warning Severity = iota
	// Refusal leaves out an entry that is sound, but that this server cannot honour.
	Refusal
	// Error is a mistake. It leaves out the entries that it touches.
	Error
)

func (s Severity) String() string { return [...]string{"warning", "not exported", "error"}[s] }

// A Diagnostic is something that the author of an exports file should know.
type Diagnostic struct {
	Position      Position
	Severity      Severity
	Cause, Remedy string
}

// String gives the diagnostic on one line.
func (d Diagnostic) String() string {
	return fmt.Sprintf("%s: %s: %s; %s", d.Position, d.Severity, d.Cause, d.Remedy)
}

// A FileError lists the mistakes in a file.
type FileError []Diagnostic

func (e FileError) Error() string {
	lines := make([]string, len(e))
	for i, d := range e {
		lines[i] = fmt.Sprintf("%s: %s; %s", d.Position, d.Cause, d.Remedy)
	}
	return strings.Join(lines, "\n")
}

// A report collects diagnostics, and says each kind once.
type report struct {
	findings []*finding
	byTopic  map[string]*finding
	// muted is set while text is read whose mistake is already reported.
	muted bool
}

// A finding is a diagnostic and its repeats.
type finding struct {
	Diagnostic
	subjects  []string // that it was said of, in order
	positions []Position
}

// add returns the cause as it is reported.
func (r *report) add(at Position, severity Severity, cause, remedy string) string {
	r.note(cause+remedy, "", Diagnostic{at, severity, visible(cause), visible(remedy)})
	return visible(cause)
}

// warnOf is for a warning that may concern many hosts or paths. All that have the
// same format become one, which names their subjects. Those fill the first verb.
func (r *report) warnOf(at Position, subject, remedy, format string, details ...string) {
	args := []any{subject}
	for _, d := range details {
		args = append(args, d)
	}
	r.note(format, visible(subject), Diagnostic{at, Warning, visible(fmt.Sprintf(format, args...)), visible(remedy)})
}

func (r *report) note(topic, subject string, d Diagnostic) {
	if r.muted {
		return
	}
	if r.byTopic == nil {
		r.byTopic = make(map[string]*finding)
	}
	f := r.byTopic[topic]
	if f == nil {
		f = &finding{Diagnostic: d}
		r.byTopic[topic], r.findings = f, append(r.findings, f)
	}
	f.subjects, f.positions = append(f.subjects, subject), append(f.positions, d.Position)
}

// maxRepeats is how many further lines a diagnostic names.
const maxRepeats = 8

// repeats says what else the finding applies to, or returns "".
func (f *finding) repeats() string {
	if subjects := distinct(f.subjects)[1:]; len(subjects) > 0 {
		return " (likewise " + strings.Join(subjects, ", ") + ")"
	}
	positions := distinct(f.positions)[1:]
	if len(positions) == 0 {
		return ""
	}
	var places []string
	for _, at := range positions[:min(len(positions), maxRepeats)] {
		if at.File == f.Position.File {
			places = append(places, fmt.Sprint("line ", at.Line))
		} else {
			places = append(places, visible(at.String()))
		}
	}
	if more := len(positions) - len(places); more > 0 {
		places = append(places, fmt.Sprintf("and %d more", more))
	}
	return " (likewise " + strings.Join(places, ", ") + ")"
}

func distinct[T comparable](items []T) (first []T) {
	seen := make(map[T]bool)
	for _, item := range items {
		if !seen[item] {
			seen[item], first = true, append(first, item)
		}
	}
	return first
}

var invisible = regexp.MustCompile(`[\p{Cc}\p{Cf}]`)

// visible escapes the characters that would hide a mistake, or break the line.
func visible(text string) string {
	return invisible.ReplaceAllStringFunc(text, func(c string) string { return strings.Trim(fmt.Sprintf("%+q", c), `"`) })
}

func (r *report) sorted() (diagnostics []Diagnostic) {
	for _, f := range r.findings {
		d := f.Diagnostic
		d.Cause += f.repeats()
		diagnostics = append(diagnostics, d)
	}
	slices.SortStableFunc(diagnostics, func(a, b Diagnostic) int {
		return cmp.Or(compareVersions(a.Position.File, b.Position.File), cmp.Compare(a.Position.Line, b.Position.Line))
	})
	return diagnostics
}
