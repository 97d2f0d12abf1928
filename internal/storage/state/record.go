package state

import (
	"fmt"
	"io"
	"os"
)

// maxRecordSize bounds what a damaged record costs.
const maxRecordSize = 16 << 20

// Read returns a file that another package keeps in the directory.
func (d *Dir) Read(name string) ([]byte, error) {
	f, err := os.Open(d.file(name))
	if err != nil {
		return nil, err
	}
	defer f.Close()
	content, err := io.ReadAll(io.LimitReader(f, maxRecordSize+1))
	if len(content) > maxRecordSize {
		return nil, fmt.Errorf("%w: the file %q is too large", ErrDamaged, name)
	}
	return content, err
}

// Write replaces such a file, whole or not at all, and durably. Calls for one
// name must not overlap.
func (d *Dir) Write(name string, content []byte) error { return replace(d.file(name), content) }
