package nfs4

import (
	"errors"
	"maps"
	"os"
	"slices"
	"strconv"
	"testing"

	"pgregory.net/rapid"

	p "github.com/nfsrdma/nfsrdma/internal/nfs/nfs4proto"
	"github.com/nfsrdma/nfsrdma/internal/nfs/nfs4state"
	"github.com/nfsrdma/nfsrdma/internal/testing/direct"
	"github.com/nfsrdma/nfsrdma/internal/testing/seeded"
	"github.com/nfsrdma/nfsrdma/oncrpc"
	"github.com/nfsrdma/nfsrdma/xdr"
)

// FuzzCompound runs any bytes as operations on an open file. The export is read-only, so
// that no input can fill the disk.
func FuzzCompound(f *testing.F) {
	name, current := new(p.Name("f")), p.Current
	for _, seed := range []p.Op{
		op(p.OpRead, &p.ReadArgs{Stateid: current, Count: 9}), op(p.OpWrite, &p.WriteArgs{Data: []byte("odd")}), op(p.OpGetattr, &linuxAttrs),
		op(p.OpCreate, &p.CreateArgs{Type: p.TypeSymlink, Target: []byte("t"), Name: *name}), setAttrs(attrs(p.AttrACL, 1, 0, 0, 1, 1, '7'<<24)),
		op(p.OpLock, &p.LockArgs{Type: p.ReadLockWait, Range: p.Range{Length: 1}, First: true, Stateid: current}), op(p.OpClose, &p.CloseArgs{Stateid: current}),
		op(p.OpOpen, &p.OpenArgs{Share: reading, Claim: p.ClaimHandle}), op(p.OpVerify, new(attrs(p.AttrSize, 0, 4))), op(p.OpGetXattr, name),
		op(p.OpExchangeID, &p.ExchangeIDArgs{Protection: p.StateProtection{How: p.ProtectSecret}}), op(p.OpCreateSession, new(p.CreateSessionArgs)), op(p.OpCopy, new(p.CopyArgs)),
	} {
		f.Add(uint8(2), p.AppendCompound(nil, 2, seed, op(p.OpGetFH, nil))[12:])
	}
	f.Add(uint8(3), p.AppendCompound(nil, 2, op(p.OpPutRootFH, nil), op(p.OpReaddir, &p.ReaddirArgs{MaxCount: 999, Attrs: linuxAttrs}), op(p.OpLookupParent, nil))[12:])
	s := newSite(f, "$D/a 198.51.100.1(ro,no_root_squash)", nfs4state.Config{NoDelegations: true})
	s.put("f", "data")
	c := s.mount("1")
	f.Fuzz(func(t *testing.T, count uint8, ops []byte) {
		s.tb, c.tb = t, t
		defer func() { s.tb = f }()
		c.verifier++ // which ends what the last input has left
		c.introduce()
		c.complete()
		args := p.AppendCompound(nil, 2, c.position(1, 1, count >= 128), at(c.dir), op(p.OpOpen, &p.OpenArgs{Name: *name, Share: reading}))
		xdr.AppendUint32(args[:8], uint32(3+count%8))
		results, err := c.send(append(args, ops...))
		var head p.ReplyHead
		if err == nil {
			err = xdr.Parse(results, &head)
		}
		if err != nil && !errors.Is(err, oncrpc.GarbageArgs) && !errors.Is(err, direct.ErrOutgrown) || head.Count > uint32(3+count%8) {
			t.Errorf("%+v, %v", head, err)
		}
		equal(t, s.content("f"), "data")
		equal(t, s.mux.Stats().Panics, 0)
	})
}

// A modelOpen is what a client should have of a file.
type modelOpen struct {
	opened
	share p.Share
	lock  p.Stateid // anonymous without a lock
}

// A model is what three clients should have of two files.
type model struct {
	*site
	clients []*client
	opens   map[[2]int]*modelOpen // by client and file
}

func (m *model) others(key [2]int, has func(*modelOpen) bool) bool {
	for other, o := range m.opens {
		if other[1] == key[1] && has(o) {
			return true
		}
	}
	return false
}

func (m *model) open(key [2]int, share p.Share) {
	o, err := m.clients[key[0]].tryName(strconv.Itoa(key[1]), share)
	if m.others(key, func(o *modelOpen) bool { return o.share.Deny&share.Access != 0 || o.share.Access&share.Deny != 0 }) {
		fails(m.tb, err, p.ErrShareDenied)
		return
	}
	must(m.tb, err)
	if m.opens[key] == nil {
		m.opens[key] = new(modelOpen)
	}
	known := m.opens[key]
	equal(m.tb, o.Stateid.Version, known.Stateid.Version+1)
	known.opened, known.share = o, p.Share{Access: known.share.Access | share.Access, Deny: known.share.Deny | share.Deny}
}

