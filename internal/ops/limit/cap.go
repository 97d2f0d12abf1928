// Package limit keeps the caps that an administrator has set, and applies them to a running server.
package limit

import (
	"cmp"
	"errors"
	"fmt"
	"net/netip"
	"path"
	"strconv"
	"strings"

	"github.com/nfsrdma/nfsrdma/internal/rpc/caps"
	"github.com/nfsrdma/nfsrdma/oncrpc"
)

// A Target is whom a cap applies to. One of its fields is set. Scripts rely on the names in JSON.
type Target struct {
	UID *oncrpc.UID `json:"uid,omitempty"`
	// Client is a network, whose hosts share the cap.
	Client netip.Prefix `json:"client,omitzero"`
	Export string       `json:"export,omitempty"`
}

// Rates are the limits of a cap. Zero is no limit.
type Rates struct {
	// Bandwidth is for reads and writes together.
	Bandwidth uint64 `json:"bytes_per_second,omitempty"`
	Calls     uint64 `json:"calls_per_second,omitempty"`
}

// A Cap limits the calls of a target.
type Cap struct {
	Target
	Rates
}

// Kind returns "user", "client" or "export".
func (t Target) Kind() string {
	switch {
	case t.UID != nil:
		return "user"
	case t.Client.IsValid():
		return "client"
	}
	return "export"
}

// Name returns the uid, the network or the path.
func (t Target) Name() string {
	switch {
	case t.UID != nil:
		return strconv.FormatUint(uint64(*t.UID), 10)
	case t.Client.IsValid():
		return t.Client.String()
	}
	return t.Export
}

func (t Target) String() string {
	if t.Export != "" {
		return "export " + strconv.Quote(t.Export)
	}
	return t.Kind() + " " + t.Name()
}

func (t Target) check() error {
	named := 0
	for _, set := range []bool{t.UID != nil, t.Client.IsValid(), t.Export != ""} {
		if set {
			named++
		}
	}
	switch {
	case named != 1:
		return errors.New("a cap is for one user, one network or one export")
	case t.Client != t.Client.Masked():
		return fmt.Errorf("%v has bits beyond its prefix; give %v for the network, or %v for the host", t.Client, t.Client.Masked(), t.Client.Addr())
	case t.Client.Addr().Is4In6():
		return fmt.Errorf("%v would match no client; give it as IPv4", t.Client)
	case t.Export != "" && !path.IsAbs(t.Export):
		return fmt.Errorf("%q is not an absolute path", t.Export)
	}
	return nil
}

func (c Cap) check() error {
	if c.Rates == (Rates{}) {
		return errors.New("a cap needs a bandwidth or a number of calls")
	}
	return c.Target.check()
}

func (t Target) key() caps.Target {
	if t.UID != nil {
		return caps.Target{User: caps.UID(*t.UID), IsUser: true}
	}
	return caps.Target{Network: t.Client, VolumeName: t.Export}
}

// compare puts users first, then networks, then exports.
func (t Target) compare(u Target) int {
	a, b := t.key(), u.key()
	return cmp.Or(strings.Compare(a.VolumeName, b.VolumeName), a.Network.Compare(b.Network), cmp.Compare(a.User, b.User))
}
