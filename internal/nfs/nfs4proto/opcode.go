package nfs4proto

// An Opcode names an operation.
type Opcode uint32

// The operations. Those from OpAllocate on belong to minor version 2.
const (
	OpAccess Opcode = 3 + iota
	OpClose
	OpCommit
	OpCreate
	OpDelegPurge
	OpDelegReturn
	OpGetattr
	OpGetFH
	OpLink
	OpLock
	OpLockTest
	OpUnlock
	OpLookup
	OpLookupParent
	OpNVerify
	OpOpen
	OpOpenattr
	OpOpenConfirm
	OpOpenDowngrade
	OpPutFH
	OpPutPubFH
	OpPutRootFH
	OpRead
	OpReaddir
	OpReadlink
	OpRemove
	OpRename
	OpRenew
	OpRestoreFH
	OpSaveFH
	OpSecinfo
	OpSetattr
	OpSetClientID
	OpSetClientIDConfirm
	OpVerify
	OpWrite
	OpReleaseLockOwner
	OpBackchannelCtl
	OpBindConnToSession
	OpExchangeID
	OpCreateSession
	OpDestroySession
	OpFreeStateid
	OpGetDirDelegation
	OpGetDeviceInfo
	OpGetDeviceList
	OpLayoutCommit
	OpLayoutGet
	OpLayoutReturn
	OpSecinfoNoName
	OpSequence
	OpSetSSV
	OpTestStateid
	OpWantDelegation
	OpDestroyClientID
	OpReclaimComplete
	OpAllocate
	OpCopy
	OpCopyNotify
	OpDeallocate
	OpIOAdvise
	OpLayoutError
	OpLayoutStats
	OpOffloadCancel
	OpOffloadStatus
	OpReadPlus
	OpSeek
	OpWriteSame
	OpClone
	OpGetXattr
	OpSetXattr
	OpListXattrs
	OpRemoveXattr

	// OpcodeLimit is above all of those.
	OpcodeLimit
	// OpIllegal stands in a reply for an opcode that the minor version lacks.
	OpIllegal Opcode = 10044
)

var opcodeNames = [OpcodeLimit]string{
	OpAccess: "ACCESS", OpClose: "CLOSE", OpCommit: "COMMIT", OpCreate: "CREATE",
	OpDelegPurge: "DELEGPURGE", OpDelegReturn: "DELEGRETURN", OpGetattr: "GETATTR", OpGetFH: "GETFH",
	OpLink: "LINK", OpLock: "LOCK", OpLockTest: "LOCKT", OpUnlock: "LOCKU",
	OpLookup: "LOOKUP", OpLookupParent: "LOOKUPP", OpNVerify: "NVERIFY", OpOpen: "OPEN",
	OpOpenattr: "OPENATTR", OpOpenConfirm: "OPEN_CONFIRM", OpOpenDowngrade: "OPEN_DOWNGRADE", OpPutFH: "PUTFH",
	OpPutPubFH: "PUTPUBFH", OpPutRootFH: "PUTROOTFH", OpRead: "READ", OpReaddir: "READDIR",
	OpReadlink: "READLINK", OpRemove: "REMOVE", OpRename: "RENAME", OpRenew: "RENEW",
	OpRestoreFH: "RESTOREFH", OpSaveFH: "SAVEFH", OpSecinfo: "SECINFO", OpSetattr: "SETATTR",
	OpSetClientID: "SETCLIENTID", OpSetClientIDConfirm: "SETCLIENTID_CONFIRM", OpVerify: "VERIFY", OpWrite: "WRITE",
	OpReleaseLockOwner: "RELEASE_LOCKOWNER", OpBackchannelCtl: "BACKCHANNEL_CTL", OpBindConnToSession: "BIND_CONN_TO_SESSION", OpExchangeID: "EXCHANGE_ID",
	OpCreateSession: "CREATE_SESSION", OpDestroySession: "DESTROY_SESSION", OpFreeStateid: "FREE_STATEID", OpGetDirDelegation: "GET_DIR_DELEGATION",
	OpGetDeviceInfo: "GETDEVICEINFO", OpGetDeviceList: "GETDEVICELIST", OpLayoutCommit: "LAYOUTCOMMIT", OpLayoutGet: "LAYOUTGET",
	OpLayoutReturn: "LAYOUTRETURN", OpSecinfoNoName: "SECINFO_NO_NAME", OpSequence: "SEQUENCE", OpSetSSV: "SET_SSV",
	OpTestStateid: "TEST_STATEID", OpWantDelegation: "WANT_DELEGATION", OpDestroyClientID: "DESTROY_CLIENTID", OpReclaimComplete: "RECLAIM_COMPLETE",
	OpAllocate: "ALLOCATE", OpCopy: "COPY", OpCopyNotify: "COPY_NOTIFY", OpDeallocate: "DEALLOCATE",
	OpIOAdvise: "IO_ADVISE", OpLayoutError: "LAYOUTERROR", OpLayoutStats: "LAYOUTSTATS", OpOffloadCancel: "OFFLOAD_CANCEL",
	OpOffloadStatus: "OFFLOAD_STATUS", OpReadPlus: "READ_PLUS", OpSeek: "SEEK", OpWriteSame: "WRITE_SAME",
	OpClone: "CLONE", OpGetXattr: "GETXATTR", OpSetXattr: "SETXATTR", OpListXattrs: "LISTXATTRS",
	OpRemoveXattr: "REMOVEXATTR",
}

func (o Opcode) String() string {
	if o < OpAccess || o >= OpcodeLimit {
		return "ILLEGAL"
	}
	return opcodeNames[o]
}

// In reports whether a minor version has the operation.
func (o Opcode) In(minor Minor) bool {
	return o >= OpAccess && (o < OpAllocate || minor >= 2 && o < OpcodeLimit)
}
