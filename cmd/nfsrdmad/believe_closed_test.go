package main

import (
	"errors"
	"net"
	"os"
	"syscall"
	"testing"

	"github.com/nfsrdma/nfsrdma/internal/client"
	"github.com/nfsrdma/nfsrdma/internal/nfs/nfsproto"
	"github.com/nfsrdma/nfsrdma/internal/testing/servertest"
	"github.com/nfsrdma/nfsrdma/internal/testing/wait"
	"github.com/nfsrdma/nfsrdma/oncrpc"
	"github.com/nfsrdma/nfsrdma/xdr"
)

// hangingUp closes after its first message.
type hangingUp struct{ net.Conn }

func (c hangingUp) Write(p []byte) (int, error) {
	defer c.Close()
	return c.Conn.Write(p)
}

// A local client whose connection breaks cannot be identified on it. Its retransmission can.
func TestRefusalOfAClosedSocketIsNotRepeated(t *testing.T) {
	dir := openDir(t)
	writeFile(t, dir+"/f", "")
	s := startServer(t, "--no-root-squash", dir)
	u, err := client.ParseURL(s.tcpURL(dir))
	servertest.Must(t, err)
	v, err := client.Open(t.Context(), u, client.Config{})
	servertest.Must(t, err)
	defer v.Close()
	remove := func(wrap func(net.Conn) net.Conn) error {
		conn, err := net.Dial("tcp", s.tcp.String())
		servertest.Must(t, err)
		c := oncrpc.NewClient(wrap(conn), oncrpc.ClientConfig{})
		defer c.Close()
		var reply oncrpc.Reply
		err = c.Do(t.Context(), &oncrpc.Request{
			CallHeader: oncrpc.CallHeader{
				XID: 7, Program: nfsproto.Program, Version: nfsproto.Version, Procedure: nfsproto.ProcRemove,
				Cred: oncrpc.Credential{Flavor: oncrpc.AuthSys, UID: oncrpc.UID(os.Geteuid()), GID: oncrpc.GID(os.Getegid())},
			},
			Args: xdr.Append(nil, &nfsproto.DirOp{Dir: v.Root.Handle, Name: nfsproto.Name("f")}),
		}, &reply)
		if err != nil {
			return err
		}
		d := xdr.NewDecoder(reply.Results)
		return nfsproto.Status(d.Uint32()).Err()
	}

	servertest.Must(t, s.cmd.Process.Signal(syscall.SIGSTOP))
	wait.NoError(t, func() error {
		_, err := syscall.Wait4(s.cmd.Process.Pid, nil, syscall.WUNTRACED, nil)
		return err
	})
	err = remove(func(c net.Conn) net.Conn { return hangingUp{c} })
	servertest.Must(t, s.cmd.Process.Signal(syscall.SIGCONT))
	if !errors.Is(err, oncrpc.ErrClientClosed) {
		t.Fatalf("the first call gives %v", err)
	}
	s.log.Await(t, "its socket is closed")
	// If the first call is still running, the second loses its connection too.
	wait.Eventually(t, "a reply", func() bool {
		err = remove(func(c net.Conn) net.Conn { return c })
		return !errors.Is(err, oncrpc.ErrClientClosed)
	})
	if err != nil {
		t.Errorf("the retransmission gives %v", err)
	}
}
