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

// MountVolume returns what a mount of path may hang on. It never waits.
func (p *Policy) MountVolume(path string) oncrpc.Volume {
	if places := p.Table().Covering(path); len(places) > 0 {
		return oncrpc.Volume(directory(places[0].Export).ID())
	}
	return noExport
}
