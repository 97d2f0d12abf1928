package export

import (
	"github.com/nfsrdma/nfsrdma/oncrpc"
)

// Each export is one [oncrpc.Volume], so that a hung one stops no other. Its id lasts
// through reloads, as its calls may.

// noExport is the volume of all other calls that may hang: those that free locks on an
// export that is gone, and mounts by way of a symbolic link.
const noExport oncrpc.Volume = 1

// Volume returns what the call may hang on, even if Check has refused it.
func (a *Access) Volume() oncrpc.Volume {
	if a.export == nil {
		return noExport
	}
	return oncrpc.Volume(a.Handle.Export())
}

// Share returns whose part of the server the call takes. A caller whose entry in the export is
// still being looked up counts as the user that it names.
func (a *Access) Share() oncrpc.Share {
	if a.export == nil {
		return oncrpc.Share{}
	}
	share := oncrpc.Share{Counted: true, VolumeName: a.export.Path, User: a.rpc.Cred.UID, ActsAs: oncrpc.UID(a.Call.UID)}
	switch {
	case !a.rpc.Cred.HasUser():
		share.User = share.ActsAs
	case a.pending:
		share.ActsAs = share.User
	}
	return share
}

// Share is [Access.Share] for a call that walks into the node's export, if it has one. n may be nil.
func (n *Node) Share(call *oncrpc.Call) oncrpc.Share {
	if n == nil || n.export == nil {
		return oncrpc.Share{}
	}
	user := oncrpc.UID(nobody)
	if call.Cred.HasUser() {
		user = call.Cred.UID
	}
	return oncrpc.Share{Counted: true, VolumeName: n.export.Path, User: user, ActsAs: user}
}

// MountVolume returns what a mount of path may hang on. It never waits.
func (p *Policy) MountVolume(path string) oncrpc.Volume {
	if places := p.Table().Covering(path); len(places) > 0 {
		return oncrpc.Volume(directory(places[0].Export).ID())
	}
	return noExport
}
