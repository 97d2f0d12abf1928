package state

import (
	"bytes"
	"encoding/hex"
	"errors"
	"fmt"
	"io/fs"
)

// KeySize is the number of bytes in a handle key.
const KeySize = 32

var errKeySyntax = errors.New("not 64 hexadecimal digits")

// LoadKey reads a handle key that several servers share.
func LoadKey(file string) ([KeySize]byte, error) {
	key, err := readKey(file)
	if errors.Is(err, fs.ErrNotExist) || errors.Is(err, errKeySyntax) {
		return key, fmt.Errorf("key file: %w; copy another server's, or make one with: (umask 077; openssl rand -hex 32 > FILE)", err)
	} else if err != nil {
		return key, fmt.Errorf("key file: %w", err)
	}
	return key, nil
}

func readKey(file string) (key [KeySize]byte, err error) {
	text, mode, err := readFile(file)
	if err != nil {
		return key, err
	}
	if mode.Perm()&0o077 != 0 {
		return key, fmt.Errorf("%s is open to other users, who could forge file handles with it: run chmod 600 on it", file)
	}
	if key, err = parseKey(text); err != nil {
		return key, fmt.Errorf("%s: %w", file, err)
	}
	return key, nil
}

func parseKey(text []byte) (key [KeySize]byte, err error) {
	const byteOrderMark = "\ufeff"
	raw, err := hex.AppendDecode(nil, bytes.TrimSpace(bytes.TrimPrefix(text, []byte(byteOrderMark))))
	if err != nil || len(raw) != KeySize {
		return key, errKeySyntax // never the decoder's error, which quotes the file
	}
	return [KeySize]byte(raw), nil
}

func formatKey(key [KeySize]byte) []byte { return fmt.Appendf(nil, "%x\n", key) }
