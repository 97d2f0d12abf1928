package main

import (
	"bytes"
	"encoding/json"
	"fmt"
	"maps"
	"slices"
	"strconv"
	"strings"
)

// A finding is what one job of one row measured. It has one of the fields after Rounds.
type finding struct {
	Row string `json:"row"`
	Job string `json:"job"`
	// CPU is set if the job has not run on the machine of the others.
	CPU    string `json:"cpu,omitempty"`
	Rounds int    `json:"rounds,omitempty"`

	Ratio      *ratio      `json:"ratio,omitempty"`
	Syscalls   figure      `json:"syscalls,omitempty"` // for one call
	Amount     figure      `json:"amount,omitempty"`   // of what its table names
	Sharing    *sharing    `json:"sharing,omitempty"`
	Cost       *cost       `json:"cost,omitempty"`
	Contention *contention `json:"contention,omitempty"`
}

// A figure is saved with four significant digits.
type figure float64

func (f figure) MarshalJSON() ([]byte, error) {
	rounded, err := strconv.ParseFloat(strconv.FormatFloat(float64(f), 'e', 3, 64), 64)
	if err != nil {
		return nil, err
	}
	return json.Marshal(rounded)
}

// findings are the latest of each job.
type findings struct {
	Machine machine   `json:"machine"`
	Jobs    []finding `json:"jobs"`
}

func (all *findings) index(row, job string) int {
	return slices.IndexFunc(all.Jobs, func(f finding) bool { return f.Row == row && f.Job == job })
}

// get returns the zero finding for a job that has not run.
func (all *findings) get(row, job string) finding {
	if i := all.index(row, job); i >= 0 {
		return all.Jobs[i]
	}
	return finding{}
}

func (all *findings) put(f finding) {
	if i := all.index(f.Row, f.Job); i >= 0 {
		all.Jobs[i] = f
	} else {
		all.Jobs = append(all.Jobs, f)
	}
}

// save adds what has been measured on m.
func (all *findings) save(f finding, m machine) {
	if len(all.Jobs) == 0 || all.Machine.CPU == m.CPU {
		all.Machine = m
	} else {
		f.CPU = m.CPU
	}
	all.put(f)
}

// machines is the table of what the figures were measured on.
func (all *findings) machines() table {
	t, elsewhere := all.Machine.table(), map[string][]string{}
	for _, f := range all.Jobs {
		if row := "`" + f.Row + "`"; f.CPU != "" && !slices.Contains(elsewhere[f.CPU], row) {
			elsewhere[f.CPU] = append(elsewhere[f.CPU], row)
		}
	}
	for _, cpu := range slices.Sorted(maps.Keys(elsewhere)) {
		t.add("CPU for "+strings.Join(elsewhere[cpu], ", "), cpu+", at a later commit")
	}
	return t
}

// encode gives each job one line, so that a diff shows which were run again.
func (all *findings) encode() ([]byte, error) {
	machine, err := json.MarshalIndent(all.Machine, "  ", "  ")
	if err != nil {
		return nil, err
	}
	lines := make([][]byte, len(all.Jobs))
	for i, f := range all.Jobs {
		if lines[i], err = json.Marshal(f); err != nil {
			return nil, fmt.Errorf("%s %s: %w", f.Row, f.Job, err)
		}
	}
	return fmt.Appendf(nil, "{\n  \"machine\": %s,\n  \"jobs\": [\n    %s\n  ]\n}\n", machine, bytes.Join(lines, []byte(",\n    "))), nil
}

func decodeFindings(data []byte) (*findings, error) {
	d := json.NewDecoder(bytes.NewReader(data))
	d.DisallowUnknownFields()
	var all findings
	return &all, d.Decode(&all)
}
