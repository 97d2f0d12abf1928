package e2e

import (
	_ "embed"
	"strings"
)

//go:embed packages-bench.txt
var benchPackages string

// BenchPackages lists what some rows of the benchmark need besides.
func BenchPackages() []string { return strings.Fields(benchPackages) }
