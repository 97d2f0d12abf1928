package state

import (
	"errors"
	"io/fs"
	"path/filepath"

	"golang.org/x/sys/unix"
)

// Inspect returns the error that [Open] would meet in dir, short of [ErrLocked].
// It makes, locks and changes nothing. made says that dir has state already.
func Inspect(dir string) (made bool, err error) {
	made, err = (&Dir{path: dir}).read()
	if err == nil || !made && errors.Is(err, fs.ErrNotExist) {
		err = writable(dir)
	}
	return made, err
}

// writable looks at dir, or at the directory in which it would be made.
func writable(dir string) error {
	err := unix.Access(dir, unix.W_OK|unix.X_OK)
	if parent := filepath.Dir(dir); errors.Is(err, unix.ENOENT) && parent != dir {
		return writable(parent)
	}
	if err != nil {
		return &fs.PathError{Op: "write in", Path: dir, Err: err}
	}
	return nil
}
