// Package nfs4 serves NFS versions 4.1 and 4.2 (RFC 5661, 7862, 8275 and 8276).
//
// A call is a COMPOUND of operations, which share a current and a saved file. This file
// has the table of operations, and compound.go runs them. Each is a small function in the
// file of its family. What outlasts a call is in package nfs4state. Exports, identity and
// durability are those of NFSv3, through the same packages export and localfs.
package nfs4

import (
	"slices"

	"github.com/nfsrdma/nfsrdma/internal/export"
	"github.com/nfsrdma/nfsrdma/internal/nfs/nfs4proto"
	"github.com/nfsrdma/nfsrdma/internal/nfs/nfs4state"
	"github.com/nfsrdma/nfsrdma/internal/nfs/nfsproto"
	"github.com/nfsrdma/nfsrdma/internal/storage/localfs"
	"github.com/nfsrdma/nfsrdma/oncrpc"
)

// maxTransfer is the most that a READ, a WRITE or a READDIR moves.
const maxTransfer = nfsproto.MaxTransfer

// Config is what Program needs.
type Config struct {
	Policy *export.Policy
	State  *nfs4state.Table
	// Minors are the versions to serve, of 1 and 2.
	Minors []nfs4proto.Minor
	// NewObserver, if set, is called once for each task, which serves many calls in turn.
	NewObserver func() Observer
}

// Program returns version 4 of the NFS program.
func Program(cfg Config) oncrpc.Program {
	cfg.Minors = slices.Clone(cfg.Minors)
	return oncrpc.Program{Name: "nfs4", Number: nfs4proto.Program, Version: nfs4proto.Version, Procedures: []oncrpc.Procedure{
		oncrpc.Null(),
		nfs4proto.ProcCompound: {Name: "COMPOUND", NewTask: func() oncrpc.Task { return newCompound(&cfg) }},
	}}
}

