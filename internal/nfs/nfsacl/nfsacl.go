// Package nfsacl serves NFSACL version 3, the side protocol with which Linux and
// Solaris clients read and set POSIX ACLs. It has no RFC: the format is the one
// that Linux's client and server speak.
package nfsacl

import (
	"github.com/nfsrdma/nfsrdma/internal/export"
	"github.com/nfsrdma/nfsrdma/internal/nfs/nfs3"
	"github.com/nfsrdma/nfsrdma/internal/nfs/nfsproto"
	"github.com/nfsrdma/nfsrdma/internal/storage/localfs"
	"github.com/nfsrdma/nfsrdma/oncrpc"
)

// Program returns the NFSACL program for the exports of p.
func Program(p *export.Policy) oncrpc.Program {
	return oncrpc.Program{Name: "nfsacl", Number: nfsproto.ACLProgram, Version: nfsproto.ACLVersion, Procedures: []oncrpc.Procedure{
		nfsproto.ACLProcNull: oncrpc.Null(),
		nfsproto.ACLProcGet:  nfs3.Procedure(p, nfs3.Op[nfsproto.GetACLArgs]{Name: "GETACL", Run: get, Attrs: 1, Use: localfs.Inspecting, Plan: planGet}),
		// A late retransmission could undo a change that came after the original.
		nfsproto.ACLProcSet: nfs3.Procedure(p, nfs3.Op[nfsproto.SetACLArgs]{Name: "SETACL", Run: set, Results: nfsproto.MaxSetACLResult, Attrs: 1, Cached: true}),
	}}
}

func planGet(_ *nfs3.Request, args *nfsproto.GetACLArgs, plan *oncrpc.Plan) {
	plan.Room.Results = args.MaxResult()
}

func get(r *nfs3.Request, args *nfsproto.GetACLArgs) {
	acls, attr, err := r.File.GetACL()
	res := nfsproto.GetACLResult{Attr: nfs3.PostOp(&attr)}
	if res.Mask = args.Mask; err == nil && args.Mask&^nfsproto.ACLAll != 0 {
		err = nfsproto.ErrInval
	}
	if err == nil && args.Mask&(nfsproto.ACLAccess|nfsproto.ACLAccessCount) != 0 {
		res.Access = toWire(acls.Access, &attr, args.Mask&nfsproto.ACLAccess != 0)
	}
	if err == nil && args.Mask&(nfsproto.ACLDefault|nfsproto.ACLDefaultCount) != 0 {
		res.Default = toWire(acls.Default, &attr, args.Mask&nfsproto.ACLDefault != 0)
	}
	if max(res.Access.Count, res.Default.Count) > nfsproto.MaxACLEntries {
		err = nfsproto.ErrFBig // a part of an ACL would misstate who has access, and be written back
	}
	res.Status = r.Status(err)
	res.XDR(&r.Results)
}

func set(r *nfs3.Request, args *nfsproto.SetACLArgs) {
	var acls localfs.ACLs
	var attr localfs.Attr
	var err error
	if args.Mask&nfsproto.ACLAccess != 0 {
		acls.Access, err = fromWire(args.Access)
	}
	if err == nil && args.Mask&nfsproto.ACLDefault != 0 {
		acls.Default, err = fromWire(args.Default)
	}
	if err == nil {
		attr, err = r.File.SetACL(&r.Call, acls)
	}
	res := nfsproto.SetACLResult{Status: r.Status(err), Attr: nfs3.PostOp(&attr)}
	res.XDR(&r.Results)
}
