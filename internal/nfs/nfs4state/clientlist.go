package nfs4state

import (
	"bytes"
	"errors"
	"fmt"
	"io/fs"
	"net/netip"
	"slices"
	"strings"
	"time"

	"github.com/nfsrdma/nfsrdma/internal/storage/state"
	"github.com/nfsrdma/nfsrdma/oncrpc"
)

// The file of clients, which docs/formats.md describes.
const (
	RecordName     = "clients"
	clientsMagic   = "nfsrdmad clients "
	clientsVersion = 1
	clientLine     = "client %s server %s %s privileged %t uid %d principal %+q owner %+q"
)

var noPeer netip.Addr

// A clientList is the content of that file.
type clientList struct {
	lease   time.Duration
	clients map[recordKey]holdings
}

func (k recordKey) appendText(dst []byte) []byte {
	return fmt.Appendf(dst, clientLine, k.addr, k.server, k.transport, k.privileged, k.uid, k.principal, k.owner)
}

func (l clientList) format() []byte {
	var lines []string
	for key, held := range l.clients {
		lines = append(lines, fmt.Sprintf("%s holds %d\n", key.appendText(nil), held))
	}
	slices.Sort(lines)
	return fmt.Appendf(nil, "%s%d\nlease %d\n%send\n", clientsMagic, clientsVersion, l.lease/time.Second, strings.Join(lines, ""))
}

func parseClients(text []byte) (clientList, error) {
	var version, seconds uint32
	if _, _ = fmt.Sscanf(string(text), clientsMagic+"%d\nlease %d\n", &version, &seconds); version > clientsVersion {
		return clientList{}, fmt.Errorf("%w (the file %q has format %d; this one reads format %d)", state.ErrNewer, RecordName, version, clientsVersion)
	}
	l := clientList{lease: time.Duration(seconds) * time.Second, clients: make(map[recordKey]holdings)}
	pattern := strings.ReplaceAll(clientLine, "%+q", "%q") + " holds %d\n"
	for line := range strings.Lines(string(text)) {
		key, held := recordKey{identity: identity{transport: oncrpc.TCP}}, holdings(0)
		var client, server, transport string
		if _, err := fmt.Sscanf(line, pattern, &client, &server, &transport, &key.privileged, &key.uid, &key.principal, &key.owner, &held); err == nil {
			key.addr, _ = netip.ParseAddr(client)
			key.server, _ = netip.ParseAddr(server)
			if transport == oncrpc.RDMA.String() {
				key.transport = oncrpc.RDMA
			}
			l.clients[key] = held
		}
	}
	// Whatever was misread above comes out differently here.
	if !bytes.Equal(text, l.format()) {
		return clientList{}, fmt.Errorf("%w: the file %q cannot be understood; remove it, which costs NFSv4 clients their locks and nothing else", state.ErrDamaged, RecordName)
	}
	return l, nil
}

func loadClients(dir *state.Dir) (clientList, error) {
	text, err := dir.Read(RecordName)
	if errors.Is(err, fs.ErrNotExist) {
		return clientList{}, nil
	} else if err != nil {
		return clientList{}, err
	}
	return parseClients(text)
}
