package main

import (
	"fmt"
	"net"
	"slices"
	"testing"

	"github.com/nfsrdma/nfsrdma/internal/nfs/nlm"
	"github.com/nfsrdma/nfsrdma/oncrpc"
)

func TestStopWhileAReclaimWaits(t *testing.T) {
	s := newLockSite(t)
	s.crash()
	exports := t.TempDir() + "/exports"
	writeFile(t, exports, fmt.Sprintf("%s 127.0.0.0/8(rw,insecure,mountpoint)\n", s.dir))
	s.server = startServerOn(t, s.stateDir, append([]string{"--exports", exports}, s.flags[slices.Index(s.flags, "--backend"):]...)...)
	conn, err := (&net.Dialer{LocalAddr: &net.TCPAddr{IP: s.hosts[0].Addr.AsSlice()}}).Dial("tcp", s.tcp.String())
	if err != nil {
		t.Fatal(err)
	}
	c := oncrpc.NewClient(conn, oncrpc.ClientConfig{})
	defer c.Close()
	header := oncrpc.CallHeader{Program: nlm.ProgramNumber, Version: nlm.Version, Procedure: 2}
	if err := c.Do(t.Context(), &oncrpc.Request{CallHeader: header, Args: s.lockArgs(0, 7, true)}, nil); err != nil {
		t.Fatal(err)
	}
	s.log.Await(t, "call told to try again")
	s.stop()

	s.server = startServerOn(t, s.stateDir, s.flags...)
	s.lock(0, 7, true, lockGranted)
}
