package main

import (
	"fmt"
	"net"
	"os"
	"testing"
)

func TestLowDescriptorLimit(t *testing.T) {
	dir, local := openDir(t), t.TempDir()
	t.Setenv(descriptorLimit, "64")
	fails(t, serveArgs(t.TempDir(), dir), "RLIMIT_NOFILE allows 64", "ulimit -n")

	t.Setenv(descriptorLimit, "128")
	s := startServer(t, dir)
	t.Setenv(descriptorLimit, "")
	s.log.Await(t, "RLIMIT_NOFILE limits the connections")
	// Another address tries to use them all up.
	for range 200 {
		conn, err := (&net.Dialer{LocalAddr: &net.TCPAddr{IP: net.IPv4(127, 0, 0, 2)}}).Dial("tcp", s.tcp.String())
		if err != nil {
			t.Fatal(err)
		}
		defer conn.Close()
	}
	const files = 300
	for i := range files {
		writeFile(t, fmt.Sprint(local, "/", i), "text")
	}
	succeeds(t, "cp", "-r", local, s.rdmaURL(dir+"/copy"))
	if entries, err := os.ReadDir(dir + "/copy"); err != nil || len(entries) != files {
		t.Errorf("%d files were copied: %v", len(entries), err)
	}
}
