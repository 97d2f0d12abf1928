package nlm

import (
	"context"
	"errors"

	"github.com/nfsrdma/nfsrdma/internal/nfs/nfsproto"
	"github.com/nfsrdma/nfsrdma/oncrpc"
	"github.com/nfsrdma/nfsrdma/xdr"
)

// Probe asks a lock manager who has a lock on handle, to learn whether it belongs to
// the server that gave the handle out. That takes no lock, and a directory will do.
func Probe(ctx context.Context, c *oncrpc.Client, handle nfsproto.Handle) error {
	s, err := ask(ctx, c, procTest, &args{caller: "nfsrdmad-doctor", handle: string(handle)})
	switch s {
	case deniedNoLocks:
		return errors.New("it grants no locks")
	case staleHandle:
		return errors.New("it does not know the server's files")
	}
	return err
}

// ask calls TEST or GRANTED of another lock manager. They have the same arguments.
func ask(ctx context.Context, c *oncrpc.Client, procedure oncrpc.ProcedureNumber, a *args) (status, error) {
	var reply oncrpc.Reply
	if err := c.Do(ctx, callTo(procedure, xdr.Append(nil, a)), &reply); err != nil {
		return failed, err
	}
	d := xdr.NewDecoder(reply.Results)
	res := decodeResult(&d)
	return res.status, d.Err()
}

func callTo(procedure oncrpc.ProcedureNumber, args []byte) *oncrpc.Request {
	return &oncrpc.Request{
		CallHeader: oncrpc.CallHeader{Program: ProgramNumber, Version: Version, Procedure: procedure, Cred: oncrpc.Credential{Flavor: oncrpc.AuthSys}},
		Args:       args,
	}
}
