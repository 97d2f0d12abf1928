package nfs4

import (
	"runtime/debug"
	"slices"
	"strconv"
	"testing"

	p "github.com/nfsrdma/nfsrdma/internal/nfs/nfs4proto"
	"github.com/nfsrdma/nfsrdma/internal/nfs/nfs4state"
	"github.com/nfsrdma/nfsrdma/xdr"
)

// linuxAttrs are those that Linux asks of a file.
var linuxAttrs = p.BitmapOf(p.AttrType, p.AttrChange, p.AttrSize, p.AttrFSID, p.AttrFileID, p.AttrMode, p.AttrNumLinks, p.AttrOwner, p.AttrGroup,
	p.AttrRawDev, p.AttrSpaceUsed, p.AttrAtime, p.AttrCtime, p.AttrMtime, p.AttrMountedOn)

// repeater returns a function that makes one call again and again, without allocating.
func (c *client) repeater(slot p.SlotID, ops ...p.Op) func() {
	head := c.from.Append(nil)
	msg := p.AppendCompound(head, c.minor, append([]p.Op{c.position(slot, 0, false)}, ops...)...)
	const sequenceAt = 32 // behind the head of the COMPOUND, an opcode and the session
	var sequence uint32
	return func() {
		sequence++
		xdr.AppendUint32(msg[:len(head)+sequenceAt], sequence)
		if results, _, err := c.conn.Call(msg); err != nil || results[2]|results[3] != 0 {
			c.tb.Fatalf("%x, %v", results, err)
		}
	}
}

func TestHotCallsDoNotAllocate(t *testing.T) {
	if info, _ := debug.ReadBuildInfo(); slices.Contains(info.Settings, debug.BuildSetting{Key: "-race", Value: "true"}) {
		t.Skip("sync.Pool drops items on purpose under the race detector")
	}
	s := plainSite(t)
	s.put("f", "")
	o := s.mount("1").open("f", writing)
	getattr := op(p.OpGetattr, &linuxAttrs)
	for name, call := range map[string]func(){
		"WRITE":   o.repeater(1, at(o.file), op(p.OpWrite, &p.WriteArgs{Stateid: o.Stateid, Data: make([]byte, 4096)}), getattr),
		"READ":    o.repeater(2, at(o.file), op(p.OpRead, &p.ReadArgs{Stateid: o.Stateid, Count: 4096})),
		"GETATTR": o.repeater(3, at(o.file), getattr),
		"ACCESS":  o.repeater(4, at(o.file), op(p.OpAccess, new(p.AccessRead)), getattr),
	} {
		if n := testing.AllocsPerRun(200, call); n > 0 {
			t.Errorf("%s: %v allocations", name, n)
		}
	}
}

// BenchmarkOneMoreOpen opens and closes a file, while a client has many others open.
func BenchmarkOneMoreOpen(b *testing.B) {
	for _, files := range []int{1000, 100_000} {
		b.Run(strconv.Itoa(files), func(b *testing.B) {
			s := newSite(b, everyone, nfs4state.Config{})
			c := s.mount("1")
			for i := range files {
				s.put(strconv.Itoa(i), "")
				c.open(strconv.Itoa(i), writing)
			}
			s.put("f", "")
			call := c.repeater(1, at(c.handle("f")), op(p.OpOpen, &p.OpenArgs{Claim: p.ClaimHandle, Share: writing}), op(p.OpClose, &p.CloseArgs{Stateid: p.Current}))
			for b.Loop() {
				call()
			}
		})
	}
}
