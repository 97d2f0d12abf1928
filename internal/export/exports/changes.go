package exports

import (
	"maps"
	"path"
	"slices"
)

// A wording is what files say of each path, without their comments and spacing.
// Making one touches no export, so a disk that hangs cannot hold it up.
type wording map[string][]string

func (w wording) add(text string) {
	for _, e := range new(builder).scan("", text) {
		name := path.Clean(Unescape(e.words[0].text))
		for _, word := range e.words[1:] {
			w[name] = append(w[name], word.text)
		}
		w[name] = append(w[name], "\n") // options after a dash end with their line
	}
}

// Changes are the paths in which files differ from a table.
type Changes struct{ Added, Removed, Altered []string }

// Changes compares a table from [Load] with what its files say now.
func (t *Table) Changes(file string) (c Changes, err error) {
	current := make(wording)
	if err := new(builder).readFiles(file, func(_, text string) { current.add(text) }); err != nil {
		return c, err
	}
	for _, name := range slices.Sorted(maps.Keys(current)) {
		if was, known := t.written[name]; !known {
			c.Added = append(c.Added, name)
		} else if !slices.Equal(was, current[name]) {
			c.Altered = append(c.Altered, name)
		}
	}
	c.Removed = slices.DeleteFunc(slices.Sorted(maps.Keys(t.written)), func(name string) bool { return current[name] != nil })
	return c, nil
}

// EtabChanges compares the table with that of exportfs. It goes by paths alone, since
// exportfs respells the clients and their options.
func (t *Table) EtabChanges(file string) (c Changes, err error) {
	text, err := readFile(file)
	if err != nil {
		return c, err
	}
	listed := make(wording)
	listed.add(escapeNonASCII(text))
	c.Added = slices.DeleteFunc(slices.Sorted(maps.Keys(listed)), func(name string) bool { return t.byPath[name] != nil })
	for _, e := range t.Exports() {
		if listed[e.Path] == nil && listed[e.RealPath] == nil {
			c.Removed = append(c.Removed, e.Path)
		}
	}
	return c, nil
}
