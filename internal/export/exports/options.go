package exports

import (
	"fmt"
	"math"
	"strings"

	"github.com/nfsrdma/nfsrdma/oncrpc"
)

const (
	// nobody is the default of anonuid and anongid.
	nobody = 65534
	// invalidID means "leave unchanged" to the calls that set ids, so a caller who
	// claimed it would keep the server's.
	invalidID = math.MaxUint32
)

// Options are a client's rights on an export. An entry's may differ by flavor: see [Options.Under].
type Options struct {
	// ReadOnly refuses whatever would change the filesystem.
	ReadOnly bool
	// Async allows replies before the changes are on stable storage.
	Async bool
	// Secure requires a source port below 1024 on TCP and UDP. RDMA has no such
	// ports. Matching sees only the address, so the caller enforces this.
	Secure bool
	// RootSquash makes user 0 and group 0 anonymous, and AllSquash everyone.
	RootSquash, AllSquash bool
	// AnonUID and AnonGID are the anonymous ids, which AUTH_NONE gets too.
	AnonUID, AnonGID uint32
	// CrossMount shows the filesystems that are mounted beneath the export.
	CrossMount bool
	// NoHide shows this export to a client that reaches it from its parent.
	NoHide bool
	// NoReaddirPlus makes READDIRPLUS answer NOTSUPP.
	NoReaddirPlus bool
	// InsecureLocks grants locks without checking access to the file.
	InsecureLocks bool

	flavors flavorList // empty for sec=sys
}

func defaultOptions() Options {
	return Options{ReadOnly: true, Secure: true, RootSquash: true, AnonUID: nobody, AnonGID: nobody}
}

// within reports whether o allows nothing that other does not. Async and
// NoReaddirPlus are no rights, and are not compared.
func (o *Options) within(other *Options) bool {
	for _, flavor := range [...]oncrpc.Flavor{oncrpc.AuthNone, oncrpc.AuthSys, oncrpc.Krb5, oncrpc.Krb5i, oncrpc.Krb5p} {
		if own, ok := o.Under(flavor); ok {
			if limit, ok := other.Under(flavor); !ok || !own.flavorWithin(&limit) {
				return false
			}
		}
	}
	return true
}

func (o *Options) flavorWithin(other *Options) bool {
	implies := func(a, b bool) bool { return !a || b }
	return o.AnonUID == other.AnonUID && o.AnonGID == other.AnonGID &&
		implies(other.ReadOnly, o.ReadOnly) && implies(other.Secure, o.Secure) &&
		implies(other.AllSquash, o.AllSquash) && implies(other.RootSquash, o.RootSquash || o.AllSquash) &&
		implies(o.CrossMount, other.CrossMount) && implies(o.NoHide, other.NoHide) && implies(o.InsecureLocks, other.InsecureLocks)
}

// SquashUID returns the user that a caller acts as.
func (o *Options) SquashUID(uid uint32) uint32 { return o.squash(uid, o.AnonUID) }

// SquashGID returns the primary group that a caller acts as.
func (o *Options) SquashGID(gid uint32) uint32 { return o.squash(gid, o.AnonGID) }

func (o *Options) squash(id, anonymous uint32) uint32 {
	if o.AllSquash || id == invalidID || id == 0 && o.RootSquash {
		return anonymous
	}
	return id
}

// AppendGroups appends the supplementary groups that a caller acts with. dst may
// be groups[:0].
func AppendGroups[D, S ~uint32](dst []D, o *Options, groups []S) []D {
	if o.AllSquash {
		return dst
	}
	for _, g := range groups {
		dst = append(dst, D(o.SquashGID(uint32(g))))
	}
	return dst
}

func either(set bool, yes, no string) string {
	if set {
		return yes
	}
	return no
}

// String spells the options as exports(5) does.
func (o *Options) String() string {
	words := []string{either(o.Async, "async", "sync")}
	if o.flavors.len == 0 {
		words = []string{either(o.ReadOnly, "ro", "rw"), words[0], either(o.Secure, "secure", "insecure"), either(o.RootSquash, "root_squash", "no_root_squash")}
	}
	add := func(set bool, word string) {
		if set {
			words = append(words, word)
		}
	}
	add(o.AllSquash && o.flavors.len == 0, "all_squash")
	add(o.AnonUID != nobody, fmt.Sprint("anonuid=", o.AnonUID))
	add(o.AnonGID != nobody, fmt.Sprint("anongid=", o.AnonGID))
	add(o.CrossMount, "crossmnt")
	add(o.NoHide, "nohide")
	add(o.NoReaddirPlus, "nordirplus")
	add(o.InsecureLocks, "insecure_locks")
	add(o.flavors.len > 0, o.flavors.String())
	return strings.Join(words, ",")
}
