package daemon

import (
	"errors"
	"fmt"
	"slices"
	"strings"

	"github.com/nfsrdma/nfsrdma/internal/nfs/nfs4proto"
)

// A Version is one of NFS, as the mount option vers spells it.
type Version string

// The versions.
const (
	NFS3  Version = "3"
	NFS41 Version = "4.1"
	NFS42 Version = "4.2"
)

// Versions are those that a server offers, in ascending order.
type Versions []Version

var allVersions = Versions{NFS3, NFS41, NFS42}

// ParseVersions reads a list with commas. 4 stands for both of its minor versions.
func ParseVersions(list string) (versions Versions, err error) {
	for name := range strings.SplitSeq(list, ",") {
		switch v := Version(strings.TrimSpace(name)); {
		case v == "4":
			versions = append(versions, NFS41, NFS42)
		case slices.Contains(allVersions, v):
			versions = append(versions, v)
		case v == "4.0":
			return nil, errors.New("NFS 4.0 is not served; clients that lack 4.1 can use 3")
		default:
			return nil, fmt.Errorf("%q is no version of NFS that is served; choose from %v", v, allVersions)
		}
	}
	slices.Sort(versions)
	return slices.Compact(versions), nil
}

func (vs Versions) String() string { return strings.Join(vs.names(), ",") }

func (vs Versions) names() []string {
	names := make([]string, len(vs))
	for i, v := range vs {
		names[i] = string(v)
	}
	return names
}

// Has reports whether v is offered.
func (vs Versions) Has(v Version) bool { return slices.Contains(vs, v) }

// Newest returns the version that a Linux client takes if it is given none.
func (vs Versions) Newest() Version { return vs[len(vs)-1] }

// minors returns those of version 4.
func (vs Versions) minors() (minors []nfs4proto.Minor) {
	for minor, v := range []Version{1: NFS41, 2: NFS42} {
		if vs.Has(v) {
			minors = append(minors, nfs4proto.Minor(minor))
		}
	}
	return minors
}
