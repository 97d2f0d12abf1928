package main

import (
	"errors"
	"fmt"
	"net"
	"testing"

	"github.com/nfsrdma/nfsrdma/internal/nfs/nfsproto"
	"github.com/nfsrdma/nfsrdma/oncrpc"
	"github.com/nfsrdma/nfsrdma/xdr"
)

// callMount calls a procedure of MOUNT that has no arguments, and returns its results.
func callMount(t *testing.T, address string, version oncrpc.Version, proc oncrpc.ProcedureNumber) ([]byte, error) {
	t.Helper()
	conn, err := net.Dial("tcp", address)
	if err != nil {
		t.Fatal(err)
	}
	c := oncrpc.NewClient(conn, oncrpc.ClientConfig{})
	defer c.Close()
	var reply oncrpc.Reply
	err = c.Do(t.Context(), &oncrpc.Request{CallHeader: oncrpc.CallHeader{Program: nfsproto.MountProgram, Version: version, Procedure: proc}}, &reply)
	return reply.Results, err
}

func TestMountListsExportsAtEveryVersion(t *testing.T) {
	dir := openDir(t)
	s := startServer(t, dir)
	for version := nfsproto.MountVersion1; version <= nfsproto.MountVersion; version++ {
		var list nfsproto.ExportResult
		results, err := callMount(t, s.tcp.String(), version, nfsproto.MountProcExport)
		if err := errors.Join(err, xdr.Parse(results, &list)); err != nil || len(list.Exports) != 1 || list.Exports[0].Path != dir {
			t.Errorf("version %d lists %v: %v", version, list.Exports, err)
		}
	}
	if _, err := callMount(t, s.tcp.String(), nfsproto.MountVersion1, nfsproto.MountProcMnt); !errors.Is(err, oncrpc.ProcUnavail) {
		t.Errorf("MNT at version 1: %v", err)
	}
}

func TestMountOnAPortOfItsOwn(t *testing.T) {
	dir := openDir(t)
	s := startServer(t, dir, "--mount-port", "0")
	port := s.log.Await(t, `"port":(\d+).*MOUNT has a port`)[1]
	if port == fmt.Sprint(s.tcp.Port()) {
		t.Errorf("MOUNT shares port %s", port)
	}
	succeeds(t, "ls", fmt.Sprintf("nfs://%v%s?mountport=%s", s.tcp, dir, port))
	succeeds(t, "ls", s.tcpURL(dir))
}
