package main

import (
	"os"
	"path/filepath"
	"strings"
	"testing"
)

const docsFromHere = "../../../" + docsDir

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func readDoc(t *testing.T, dir, name string) string {
	t.Helper()
	text, err := os.ReadFile(filepath.Join(dir, name))
	must(t, err)
	return string(text)
}

func TestPageAndChartShowTheData(t *testing.T) {
	all, err := loadFindings(docsFromHere)
	must(t, err)
	files, err := documents(docsFromHere, all)
	must(t, err)
	for name, want := range files {
		if readDoc(t, docsFromHere, name) != want {
			t.Errorf("%s is out of step; run go run ./e2e/cmd/bench -draw", name)
		}
	}
	for i, f := range all.Jobs {
		others := findings{Machine: all.Machine}
		others.Jobs = append(append(others.Jobs, all.Jobs[:i]...), all.Jobs[i+1:]...)
		without, err := documents(docsFromHere, &others)
		if must(t, err); without[pageFile] == files[pageFile] {
			t.Errorf("no table shows %s %s", f.Row, f.Job)
		}
	}
}

func TestSavingAJobLeavesTheOthers(t *testing.T) {
	dir := t.TempDir()
	page := readDoc(t, docsFromHere, pageFile)
	must(t, os.WriteFile(filepath.Join(dir, pageFile), []byte(page), 0o644))
	for _, f := range []finding{
		{Row: "rxe", Job: "everyday-1/create", Ratio: &ratio{Middle: 3.33, Low: 3, High: 4}},
		{Row: "soft", Job: "read-1M-8", Ratio: &ratio{Middle: 2.22, Low: 2, High: 3}},
		{Row: "rxe", Job: "everyday-1/create", Ratio: &ratio{Middle: 0.9, Low: 0.8, High: 0.99712}},
		{Row: "calls", Job: "create", Syscalls: 11.5},
		{Row: "calls", Job: "commit", Syscalls: 4},
		{Row: "cost", Job: "card-read-1M-depth-8", Cost: &cost{UserMicros: 4.8576, SystemMicros: 100, Syscalls: 2}},
	} {
		must(t, publish(dir, func(all *findings) { all.put(f) }))
	}
	for name, wants := range map[string][]string{
		chartFile: {"2.22 (2.00–3.00)", ">faster<", "0.90 (0.80–0.9971)", ">missed<"},
		pageFile: {
			"2.22 (2.00–3.00) | reaches 1.0 | faster", "0.90 (0.80–0.9971) | reaches 1.0 | **missed**", "depth 32 | not measured",
			"READ 1 MiB on an ideal card | 4.86 | 100 | 2.00 | 0.11 | 5.00 |", "CREATE | 11.5 | ≤ 11 | **missed**", "COMMIT | 4.00 | ≤ 4 | met",
		},
	} {
		text := readDoc(t, dir, name)
		for _, want := range wants {
			if !strings.Contains(text, want) || strings.Contains(text, "3.33") {
				t.Fatalf("%s lacks %q, or keeps a replaced figure:\n%s", name, want, text)
			}
		}
	}

	must(t, os.WriteFile(filepath.Join(dir, pageFile), []byte(strings.Replace(page, "<!-- end -->", "", 1)), 0o644))
	if err := publish(dir, func(*findings) {}); err == nil {
		t.Error("a lost marker gives no error")
	}
}

func TestVerdicts(t *testing.T) {
	for _, c := range []struct {
		target
		low, middle, high figure
		want              verdict
	}{
		{levelWithKernel, 1.01, 1.1, 1.2, faster},
		{levelWithKernel, 1, 1.1, 1.2, holds},
		{levelWithKernel, 0.8, 0.9, 1, holds},
		{levelWithKernel, 0.8, 0.9, 0.999, missed},
		{unchanged, 2, 3, 4, holds},
		{atLeast(4), 4.1, 4.2, 4.3, met},
		{atLeast(4), 3.9, 4.1, 4.3, unproven},
		{atLeast(4), 3.5, 3.9, 4.3, missed},
		{target{}, 0.1, 0.2, 0.3, ""},
	} {
		if got := c.judge(&ratio{Low: c.low, Middle: c.middle, High: c.high}); got != c.want {
			t.Errorf("%v, for %v to %v: got %q, want %q", c.target, c.low, c.high, got, c.want)
		}
	}
}

func TestFigures(t *testing.T) {
	for f, want := range map[figure]string{0: "0.00", 1.234: "1.23", 9.999: "10.0", 99.99: "100", 999.6: "1,000", 1234567: "1,230,000"} {
		if got := f.String(); got != want {
			t.Errorf("got %s, want %s", got, want)
		}
	}
}

func TestFiguresOfAnotherMachineAreMarked(t *testing.T) {
	var all findings
	all.save(finding{Row: "rxe", Job: "a"}, machine{CPU: "first"})
	all.save(finding{Row: "calls", Job: "b"}, machine{CPU: "second"})
	if text := all.machines().markdown(); !strings.Contains(text, "| CPU | first |") || !strings.Contains(text, "| CPU for `calls` | second") {
		t.Errorf("the table is\n%s", text)
	}
}
