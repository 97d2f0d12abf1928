// Package client is an NFSv3 and MOUNT client over RPC-over-RDMA or TCP.
//
// [Dial] gives a [Client], which has a method for each procedure. [Open] also finds
// and mounts the export that holds a URL's path, and gives a [Volume], which resolves
// paths and moves whole files.
//
// A broken connection is made again and its calls are retransmitted under their
// XIDs, and JUKEBOX is retried, both for as long as [Config.Timeout] allows. A
// status other than OK is returned as an error of type [nfsproto.Status]. Nothing
// is cached.
package client

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"net/netip"
	"os"
	"sync"
	"sync/atomic"
	"time"

	"github.com/nfsrdma/nfsrdma/backend"
	"github.com/nfsrdma/nfsrdma/internal/client/rdma"
	"github.com/nfsrdma/nfsrdma/internal/nfs/portmap"
	"github.com/nfsrdma/nfsrdma/oncrpc"
)

// DefaultTimeout is the default of [Config.Timeout].
const DefaultTimeout = time.Minute

// ErrUnavailable is wrapped by the error of a call that was given up because the
// server stayed silent, unreachable or not ready.
var ErrUnavailable = errors.New("the server is not answering")

// Config tunes a client. Only RDMA needs any of it.
type Config struct {
	// Providers are tried in order for an RDMA connection.
	Providers []backend.Provider
	// RDMA tunes that connection.
	RDMA rdma.Config
	// Timeout is how long the client keeps trying when the server does not answer.
	Timeout time.Duration
	// Credential goes with each call. The default is AUTH_SYS with the process's ids.
	Credential *oncrpc.Credential
}

// A Client makes NFS calls to one server over one connection at a time. It is
// safe for concurrent use.
type Client struct {
	url      URL
	config   Config
	addr     netip.AddrPort
	provider backend.Provider // nil for TCP
	search   mountSearch

	lastXID atomic.Uint32
	// begun and ended count attempts at calls, for the watchdog.
	begun, ended                atomic.Uint64
	reconnects, retransmissions atomic.Uint64

	conn     atomic.Pointer[connection] // never nil, but perhaps broken
	dialing  chan struct{}              // holds a token while conn is being replaced
	lifetime context.Context            // ends at Close
	stop     context.CancelFunc
	watchdog sync.WaitGroup
}

// Dial connects to the NFS service that u names. It makes no call.
func Dial(ctx context.Context, u URL, config Config) (*Client, error) {
	config.Timeout = cmp.Or(max(config.Timeout, 0), DefaultTimeout)
	if config.Credential == nil {
		config.Credential = processCredential()
	}
	c := &Client{url: u, config: config, search: mountSearch{defaultTCPPort, portmap.Port}, dialing: make(chan struct{}, 1)}
	c.lastXID.Store(rand.Uint32())
	if err := c.connectFirst(ctx); err != nil {
		return nil, err
	}
	c.lifetime, c.stop = context.WithCancel(context.Background())
	c.watchdog.Go(c.watch)
	return c, nil
}

// Another returns a client with a connection of its own, by the same route.
func (c *Client) Another(ctx context.Context) (*Client, error) {
	u, config := c.url, c.config
	u.Host, config.Providers = c.addr.Addr().String(), []backend.Provider{c.provider}
	return Dial(ctx, u, config)
}

func processCredential() *oncrpc.Credential {
	host, _ := os.Hostname() // servers do not rely on it
	cred := &oncrpc.Credential{Flavor: oncrpc.AuthSys, Machine: []byte(host), UID: oncrpc.UID(os.Geteuid()), GID: oncrpc.GID(os.Getegid())}
	groups, _ := os.Getgroups() // it cannot fail on Linux
	for _, g := range groups {
		cred.Groups = append(cred.Groups, oncrpc.GID(g))
	}
	return cred
}

// Close ends the connection, and the calls in progress.
func (c *Client) Close() error {
	c.stop()
	c.watchdog.Wait()
	c.dialing <- struct{}{}
	defer func() { <-c.dialing }()
	c.conn.Load().close()
	return nil
}

// A Route says how a client reaches its server.
type Route struct {
	Addr      netip.AddrPort
	Transport oncrpc.Transport
	// Backend names the provider of an RDMA connection, and Device its device, if any.
	Backend, Device string
}

func (r Route) String() string {
	s := fmt.Sprintf("%v over %v", r.Addr, r.Transport)
	if r.Backend != "" {
		s += ", backend " + r.Backend
	}
	if r.Device != "" {
		s += ", device " + r.Device
	}
	return s
}

// Route says how the client reaches its server.
func (c *Client) Route() Route {
	r := Route{Addr: c.addr, Transport: c.url.Transport}
	if conn := c.conn.Load().rdma; conn != nil {
		r.Backend, r.Device = c.provider.Name(), conn.Info().Device
	}
	return r
}

// Stats counts what a client has done.
type Stats struct {
	Reconnects, Retransmissions uint64
	// Jukeboxes counts the replies of that status, on the current connection alone.
	Jukeboxes uint64
}

// Stats returns the client's counters.
func (c *Client) Stats() Stats {
	return Stats{Reconnects: c.reconnects.Load(), Retransmissions: c.retransmissions.Load(), Jukeboxes: c.conn.Load().jukeboxes.Load()}
}

func explainMemory(err error) error {
	if errors.Is(err, backend.ErrNoMemory) {
		return fmt.Errorf("%w; raise the limit on locked memory (ulimit -l)", err)
	}
	return err
}
