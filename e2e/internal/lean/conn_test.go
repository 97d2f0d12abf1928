package lean

import (
	"context"
	"errors"
	"net/netip"
	"testing"

	"github.com/nfsrdma/nfsrdma/backend/soft"
	"github.com/nfsrdma/nfsrdma/internal/client"
	"github.com/nfsrdma/nfsrdma/internal/nfs/nfsproto"
	"github.com/nfsrdma/nfsrdma/internal/testing/servertest"
	"github.com/nfsrdma/nfsrdma/oncrpc"
)

const depth = 8

func connect(t *testing.T) (*servertest.Server, *Conn) {
	t.Helper()
	s := servertest.New(t, oncrpc.RDMA)
	u := s.URL("")
	addr := netip.AddrPortFrom(netip.MustParseAddr(u.Host), u.Port)
	c, err := Dial(t.Context(), soft.New(soft.Config{}), addr, oncrpc.Credential{Flavor: oncrpc.AuthSys}, s.Open(client.Config{}).Root.Handle, depth)
	servertest.Must(t, err)
	return s, c
}

func TestCountIsTheServers(t *testing.T) {
	s, c := connect(t)
	ctx, stop := context.WithCancel(t.Context())
	served := s.After(nfsproto.ProcGetattr, 1000, stop)
	servertest.Must(t, c.Run(ctx))
	if open := int64(served.Load()) - int64(c.Answered()); open < 0 || open > depth {
		t.Errorf("%d calls were served, and %d counted", served.Load(), c.Answered())
	}
}

func TestFailuresAreNotCounted(t *testing.T) {
	s, c := connect(t)
	s.Hook(nfsproto.ProcGetattr, servertest.Refuse(nfsproto.ErrStale))
	if err := c.Run(t.Context()); !errors.Is(err, nfsproto.ErrStale) || c.Answered() != 0 {
		t.Errorf("got %v after %d calls", err, c.Answered())
	}

	s, c = connect(t)
	s.After(nfsproto.ProcGetattr, 100, s.Cut)
	if c.Run(t.Context()) == nil {
		t.Error("a lost connection is no error")
	}
}
