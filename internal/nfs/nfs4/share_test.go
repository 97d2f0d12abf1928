package nfs4

import (
	"strings"
	"testing"

	p "github.com/nfsrdma/nfsrdma/internal/nfs/nfs4proto"
	"github.com/nfsrdma/nfsrdma/internal/rpc/caps"
	"github.com/nfsrdma/nfsrdma/internal/storage/localfs"
)

// A cap that is hours in debt answers DELAY to each call that it applies to.
func TestWhatCapsApplyTo(t *testing.T) {
	s := plainSite(t)
	s.put("f", "data")
	s.put("g", "")
	c := s.mount("1")
	from, to := c.open("f", writing), c.open("g", writing)
	export := caps.Target{VolumeName: s.Path("a")}
	s.mux.Caps().Set(map[caps.Target]caps.Rates{export: {Bytes: localfs.MaxCopy / 10000}})
	copyAll := []p.Op{at(from.file), op(p.OpSaveFH, nil), at(to.file), op(p.OpCopy, &p.CopyArgs{CloneArgs: p.CloneArgs{To: to.Stateid}})}
	c.must(copyAll...)

	walk := []p.Op{op(p.OpPutRootFH, nil)}
	for name := range strings.SplitSeq(strings.TrimPrefix(s.path("f"), "/"), "/") {
		walk = append(walk, named(p.OpLookup, name))
	}
	read, giveBack := op(p.OpRead, &p.ReadArgs{Count: 4}), op(p.OpDelegReturn, new(p.Stateid))
	fails(t, c.do(copyAll...), p.ErrDelay)
	fails(t, to.write(0, "data"), p.ErrDelay)
	fails(t, c.do(at(from.file), read), p.ErrDelay)
	fails(t, c.do(at(from.file), read, giveBack), p.ErrDelay)
	empty, long := op(p.OpRead, new(p.ReadArgs)), op(p.OpRead, &p.ReadArgs{Count: 4096})
	fails(t, c.do(at(from.file), empty, long), p.ErrDelay)
	fails(t, c.do(at(to.file), op(p.OpWrite, new(p.WriteArgs)), long), p.ErrDelay)
	fails(t, c.do(append(walk, read)...), p.ErrDelay)
	c.must(at(from.file), op(p.OpGetattr, &linuxAttrs))

	s.mux.Caps().Set(map[caps.Target]caps.Rates{export: {Calls: 1}})
	for range 3 {
		c.must()
		fails(t, c.do(at(from.file), giveBack), p.ErrBadStateid)
	}
	equal(t, s.mux.Caps().Stats().Delayed, 0)
	for s.mux.Caps().Stats().Delayed == 0 && c.sequence < 100 {
		fails(t, c.do(at(c.dir), named(p.OpRemove, "absent"), giveBack), p.ErrNoEnt)
	}
	equal(t, s.mux.Caps().Stats().Delayed, 1)
}

func TestASecondReadIsPaidFor(t *testing.T) {
	const size = 64 << 10
	s := plainSite(t)
	s.put("f", strings.Repeat("x", size))
	c := s.mount("1")
	file, first := at(c.handle("f")), op(p.OpRead, &p.ReadArgs{Count: 1})
	s.mux.Caps().Set(map[caps.Target]caps.Rates{{VolumeName: s.Path("a")}: {Bytes: 10}})
	c.must(file, first, op(p.OpRead, &p.ReadArgs{Count: size}))
	fails(t, c.do(file, first), p.ErrDelay)
}
