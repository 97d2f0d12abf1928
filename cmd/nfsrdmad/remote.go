package main

import (
	"context"
	"errors"
	"fmt"
	"os/signal"
	"syscall"
	"time"

	"github.com/spf13/cobra"

	"github.com/nfsrdma/nfsrdma/backend/soft"
	"github.com/nfsrdma/nfsrdma/backend/verbs"
	"github.com/nfsrdma/nfsrdma/internal/client"
	"github.com/nfsrdma/nfsrdma/internal/daemon"
	"github.com/nfsrdma/nfsrdma/oncrpc"
)

const urlHelp = `A URL is nfs+rdma://HOST[:PORT]/PATH for RDMA, or nfs://HOST[:PORT]/PATH for TCP.
Add ?mountport=N if the server's MOUNT service is on a TCP port of its own choosing.`

var errInterrupted = errors.New("interrupted")

// remoteOptions holds the flags that the client subcommands share.
type remoteOptions struct {
	backend daemon.Backend
	timeout time.Duration

	device *verbs.Provider // once opened
}

func (o *remoteOptions) register(cmd *cobra.Command, timeout time.Duration) {
	cmd.Flags().Var(newChoiceFlag(&o.backend, daemon.BackendAuto, daemon.BackendVerbs, daemon.BackendSoft), "backend", "for RDMA; auto tries this host's devices, then soft")
	cmd.Flags().DurationVar(&o.timeout, "timeout", timeout, "how long to keep trying when the server does not answer")
}

// run makes a subcommand's body of f.
func (o *remoteOptions) run(f func(cmd *cobra.Command, args []string) error) func(*cobra.Command, []string) error {
	return func(cmd *cobra.Command, args []string) error {
		if o.timeout <= 0 {
			return errors.New("--timeout must be more than zero, as in --timeout 30s")
		}
		if !signal.Ignored(syscall.SIGHUP) { // a lost terminal must leave no temporary file
			ctx, stop := signal.NotifyContext(cmd.Context(), syscall.SIGHUP)
			defer stop()
			cmd.SetContext(ctx)
		}
		err := f(cmd, args)
		if o.device != nil {
			o.device.Close()
		}
		if errors.Is(err, context.Canceled) && cmd.Context().Err() != nil {
			return errInterrupted
		}
		return err
	}
}

// config returns what a client needs to reach u.
func (o *remoteOptions) config(u client.URL) (client.Config, error) {
	config := client.Config{Timeout: o.timeout}
	if u.Transport != oncrpc.RDMA {
		return config, nil
	}
	if o.backend != daemon.BackendSoft && o.device == nil {
		device, err := verbs.New(verbs.Config{})
		if err == nil {
			o.device = device
		} else if o.backend == daemon.BackendVerbs {
			return config, fmt.Errorf("--backend verbs: %w; or use --backend soft, which needs no device and reaches iWARP servers", err)
		}
	}
	if o.device != nil {
		config.Providers = append(config.Providers, o.device)
	}
	if o.backend != daemon.BackendVerbs {
		config.Providers = append(config.Providers, soft.New(soft.Config{}))
	}
	return config, nil
}

// open mounts the export that holds u's path.
func (o *remoteOptions) open(ctx context.Context, u client.URL) (*client.Volume, error) {
	config, err := o.config(u)
	if err != nil {
		return nil, err
	}
	return client.Open(ctx, u, config)
}
