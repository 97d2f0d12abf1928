package limit

import (
	"errors"
	"fmt"
	"net/netip"
	"strings"

	"github.com/nfsrdma/nfsrdma/internal/storage/state"
	"github.com/nfsrdma/nfsrdma/oncrpc"
)

// The file is described in docs/formats.md.
const (
	fileName    = "caps"
	fileVersion = 1
	header      = "nfsrdmad caps %d"
	trailer     = "end"
)

func (c Cap) line() string {
	return fmt.Sprintf("%v bandwidth %d calls %d", c.Target, c.Bandwidth, c.Calls)
}

func format(list []Cap) []byte {
	text := fmt.Appendf(nil, header+"\n", fileVersion)
	for _, c := range list {
		text = fmt.Appendln(text, c.line())
	}
	return fmt.Appendln(text, trailer)
}

func parse(text []byte) (list []Cap, err error) {
	lines := strings.Split(strings.TrimSuffix(string(text), "\n"), "\n")
	var version int
	switch _, err := fmt.Sscanf(lines[0], header, &version); {
	case version > fileVersion:
		return nil, fmt.Errorf("%w (the file %q has format %d; this one reads format %d)", state.ErrNewer, fileName, version, fileVersion)
	case err != nil, version < 1, lines[len(lines)-1] != trailer:
		return nil, fmt.Errorf("%w: the file %q lacks its first or its last line", state.ErrDamaged, fileName)
	}
	for i, line := range lines[1 : len(lines)-1] {
		c, err := parseLine(line)
		if err == nil && i > 0 && list[i-1].compare(c.Target) >= 0 {
			err = errors.New("it is out of order")
		}
		if err != nil {
			return nil, fmt.Errorf("%w: line %d of the file %q: %w", state.ErrDamaged, i+2, fileName, err)
		}
		list = append(list, c)
	}
	return list, nil
}

func parseLine(line string) (c Cap, err error) {
	const rates = " bandwidth %d calls %d"
	switch kind, rest, _ := strings.Cut(line, " "); kind {
	case "user":
		c.UID = new(oncrpc.UID)
		_, err = fmt.Sscanf(rest, "%d"+rates, c.UID, &c.Bandwidth, &c.Calls)
	case "client":
		var network string
		if _, err = fmt.Sscanf(rest, "%s"+rates, &network, &c.Bandwidth, &c.Calls); err == nil {
			c.Client, err = netip.ParsePrefix(network)
		}
	case "export":
		_, err = fmt.Sscanf(rest, "%q"+rates, &c.Export, &c.Bandwidth, &c.Calls)
	}
	if err != nil || c.line() != line {
		return c, errors.New("it cannot be understood")
	}
	return c, c.check()
}
