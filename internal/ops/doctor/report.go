package doctor

import (
	"fmt"
	"slices"
)

// A Status is the outcome of a check, or the weight of a finding.
type Status string

// The statuses.
const (
	OK Status = "ok"
	// Skipped says that a check could not be made, or does not apply.
	Skipped Status = "skipped"
	// Warning is for what works, but worse than it could.
	Warning Status = "warning"
	// Problem is for what keeps NFS over RDMA from working.
	Problem Status = "problem"
)

func worse(a, b Status) Status {
	order := []Status{OK, Skipped, Warning, Problem}
	return order[max(slices.Index(order, a), slices.Index(order, b))]
}

// A Report is all that was found. Its text holds no control character, whatever
// peers have sent. Scripts rely on the names in JSON.
type Report struct {
	// Status is that of the worst finding, or OK.
	Status   Status    `json:"status"`
	Checks   []Check   `json:"checks"`
	Findings []Finding `json:"findings"`
	// Mount is the command that mounts a server whose way has no problem.
	Mount string `json:"mount,omitempty"`
}

// A Check is one thing that was looked at.
type Check struct {
	Name   string `json:"name"`
	Status Status `json:"status"`
	Detail string `json:"detail"`
}

// A Finding is something that is amiss.
type Finding struct {
	ID       ID     `json:"id"`
	Severity Status `json:"severity"`
	Check    string `json:"check"`
	Cause    string `json:"cause"`
	Fixes    []Fix  `json:"fixes"`
}

// A Fix is a remedy. Its commands are for root's shell, and words in capitals
// in them are to be filled in.
type Fix struct {
	Advice   string   `json:"advice"`
	Commands []string `json:"commands"`
}

// A run builds a report.
type run struct {
	*Machine
	report Report
}

func (h *Machine) newRun() *run {
	return &run{Machine: h, report: Report{Status: OK, Findings: []Finding{}}}
}

// A step is a check in progress.
type step struct {
	Check
	findings []*Finding
}

// check runs f as a step, and reports whether that passed, perhaps with a warning.
func (r *run) check(name string, f func(*step)) bool {
	s := &step{Check: Check{Name: name, Status: OK}}
	f(s)
	passed := s.Status == OK
	for _, finding := range s.findings {
		s.Status, r.report.Status = worse(s.Status, finding.Severity), worse(r.report.Status, finding.Severity)
		r.report.Findings = append(r.report.Findings, *finding)
	}
	r.report.Checks = append(r.report.Checks, s.Check)
	if r.Progress != nil {
		r.Progress(s.Check)
	}
	return passed && s.Status != Problem
}

// checkIf is like check if possible is true. Otherwise it skips the step, and gives
// lack as the reason.
func (r *run) checkIf(possible bool, lack, name string, f func(*step)) bool {
	if !possible {
		f = func(s *step) { s.skip("%s", lack) }
	}
	return r.check(name, f)
}

func (r *run) found(id ID) bool {
	return slices.ContainsFunc(r.report.Findings, func(f Finding) bool { return f.ID == id })
}

// say sets the few words that stand beside the check's name.
func (s *step) say(format string, args ...any) { s.Detail = plain(fmt.Sprintf(format, args...)) }

func (s *step) skip(format string, args ...any) {
	s.Status = Skipped
	s.say(format, args...)
}

func (s *step) find(severity Status, id ID, format string, args ...any) *Finding {
	f := &Finding{ID: id, Severity: severity, Check: s.Name, Cause: plain(fmt.Sprintf(format, args...))}
	s.findings = append(s.findings, f)
	return f
}

// fix adds a remedy. Whatever a command has from outside must have gone through Quote.
func (f *Finding) fix(advice, command string, more ...string) *Finding {
	commands := append([]string{command}, more...)
	for i, c := range commands {
		commands[i] = plain(c)
	}
	f.Fixes = append(f.Fixes, Fix{plain(advice), commands})
	return f
}
