// Package state keeps what a server must remember between runs, in a directory
// that one server holds at a time. docs/formats.md describes the files.
package state

import (
	"crypto/rand"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"

	"golang.org/x/sys/unix"
)

const (
	keyName    = "key"
	formatName = "format"
)

var (
	// ErrLocked reports that another server holds the directory.
	ErrLocked = errors.New("in use by another server")
	// ErrDamaged reports a directory whose files are missing or altered.
	ErrDamaged = errors.New("damaged")
	// ErrNewer reports a directory in a format that a later release wrote.
	ErrNewer = errors.New("written by a newer nfsrdmad")
)

// DefaultDir returns the state directory of the current user.
func DefaultDir() (string, error) {
	if os.Geteuid() == 0 {
		return "/var/lib/nfsrdmad", nil
	}
	return userDir()
}

func userDir() (string, error) {
	if base := os.Getenv("XDG_STATE_HOME"); filepath.IsAbs(base) {
		return filepath.Join(base, "nfsrdmad"), nil
	}
	home, err := os.UserHomeDir()
	if err != nil {
		return "", fmt.Errorf("no place for the server's state (%w): name one with --state-dir", err)
	}
	return filepath.Join(home, ".local", "state", "nfsrdmad"), nil
}

// A Dir is a state directory that this process has locked.
type Dir struct {
	path string
	lock *os.File
	key  [KeySize]byte
}

// Open locks a state directory, and makes it if it is missing or has no state
// yet. It changes nothing in one that is damaged or newer.
func Open(dir string) (*Dir, error) {
	path, err := filepath.Abs(dir)
	if err == nil {
		err = makeDir(path)
	}
	d := &Dir{path: path}
	if err == nil {
		d.lock, err = os.OpenFile(path, os.O_RDONLY|unix.O_DIRECTORY, 0)
	}
	if err == nil {
		if err = d.load(); err != nil {
			d.lock.Close()
		}
	}
	if err != nil {
		return nil, fmt.Errorf("state directory %s: %w; %s", dir, err, remedy(err))
	}
	return d, nil
}

func remedy(err error) string {
	switch {
	case errors.Is(err, ErrLocked):
		return "stop that one, or give this one its own --state-dir"
	case errors.Is(err, ErrNewer):
		return "run that release again"
	case errors.Is(err, ErrDamaged):
		return "restore it from a backup, or move it away and remount every client"
	}
	return "put that right, or name another with --state-dir"
}

func (d *Dir) load() error {
	if err := unix.Flock(int(d.lock.Fd()), unix.LOCK_EX|unix.LOCK_NB); errors.Is(err, unix.EWOULDBLOCK) {
		return ErrLocked
	} else if err != nil {
		return fmt.Errorf("locking: %w", err)
	}
	made, err := d.read()
	if made {
		return err
	}
	// The key is written before the format, so one that is there already comes from
	// a first start that was cut short, or from the administrator.
	if errors.Is(err, fs.ErrNotExist) {
		rand.Read(d.key[:])
		err = d.Write(keyName, formatKey(d.key))
	}
	if err != nil {
		return err
	}
	return d.Write(formatName, formatText(checkOf(d.key)))
}

// read reads the key, and checks it against the format file if the directory has
// one. made says that it has. Without one, the error for a missing key is fs.ErrNotExist.
func (d *Dir) read() (made bool, err error) {
	text, _, err := readFile(d.file(formatName))
	if made = err == nil; !made && !errors.Is(err, fs.ErrNotExist) {
		return false, err
	}
	var check keyCheck
	if made {
		if check, err = parseFormat(text); err != nil {
			return made, err
		}
	}
	d.key, err = readKey(d.file(keyName))
	switch {
	case made && errors.Is(err, fs.ErrNotExist), errors.Is(err, errKeySyntax):
		return made, fmt.Errorf("%w: %w", ErrDamaged, err)
	case made && err == nil && check != checkOf(d.key):
		return made, fmt.Errorf("%w: the key is not the one that it was made with", ErrDamaged)
	}
	return made, err
}

func (d *Dir) file(name string) string { return filepath.Join(d.path, name) }

// Key returns the key that authenticates file handles.
func (d *Dir) Key() [KeySize]byte { return d.key }

// Secrets returns the paths that must never be served.
func (d *Dir) Secrets() []string { return []string{d.path, d.file(keyName)} }

// Close lets another server have the directory.
func (d *Dir) Close() error { return d.lock.Close() }
