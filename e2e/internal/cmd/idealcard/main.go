// Idealcard is the server on an RDMA card that costs its host nothing, for the
// benchmark. What it spends is what a real card would leave to the CPU, apart
// from libibverbs and interrupts: the transport, the handler and the file I/O.
//
//	idealcard [--direct-io] FILE getattr|read|write SIZE DEPTH
//
// At each SIGUSR1 the card starts making calls, as a Linux client would for the
// file's owner, and at the next it stops and prints how many were answered. The
// server keeps its state in FILE.state.
package main

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"log"
	"net/netip"
	"os"
	"os/signal"
	"path/filepath"
	"strconv"
	"syscall"

	"github.com/nfsrdma/nfsrdma/e2e/internal/lean"
	"github.com/nfsrdma/nfsrdma/internal/client"
	"github.com/nfsrdma/nfsrdma/internal/daemon"
	"github.com/nfsrdma/nfsrdma/internal/export/exports"
	"github.com/nfsrdma/nfsrdma/internal/nfs/nfsproto"
	"github.com/nfsrdma/nfsrdma/internal/storage/localfs"
	"github.com/nfsrdma/nfsrdma/oncrpc"
)

var procedures = map[string]oncrpc.ProcedureNumber{"getattr": nfsproto.ProcGetattr, "read": nfsproto.ProcRead, "write": nfsproto.ProcWrite}

func main() {
	log.SetFlags(0)
	direct := flag.Bool("direct-io", false, "large transfers bypass the page cache")
	flag.Parse()
	if flag.NArg() != 4 || procedures[flag.Arg(1)] == 0 {
		log.Fatal("usage: idealcard [--direct-io] FILE getattr|read|write SIZE DEPTH")
	}
	size, sizeErr := strconv.Atoi(flag.Arg(2))
	depth, depthErr := strconv.Atoi(flag.Arg(3))
	path, pathErr := filepath.Abs(flag.Arg(0))
	if err := errors.Join(sizeErr, depthErr, pathErr, localfs.DropCapabilities()); err != nil {
		log.Fatal(err)
	}
	log.Fatal(run(path, procedures[flag.Arg(1)], size, depth, *direct))
}

func run(path string, procedure oncrpc.ProcedureNumber, size, depth int, direct bool) error {
	c := newCard(depth)
	cfg := daemon.Defaults()
	cfg.Dir, cfg.StateDir = filepath.Dir(path), path+".state"
	cfg.Directory = exports.DirectoryOptions{Allow: []netip.Prefix{netip.PrefixFrom(address.Addr(), 32)}}
	cfg.Listen, cfg.TCPPort, cfg.Portmap = []netip.Addr{address.Addr()}, 0, daemon.PortmapOff
	cfg.Backend, cfg.Provider = daemon.BackendSoft, c
	if direct {
		cfg.DirectIO = []string{cfg.Dir}
	}
	server, err := daemon.Start(context.Background(), cfg)
	if err != nil {
		return err
	}
	file, err := lookUp(context.Background(), server.Reach().TCP, path)
	if err != nil {
		return err
	}
	owner := oncrpc.Credential{Flavor: oncrpc.AuthSys, UID: file.Attr.UID, GID: file.Attr.GID}
	caller := lean.NewCaller(owner, procedure, file, size)

	signals := make(chan os.Signal, 1)
	signal.Notify(signals, syscall.SIGUSR1)
	fmt.Println("ready")
	for {
		<-signals
		c.start(caller)
		<-signals
		answered, err := c.stop()
		if err != nil {
			return err
		}
		fmt.Println(answered)
	}
}

// lookUp gets the file's handle over TCP, since the card makes only one kind of call.
func lookUp(ctx context.Context, tcp netip.AddrPort, path string) (nfsproto.LookupResult, error) {
	u := client.URL{Transport: oncrpc.TCP, Host: tcp.Addr().String(), Port: tcp.Port(), MountPort: tcp.Port(), Path: filepath.Dir(path)}
	v, err := client.Open(ctx, u, client.Config{})
	if err != nil {
		return nfsproto.LookupResult{}, err
	}
	defer v.Close()
	return v.Lookup(ctx, nfsproto.DirOp{Dir: v.Root.Handle, Name: nfsproto.Name(filepath.Base(path))})
}
