// Package mount serves MOUNT version 3 (RFC 1813, appendix I), and the lists of the
// versions before it.
//
// A mount grants nothing: every NFS call is checked anew. The list of mounts
// is only for showmount(8) to read, and starts empty at each start of the server.
package mount

import (
	"errors"
	"path"
	"slices"
	"syscall"

	"github.com/nfsrdma/nfsrdma/internal/export"
	"github.com/nfsrdma/nfsrdma/internal/export/exports"
	"github.com/nfsrdma/nfsrdma/internal/nfs/nfs3"
	"github.com/nfsrdma/nfsrdma/internal/nfs/nfsproto"
	"github.com/nfsrdma/nfsrdma/oncrpc"
	"github.com/nfsrdma/nfsrdma/xdr"
)

// maxDatagram bounds a list that is sent over UDP. libtirpc takes 8800 bytes.
const maxDatagram = 8192

// maxMountResult is a status, a handle and the flavors.
const maxMountResult = (3+exports.MaxFlavors)*xdr.Unit + nfsproto.MaxHandle

type server struct {
	policy *export.Policy
	mounts mountList
	list   exportList
}

// Program returns the MOUNT program for the exports of p.
func Program(p *export.Policy) oncrpc.Program {
	s := &server{policy: p}
	type handler = oncrpc.HandlerFunc
	return oncrpc.Program{Name: "mount", Number: nfsproto.MountProgram, Version: nfsproto.MountVersion, Procedures: []oncrpc.Procedure{
		nfsproto.MountProcNull:    oncrpc.Null(),
		nfsproto.MountProcMnt:     {Name: "MNT", NewTask: func() oncrpc.Task { return &mnt{server: s} }},
		nfsproto.MountProcDump:    {Name: "DUMP", Handler: long(s.dump), Room: s.dumpRoom},
		nfsproto.MountProcUmnt:    {Name: "UMNT", Handler: handler(s.umnt)},
		nfsproto.MountProcUmntAll: {Name: "UMNTALL", Handler: handler(s.umntAll)},
		nfsproto.MountProcExport:  {Name: "EXPORT", Handler: long(s.listExports), Room: s.exportRoom},
	}}
}

// OlderVersions returns versions 1 and 2 of a program from [Program], which share its
// lists. BSD's showmount asks at version 1, and rpcinfo expects no gap after that.
// They lack MNT, whose handle would be for NFSv2.
func OlderVersions(v3 oncrpc.Program) []oncrpc.Program {
	v1 := v3
	v1.Version, v1.Procedures = nfsproto.MountVersion1, slices.Clone(v3.Procedures)
	v1.Procedures[nfsproto.MountProcMnt] = oncrpc.Procedure{}
	v2 := v1
	v2.Version = nfsproto.MountVersion2
	return []oncrpc.Program{v1, v2}
}

// long guards a procedure whose reply is much longer than its call. A datagram's
// source can be forged, so such a reply would let anyone flood a third party.
func long(h oncrpc.HandlerFunc) oncrpc.HandlerFunc {
	return func(call *oncrpc.Call, reply *oncrpc.Reply) error {
		if call.Transport == oncrpc.UDP && !call.Peer.Addr().IsLoopback() {
			return oncrpc.AuthTooWeak
		}
		return h(call, reply)
	}
}

// An mnt is a call to MNT, which may hang with the export of its path.
type mnt struct {
	*server
	args nfsproto.MountArgs
}

func (m *mnt) Plan(call *oncrpc.Call) (oncrpc.Plan, error) {
	if xdr.Parse(call.Args, &m.args) != nil {
		return oncrpc.Plan{}, oncrpc.GarbageArgs
	}
	return oncrpc.Plan{Room: oncrpc.Room{Results: maxMountResult}, Volume: m.policy.MountVolume(m.args.Path)}, nil
}

func (m *mnt) ServeRPC(call *oncrpc.Call, reply *oncrpc.Reply) error {
	root, flavors, err := m.policy.Mount(call, m.args.Path)
	if err == nil {
		m.mounts.add(mountOf(call, m.args.Path))
	}
	res := nfsproto.MountResult{Status: StatusOf(err), Root: root.Bytes(), Flavors: flavors}
	reply.Results = xdr.Append(reply.Results, &res)
	return nil
}

func (*mnt) Release() {}

// StatusOf returns the status of MOUNT for an outcome of [export.Policy.Mount].
func StatusOf(err error) nfsproto.Status {
	switch {
	case err == nil:
		return nfsproto.OK
	case errors.Is(err, export.ErrNotExported), errors.Is(err, export.ErrNotBelieved), errors.Is(err, exports.ErrLeftOut):
		return nfsproto.ErrAccess
	case errors.Is(err, export.ErrNotReady), errors.Is(err, syscall.ESTALE):
		return nfsproto.ErrNoEnt
	}
	switch status := nfs3.StatusOf(err); status {
	case nfsproto.ErrPerm, nfsproto.ErrNoEnt, nfsproto.ErrAccess, nfsproto.ErrNotDir,
		nfsproto.ErrInval, nfsproto.ErrNameTooLong, nfsproto.ErrNotSupp:
		return status
	case nfsproto.ErrJukebox:
		return nfsproto.ErrServerFault
	}
	return nfsproto.ErrIO
}

func (s *server) umnt(call *oncrpc.Call, _ *oncrpc.Reply) error {
	var args nfsproto.MountArgs
	if xdr.Parse(call.Args, &args) != nil {
		return oncrpc.GarbageArgs
	}
	gone := mountOf(call, args.Path)
	s.mounts.remove(func(m nfsproto.Mount) bool { return m == gone })
	return nil
}

func (s *server) umntAll(call *oncrpc.Call, _ *oncrpc.Reply) error {
	host := call.Peer.Addr().String()
	s.mounts.remove(func(m nfsproto.Mount) bool { return m.Host == host })
	return nil
}

// mountOf names the host by its address, as its own word for itself proves nothing.
func mountOf(call *oncrpc.Call, dir string) nfsproto.Mount {
	return nfsproto.Mount{Host: call.Peer.Addr().String(), Path: path.Clean(dir)}
}

func (s *server) dumpRoom([]byte) oncrpc.Room { return oncrpc.Room{Results: s.mounts.encodedSize()} }

// dump lists the newest mounts that fit. Who works where is shown only to the
// hosts that an export admits.
func (s *server) dump(call *oncrpc.Call, reply *oncrpc.Reply) error {
	var res nfsproto.DumpResult
	if s.policy.Table().Admits(call.Context(), call.Peer.Addr()) == nil {
		res.Mounts = s.mounts.newest(room(call, reply))
	}
	reply.Results = xdr.Append(reply.Results, &res)
	return nil
}

func (s *server) exportRoom([]byte) oncrpc.Room {
	return oncrpc.Room{Results: len(s.list.encode(s.policy.Table()))}
}

// listExports lists all exports or none, since an automounter takes the list as complete.
func (s *server) listExports(call *oncrpc.Call, reply *oncrpc.Reply) error {
	list := s.list.encode(s.policy.Table())
	if len(list) > room(call, reply) {
		return oncrpc.SystemErr
	}
	reply.Results = append(reply.Results, list...)
	return nil
}

// room is how long a list may be. It may have grown since its room was reserved.
func room(call *oncrpc.Call, reply *oncrpc.Reply) int {
	if call.Transport == oncrpc.UDP {
		return min(cap(reply.Results), maxDatagram)
	}
	return cap(reply.Results)
}
