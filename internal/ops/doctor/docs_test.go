package doctor

import (
	"io/fs"
	"os"
	"regexp"
	"slices"
	"strings"
	"testing"

	"github.com/nfsrdma/nfsrdma/internal/testing/servertest"
)

var module = os.DirFS("../../..")

// documented returns what is in code font in the first column of the tables of a
// section of the manual.
func documented(t *testing.T, section string) (entries []string) {
	page, err := fs.ReadFile(module, "docs/troubleshooting.md")
	servertest.Must(t, err)
	_, text, _ := strings.Cut(string(page), "\n## "+section+"\n")
	text, _, _ = strings.Cut(text, "\n## ")
	for _, cell := range regexp.MustCompile(`(?m)^\|[^|]+`).FindAllString(text, -1) {
		entries = append(entries, groups("`([^`]+)`", cell)...)
	}
	if len(entries) == 0 {
		t.Fatalf("the manual has no entries under %q", section)
	}
	return entries
}

func groups(pattern, text string) (found []string) {
	for _, m := range regexp.MustCompile(pattern).FindAllStringSubmatch(text, -1) {
		found = append(found, m[1])
	}
	return found
}

func TestManualListsEveryID(t *testing.T) {
	source, err := os.ReadFile("id.go")
	servertest.Must(t, err)
	ids, listed := groups(`ID = "(.*)"`, string(source)), documented(t, "Findings")
	slices.Sort(ids)
	if slices.Sort(listed); !slices.Equal(ids, listed) {
		t.Errorf("the code has\n%q\nand the manual\n%q", ids, listed)
	}
}

func TestManualQuotesTheServer(t *testing.T) {
	var source strings.Builder
	for _, dir := range []string{"cmd", "internal", "backend", "svcrdma", "oncrpc", "frmr"} {
		servertest.Must(t, fs.WalkDir(module, dir, func(name string, _ fs.DirEntry, err error) error {
			if err != nil || !strings.HasSuffix(name, ".go") || strings.HasSuffix(name, "_test.go") || strings.HasPrefix(name, "internal/ops/doctor/") {
				return err
			}
			text, err := fs.ReadFile(module, name)
			source.Write(text)
			return err
		}))
	}
	for _, message := range documented(t, "The server's messages") {
		for part := range strings.SplitSeq(message, "…") {
			if !strings.Contains(source.String(), strings.TrimSpace(part)) {
				t.Errorf("the manual quotes %q, and the code has no %q", message, part)
			}
		}
	}
}
