package main

import (
	"context"
	"errors"
	"fmt"
	"net/netip"

	"github.com/nfsrdma/nfsrdma/e2e/internal/rig"
	"github.com/nfsrdma/nfsrdma/e2e/internal/sandbox"
)

var kerberosFlavors = []string{"krb5", "krb5i", "krb5p"}

// kerberosJobs are the transfers of 1 MiB under each flavor.
func kerberosJobs() (jobs []mountJob) {
	for _, flavor := range kerberosFlavors {
		for _, plain := range fioJobs[:2] {
			job := plain
			job.name, job.flavor = flavor+"-"+plain.name, flavor
			job.run = func(ctx context.Context, c *contest, dirs [2]string, rounds int) ([]result, error) {
				results, err := plain.run(ctx, c, dirs, rounds)
				for i := range results {
					results[i].job = job.name
				}
				return results, err
			}
			jobs = append(jobs, job)
		}
	}
	return jobs
}

func kerberosClaims() (claims []claim) {
	for _, flavor := range kerberosFlavors {
		for _, plain := range fioClaims(levelWithKernel)[:2] {
			claims = append(claims, claim{flavor + "-" + plain.job, flavor + ", " + plain.label, plain.target})
		}
	}
	return claims
}

const ourExports = "/tmp/our-exports"

// joinRealm puts both guests into a realm, and starts the kernel's server. The contexts of an RDMA
// mount are made on TCP port 2049, so each server needs an address of its own.
func (c *contest) joinRealm(ctx context.Context, r *rig.Rig) error {
	account := rig.Account{Name: "bench", ID: user}
	realm, err := r.NewRealm(ctx, account)
	if err != nil {
		return err
	}
	second := sandbox.Subnet.Addr().As4()
	second[3] = 250 // above those of the guests
	c.knfsd.Addr, c.knfsd.TCPPort = netip.AddrFrom4(second), rig.TCPPort
	if _, err := c.server.Run(ctx, "ip", "addr", "add", fmt.Sprint(c.knfsd.Addr, "/", sandbox.Subnet.Bits()), "dev", "eth0"); err != nil {
		return err
	}
	if err := errors.Join(realm.JoinServer(ctx, c.server), realm.JoinClient(ctx, c.client, c.server.Addr, c.knfsd.Addr)); err != nil {
		return err
	}
	if err := c.knfsd.Start(ctx); err != nil {
		return err
	}
	_, err = c.client.StartGSSD(ctx)
	return errors.Join(err,
		c.server.StartSvcGSSD(ctx),
		c.server.WriteFile(ctx, ourExports, rig.Line(served[ours], c.exportOptions())),
		realm.LogIn(ctx, c.client, account.ID, account.Name))
}