func (m *model) lock(key [2]int, o *modelOpen) {
	switch id, err := o.lockAll(); {
	case o.share.Access&p.UseWrite == 0:
		fails(m.tb, err, p.ErrOpenMode)
	case m.others(key, func(other *modelOpen) bool { return other != o && other.lock != p.Anonymous }):
		fails(m.tb, err, p.ErrDenied)
	default:
		must(m.tb, err)
		o.lock = id
	}
}

func (m *model) restartClient(i int) {
	m.clients[i].verifier++
	m.clients[i].introduce()
	m.clients[i].complete()
	maps.DeleteFunc(m.opens, func(key [2]int, _ *modelOpen) bool { return key[0] == i })
}

func (m *model) restartServer() {
	m.crash()
	for i, c := range m.clients {
		c.comeBack()
		for key, o := range m.opens {
			if key[0] != i {
				continue
			}
			var err error
			o.opened, err = o.reclaim(o.share)
			if must(m.tb, err); o.lock != p.Anonymous {
				args := o.lockArgs(p.WriteLock, 0, p.ToEnd)
				args.Reclaim = true
				o.lock, err = o.tryLock(args)
				must(m.tb, err)
			}
		}
		c.complete()
	}
}

func (m *model) step(t *rapid.T) {
	key := [2]int{rapid.IntRange(0, 2).Draw(t, "client"), rapid.IntRange(0, 1).Draw(t, "file")}
	switch action, o := rapid.IntRange(0, 19).Draw(t, "action"), m.opens[key]; {
	case action == 19:
		m.restartServer()
	case action == 18:
		m.restartClient(key[0])
	case action < 4 || o == nil:
		deny := rapid.SampledFrom([]p.Use{0, 0, 0, 0, p.UseRead, p.UseWrite, p.UseBoth}).Draw(t, "deny")
		m.open(key, p.Share{Access: p.Use(rapid.IntRange(1, 3).Draw(t, "access")), Deny: deny})
	case action < 10:
		m.lock(key, o)
	case action < 13 && o.lock != p.Anonymous:
		o.must(op(p.OpFreeStateid, new(o.unlockAll(o.lock))))
		o.lock = p.Anonymous
	case action < 15:
		equal(m.tb, o.write(0, "x") == nil, o.share.Access&p.UseWrite != 0)
	default:
		o.close()
		delete(m.opens, key)
	}
	locked := slices.DeleteFunc(slices.Collect(maps.Values(m.opens)), func(o *modelOpen) bool { return o.lock == p.Anonymous })
	equal(m.tb, [3]int{m.table.Stats().Clients, m.table.Stats().Opens, m.cfg.Locks.Stats().Held}, [3]int{len(m.clients), len(m.opens), len(locked)})
	equal(m.tb, m.inGrace(), false)
}

// A drawnTB lets a property fail, so that rapid can shrink its steps.
type drawnTB struct {
	testing.TB
	drawn *rapid.T
}

func (d drawnTB) Fatal(args ...any)                 { d.drawn.Fatal(args...) }
func (d drawnTB) Fatalf(format string, args ...any) { d.drawn.Fatalf(format, args...) }

// followsModel checks opens, share reservations and locks through restarts of both sides.
func followsModel(tb testing.TB) func(*rapid.T) {
	s := newSite(tb, everyone, nfs4state.Config{NoDelegations: true})
	s.put("0", "")
	s.put("1", "")
	return func(t *rapid.T) {
		s.stop()
		must(tb, os.RemoveAll(s.stateDir))
		s.tb = drawnTB{tb, t}
		defer func() { s.tb = tb }()
		s.start()
		m := &model{site: s, clients: []*client{s.mount("1"), s.mount("2"), s.mount("3")}, opens: make(map[[2]int]*modelOpen)}
		t.Repeat(map[string]func(*rapid.T){"step": m.step})
	}
}

func TestStateFollowsItsModel(t *testing.T) {
	t.Parallel()
	seeded.Check(t, followsModel(t))
}

func FuzzState(f *testing.F) {
	f.Fuzz(func(t *testing.T, choices []byte) { rapid.MakeFuzz(followsModel(t))(t, choices) })
}
