package main

import (
	"context"
	"errors"
	"fmt"
	"os"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/nfsrdma/nfsrdma/internal/client"
	"github.com/nfsrdma/nfsrdma/internal/nfs/nfsproto"
)

// fatalCall makes the program under test call dieAt.
const fatalCall = "NFSRDMA_TEST_FATAL_CALL"

// dieAt is a kill -9 that comes just before a system call.
func dieAt(call uint32) {
	_ = unix.Setrlimit(unix.RLIMIT_CORE, &unix.Rlimit{})
	intercept(call, unix.SECCOMP_RET_KILL_PROCESS)
}

func TestExclusiveCreateOutlastsAKillAtEachStep(t *testing.T) {
	for name, call := range map[string]int{"utimensat": unix.SYS_UTIMENSAT, "fchmod": unix.SYS_FCHMOD} {
		t.Run(name, func(t *testing.T) {
			dir, stateDir := openDir(t), t.TempDir()
			create := func(ctx context.Context, s *server, name string, verifier nfsproto.Verifier) error {
				u, err := client.ParseURL(s.tcpURL(dir))
				if err != nil {
					return err
				}
				v, err := client.Open(ctx, u, client.Config{})
				if err != nil {
					return err
				}
				defer v.Close()
				_, err = v.Create(ctx, nfsproto.CreateArgs{
					Where: nfsproto.DirOp{Dir: v.Root.Handle, Name: []byte(name)}, How: nfsproto.Exclusive, Verifier: verifier,
				})
				return err
			}
			cmd := program(t, serveArgs(stateDir, dir, "--no-root-squash")...)
			cmd.Env = append(cmd.Env, fmt.Sprint(fatalCall, "=", call))
			doomed := launch(t, cmd, stateDir)
			alive, died := context.WithCancel(t.Context())
			go func() { _ = cmd.Wait(); died() }()
			if err := create(alive, doomed, "lock", 1); err == nil {
				t.Fatal("the server outlived the call")
			}
			<-alive.Done()
			if err := os.WriteFile(dir+"/local", nil, 0o600); err != nil {
				t.Fatal(err)
			}

			s := startServerOn(t, stateDir, dir, "--no-root-squash")
			for _, again := range []struct {
				name     string
				verifier nfsproto.Verifier
				want     error
			}{{"lock", 1, nil}, {"lock", 2, nfsproto.ErrExist}, {"lock", 1, nil}, {"local", 1, nfsproto.ErrExist}} {
				if err := create(t.Context(), s, again.name, again.verifier); !errors.Is(err, again.want) {
					t.Errorf("%+v: %v", again, err)
				}
			}
			if info, err := os.Stat(dir + "/lock"); err != nil || info.Mode() != 0o600 {
				t.Errorf("the file is %v: %v", info, err)
			}
		})
	}
}