// operations lacks those that are optional and not supported, and those of version 4.0.
var operations = [nfs4proto.OpcodeLimit]*operation{
	nfs4proto.OpExchangeID:        define(exchangeID, traits{sessionless: true, changes: true, results: 192}),
	nfs4proto.OpCreateSession:     define(createSession, traits{sessionless: true, changes: true, results: 80}),
	nfs4proto.OpBindConnToSession: define(bindConnection, traits{sessionless: true, changes: true, results: 24}),
	nfs4proto.OpDestroySession:    define(destroySession, traits{sessionless: true, changes: true}),
	nfs4proto.OpDestroyClientID:   define(destroyClient, traits{sessionless: true, changes: true}),
	nfs4proto.OpSequence:          definePlanned(sequence, planSequence, traits{fromMemory: true, use: localfs.Inspecting, results: sequenceSize}),
	nfs4proto.OpBackchannelCtl:    define(setCallback, traits{changes: true}),
	nfs4proto.OpSetSSV:            define(setSSV, traits{}),
	nfs4proto.OpReclaimComplete:   define(reclaimComplete, traits{changes: true}),
	nfs4proto.OpTestStateid:       definePlanned(testStateids, planTestStateids, traits{}),
	nfs4proto.OpFreeStateid:       define(freeStateid, traits{changes: true}),

	nfs4proto.OpPutFH:         definePlanned(putHandle, planPutHandle, traits{fromMemory: true, use: localfs.Inspecting}),
	nfs4proto.OpPutRootFH:     definePlanned(putRoot, planPutRoot, traits{use: localfs.Inspecting}),
	nfs4proto.OpPutPubFH:      definePlanned(putRoot, planPutRoot, traits{use: localfs.Inspecting}),
	nfs4proto.OpGetFH:         define(getHandle, traits{fromMemory: true, use: localfs.Inspecting, results: handleSize}),
	nfs4proto.OpSaveFH:        define(saveHandle, traits{use: localfs.Inspecting}),
	nfs4proto.OpRestoreFH:     define(restoreHandle, traits{use: localfs.Inspecting}),
	nfs4proto.OpLookup:        definePlanned(lookup, planLookup, traits{use: localfs.Searching}),
	nfs4proto.OpLookupParent:  define(lookupParent, traits{use: localfs.Searching}),
	nfs4proto.OpSecinfo:       definePlanned(secinfo, planLookup, traits{use: localfs.Searching, results: secinfoSize}),
	nfs4proto.OpSecinfoNoName: define(secinfoNoName, traits{use: localfs.Searching, results: secinfoSize}),

	nfs4proto.OpAccess:  define(access, traits{fromMemory: true, use: localfs.Asking, results: 8}),
	nfs4proto.OpGetattr: definePlanned(getattr, planGetattr, traits{fromMemory: true, use: localfs.Inspecting}),
	nfs4proto.OpVerify:  define(verify, traits{use: localfs.Inspecting}),
	nfs4proto.OpNVerify: define(verifyChanged, traits{use: localfs.Inspecting}),
	nfs4proto.OpSetattr: define(setattr, traits{changes: true, use: localfs.Setting, results: bitmapSize}),

	nfs4proto.OpCreate:   definePlanned(create, planCreate, traits{changes: true, results: changeInfoSize + bitmapSize}),
	nfs4proto.OpLink:     define(link, traits{changes: true, results: changeInfoSize}),
	nfs4proto.OpRemove:   define(remove, traits{changes: true, use: localfs.Naming, results: changeInfoSize}),
	nfs4proto.OpRename:   define(rename, traits{changes: true, use: localfs.Naming, results: 2 * changeInfoSize}),
	nfs4proto.OpReaddir:  definePlanned(readdir, planReaddir, traits{use: localfs.Searching}),
	nfs4proto.OpReadlink: definePlanned(readlink, planReadlink, traits{use: localfs.Inspecting, results: 4}),

	nfs4proto.OpOpen:          definePlanned(open, planOpen, traits{changes: true, results: openSize}),
	nfs4proto.OpOpenDowngrade: define(downgrade, traits{changes: true, use: localfs.Inspecting, results: stateidSize}),
	nfs4proto.OpClose:         definePlanned(closeFile, planClose, traits{changes: true, fromMemory: true, use: localfs.Inspecting, results: stateidSize}),
	nfs4proto.OpDelegReturn:   define(returnDelegation, traits{changes: true, use: localfs.Inspecting}),
	nfs4proto.OpLock:          define(lock, traits{changes: true, use: localfs.Asking, results: denialSize}),
	nfs4proto.OpLockTest:      define(testLock, traits{use: localfs.Asking, results: denialSize}),
	nfs4proto.OpUnlock:        define(unlock, traits{changes: true, use: localfs.Inspecting, results: stateidSize}),

	nfs4proto.OpRead:       definePlanned(read, planRead, traits{fromMemory: true, use: localfs.Reading, results: 8}),
	nfs4proto.OpWrite:      definePlanned(write, planWrite, traits{changes: true, use: localfs.Writing, results: 16}),
	nfs4proto.OpCommit:     define(commit, traits{use: localfs.Flushing, results: 8}),
	nfs4proto.OpSeek:       define(seek, traits{use: localfs.Reading, results: 12}),
	nfs4proto.OpAllocate:   define(allocate, traits{changes: true}),
	nfs4proto.OpDeallocate: define(deallocate, traits{changes: true}),
	nfs4proto.OpCopy:       definePlanned(copyRange, planCopy, traits{changes: true, results: 32}),
	nfs4proto.OpClone:      define(cloneRange, traits{changes: true}),

	nfs4proto.OpGetXattr:    define(getXattr, traits{results: 4 + maxXattr}),
	nfs4proto.OpSetXattr:    define(setXattr, traits{changes: true, results: changeInfoSize}),
	nfs4proto.OpRemoveXattr: define(removeXattr, traits{changes: true, results: changeInfoSize}),
	nfs4proto.OpListXattrs:  definePlanned(listXattrs, planListXattrs, traits{}),
}

// The largest encoded sizes of some results.
const (
	sequenceSize   = 36
	stateidSize    = 16
	bitmapSize     = 16
	changeInfoSize = 20
	handleSize     = 4 + localfs.MaxHandleSize
	openSize       = 2*stateidSize + changeInfoSize + bitmapSize + 28
	denialSize     = 32 + 64 // an owner's name is seldom longer, and the reply can grow
)
