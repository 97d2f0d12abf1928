// Package nfsproto holds the wire types of NFS version 3 and MOUNT version 3
// (RFC 1813), and of NFSACL, for server and client alike.
//
// Every type of arguments or results is an xdr.Value. A result whose status is not
// OK carries only its attribute and wcc fields.
//
// WRITE data, the SYMLINK target, READ data and the READLINK result are bulk
// items (RFC 8267, 4): a message holds only their length word, which is its last.
// In READ and WRITE it must equal the count.
package nfsproto

import "github.com/nfsrdma/nfsrdma/oncrpc"

// The NFS program.
const (
	Program oncrpc.ProgramNumber = 100003
	Version oncrpc.Version       = 3
)

// The procedures of NFS, with their arguments and results.
const (
	ProcNull        oncrpc.ProcedureNumber = iota
	ProcGetattr                            // HandleArgs, GetattrResult
	ProcSetattr                            // SetattrArgs, WCCResult
	ProcLookup                             // DirOp, LookupResult
	ProcAccess                             // AccessArgs, AccessResult
	ProcReadlink                           // HandleArgs, ReadlinkResult
	ProcRead                               // RangeArgs, ReadResult
	ProcWrite                              // WriteArgs, WriteResult
	ProcCreate                             // CreateArgs, CreateResult
	ProcMkdir                              // MkdirArgs, CreateResult
	ProcSymlink                            // SymlinkArgs, CreateResult
	ProcMknod                              // MknodArgs, CreateResult
	ProcRemove                             // DirOp, WCCResult
	ProcRmdir                              // DirOp, WCCResult
	ProcRename                             // RenameArgs, RenameResult
	ProcLink                               // LinkArgs, LinkResult
	ProcReaddir                            // ReaddirArgs, ReaddirResult
	ProcReaddirplus                        // ReaddirplusArgs, ReaddirplusResult
	ProcFsstat                             // HandleArgs, FsstatResult
	ProcFsinfo                             // HandleArgs, FsinfoResult
	ProcPathconf                           // HandleArgs, PathconfResult
	ProcCommit                             // RangeArgs, CommitResult
)

// Limits, in bytes. Only the first is set by the RFC; the others are Linux's.
const (
	MaxHandle   = 64
	MaxName     = 255
	MaxPath     = 4096
	MaxTransfer = 1 << 20
)

// Encoded sizes of the parts of results. Where a size varies, it is the largest.
const (
	statusSize     = 4
	verifierSize   = 8
	attrSize       = 84
	handleSize     = 4 + MaxHandle
	postOpAttrSize = 4 + attrSize
	wccSize        = 4 + 24 + postOpAttrSize
)

// The largest encoded size of each result, less the bytes of a bulk item.
const (
	MaxGetattrResult  = statusSize + attrSize
	MaxWCCResult      = statusSize + wccSize
	MaxLookupResult   = statusSize + handleSize + 2*postOpAttrSize
	MaxAccessResult   = statusSize + postOpAttrSize + 4
	MaxReadlinkResult = statusSize + postOpAttrSize + 4
	MaxReadResult     = statusSize + postOpAttrSize + 3*4
	MaxWriteResult    = statusSize + wccSize + 2*4 + verifierSize
	MaxCreateResult   = statusSize + 4 + handleSize + postOpAttrSize + wccSize
	MaxRenameResult   = statusSize + 2*wccSize
	MaxLinkResult     = statusSize + postOpAttrSize + wccSize
	MaxFsstatResult   = statusSize + postOpAttrSize + 6*8 + 4
	MaxFsinfoResult   = statusSize + postOpAttrSize + 7*4 + 2*8 + 4
	MaxPathconfResult = statusSize + postOpAttrSize + 6*4
	MaxCommitResult   = statusSize + wccSize + verifierSize
	// MaxReaddirFailure is the size of a failed READDIR or READDIRPLUS.
	MaxReaddirFailure = statusSize + postOpAttrSize
)
