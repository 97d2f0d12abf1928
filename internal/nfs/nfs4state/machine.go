package nfs4state

import (
	"github.com/nfsrdma/nfsrdma/internal/nfs/nfs4proto"
	"github.com/nfsrdma/nfsrdma/oncrpc"
)

// With SP4_MACH_CRED (RFC 5661, 2.10.8.3), only the principal that introduced a client can
// make and end its sessions, and add connections to them. A session's id travels in the
// clear, so otherwise anybody who has seen it could take its slots, or end its locks.

var (
	// guarded are the operations that need the machine's principal.
	guarded = nfs4proto.OpcodeSetOf(nfs4proto.OpExchangeID, nfs4proto.OpCreateSession, nfs4proto.OpBindConnToSession,
		nfs4proto.OpDestroySession, nfs4proto.OpDestroyClientID)
	// cleanUps are those that it may send for any user, and to an export of any flavor.
	cleanUps = nfs4proto.OpcodeSetOf(nfs4proto.OpClose, nfs4proto.OpOpenDowngrade, nfs4proto.OpUnlock, nfs4proto.OpDelegReturn,
		nfs4proto.OpTestStateid, nfs4proto.OpFreeStateid)
)

// hasIntegrity reports whether the call's arguments are those that its principal sent.
func hasIntegrity(call *oncrpc.Call) bool { return call.Cred.Flavor.Service() >= oncrpc.GSSIntegrity }

// grantProtection returns what a client gets for what it has asked.
func grantProtection(asked nfs4proto.StateProtection) nfs4proto.StateProtection {
	if asked.How != nfs4proto.ProtectMachine {
		return nfs4proto.StateProtection{}
	}
	// Linux gives up if it is told of more than it knows.
	return nfs4proto.StateProtection{
		How: asked.How, Enforce: guarded | asked.Enforce&nfs4proto.OpcodeSetOf(nfs4proto.OpBackchannelCtl), Allow: asked.Allow & cleanUps,
	}
}

func (c *Client) protected() bool { return c.protection.How == nfs4proto.ProtectMachine }

// Guard fails if the client is protected, and the call is not its machine's.
func (c *Client) Guard(call *oncrpc.Call) error {
	if c.protected() && (!hasIntegrity(call) || call.Cred.Name() != c.user.Name) {
		return nfs4proto.ErrWrongCred
	}
	return nil
}

// MachineMay reports whether the call is the machine's, which may send the operation in a user's place.
func (c *Client) MachineMay(call *oncrpc.Call, code nfs4proto.Opcode) bool {
	return c.protection.Allow.Has(code) && c.Guard(call) == nil
}

// awaitsOther reports whether a client may yet come back from before a restart, as another
// principal. Whoever took its name meanwhile would keep it out. The caller holds the table's mutex.
func (t *Table) awaitsOther(who identity, principal string) bool {
	if !t.grace.Active() {
		return false
	}
	for key, e := range t.records.entries {
		if e.awaited && key.identity == who && key.principal != "" && key.principal != principal {
			return true
		}
	}
	return false
}
