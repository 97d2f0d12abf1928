package state

import (
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path/filepath"
)

// maxFileSize is far above any of our files, and bounds what a wrong path or damage costs.
const maxFileSize = 16 << 20

// readFile stops one byte after maxFileSize.
func readFile(path string) ([]byte, fs.FileMode, error) {
	f, err := os.Open(path)
	if err != nil {
		return nil, 0, err
	}
	defer f.Close()
	info, err := f.Stat()
	if err != nil {
		return nil, 0, err
	}
	text, err := io.ReadAll(io.LimitReader(f, maxFileSize+1))
	return text, info.Mode(), err
}

// At returns a directory of files without a key. Its caller sees to it that there is
// one writer, and does not close it.
func At(path string) *Dir { return &Dir{path: path} }

// Make makes the directory, durably.
func (d *Dir) Make() error { return makeDir(d.path) }

// Move moves a file, if it exists, to a directory that may be on another filesystem.
func (d *Dir) Move(name string, to *Dir) error {
	content, err := d.Read(name)
	if errors.Is(err, fs.ErrNotExist) {
		return nil
	}
	if err == nil {
		err = to.Write(name, content)
	}
	if err == nil {
		err = os.Remove(d.file(name))
	}
	if err != nil {
		return err
	}
	return syncDir(d.path)
}

// Read returns a file of the directory.
func (d *Dir) Read(name string) ([]byte, error) {
	content, _, err := readFile(d.file(name))
	if len(content) > maxFileSize {
		return nil, fmt.Errorf("%w: the file %q is too large", ErrDamaged, name)
	}
	return content, err
}

// Write gives a file its new content, whole or not at all, and durably. Calls for one name
// must not overlap. The directory is locked, so the temporary name is the caller's own.
func (d *Dir) Write(name string, content []byte) error {
	path, temporary := d.file(name), d.file(name+".new")
	if err := os.Remove(temporary); err != nil && !errors.Is(err, fs.ErrNotExist) {
		return err
	}
	f, err := os.OpenFile(temporary, os.O_WRONLY|os.O_CREATE|os.O_EXCL, 0o600)
	if err != nil {
		return err
	}
	_, err = f.Write(content)
	if err = errors.Join(err, f.Sync(), f.Close()); err == nil {
		err = os.Rename(temporary, path)
	}
	if err != nil {
		os.Remove(temporary)
		return err
	}
	return syncDir(d.path)
}

// Edit opens a file of the directory, to change it in place.
func (d *Dir) Edit(name string) (*os.File, error) { return os.OpenFile(d.file(name), os.O_WRONLY, 0) }

// makeDir is like os.MkdirAll, but what it makes outlasts a power cut.
func makeDir(path string) error {
	if _, err := os.Stat(path); !errors.Is(err, fs.ErrNotExist) {
		return err
	}
	if err := makeDir(filepath.Dir(path)); err != nil {
		return err
	}
	if err := os.Mkdir(path, 0o700); err != nil && !errors.Is(err, fs.ErrExist) {
		return err
	}
	return syncDir(filepath.Dir(path))
}

func syncDir(path string) error {
	dir, err := os.Open(path)
	if err != nil {
		return err
	}
	return errors.Join(dir.Sync(), dir.Close())
}
