package rig

import (
	"cmp"
	"context"
	"fmt"
	"net/netip"
)

const mountdPort = 20048

// A KernelServer is Linux's own server with eight threads, in a guest.
type KernelServer struct {
	Node              *Node
	Dir               string
	Exports           string // the path of an exports file, to serve instead of Dir
	RDMAPort, TCPPort int
	// V4 also serves NFSv4, which needs an export with fsid=0 since the guest's root cannot be exported.
	V4 bool
	// Addr, if set, is a second address of the node, and the only one at which TCP is served.
	Addr netip.Addr
}

// KernelBeside returns a server whose ports leave the usual ones to a Daemon
// on the same node. That Daemon needs --portmap off.
func KernelBeside(n *Node, dir string) *KernelServer {
	return &KernelServer{Node: n, Dir: dir, RDMAPort: RDMAPort + 1, TCPPort: TCPPort + 1}
}

// Export implements Server.
func (k *KernelServer) Export() Export {
	return Export{Addr: cmp.Or(k.Addr, k.Node.Addr), Dir: k.Dir, RDMAPort: k.RDMAPort, TCPPort: k.TCPPort, MountPort: mountdPort}
}

// Start implements Server.
func (k *KernelServer) Start(ctx context.Context) error {
	if err := k.Node.StartRPCBind(ctx); err != nil {
		return err
	}
	// A small guest offers transfers of 1 MiB only if told to.
	_, err := k.Node.Run(ctx, "sh", "-ec", fmt.Sprintf(`
		[ ! -e /var/lib/nfs/etab ] || exit 0
		modprobe -a nfsd rpcrdma
		mount -t nfsd nfsd /proc/fs/nfsd
		echo 1048576 >/proc/fs/nfsd/max_block_size
		: >/var/lib/nfs/etab >/var/lib/nfs/rmtab
		mount --bind "$(mktemp)" /etc/exports
		[ ! -e /etc/nfs.conf ] || mount --bind /dev/null /etc/nfs.conf # it sets manage-gids
		rpc.mountd -p %d`, mountdPort))
	if err != nil {
		return err
	}
	if err := k.Reload(ctx); err != nil {
		return err
	}
	version4 := "-N"
	if k.V4 {
		version4 = "-V"
	}
	args := []string{"rpc.nfsd", version4, "4", "-p", fmt.Sprint(k.TCPPort)}
	if k.Addr.IsValid() {
		args = append(args, "-H", k.Addr.String())
	}
	if _, err := k.Node.Run(ctx, append(args, "8")...); err != nil {
		return err
	}
	if k.V4 {
		if err := k.Node.WriteFile(ctx, "/proc/fs/nfsd/v4_end_grace", "Y\n"); err != nil {
			return err
		}
	}
	return k.Node.WriteFile(ctx, "/proc/fs/nfsd/portlist", fmt.Sprintln("rdma", k.RDMAPort))
}

// Reload implements Server.
func (k *KernelServer) Reload(ctx context.Context) (err error) {
	text := Line(k.Dir, "rw,no_root_squash,fsid=1")
	if k.Exports != "" {
		if text, err = k.Node.ReadFile(ctx, k.Exports); err != nil {
			return err
		}
	}
	if err := k.Node.WriteFile(ctx, "/etc/exports", text); err != nil {
		return err
	}
	_, err = k.Node.Run(ctx, "exportfs", "-r")
	return err
}

// Kill implements Server, by stopping every thread.
func (k *KernelServer) Kill(ctx context.Context) error {
	return k.Node.RunAll(ctx, []string{"rpc.nfsd", "0"}, []string{"exportfs", "-f"})
}

// StartRPCBind starts the system's portmapper in a guest, unless it runs.
func (n *Node) StartRPCBind(ctx context.Context) error {
	_, err := n.Run(ctx, "sh", "-ec", "[ -S /run/rpcbind.sock ] || { mkdir -p /run/rpcbind; rpcbind; }")
	return err
}

// StartStatd starts what a client needs to mount without nolock, unless it runs.
func (n *Node) StartStatd(ctx context.Context) error {
	if err := n.StartRPCBind(ctx); err != nil {
		return err
	}
	_, err := n.Run(ctx, "sh", "-ec", "[ -d /var/lib/nfs/sm ] || { mkdir /var/lib/nfs/sm /var/lib/nfs/sm.bak; rpc.statd; }")
	return err
}
