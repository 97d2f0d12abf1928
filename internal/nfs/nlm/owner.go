package nlm

import (
	"net/netip"

	"github.com/nfsrdma/nfsrdma/internal/nfs/nsm"
	"github.com/nfsrdma/nfsrdma/internal/storage/locks"
)

// An ownerID is the [locks.OwnerID] of NLM: a process, or the holder of a share.
type ownerID struct {
	// server is the address that the client has mounted. Linux numbers its
	// processes anew for each.
	server  netip.Addr
	process uint32
	// isShare and handle tell apart the owners of shares, which have no process.
	isShare bool
	handle  string
}

func (id ownerID) Process() uint32 { return id.process }

func (r *request) lockOwner() locks.Owner {
	id := ownerID{server: r.call.Local.Addr(), process: r.process}
	if r.isShare() {
		id.isShare, id.handle = true, r.owner
	}
	return locks.Owner{Client: locks.Client{Addr: r.call.Peer.Addr(), ClientID: nsm.Hostname(r.caller)}, OwnerID: id}
}
