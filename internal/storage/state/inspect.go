package state

import (
	"errors"
	"fmt"
	"io/fs"
	"path/filepath"

	"golang.org/x/sys/unix"
)

// Inspect returns the error that [Open] would meet in dir, short of [ErrLocked].
// It makes, locks and changes nothing. made says that dir has state already.
func Inspect(dir string) (made bool, err error) {
	d := &Dir{path: dir}
	text, _, err := readSmall(d.file(formatName))
	if made = err == nil; !made && !errors.Is(err, fs.ErrNotExist) {
		return false, err
	}
	var check keyCheck
	if made {
		if check, err = parseFormat(text); err != nil {
			return made, err
		}
	}
	switch key, err := readKey(d.file(keyName)); {
	case errors.Is(err, fs.ErrNotExist) && !made:
	case errors.Is(err, fs.ErrNotExist), errors.Is(err, errKeySyntax):
		return made, fmt.Errorf("%w: %w", ErrDamaged, err)
	case err != nil:
		return made, err
	case made && check != checkOf(key):
		return made, fmt.Errorf("%w: the key is not the one that it was made with", ErrDamaged)
	}
	return made, writable(dir)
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
