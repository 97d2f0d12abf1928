package daemon

import (
	"cmp"
	"fmt"
	"slices"
	"time"

	"github.com/nfsrdma/nfsrdma/internal/kerberos"
	"github.com/nfsrdma/nfsrdma/internal/ops/activity"
	"github.com/nfsrdma/nfsrdma/internal/ops/admin"
)

// openKerberos leaves c.Kerberos nil in a build without it, unless a keytab is asked for.
func (c *Config) openKerberos() (err error) {
	if c.Kerberos != nil || !kerberos.Built && c.Keytab == "" {
		return nil
	}
	if c.Kerberos, err = kerberos.Open(c.Keytab); err != nil {
		return fmt.Errorf("--keytab: %w", err)
	}
	return nil
}

func (d *Server) principals() []admin.Principal {
	list := []admin.Principal{}
	for _, c := range d.mux.Contexts() {
		p := admin.Principal{
			Name: activity.Printable(c.Name), Address: c.Peer, Flavor: c.Flavor.String(),
			Expires: c.Expires.UTC().Round(time.Second), SilentSeconds: time.Since(c.Used).Round(time.Millisecond).Seconds(),
		}
		if c.User != nil {
			p.UID = new(uint32(c.User.UID))
		}
		list = append(list, p)
	}
	slices.SortFunc(list, func(a, b admin.Principal) int {
		return cmp.Or(a.Address.Compare(b.Address), cmp.Compare(a.Name, b.Name), cmp.Compare(a.Flavor, b.Flavor))
	})
	return list
}
