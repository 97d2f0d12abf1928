// Idealcard is the server on an RDMA card that costs its host nothing, for the
// benchmark. What it spends is what a real card would leave to the CPU, apart
// from libibverbs and interrupts: the transport, the handler and the file I/O.
//
//	idealcard FILE getattr|read|write SIZE DEPTH
//
// At each SIGUSR1 the card starts making calls, as a Linux client would, and at
// the next it stops and prints how many were answered.
package main

import (
	"context"
	"errors"
	"fmt"
	"log"
	"net/netip"
	"os"
	"os/signal"
	"path/filepath"
	"strconv"
	"syscall"

	"github.com/nfsrdma/nfsrdma/e2e/internal/lean"
	"github.com/nfsrdma/nfsrdma/internal/export"
	"github.com/nfsrdma/nfsrdma/internal/export/exports"
	"github.com/nfsrdma/nfsrdma/internal/nfs/nfs3"
	"github.com/nfsrdma/nfsrdma/internal/nfs/nfsproto"
	"github.com/nfsrdma/nfsrdma/internal/ops/activity"
	"github.com/nfsrdma/nfsrdma/internal/storage/localfs"
	"github.com/nfsrdma/nfsrdma/internal/testing/direct"
	"github.com/nfsrdma/nfsrdma/oncrpc"
	"github.com/nfsrdma/nfsrdma/svcrdma"
)

var procedures = map[string]oncrpc.ProcedureNumber{"getattr": nfsproto.ProcGetattr, "read": nfsproto.ProcRead, "write": nfsproto.ProcWrite}

func main() {
	log.SetFlags(0)
	if len(os.Args) != 5 || procedures[os.Args[2]] == 0 {
		log.Fatal("usage: idealcard FILE getattr|read|write SIZE DEPTH")
	}
	size, sizeErr := strconv.Atoi(os.Args[3])
	depth, depthErr := strconv.Atoi(os.Args[4])
	if err := errors.Join(sizeErr, depthErr, localfs.DropCapabilities()); err != nil {
		log.Fatal(err)
	}
	log.Fatal(run(os.Args[1], procedures[os.Args[2]], size, depth))
}

func run(path string, procedure oncrpc.ProcedureNumber, size, depth int) error {
	table, err := exports.ForDirectory(filepath.Dir(path), exports.DirectoryOptions{Allow: []netip.Prefix{netip.PrefixFrom(address.Addr(), 32)}, NoRootSquash: true})
	if err != nil {
		return err
	}
	fs, err := localfs.New(localfs.Config{Key: [32]byte{1}})
	if err != nil {
		return err
	}
	g, err := export.New(export.Config{FS: fs, Table: table})
	if err != nil {
		return err
	}
	file, err := lookUp(g, path)
	if err != nil {
		return err
	}
	c := newCard(lean.NewCaller(procedure, file, size), depth)
	server := svcrdma.NewServer(oncrpc.MuxConfig{}.NewMux(activity.NewMeter().Wrap(nfs3.Program(g))...), svcrdma.Config{})
	go func() { log.Fatal(server.Serve(c)) }()

	signals := make(chan os.Signal, 1)
	signal.Notify(signals, syscall.SIGUSR1)
	fmt.Println("ready")
	for {
		<-signals
		c.start()
		<-signals
		answered, err := c.stop()
		if err != nil {
			return err
		}
		fmt.Println(answered)
	}
}

func lookUp(g *export.Policy, path string) (res nfsproto.LookupResult, err error) {
	call := oncrpc.Call{CallHeader: oncrpc.CallHeader{Cred: lean.Root}, Origin: oncrpc.Origin{Transport: oncrpc.RDMA, Peer: address, Device: device}}
	dir, err := g.Mount(&call, filepath.Dir(path))
	if err != nil {
		return res, err
	}
	call.Program, call.Version, call.Procedure = nfsproto.Program, nfsproto.Version, nfsproto.ProcLookup
	args := nfsproto.DirOp{Dir: dir.Bytes(), Name: nfsproto.Name(filepath.Base(path))}
	results, _, err := direct.Dial(context.Background(), oncrpc.NewMux(nfs3.Program(g)), call.Origin).Call(args.Append(call.Append(nil)))
	if err != nil {
		return res, err
	}
	err = res.Parse(results)
	return res, errors.Join(err, res.Status.Err())
}
