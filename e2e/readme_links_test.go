package e2e

import (
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing"
)

var (
	markdownLink    = regexp.MustCompile(`\]\(([^):]+)\)`) // a URL has a colon
	markdownHeading = regexp.MustCompile(`(?m)^#+ (.*)`)
	indentedCode    = regexp.MustCompile(`(?m)^    .*$`)
	notInAnchor     = regexp.MustCompile(`[^\w -]`)
)

// TestLinks checks that the README leads to every page, and every link to its target.
func TestLinks(t *testing.T) {
	const readme = "../README.md"
	pages, err := filepath.Glob("../docs/*.md")
	if err != nil {
		t.Fatal(err)
	}
	pages = append(pages, "../CONTRIBUTING.md", readme)
	reached := []string{readme}
	for _, page := range pages {
		text, err := os.ReadFile(page)
		if err != nil {
			t.Fatal(err)
		}
		for _, link := range markdownLink.FindAllStringSubmatch(indentedCode.ReplaceAllString(string(text), ""), -1) {
			name, anchor, _ := strings.Cut(link[1], "#")
			target := page
			if name != "" {
				target = filepath.Join(filepath.Dir(page), name)
			}
			if _, err := os.Stat(target); err != nil || anchor != "" && !slices.Contains(anchorsOf(t, target), anchor) {
				t.Errorf("%s links to %s, which does not exist", page, link[1])
			}
			if page == readme {
				reached = append(reached, target)
			}
		}
	}
	for _, page := range pages {
		if !slices.Contains(reached, page) {
			t.Errorf("the README does not link to %s", page)
		}
	}
}

func anchorsOf(t *testing.T, page string) (anchors []string) {
	text, err := os.ReadFile(page)
	if err != nil {
		t.Fatal(err)
	}
	for _, heading := range markdownHeading.FindAllStringSubmatch(string(text), -1) {
		anchors = append(anchors, strings.ReplaceAll(notInAnchor.ReplaceAllString(strings.ToLower(heading[1]), ""), " ", "-"))
	}
	return anchors
}
