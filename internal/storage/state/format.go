package state

import (
	"bytes"
	"crypto/sha256"
	"fmt"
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

// KeyCheckLine returns the line by which a format file knows its key.
func KeyCheckLine(key [KeySize]byte) string { return fmt.Sprintf("%s%x\n", checkLabel, checkOf(key)) }

func formatText(check keyCheck) []byte {
	return fmt.Appendf(nil, "%s%d\n%s%x\n", formatMagic, version, checkLabel, check)
}

// parseFormat believes the version whatever follows it, since a later one may change the rest.
func parseFormat(text []byte) (keyCheck, error) {
	var v uint32
	var raw []byte
	_, err := fmt.Sscanf(string(text), formatMagic+"%d\n"+checkLabel+"%x\n", &v, &raw)
	if v > version {
		return keyCheck{}, fmt.Errorf("%w (format %d; this one reads format %d)", ErrNewer, v, version)
	}
	if err != nil || len(raw) != len(keyCheck{}) || !bytes.Equal(text, formatText(keyCheck(raw))) {
		return keyCheck{}, fmt.Errorf("%w: the file %q cannot be understood", ErrDamaged, formatName)
	}
	return keyCheck(raw), nil
}
