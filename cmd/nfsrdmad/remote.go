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
	client  client.Config

	device *verbs.Provider // once opened
}

func (o *remoteOptions) register(cmd *cobra.Command, timeout time.Duration) {
	cmd.Flags().Var(newChoiceFlag(&o.backend, daemon.BackendAuto, daemon.BackendVerbs, daemon.BackendSoft), "backend", "for RDMA; auto tries this host's devices, then soft")
	cmd.Flags().DurationVar(&o.client.Timeout, "timeout", timeout, "how long to keep trying when the server does not answer")
}

// run makes a subcommand's body of f.
func (o *remoteOptions) run(f func(cmd *cobra.Command, args []string) error) func(*cobra.Command, []string) error {
	return func(cmd *cobra.Command, args []string) error {
		if o.client.Timeout <= 0 {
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

// resolve parses a URL, and gives o.client the providers that it takes to reach it.
func (o *remoteOptions) resolve(url string) (client.URL, error) {
	u, err := client.ParseURL(url)
	if err != nil || u.Transport != oncrpc.RDMA || o.client.Providers != nil {
		return u, err
	}
	if o.backend != daemon.BackendSoft {
		if o.device, err = verbs.New(verbs.Config{}); err == nil {
			o.client.Providers = append(o.client.Providers, o.device)
		} else if o.backend == daemon.BackendVerbs {
			return u, fmt.Errorf("--backend verbs: %w; or use --backend soft, which needs no device and reaches iWARP servers", err)
		}
	}
	if o.backend != daemon.BackendVerbs {
		o.client.Providers = append(o.client.Providers, soft.New(soft.Config{}))
	}
	return u, nil
}

// withVolume runs f while the export that holds a URL's path is mounted.
func (o *remoteOptions) withVolume(ctx context.Context, url string, f func(v *client.Volume, path string) error) error {
	u, err := o.resolve(url)
	if err != nil {
		return err
	}
	v, err := client.Open(ctx, u, o.client)
	if errors.Is(err, oncrpc.ProgUnavail) && o.lacksNFS3(ctx, u) {
		return fmt.Errorf("%s serves only NFSv4, and this command speaks only NFSv3; mount it instead, or add 3 to the server's --nfs-versions", u.Host)
	}
	if err != nil {
		return err
	}
	defer v.Close()
	return f(v, u.Path)
}

func (o *remoteOptions) lacksNFS3(ctx context.Context, u client.URL) bool {
	c, err := client.Dial(ctx, u, o.client)
	if err != nil {
		return false
	}
	defer c.Close()
	return client.OnlyNFS4(c.Null(ctx))
}
