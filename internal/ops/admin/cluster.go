package admin

import (
	"context"
	"errors"
	"net/http"
	"net/netip"
)

const (
	clusterRequest        = "GET /cluster"
	servesRequest         = "GET /serves-address"
	takeRequest           = "POST /take-address"
	releaseAddressRequest = "POST /release-address"
)

// ClusterActions are what a server with a cluster directory does on request.
type ClusterActions interface {
	Report() (ClusterReport, error)
	// Serves waits for no filesystem.
	Serves(netip.Addr) bool
	Take(netip.Addr) (Takeover, error)
	Release(netip.Addr) error
}

// A ClusterReport is what "nfsrdmad cluster --json" prints.
type ClusterReport struct {
	Members []Member `json:"members"`
	// Released has the addresses that this server has given up.
	Released []netip.Addr `json:"released"`
}

// A Member is a server of the cluster, or the records that one has left.
type Member struct {
	Name string `json:"name"`
	// State is "settled", "recovering" or "gone". New locks wait unless all are settled.
	State string `json:"state"`
	Self  bool   `json:"self"`
	// Addresses are those that its clients on record have mounted.
	Addresses []netip.Addr `json:"addresses"`
}

// A Takeover is the outcome of [ClusterActions.Take].
type Takeover struct {
	// HeldBy, if set, names a member that is alive and has clients of the address. Nothing is taken then.
	HeldBy       string  `json:"held_by,omitempty"`
	Clients      int     `json:"clients"`
	GraceSeconds float64 `json:"grace_seconds"`
}

func handleCluster(mux *http.ServeMux, c ClusterActions) {
	answerIf := func(request string, act func(argument string) (any, error)) {
		if c == nil {
			act = func(string) (any, error) { return nil, errors.New("the server runs without --cluster-dir") }
		}
		answer(mux, request, act)
	}
	answerIf(clusterRequest, func(string) (any, error) { return c.Report() })
	for request, act := range map[string]func(netip.Addr) (any, error){
		servesRequest:         func(addr netip.Addr) (any, error) { return c.Serves(addr), nil },
		takeRequest:           func(addr netip.Addr) (any, error) { return c.Take(addr) },
		releaseAddressRequest: func(addr netip.Addr) (any, error) { return struct{}{}, c.Release(addr) },
	} {
		answerIf(request, func(text string) (any, error) {
			addr, err := netip.ParseAddr(text)
			if err != nil {
				return nil, err
			}
			return act(addr)
		})
	}
}

// ReadCluster asks the server that runs on stateDir for the members of its cluster.
func ReadCluster(ctx context.Context, stateDir string) (ClusterReport, error) {
	return ask[ClusterReport](ctx, stateDir, clusterRequest, "")
}

// ServesAddress asks whether it has taken an address, or has it anyway.
func ServesAddress(ctx context.Context, stateDir string, addr netip.Addr) (bool, error) {
	return ask[bool](ctx, stateDir, servesRequest, addr.String())
}

// TakeAddress asks it to take over the clients of an address.
func TakeAddress(ctx context.Context, stateDir string, addr netip.Addr) (Takeover, error) {
	return ask[Takeover](ctx, stateDir, takeRequest, addr.String())
}

// ReleaseAddress asks it to leave them to another server.
func ReleaseAddress(ctx context.Context, stateDir string, addr netip.Addr) error {
	_, err := ask[struct{}](ctx, stateDir, releaseAddressRequest, addr.String())
	return err
}
