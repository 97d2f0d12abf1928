package nfs3

import (
	"github.com/nfsrdma/nfsrdma/internal/nfs/nfsproto"
)

// transferMultiple is the smallest page size. Transfers of whole pages spare the
// filesystem from reading before it writes.
const transferMultiple = 4096

func fsstat(r *Request, _ *nfsproto.HandleArgs) {
	u, attr, err := r.File.StatFS()
	res := nfsproto.FsstatResult{
		Status: r.Status(err), Attr: PostOp(&attr),
		TotalBytes: u.TotalBytes, FreeBytes: u.FreeBytes, AvailBytes: u.AvailBytes,
		TotalFiles: u.TotalFiles, FreeFiles: u.FreeFiles, AvailFiles: u.AvailFiles,
	}
	res.XDR(&r.Results)
}

func fsinfo(r *Request, _ *nfsproto.HandleArgs) {
	limits, attr, err := r.File.PathConf()
	sizes := nfsproto.TransferSizes{Max: nfsproto.MaxTransfer, Preferred: nfsproto.MaxTransfer, Multiple: transferMultiple}
	res := nfsproto.FsinfoResult{
		Status: r.Status(err), Attr: PostOp(&attr),
		Read: sizes, Write: sizes, ReaddirPreferred: nfsproto.MaxTransfer, MaxFileSize: limits.MaxFileSize,
		TimeDelta:  nfsproto.Time{Nsec: 1},
		Properties: nfsproto.HasLinks | nfsproto.HasSymlinks | nfsproto.Homogeneous | nfsproto.CanSetTime,
	}
	res.XDR(&r.Results)
}

func pathconf(r *Request, _ *nfsproto.HandleArgs) {
	limits, attr, err := r.File.PathConf()
	res := nfsproto.PathconfResult{
		Status: r.Status(err), Attr: PostOp(&attr), LinkMax: limits.LinkMax, NameMax: min(limits.NameMax, nfsproto.MaxName),
		NoTrunc: true, ChownRestricted: true, CaseInsensitive: limits.CaseInsensitive, CasePreserving: true,
	}
	res.XDR(&r.Results)
}
