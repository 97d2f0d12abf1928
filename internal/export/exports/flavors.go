package exports

import (
	"slices"
	"strings"

	"github.com/nfsrdma/nfsrdma/oncrpc"
)

// sec= lists the flavors of authentication that an entry accepts, in the order that clients
// are to try them. A flavor starts with the options that come before it, and those of its own
// follow: sec=krb5p,rw,sec=sys,ro.

var flavorNames = map[string]oncrpc.Flavor{
	"sys": oncrpc.AuthSys, "unix": oncrpc.AuthSys, "none": oncrpc.AuthNone, "null": oncrpc.AuthNone,
	"krb5": oncrpc.Krb5, "krb5i": oncrpc.Krb5i, "krb5p": oncrpc.Krb5p,
}

// MaxFlavors is how many an entry can list.
const MaxFlavors = 5

// flavorRights are the options that can differ from flavor to flavor.
type flavorRights struct{ readOnly, secure, rootSquash, allSquash bool }

func (o *Options) flavorRights() flavorRights {
	return flavorRights{o.ReadOnly, o.Secure, o.RootSquash, o.AllSquash}
}

func (o Options) with(r flavorRights) Options {
	o.ReadOnly, o.Secure, o.RootSquash, o.AllSquash, o.flavors = r.readOnly, r.secure, r.rootSquash, r.allSquash, flavorList{}
	return o
}

type listedFlavor struct {
	flavor oncrpc.Flavor
	flavorRights
}

// A flavorList is a list that can be compared, as [Options] must.
type flavorList struct {
	len   int
	items [MaxFlavors]listedFlavor
}

func (l *flavorList) all() []listedFlavor { return l.items[:l.len] }

func (l *flavorList) index(f oncrpc.Flavor) int {
	return slices.IndexFunc(l.all(), func(item listedFlavor) bool { return item.flavor == f })
}

func (l *flavorList) add(item listedFlavor) {
	l.items[l.len] = item
	l.len++
}

// Flavors lists what a client may use. AUTH_NONE also works wherever AUTH_SYS does, but a
// client that saw it listed might choose it, and have all its users be anonymous.
func (o *Options) Flavors() []oncrpc.Flavor {
	if o.flavors.len == 0 {
		return []oncrpc.Flavor{oncrpc.AuthSys}
	}
	var flavors []oncrpc.Flavor
	for _, item := range o.flavors.all() {
		flavors = append(flavors, item.flavor)
	}
	return flavors
}

// Under returns the options for the calls of one flavor, or false if the entry does not accept that.
func (o *Options) Under(f oncrpc.Flavor) (Options, bool) {
	if o.flavors.len == 0 {
		return *o, f == oncrpc.AuthSys || f == oncrpc.AuthNone
	}
	i := o.flavors.index(f)
	if i < 0 && f == oncrpc.AuthNone {
		i = o.flavors.index(oncrpc.AuthSys)
	}
	if i < 0 {
		return Options{}, false
	}
	return o.with(o.flavors.items[i].flavorRights), true
}

// Regardless returns the options for a call that cannot choose its flavor, such as one to the
// lock manager. It may do what the flavor of the files' own calls might allow.
func (o *Options) Regardless(f oncrpc.Flavor) Options {
	options, ok := o.Under(f)
	if !ok {
		options = o.with(o.flavorRights())
	}
	for _, item := range o.flavors.all() {
		options.ReadOnly = options.ReadOnly && item.readOnly
	}
	return options
}

// BelievesClaims reports whether any caller is served without Kerberos.
func (o *Options) BelievesClaims() bool {
	_, ok := o.Under(oncrpc.AuthNone)
	return ok
}

func (s *settings) setFlavors(value string) (remedy string) {
	s.current = [MaxFlavors]bool{}
	for name := range strings.SplitSeq(strings.ToLower(value), ":") {
		flavor, ok := flavorNames[name]
		if !ok {
			return "list sys, krb5, krb5i, krb5p or none, with colons between them"
		}
		if s.listed.index(flavor) < 0 {
			s.listed.add(listedFlavor{flavor, s.flavorRights()})
		}
		s.current[s.listed.index(flavor)] = true
	}
	return ""
}

// setFlag also applies an option to the flavors of the latest sec=.
func (s *settings) setFlag(set func(*settings)) {
	set(s)
	for i, item := range s.listed.all() {
		if s.current[i] {
			own := settings{Options: s.with(item.flavorRights)}
			set(&own)
			s.listed.items[i].flavorRights = own.flavorRights()
		}
	}
}

// entryOptions returns the options with the flavors that can be served, and spells the others.
// The fields that depend on the flavor are those of the first. ok is false if none is left.
func (s *settings) entryOptions(kerberos bool) (o Options, unserved string, ok bool) {
	var served flavorList
	var names []string
	for _, item := range s.listed.all() {
		if kerberos || item.flavor.Service() == 0 {
			served.add(item)
		} else {
			names = append(names, item.flavor.String())
		}
	}
	unserved = strings.Join(names, ":")
	if served.len == 0 {
		return s.Options, unserved, s.listed.len == 0
	}
	if o = s.with(served.items[0].flavorRights); served.len > 1 || served.items[0].flavor != oncrpc.AuthSys {
		o.flavors = served
	}
	return o, unserved, true
}

// String spells the list, with all options of each flavor.
func (l *flavorList) String() string {
	var text strings.Builder
	for i, item := range l.all() {
		if i == 0 || item.flavorRights != l.items[i-1].flavorRights {
			text.WriteString(",sec=")
		} else {
			text.WriteString(":")
		}
		text.WriteString(item.flavor.String())
		if i+1 == l.len || item.flavorRights != l.items[i+1].flavorRights {
			text.WriteString("," + strings.Join([]string{
				either(item.readOnly, "ro", "rw"), either(item.secure, "secure", "insecure"),
				either(item.rootSquash, "root_squash", "no_root_squash"), either(item.allSquash, "all_squash", "no_all_squash"),
			}, ","))
		}
	}
	return strings.TrimPrefix(text.String(), ",")
}
