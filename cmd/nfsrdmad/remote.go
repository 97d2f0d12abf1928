package main

import (
	"context"
	"errors"
	"fmt"
	"io"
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
Add ?mountport=N if the server's MOUNT service is on a TCP port of its own choosing.
HOST:/PATH, as for mount, takes RDMA if that connects, and otherwise TCP.`

// rdmaPatience is how long HOST:/PATH waits for an RDMA connection before it takes TCP.
const rdmaPatience = 5 * time.Second

var errInterrupted = errors.New("interrupted")

// remoteOptions holds the flags that the client subcommands share.
type remoteOptions struct {
	backend daemon.Backend
	client  client.Config

	device     *verbs.Provider             // once opened
	transports map[string]oncrpc.Transport // that were chosen for HOST:/PATH, by host
	stderr     io.Writer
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
		o.transports, o.stderr = make(map[string]oncrpc.Transport), cmd.ErrOrStderr()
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

// resolve parses a URL or HOST:/PATH, and gives o.client the providers that it takes to reach it.
func (o *remoteOptions) resolve(ctx context.Context, url string) (client.URL, error) {
	if u, ok := client.ParseHostPath(url); ok {
		return o.chooseTransport(ctx, u)
	}
	u, err := client.ParseURL(url)
	if err != nil || u.Transport != oncrpc.RDMA {
		return u, err
	}
	return u, o.openProviders()
}

// chooseTransport prefers RDMA, and says when it takes TCP. Whoever names a backend has asked for RDMA.
func (o *remoteOptions) chooseTransport(ctx context.Context, u client.URL) (client.URL, error) {
	if err := o.openProviders(); err != nil || o.backend != daemon.BackendAuto {
		return u.Over(oncrpc.RDMA), err
	}
	if transport, known := o.transports[u.Host]; known {
		return u.Over(transport), nil
	}
	if _, err := client.Resolve(ctx, u.Host); err != nil {
		return u, err
	}
	brief := o.client
	brief.Timeout = min(brief.Timeout, rdmaPatience)
	switch c, err := client.Dial(ctx, u.Over(oncrpc.RDMA), brief); {
	case err == nil:
		c.Close()
		o.transports[u.Host] = oncrpc.RDMA
	case ctx.Err() != nil:
		return u, ctx.Err()
	default:
		fmt.Fprintf(o.stderr, "nfsrdmad: no RDMA connection to %s, so using TCP; an nfs+rdma:// URL would say why\n", client.Printable(u.Host))
		o.transports[u.Host] = oncrpc.TCP
	}
	return u.Over(o.transports[u.Host]), nil
}

func (o *remoteOptions) openProviders() (err error) {
	if o.client.Providers != nil {
		return nil
	}
	if o.backend != daemon.BackendSoft {
		if o.device, err = verbs.New(verbs.Config{}); err == nil {
			o.client.Providers = append(o.client.Providers, o.device)
		} else if o.backend == daemon.BackendVerbs {
			return fmt.Errorf("--backend verbs: %w; or use --backend soft, which needs no device and reaches iWARP servers", err)
		}
	}
	if o.backend != daemon.BackendVerbs {
		o.client.Providers = append(o.client.Providers, soft.New(soft.Config{}))
	}
	return nil
}

// withVolume runs f while the export that holds a URL's path is mounted.
func (o *remoteOptions) withVolume(ctx context.Context, url string, f func(v *client.Volume, path string) error) error {
	u, err := o.resolve(ctx, url)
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
