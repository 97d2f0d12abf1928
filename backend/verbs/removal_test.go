//go:build verbs && cgo

package verbs_test

import (
	"errors"
	"fmt"
	"net/netip"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/nfsrdma/nfsrdma/backend"
	"github.com/nfsrdma/nfsrdma/backend/verbs"
	"github.com/nfsrdma/nfsrdma/internal/testing/wait"
)

// A link is the arguments of the `rdma link add` that made the only device.
type link []string

func deviceLink(t *testing.T) link {
	t.Helper()
	l := strings.Fields(os.Getenv("NFSRDMA_VERBS_LINK"))
	if len(l) == 0 {
		t.Skip(`removes the RDMA device: in a guest, set NFSRDMA_VERBS_LINK to the likes of "r0 type rxe netdev eth0"`)
	}
	return l
}

func (l link) add(t *testing.T)    { t.Helper(); rdmaLink(t, append([]string{"add"}, l...)...) }
func (l link) remove(t *testing.T) { t.Helper(); rdmaLink(t, "delete", l[0]) }

// rdmaLink cannot kill a command that is late: the kernel waits uninterruptibly
// for every process to close a device that is being removed.
func rdmaLink(t *testing.T, args ...string) {
	t.Helper()
	done := make(chan error, 1)
	go func() {
		out, err := exec.Command("rdma", append([]string{"link"}, args...)...).CombinedOutput()
		if err != nil {
			err = fmt.Errorf("rdma link %v: %w: %s", args, err, out)
		}
		done <- err
	}()
	select {
	case err := <-done:
		must(t, err)
	case <-time.After(patience):
		t.Fatalf("rdma link %v hangs", args)
	}
}

// reconnect waits for l to listen again. A refusal leaves nothing to accept.
func reconnect(t *testing.T, p *verbs.Provider, l backend.Listener, addr netip.Addr) *pair {
	t.Helper()
	wait.NoError(t, func() error {
		if s := p.Stats(); s.WaitingListeners > 0 {
			return errors.New("the listener has no device")
		}
		ep, err := p.Dial(t.Context(), netip.AddrPortFrom(addr, l.Addr().Port()))
		if err == nil {
			ep.Reject()
		}
		return err
	})
	c, err := connect(p, l, addr)
	must(t, err)
	return c
}

func TestDeviceReturns(t *testing.T) {
	addr, link := deviceAddr(t), deviceLink(t)
	wildcard := netip.IPv4Unspecified()
	if addr.Is6() {
		wildcard = netip.IPv6Unspecified()
	}
	for _, on := range []netip.Addr{wildcard, addr} {
		ok := t.Run(on.String(), func(t *testing.T) {
			p := newProvider(t, verbs.Config{})
			l := listen(t, p, on)
			c := reconnect(t, p, l, addr)
			before := held(t)

			// With a connection, whose owners close it once Poll fails.
			ended := make(chan error, 2)
			for _, s := range []side{c.server, c.client} {
				go func() {
					err := s.next()
					ended <- errors.Join(backend.Cause(err), s.Close())
				}()
			}
			link.remove(t)
			if err := errors.Join(<-ended, <-ended); err == nil || !strings.Contains(err.Error(), "removed") {
				t.Errorf("the connection ended with %v, want the removal", err)
			}
			link.add(t)
			must(t, reconnect(t, p, l, addr).close())

			// With none.
			link.remove(t)
			link.add(t)
			c = reconnect(t, p, l, addr)
			defer c.close()
			wait.NoError(t, func() error {
				if after := held(t); after != before {
					return fmt.Errorf("holding %+v, and %+v before", after, before)
				}
				return nil
			})
		})
		if !ok {
			return
		}
	}
}

func TestDeviceAppears(t *testing.T) {
	addr, link := deviceAddr(t), deviceLink(t)
	first := newProvider(t, verbs.Config{})
	listen(t, first, addr) // it holds the device without ever having had a connection
	link.remove(t)
	if _, err := verbs.New(verbs.Config{}); !errors.Is(err, backend.ErrNoDevice) {
		t.Errorf("New without a device: got %v, want ErrNoDevice", err)
	}
	link.add(t)
	p := newProvider(t, verbs.Config{})
	must(t, reconnect(t, p, listen(t, p, addr), addr).close())
}

func TestForbiddenDevice(t *testing.T) {
	deviceLink(t) // it changes the machine, too
	nodes, err := filepath.Glob("/dev/infiniband/uverbs*")
	must(t, err)
	if os.Getuid() == 0 {
		for _, node := range nodes {
			info, err := os.Stat(node)
			must(t, err)
			must(t, os.Chmod(node, 0o600))
			defer func() { must(t, os.Chmod(node, info.Mode())) }()
		}
	}
	if !inChild(t) {
		return
	}
	if _, err := verbs.New(verbs.Config{}); !errors.Is(err, backend.ErrNoDevice) || !errors.Is(err, os.ErrPermission) {
		t.Errorf("got %v, want ErrNoDevice for lack of permission", err)
	}
}
