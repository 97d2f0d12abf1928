package main

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"strings"
)

// The page's tables and the chart are made from the data. All lie in docsDir.
const (
	docsDir   = "docs"
	dataFile  = "performance.json"
	pageFile  = "performance.md"
	chartFile = "performance.svg"
)

// loadFindings finds none if there is no file.
func loadFindings(dir string) (*findings, error) {
	path := filepath.Join(dir, dataFile)
	data, err := os.ReadFile(path)
	if errors.Is(err, fs.ErrNotExist) {
		return &findings{}, nil
	}
	if err != nil {
		return nil, err
	}
	all, err := decodeFindings(data)
	if err != nil {
		return nil, fmt.Errorf("%s: %w", path, err)
	}
	return all, nil
}

// documents returns what each of the three files in dir should hold.
func documents(dir string, all *findings) (map[string]string, error) {
	data, err := all.encode()
	if err != nil {
		return nil, err
	}
	// The others show the figures as they are saved.
	if all, err = decodeFindings(data); err != nil {
		return nil, err
	}
	text, err := os.ReadFile(filepath.Join(dir, pageFile))
	if err != nil {
		return nil, err
	}
	page, tables := string(text), []table{all.machines()}
	for _, r := range rows {
		tables = append(tables, r.tables(all)...)
	}
	for _, t := range tables {
		begin, end := "<!-- bench "+t.name+" -->\n", "<!-- end -->\n"
		before, rest, _ := strings.Cut(page, begin)
		old, after, found := strings.Cut(rest, end)
		if !found || strings.Contains(old, "<!--") {
			return nil, fmt.Errorf("%s lacks the markers %q and %q", pageFile, begin, end)
		}
		page = before + begin + "\n" + t.markdown() + "\n" + end + after
	}
	return map[string]string{dataFile: string(data), pageFile: page, chartFile: drawChart(all)}, nil
}

// publish updates the data in dir, and then the page and the chart.
func publish(dir string, update func(*findings)) error {
	all, err := loadFindings(dir)
	if err != nil {
		return err
	}
	update(all)
	files, err := documents(dir, all)
	for name, text := range files {
		err = errors.Join(err, os.WriteFile(filepath.Join(dir, name), []byte(text), 0o644))
	}
	return err
}
