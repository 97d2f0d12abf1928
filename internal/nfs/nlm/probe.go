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
	question := args{caller: "nfsrdmad-doctor", handle: string(handle)}
	var reply oncrpc.Reply
	if err := c.Do(ctx, callTo(procTest, question.appendTest(nil)), &reply); err != nil {
		return err
	}
	d := xdr.NewDecoder(reply.Results)
	switch decodeResult(&d).status {
	case deniedNoLocks:
		return errors.New("it grants no locks")
	case staleHandle:
		return errors.New("it does not know the server's files")
	}
	return d.Err()
}
