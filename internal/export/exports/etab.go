package exports

import (
	"errors"
	"fmt"
	"io/fs"
	"path/filepath"
	"strings"
	"unicode/utf8"
)

// HostEtab is where exportfs keeps its table, unless nfs.conf moves the state directory.
const HostEtab = "/var/lib/nfs/etab"

// LoadEtab is [Load] for the table that exportfs writes, which has the syntax of exports(5),
// with one client on each line. Until exportfs first runs there is no file, and no export.
func LoadEtab(file string, cfg Config) (*Table, []Diagnostic, error) {
	b := newBuilder(cfg)
	text, err := readFile(file)
	switch first := cfg.Previous == nil || len(cfg.Previous.exports) == 0; {
	case first && errors.Is(err, fs.ErrNotExist) && isDirectory(filepath.Dir(file)):
		b.add(Position{File: file}, Warning, "the file does not exist, so nothing is exported", "run exportfs -r")
	case err != nil:
		return nil, nil, fmt.Errorf("read the table of exportfs: %w", err)
	}
	b.parse(file, escapeNonASCII(text))
	b.names.expire()
	return b.finish(0) // exportfs has looked at the directories
}

// escapeNonASCII keeps a path whole that has a no-break space, which exportfs does not escape.
func escapeNonASCII(text string) string {
	var escaped strings.Builder
	for _, c := range []byte(text) {
		if c < utf8.RuneSelf {
			escaped.WriteByte(c)
		} else {
			fmt.Fprintf(&escaped, `\%03o`, c)
		}
	}
	return escaped.String()
}
