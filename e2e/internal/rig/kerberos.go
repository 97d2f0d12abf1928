package rig

import (
	"context"
	"errors"
	"fmt"
	"net/netip"
	"os"
	"strings"
	"sync/atomic"

	"github.com/nfsrdma/nfsrdma/e2e/internal/agent"
	"github.com/nfsrdma/nfsrdma/internal/kerberos/kerberostest"
)

// The names of a realm's members.
const (
	Domain          = "example.test"
	ServerName      = "server." + Domain
	ClientName      = "client." + Domain
	ServerPrincipal = "nfs/" + ServerName
	ClientPrincipal = "host/" + ClientName
)

// Keytab is where a member has its keys.
const Keytab = "/etc/krb5.keytab"

// An Account is a user of every member, and a principal.
type Account struct {
	Name string
	ID   uint32 // uid and gid
}

// A Realm is a KDC on the host, and what its members have in /etc.
type Realm struct {
	*kerberostest.Realm
	accounts []Account
}

var realms atomic.Uint32

// NewRealm starts a KDC, which ends with the rig. It knows a server, a client and the accounts.
func (r *Rig) NewRealm(ctx context.Context, accounts ...Account) (*Realm, error) {
	dir, err := os.MkdirTemp(r.dir, "realm-")
	if err != nil {
		return nil, err
	}
	// The KDC of the rig before this one may not have ended yet.
	kdc, err := kerberostest.StartRealm(ctx, dir, netip.AddrPortFrom(r.Host.Addr, uint16(8800+realms.Add(1))))
	if err != nil {
		return nil, err
	}
	context.AfterFunc(r.ctx, kdc.Close)
	principals := []string{ServerPrincipal, ClientPrincipal}
	for _, a := range accounts {
		principals = append(principals, a.Name)
	}
	for _, principal := range principals {
		if _, err := kdc.Add(principal); err != nil {
			return nil, err
		}
	}
	return &Realm{Realm: kdc, accounts: accounts}, nil
}

// JoinServer makes a guest the realm's server.
func (r *Realm) JoinServer(ctx context.Context, n *Node) error {
	return r.join(ctx, n, ServerName, ServerPrincipal)
}

// JoinClient makes a guest the realm's client, which knows these addresses by the server's name.
// It does not start rpc.gssd.
func (r *Realm) JoinClient(ctx context.Context, n *Node, server ...netip.Addr) error {
	if err := r.join(ctx, n, ClientName, ClientPrincipal); err != nil {
		return err
	}
	var hosts string
	for _, addr := range server {
		hosts += fmt.Sprintln(addr, ServerName)
	}
	return n.AppendFile(ctx, "/etc/hosts", hosts)
}

// pipeDir is where the kernel talks to rpc.gssd.
const pipeDir = "/run/rpc_pipefs"

// join gives the guest an /etc that can be written, so that every program finds its files in the usual place.
func (r *Realm) join(ctx context.Context, n *Node, host, principal string) error {
	_, err := n.Shell(ctx, `
		modprobe -a overlay rpcsec_gss_krb5 cts
		mkdir /run/etc /run/etc.work $1
		mount -t overlay -o lowerdir=/etc,upperdir=/run/etc,workdir=/run/etc.work etc /etc
		mount -t tmpfs tmp /var/tmp
		mount -t rpc_pipefs pipes $1`, pipeDir)
	if err != nil {
		return err
	}
	var users, groups string
	for _, a := range r.accounts {
		users += fmt.Sprintf("%s:x:%d:%[2]d::/tmp:/bin/sh\n", a.Name, a.ID)
		groups += fmt.Sprintf("%s:x:%d:\n", a.Name, a.ID)
	}
	return errors.Join(
		n.WriteFile(ctx, "/proc/sys/kernel/hostname", host),
		n.WriteFile(ctx, "/etc/hosts", fmt.Sprintf("127.0.0.1 localhost\n%s %s\n", n.Addr, host)),
		n.WriteFile(ctx, "/etc/resolv.conf", ""),
		n.WriteFile(ctx, "/etc/idmapd.conf", "[General]\nDomain = "+Domain+"\n"),
		n.AppendFile(ctx, "/etc/passwd", users),
		n.AppendFile(ctx, "/etc/group", groups),
		r.Configure(ctx, n, ""),
		n.Upload(ctx, r.Keytab(principal), Keytab),
	)
}

// Configure writes a member's krb5.conf, with further lines for [libdefaults].
func (r *Realm) Configure(ctx context.Context, n *Node, defaults string) error {
	return n.WriteFile(ctx, "/etc/krb5.conf", r.Config(defaults, ""))
}

// LogIn gives the processes of uid a new ticket of principal, and no other. The options are kinit's.
func (r *Realm) LogIn(ctx context.Context, n *Node, uid uint32, principal string, options ...string) error {
	cache, err := r.Login(principal, options...)
	if err != nil {
		return err
	}
	if err := n.Upload(ctx, cache, "/tmp/tickets"); err != nil {
		return err
	}
	_, err = n.Shell(ctx, `chown $1:$1 /tmp/tickets; mv /tmp/tickets $2`, fmt.Sprint(uid), TicketCache(uid))
	return err
}

// TicketCache returns the path at which rpc.gssd finds the tickets of uid.
func TicketCache(uid uint32) string { return fmt.Sprint("/tmp/krb5cc_", uid) }

// StartGSSD starts the daemon that makes a client's contexts. Its standard error tells of each.
func (n *Node) StartGSSD(ctx context.Context) (*agent.Process, error) {
	p, err := n.Start(ctx, agent.Command{Args: []string{"rpc.gssd", "-f", "-vvvv", "-p", pipeDir}})
	if err != nil {
		return nil, err
	}
	// The kernel takes rpc.gssd to be running once it has opened this pipe.
	_, err = n.Shell(ctx, `until ls -l /proc/[0-9]*/fd 2>/dev/null | grep -q $1/gssd/clntXX/gssd; do sleep 0.1; done`, pipeDir)
	return p, err
}

// StartSvcGSSD lets the kernel's server, which must have been started, accept Kerberos.
func (n *Node) StartSvcGSSD(ctx context.Context) error {
	_, err := n.Run(ctx, "rpc.svcgssd")
	return err
}

// Upload copies a file of the host's to the node.
func (n *Node) Upload(ctx context.Context, from, to string) error {
	data, err := os.ReadFile(from)
	if err != nil {
		return err
	}
	return n.WriteFile(ctx, to, string(data))
}

// AppendFile adds lines to a file.
func (n *Node) AppendFile(ctx context.Context, path, lines string) error {
	old, err := n.ReadFile(ctx, path)
	if err != nil {
		return err
	}
	return n.WriteFile(ctx, path, strings.TrimSuffix(old, "\n")+"\n"+lines)
}
