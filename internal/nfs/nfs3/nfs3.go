// Package nfs3 serves NFS version 3 (RFC 1813).
//
// Each procedure is an [Op]: a function that runs one operation of the filesystem, and
// encodes the outcome. The bulk items are those of RFC 8267, 4.
package nfs3

import (
	"github.com/nfsrdma/nfsrdma/internal/export"
	"github.com/nfsrdma/nfsrdma/internal/nfs/nfsproto"
	"github.com/nfsrdma/nfsrdma/internal/storage/localfs"
	"github.com/nfsrdma/nfsrdma/oncrpc"
)

// Program returns the NFS program for the exports of p.
func Program(p *export.Policy) oncrpc.Program {
	return oncrpc.Program{Name: "nfs", Number: nfsproto.Program, Version: nfsproto.Version, Procedures: []oncrpc.Procedure{
		nfsproto.ProcNull:        oncrpc.Null(),
		nfsproto.ProcGetattr:     Procedure(p, Op[nfsproto.HandleArgs]{Name: "GETATTR", Run: getattr, Results: nfsproto.MaxGetattrResult, Use: localfs.Inspecting, Cache: getattrCached}),
		nfsproto.ProcSetattr:     Procedure(p, Op[nfsproto.SetattrArgs]{Name: "SETATTR", Run: setattr, Results: nfsproto.MaxWCCResult, Attrs: 2, Use: localfs.Setting, Cached: true}),
		nfsproto.ProcLookup:      Procedure(p, Op[nfsproto.DirOp]{Name: "LOOKUP", Run: lookup, Results: nfsproto.MaxLookupResult, Attrs: 1, Use: localfs.Searching}),
		nfsproto.ProcAccess:      Procedure(p, Op[nfsproto.AccessArgs]{Name: "ACCESS", Run: access, Results: nfsproto.MaxAccessResult, Attrs: 1, Use: localfs.Asking, Cache: accessCached}),
		nfsproto.ProcReadlink:    Procedure(p, Op[nfsproto.HandleArgs]{Name: "READLINK", Run: readlink, Results: nfsproto.MaxReadlinkResult, Attrs: 1, Use: localfs.Inspecting, Plan: planReadlink}),
		nfsproto.ProcRead:        Procedure(p, Op[nfsproto.RangeArgs]{Name: "READ", Run: read, Results: nfsproto.MaxReadResult, Attrs: 1, Use: localfs.Reading, Plan: planRead, Cache: readCached}),
		nfsproto.ProcWrite:       Procedure(p, Op[nfsproto.WriteArgs]{Name: "WRITE", Run: write, Results: nfsproto.MaxWriteResult, Attrs: 2, Use: localfs.Writing, Plan: planWrite, BulkArg: true, Cached: true}),
		nfsproto.ProcCreate:      Procedure(p, Op[nfsproto.CreateArgs]{Name: "CREATE", Run: create, Results: nfsproto.MaxCreateResult, Attrs: 2, Plan: planCreate, Cached: true}),
		nfsproto.ProcMkdir:       Procedure(p, Op[nfsproto.MkdirArgs]{Name: "MKDIR", Run: mkdir, Results: nfsproto.MaxCreateResult, Attrs: 2, Use: localfs.Naming, Cached: true}),
		nfsproto.ProcSymlink:     Procedure(p, Op[nfsproto.SymlinkArgs]{Name: "SYMLINK", Run: symlink, Results: nfsproto.MaxCreateResult, Attrs: 2, BulkArg: true, Cached: true}),
		nfsproto.ProcMknod:       Procedure(p, Op[nfsproto.MknodArgs]{Name: "MKNOD", Run: mknod, Results: nfsproto.MaxCreateResult, Attrs: 2, Cached: true}),
		nfsproto.ProcRemove:      Procedure(p, Op[nfsproto.DirOp]{Name: "REMOVE", Run: remove, Results: nfsproto.MaxWCCResult, Attrs: 2, Use: localfs.Naming, Cached: true}),
		nfsproto.ProcRmdir:       Procedure(p, Op[nfsproto.DirOp]{Name: "RMDIR", Run: rmdir, Results: nfsproto.MaxWCCResult, Attrs: 2, Use: localfs.Naming, Cached: true}),
		nfsproto.ProcRename:      Procedure(p, Op[nfsproto.RenameArgs]{Name: "RENAME", Run: rename, Results: nfsproto.MaxRenameResult, Attrs: 4, Use: localfs.Naming, Cached: true}),
		nfsproto.ProcLink:        Procedure(p, Op[nfsproto.LinkArgs]{Name: "LINK", Run: link, Results: nfsproto.MaxLinkResult, Attrs: 3, Handle: linkDir, Cached: true}),
		nfsproto.ProcReaddir:     Procedure(p, Op[nfsproto.ReaddirArgs]{Name: "READDIR", Run: readdir, Attrs: 1, Use: localfs.Searching, Plan: planReaddir}),
		nfsproto.ProcReaddirplus: Procedure(p, Op[nfsproto.ReaddirplusArgs]{Name: "READDIRPLUS", Run: readdirplus, Attrs: 1, Use: localfs.Searching, Plan: planReaddirplus}),
		nfsproto.ProcFsstat:      Procedure(p, Op[nfsproto.HandleArgs]{Name: "FSSTAT", Run: fsstat, Results: nfsproto.MaxFsstatResult, Attrs: 1, Use: localfs.Inspecting}),
		nfsproto.ProcFsinfo:      Procedure(p, Op[nfsproto.HandleArgs]{Name: "FSINFO", Run: fsinfo, Results: nfsproto.MaxFsinfoResult, Attrs: 1, Use: localfs.Inspecting}),
		nfsproto.ProcPathconf:    Procedure(p, Op[nfsproto.HandleArgs]{Name: "PATHCONF", Run: pathconf, Results: nfsproto.MaxPathconfResult, Attrs: 1, Use: localfs.Inspecting}),
		nfsproto.ProcCommit:      Procedure(p, Op[nfsproto.RangeArgs]{Name: "COMMIT", Run: commit, Results: nfsproto.MaxCommitResult, Attrs: 2, Use: localfs.Flushing}),
	}}
}
