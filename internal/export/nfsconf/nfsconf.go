// Package nfsconf reads nfs.conf(5), the settings of the kernel's NFS server.
//
// The format is INI with includes and variables. A line that cannot be read costs
// only itself, as it does in nfs-utils.
package nfsconf

import (
	"cmp"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"unicode"
)

// A Key names a setting. Both parts are in lower case.
type Key struct{ Section, Name string }

// A Setting is a value, and the file and line that give it.
type Setting struct{ Value, Position string }

// Bool reads the value as a switch.
func (s Setting) Bool() (on, ok bool) {
	switch strings.ToLower(s.Value) {
	case "y", "yes", "t", "true", "on", "1":
		return true, true
	case "n", "no", "f", "false", "off", "0":
		return false, true
	}
	return false, false
}

// Conf is the settings of some files.
type Conf struct {
	// Problems says what was skipped, each with its place and its remedy.
	Problems []string

	settings map[Key]Setting
	reading  []string // the file, after those that include it
}

// Read reads those of the files that exist. Later settings replace earlier ones.
func Read(files ...string) *Conf {
	c := &Conf{settings: make(map[Key]Setting)}
	for _, file := range files {
		if err := c.readFile(file, ""); err != nil && !errors.Is(err, fs.ErrNotExist) {
			c.complain(file, err)
		}
	}
	return c
}

// Get returns a setting, unless it is absent or empty. A value $NAME is taken from
// the environment, or else from the section [environment].
func (c *Conf) Get(key Key) (s Setting, ok bool) {
	s = c.settings[key]
	for range len(c.settings) { // more steps than that are a loop
		name, variable := strings.CutPrefix(s.Value, "$")
		if !variable {
			break
		}
		s.Value = cmp.Or(os.Getenv(name), c.settings[Key{"environment", strings.ToLower(name)}].Value)
	}
	return s, s.Value != ""
}

func (c *Conf) complain(position string, err error) {
	c.Problems = append(c.Problems, fmt.Sprintf("%s: %v", position, err))
}

// readFile starts in the given section, as an included file does.
func (c *Conf) readFile(file, section string) error {
	if slices.Contains(c.reading, file) {
		return fmt.Errorf("%s includes itself; remove this line", file)
	}
	data, err := os.ReadFile(file)
	if err != nil {
		return err
	}
	if slices.Contains(data, 0) {
		return fmt.Errorf("%s is in UTF-16, or is not text; save it as UTF-8", file)
	}
	c.reading = append(c.reading, file)
	defer func() { c.reading = c.reading[:len(c.reading)-1] }()

	lines := strings.Split(strings.NewReplacer("\r\n", "\n", "\r", "\n").Replace(string(data)), "\n")
	for i := 0; i < len(lines); i++ {
		position, line := fmt.Sprintf("%s:%d", file, i+1), lines[i]
		for strings.HasSuffix(line, `\`) && i+1 < len(lines) {
			i++
			line = strings.TrimSuffix(line, `\`) + " " + lines[i]
		}
		switch line = trim(line); {
		case line == "" || line[0] == '#' || line[0] == ';':
			continue
		case line[0] == '[':
			section, err = parseSection(line)
		default:
			err = c.assign(section, line, position)
		}
		if err != nil {
			c.complain(position, err)
		}
	}
	return nil
}

// trim also drops byte-order marks, and the zero-width spaces of pasted text.
func trim(text string) string {
	return strings.TrimFunc(text, func(r rune) bool { return unicode.IsSpace(r) || r == '\u200b' || r == '\uFEFF' })
}

func parseSection(line string) (string, error) {
	name, _, closed := strings.Cut(line[1:], "]")
	if !closed {
		return "", fmt.Errorf("%q opens no section; end it with ]", line)
	}
	return strings.ToLower(trim(name)), nil
}

func (c *Conf) assign(section, line, position string) error {
	name, value, found := strings.Cut(line, "=")
	name = strings.ToLower(trim(name))
	switch {
	case !found || name == "":
		return fmt.Errorf("%q is not a setting; write NAME=VALUE, or start a comment with #", line)
	case section == "":
		return fmt.Errorf("%s is in no section; put it after a line such as [nfsd]", name)
	}
	value, err := parseValue(trim(value))
	switch {
	case err != nil:
		return err
	case name == "include":
		return c.include(section, value)
	}
	c.settings[Key{section, name}] = Setting{value, position}
	return nil
}

func parseValue(text string) (string, error) {
	if strings.IndexAny(text, `"'`) == 0 {
		value, _, closed := strings.Cut(text[1:], text[:1])
		if !closed {
			return "", fmt.Errorf("a quotation mark is not closed; end the value with %s", text[:1])
		}
		return value, nil
	}
	if comment := strings.IndexAny(text, "#;"); comment >= 0 {
		text = text[:comment]
	}
	return trim(text), nil
}

// include takes a name relative to the including file. With a dash before it, it may be missing.
func (c *Conf) include(section, name string) error {
	name, optional := strings.CutPrefix(name, "-")
	if !filepath.IsAbs(name) {
		name = filepath.Join(filepath.Dir(c.reading[len(c.reading)-1]), name)
	}
	if err := c.readFile(name, section); !optional || !errors.Is(err, fs.ErrNotExist) {
		return err
	}
	return nil
}
