//go:build e2e

package e2e

import (
	"context"
	"encoding/json"
	"fmt"
	"slices"
	"testing"

	"github.com/nfsrdma/nfsrdma/e2e/internal/rig"
	"github.com/nfsrdma/nfsrdma/e2e/internal/trace"
	"github.com/nfsrdma/nfsrdma/internal/client"
	"github.com/nfsrdma/nfsrdma/internal/nfs/nfs4proto"
	"github.com/nfsrdma/nfsrdma/internal/ops/admin"
	"github.com/nfsrdma/nfsrdma/oncrpc"
)

// TestClusterMember needs no guest.
func TestClusterMember(t *testing.T) {
	if !ours() {
		t.Skip("needs nfsrdmad as the server")
	}
	s := newSession(t, false, func(ctx context.Context, r *rig.Rig) (*rig.Daemon, error) {
		d := &rig.Daemon{Node: r.Host, Dir: r.Host.Dir + "/export", Backend: "off", Flags: []string{"--cluster-dir", r.Host.Dir + "/cluster"}}
		return d, trace.Join(r.Host.Mkdir(ctx, d.Dir), r.Host.Mkdir(ctx, d.Flags[1]), d.Start(ctx))
	})
	s.run(t, "follows-its-address", followsItsAddress)
	if long() {
		s.run(t, "ocf-tester", testAgent)
	}
}

// followsItsAddress has a server adopt clients unasked, and only once its host has their address.
func followsItsAddress(ctx context.Context, d *rig.Daemon) error {
	address := func(verb string) func() error {
		return func() error {
			return d.Node.RunAll(ctx, []string{"ip", "addr", verb, floatingAddr.String(), "dev", "lo"})
		}
	}
	restart := func() error { return trace.Join(d.Kill(ctx), d.Start(ctx)) }
	var states []string
	look := func(want ...string) bool {
		var r admin.ClusterReport
		out, err := d.Node.Nfsrdmad(ctx, "cluster", "--json", "--state-dir", d.StateDir)
		states = nil
		if err == nil && json.Unmarshal([]byte(out), &r) == nil {
			for _, m := range r.Members {
				states = append(states, fmt.Sprint(m.State, m.Addresses))
			}
		}
		slices.Sort(states)
		return slices.Equal(states, want)
	}
	is := func(want ...string) func() error {
		return func() error { return expect(look(want...), "the members are %q, want %q", states, want) }
	}
	gone, recovering := fmt.Sprintf("gone[%v]", floatingAddr), fmt.Sprintf("recovering[%v]", floatingAddr)
	return trace.InTurn(
		address("add"), func() error { return openByFloatingAddr(ctx, d) },
		address("del"), restart, is(gone, "settled[]"),
		address("add"), func() error { return waitUntil(ctx, func() bool { return look(recovering) }) },
		restart, is(recovering),
		address("del"),
	)
}

// openByFloatingAddr puts an NFSv4 client on the server's record.
func openByFloatingAddr(ctx context.Context, d *rig.Daemon) error {
	if err := d.Node.WriteFile(ctx, d.Dir+"/f", ""); err != nil {
		return err
	}
	c, err := client.Dial(ctx, client.URL{Transport: oncrpc.TCP, Host: floatingAddr.String(), Port: rig.TCPPort}, client.Config{})
	if err != nil {
		return err
	}
	defer c.Close()
	session, err := c.NewSession(ctx)
	if err != nil {
		return err
	}
	handle, _, err := session.Walk(ctx, d.Dir+"/f")
	if err != nil {
		return err
	}
	return session.Do(ctx,
		nfs4proto.Op{Code: nfs4proto.OpReclaimComplete, Args: new(nfs4proto.ReclaimCompleteArgs)},
		nfs4proto.Op{Code: nfs4proto.OpPutFH, Args: &handle},
		nfs4proto.Op{Code: nfs4proto.OpOpen, Args: &nfs4proto.OpenArgs{Share: nfs4proto.Share{Access: nfs4proto.UseBoth}, Claim: nfs4proto.ClaimHandle}},
	)
}
