package main

import (
	"path/filepath"
	"syscall"
	"testing"

	"github.com/nfsrdma/nfsrdma/internal/testing/transcript"
)

// As root, this also covers the fresh start without capabilities.
func TestServeNotifiesSystemd(t *testing.T) {
	heard := transcript.Systemd(t, "1000000")
	exportsFile := filepath.Join(t.TempDir(), "exports")
	writeFile(t, exportsFile, "")
	s := startServer(t, "--exports", exportsFile)
	heard.Await(t, `^READY=1\nSTATUS=RDMA on `+s.rdma.String()+`; TCP on `+s.tcp.String()+`; exports: 0\n(WATCHDOG=1\n){2}`)

	writeFile(t, exportsFile, openDir(t)+" 192.0.2.7(ro)\n")
	if err := s.cmd.Process.Signal(syscall.SIGHUP); err != nil {
		t.Fatal(err)
	}
	heard.Await(t, `exports: 1\nWATCHDOG=1\n`)
	s.stop()
	heard.Await(t, `STOPPING=1\nSTATUS=.*\n\z`)
}
