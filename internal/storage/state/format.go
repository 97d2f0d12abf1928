package state

import (
	"bytes"
	"crypto/sha256"
	"encoding/hex"
	"fmt"
	"strconv"
)

const (
	version     = 1
	formatMagic = "nfsrdmad state "
	checkLabel  = "key-check "
)

// A keyCheck tells a key that was altered from the right one.
type keyCheck [8]byte

func checkOf(key [KeySize]byte) keyCheck {
	sum := sha256.Sum256(append([]byte(checkLabel), key[:]...))
	return keyCheck(sum[:])
}

func formatText(check keyCheck) []byte {
	return fmt.Appendf(nil, "%s%d\n%s%x\n", formatMagic, version, checkLabel, check)
}

// parseFormat reads the first line by itself, since a later version may change the rest.
func parseFormat(text []byte) (keyCheck, error) {
	first, rest, _ := bytes.Cut(text, []byte("\n"))
	if number, ok := bytes.CutPrefix(first, []byte(formatMagic)); ok {
		if v, err := strconv.ParseUint(string(number), 10, 32); err == nil && v > version {
			return keyCheck{}, fmt.Errorf("%w (format %d; this one reads format %d)", ErrNewer, v, version)
		}
	}
	raw, err := hex.AppendDecode(nil, bytes.TrimSpace(bytes.TrimPrefix(rest, []byte(checkLabel))))
	if err != nil || len(raw) != len(keyCheck{}) || !bytes.Equal(text, formatText(keyCheck(raw))) {
		return keyCheck{}, fmt.Errorf("%w: the file %q cannot be understood", ErrDamaged, formatName)
	}
	return keyCheck(raw), nil
}
