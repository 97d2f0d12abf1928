//go:build !verbs || !cgo

package verbs

import (
	"context"
	"errors"
	"net/netip"

	"github.com/nfsrdma/nfsrdma/backend"
)

// Built says whether this build can use RDMA devices.
const Built = false

var errNotBuilt = errors.New("this build has no verbs support: install the headers of libibverbs and librdmacm " +
	"(libibverbs-dev and librdmacm-dev, or rdma-core-devel) and build with CGO_ENABLED=1 and -tags verbs")

// A Provider makes connections on RDMA devices. This build has none.
type Provider struct{}

// New fails, and says how to get a build in which it works.
func New(Config) (*Provider, error) { return nil, errNotBuilt }

// Devices fails like New.
func Devices() ([]Device, error) { return nil, errNotBuilt }

// Name returns "verbs".
func (*Provider) Name() string { return "verbs" }

// Listen fails like New.
func (*Provider) Listen(netip.AddrPort) (backend.Listener, error) { return nil, errNotBuilt }

// Dial fails like New.
func (*Provider) Dial(context.Context, netip.AddrPort) (backend.Endpoint, error) {
	return nil, errNotBuilt
}

// Close does nothing.
func (*Provider) Close() error { return nil }
