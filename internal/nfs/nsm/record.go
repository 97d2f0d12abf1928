package nsm

import (
	"bytes"
	"cmp"
	"errors"
	"fmt"
	"io/fs"
	"net/netip"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/nfsrdma/nfsrdma/internal/storage/state"
)

// The file, which docs/formats.md describes.
const (
	RecordName    = "holders"
	recordMagic   = "nfsrdmad holders "
	recordVersion = 1
)

// A State counts a host's starts. It is odd while the host is up.
type State uint32

// stateEpoch is the start of 2025, which keeps states below 2^31 until 2093.
const stateEpoch = 1735689600

// next follows the clock where it can. A client ignores a state that it has seen,
// and may have seen those of another server that had this address.
func (s State) next() State { return max(s+1, State(max(time.Now().Unix()-stateEpoch, 0))) | 1 }

// A Peer is a client, and the address by which it knows this server.
type Peer struct{ Client, Server netip.Addr }

func (p Peer) compare(other Peer) int {
	return cmp.Or(p.Client.Compare(other.Client), p.Server.Compare(other.Server))
}

// A boot is the latest state of a client. Linux leaves that out of a reclaim.
type boot struct {
	addr  netip.Addr
	name  Hostname
	state State
}

func (b boot) compare(other boot) int {
	return cmp.Or(b.addr.Compare(other.addr), cmp.Compare(b.name, other.name))
}

// A record is who must be told of a restart.
type record struct {
	state State
	peers []Peer
	boots []boot
}

// only returns the part of r that is about peers.
func (r record) only(peers []Peer) record {
	r.peers, r.boots = peers, slices.DeleteFunc(slices.Clone(r.boots), func(b boot) bool {
		return !slices.ContainsFunc(peers, func(p Peer) bool { return p.Client == b.addr })
	})
	return r
}

// A Store keeps files durably, as [state.Dir] does.
type Store interface {
	Read(name string) ([]byte, error)
	Write(name string, content []byte) error
}

func (r record) format() []byte {
	text := fmt.Appendf(nil, "%s%d\nstate %d\n", recordMagic, recordVersion, r.state)
	for _, p := range slices.SortedFunc(slices.Values(r.peers), Peer.compare) {
		text = fmt.Appendf(text, "client %s server %s\n", p.Client, p.Server)
	}
	for _, b := range slices.SortedFunc(slices.Values(r.boots), boot.compare) {
		text = fmt.Appendf(text, "host %s state %d name %+q\n", b.addr, b.state, b.name)
	}
	return append(text, "end\n"...)
}

func parseRecord(text []byte) (r record, err error) {
	var v uint32
	if _, _ = fmt.Sscanf(string(text), recordMagic+"%d\nstate %d\n", &v, &r.state); v > recordVersion {
		return record{}, fmt.Errorf("%w (the file %q has format %d; this one reads format %d)", state.ErrNewer, RecordName, v, recordVersion)
	}
	for line := range strings.Lines(string(text)) {
		switch f := strings.SplitN(strings.TrimSuffix(line, "\n"), " ", 6); len(f) {
		case 4:
			client, _ := netip.ParseAddr(f[1])
			server, _ := netip.ParseAddr(f[3])
			r.peers = append(r.peers, Peer{client, server})
		case 6:
			n, _ := strconv.ParseUint(f[3], 10, 32)
			name, _ := strconv.Unquote(f[5])
			if addr, err := netip.ParseAddr(f[1]); err == nil {
				r.boots = append(r.boots, boot{addr, Hostname(name), State(n)})
			}
		}
	}
	// Whatever was misread above comes out differently here.
	if !bytes.Equal(text, r.format()) {
		return record{}, fmt.Errorf("%w: the file %q cannot be understood", state.ErrDamaged, RecordName)
	}
	return r, nil
}

func load(store Store) (record, error) {
	text, err := store.Read(RecordName)
	if errors.Is(err, fs.ErrNotExist) {
		return record{}, nil
	} else if err != nil {
		return record{}, err
	}
	return parseRecord(text)
}
