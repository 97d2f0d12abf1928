package wire

import (
	"encoding/binary"
	"hash/crc32"
)

// A Checksum is the running CRC32C of an FPDU.
type Checksum struct {
	// Enabled is false on a connection without CRCs, which sends zeros.
	Enabled bool
	sum     uint32
}

var castagnoli = crc32.MakeTable(crc32.Castagnoli)

// Add includes the next bytes of the FPDU.
func (c *Checksum) Add(b []byte) {
	if c.Enabled && len(b) > 0 {
		c.sum = crc32.Update(c.sum, castagnoli, b)
	}
}

// AppendTrailer ends an FPDU whose payload has length bytes, and resets c.
func (c *Checksum) AppendTrailer(dst []byte, length int) []byte {
	var zeros [3]byte
	pad := -length & 3
	dst = append(dst, zeros[:pad]...)
	c.Add(dst[len(dst)-pad:])
	dst = binary.LittleEndian.AppendUint32(dst, c.sum)
	c.sum = 0
	return dst
}

// Verify checks the rest of an FPDU, which ends with the CRC, and resets c.
func (c *Checksum) Verify(rest []byte) bool {
	end := len(rest) - CRCSize
	c.Add(rest[:end])
	sum := c.sum
	c.sum = 0
	return !c.Enabled || sum == binary.LittleEndian.Uint32(rest[end:])
}
