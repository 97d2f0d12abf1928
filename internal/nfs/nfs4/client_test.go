package nfs4

import (
	"context"
	"net/netip"
	"slices"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/nfsrdma/nfsrdma/internal/export/exporttest"
	p "github.com/nfsrdma/nfsrdma/internal/nfs/nfs4proto"
	"github.com/nfsrdma/nfsrdma/internal/nfs/nfs4state"
	"github.com/nfsrdma/nfsrdma/internal/testing/direct"
	"github.com/nfsrdma/nfsrdma/internal/testing/wait"
	"github.com/nfsrdma/nfsrdma/oncrpc"
	"github.com/nfsrdma/nfsrdma/xdr"
)

// linuxChannel is what Linux asks for.
var linuxChannel = p.Channel{MaxCall: 1049620, MaxReply: 1049480, MaxCachedReply: 7584, MaxOperations: 16, Slots: 64}

// A client makes one call at a time, on slot 0.
type client struct {
	tb       testing.TB
	site     *site
	from     *oncrpc.Call
	verifier p.Verifier
	minor    p.Minor
	fore     p.Channel
	conn     *direct.Conn
	hangUp   context.CancelFunc

	id       p.ClientID
	session  p.SessionID
	sequence p.SequenceID
	notices  p.Notices
	dir      p.Handle // of the export a

	// callbacks gets what the server sends. answer is their status.
	callbacks chan p.CallbackArgs
	answer    atomic.Uint32
}

// connect returns a client at the address 198.51.100.host that has said nothing yet.
func (s *site) connect(host string) *client {
	c := &client{tb: s.tb, site: s, from: exporttest.From("198.51.100." + host), verifier: 1, minor: 2, fore: linuxChannel, callbacks: make(chan p.CallbackArgs, 64)}
	c.from.Local = netip.MustParseAddrPort("198.51.100.100:2049")
	c.from.Program, c.from.Version, c.from.Procedure = p.Program, p.Version, p.ProcCompound
	c.dial()
	return c
}

// mount returns a client that has nothing to reclaim, and stands in the export a.
func (s *site) mount(host string) *client {
	c := s.connect(host + ":700")
	c.introduce()
	c.complete()
	c.dir = c.walk(s.Path("a"))
	return c
}

func (c *client) dial() {
	var ctx context.Context
	ctx, c.hangUp = context.WithCancel(c.tb.Context())
	c.conn = direct.DialStream(ctx, c.site.mux, c.from.Origin, c.called)
}

func (c *client) called(call []byte) []byte {
	var head oncrpc.CallHeader
	var args p.CallbackArgs
	if rest, err := head.Parse(call); err != nil || xdr.Parse(rest, &args) != nil {
		c.tb.Errorf("the callback %x cannot be parsed", call)
	}
	status := p.Status(c.answer.Load())
	c.callbacks <- args
	reply := xdr.AppendUint32(nil, head.XID)
	for _, word := range []uint32{1, 0, 0, 0, 0} { // a reply, accepted, without a verifier, that succeeded
		reply = xdr.AppendUint32(reply, word)
	}
	return xdr.Append(reply, &p.CallbackResult{ReplyHead: p.ReplyHead{Status: status, Count: 1}})
}

func (c *client) awaitCallback(op p.CallbackOpcode) p.CallbackArgs {
	c.tb.Helper()
	select {
	case args := <-c.callbacks:
		equal(c.tb, args.Op, op)
		return args
	case <-time.After(wait.Patience):
		c.tb.Fatal("no callback came")
		return p.CallbackArgs{}
	}
}

func (c *client) send(args []byte) ([]byte, error) {
	results, _, err := c.conn.CallConcurrently(append(c.from.Append(nil), args...))
	return results, err
}

// raw sends operations as they are.
func (c *client) raw(ops ...p.Op) error {
	results, err := c.send(p.AppendCompound(nil, c.minor, ops...))
	if err == nil {
		_, err = p.ParseReply(results, ops...)
	}
	return err
}

func (c *client) position(slot p.SlotID, sequence p.SequenceID, cache bool) p.Op {
	return p.Op{Code: p.OpSequence, Args: &p.SequenceArgs{Position: p.Position{Session: c.session, Slot: slot, Sequence: sequence}, Cache: cache}, Result: new(p.SequenceResult)}
}

// do sends operations behind a SEQUENCE.
func (c *client) do(ops ...p.Op) error {
	first := c.position(0, c.sequence+1, false)
	err := c.raw(append([]p.Op{first}, ops...)...)
	if res := first.Result.(*p.SequenceResult); res.Sequence != 0 {
		c.sequence, c.notices = res.Sequence, res.Notices
	}
	return err
}

func (c *client) must(ops ...p.Op) {
	c.tb.Helper()
	must(c.tb, c.do(ops...))
}

func (c *client) exchangeID() (res p.ExchangeIDResult, err error) {
	args := p.ExchangeIDArgs{Verifier: c.verifier, Owner: []byte("Linux NFSv4.2 node")}
	return res, c.raw(p.Op{Code: p.OpExchangeID, Args: &args, Result: &res})
}

func (c *client) createSession(known p.ExchangeIDResult) (res p.CreateSessionResult, err error) {
	args := p.CreateSessionArgs{
		Client: known.Client, Callback: p.Callback{Program: 0x40000000, Creds: []oncrpc.Credential{{Flavor: oncrpc.AuthSys}}},
		SessionTerms: p.SessionTerms{Sequence: known.Sequence, Flags: p.SessionBackchannel, Fore: c.fore, Back: p.Channel{MaxCall: 4068, MaxReply: 4068, MaxOperations: 2, Slots: 16}},
	}
	if err = c.raw(p.Op{Code: p.OpCreateSession, Args: &args, Result: &res}); err == nil {
		c.id, c.session, c.sequence = known.Client, res.Session, 0
	}
	return res, err
}

func (c *client) introduce() {
	c.tb.Helper()
	known, err := c.exchangeID()
	must(c.tb, err)
	must(c.tb, second(c.createSession(known)))
}

// comeBack does what a client does once it finds that the server has restarted.
func (c *client) comeBack() {
	c.tb.Helper()
	c.dial()
	fails(c.tb, c.do(), p.ErrBadSession)
	c.introduce()
}

func (c *client) complete() {
	c.tb.Helper()
	c.must(op(p.OpReclaimComplete, new(p.ReclaimCompleteArgs)))
}

// op returns an operation whose results the test does not look at.
func op(code p.Opcode, args xdr.Value) p.Op {
	return p.Op{Code: code, Args: args, Result: map[p.Opcode]xdr.Value{
		p.OpWrite: new(p.WriteResult), p.OpRead: new(p.ReadResult), p.OpCreate: new(p.CreateResult), p.OpRename: new(p.RenameResult),
		p.OpRemove: new(p.ChangeInfo), p.OpLink: new(p.ChangeInfo), p.OpOpenDowngrade: new(p.Stateid), p.OpAccess: new(p.AccessResult),
	}[code]}
}

func at(h p.Handle) p.Op                    { return op(p.OpPutFH, &h) }
func named(code p.Opcode, name string) p.Op { return op(code, new(p.Name(name))) }
func into(h *p.Handle) p.Op                 { return p.Op{Code: p.OpGetFH, Result: h} }

func (c *client) tryWalk(path string) (h p.Handle, err error) {
	err = c.do(op(p.OpPutRootFH, nil), into(&h))
	for name := range strings.FieldsFuncSeq(path, func(r rune) bool { return r == '/' }) {
		if err == nil {
			err = c.do(at(h), named(p.OpLookup, name), into(&h))
		}
	}
	return h, err
}

func (c *client) walk(path string) p.Handle {
	c.tb.Helper()
	h, err := c.tryWalk(path)
	must(c.tb, err)
	return h
}

func (c *client) handle(name string) (h p.Handle) {
	c.tb.Helper()
	c.must(at(c.dir), named(p.OpLookup, name), into(&h))
	return h
}

// attr returns one attribute of a file, to be decoded.
func (c *client) attr(h p.Handle, which p.Attribute) *xdr.Decoder {
	c.tb.Helper()
	var res p.Attrs
	c.must(at(h), p.Op{Code: p.OpGetattr, Args: new(p.BitmapOf(which)), Result: &res})
	equal(c.tb, res.Mask, p.BitmapOf(which))
	return new(xdr.NewDecoder(res.Values))
}

// list returns a directory's entries, which it asks for maxCount bytes at a time.
func (c *client) list(dir p.Handle, maxCount uint32, attrs ...p.Attribute) (entries []p.Entry) {
	c.tb.Helper()
	for args := (p.ReaddirArgs{MaxCount: maxCount, Attrs: p.BitmapOf(attrs...)}); ; args.Cookie = entries[len(entries)-1].Cookie {
		var res p.ReaddirResult
		c.must(at(dir), p.Op{Code: p.OpReaddir, Args: &args, Result: &res})
		if size := len(xdr.Append(nil, &res)); size > int(maxCount) {
			c.tb.Fatalf("a listing of %d bytes, for a count of %d", size, maxCount)
		}
		if entries = append(entries, res.Entries...); res.EOF {
			return entries
		}
	}
}

func (c *client) names(dir p.Handle) string {
	var names []string
	for _, e := range c.list(dir, 4096, p.AttrType, p.AttrHandle) {
		names = append(names, string(e.Name))
	}
	slices.Sort(names)
	return strings.Join(names, " ")
}

// An opened is a file that a client has open.
type opened struct {
	p.OpenResult
	*client
	file p.Handle
}

var (
	reading = p.Share{Access: p.UseRead}
	writing = p.Share{Access: p.UseBoth}
)

func (c *client) tryOpen(from p.Handle, args p.OpenArgs) (o opened, err error) {
	if o.client = c; args.Owner.Name == nil {
		args.Owner.Name = []byte("user")
	}
	return o, c.do(at(from), p.Op{Code: p.OpOpen, Args: &args, Result: &o.OpenResult}, into(&o.file))
}

func (c *client) tryName(name string, share p.Share) (opened, error) {
	return c.tryOpen(c.dir, p.OpenArgs{Name: p.Name(name), Share: share})
}

func (c *client) open(name string, share p.Share) opened {
	c.tb.Helper()
	o, err := c.tryName(name, share)
	must(c.tb, err)
	return o
}

func (o opened) reclaim(share p.Share) (opened, error) {
	return o.tryOpen(o.file, p.OpenArgs{Claim: p.ClaimReclaim, Share: share})
}

func (o opened) close() {
	o.tb.Helper()
	o.must(at(o.file), op(p.OpClose, &p.CloseArgs{Stateid: o.Stateid}))
}

func (o opened) write(offset uint64, data string) error {
	return o.do(at(o.file), op(p.OpWrite, &p.WriteArgs{Stateid: o.Stateid, Offset: offset, Data: []byte(data)}))
}

func (o opened) read(count uint32) (res p.ReadResult, err error) {
	return res, o.do(at(o.file), p.Op{Code: p.OpRead, Args: &p.ReadArgs{Stateid: o.Stateid, Count: count}, Result: &res})
}

func (o opened) lockArgs(typ p.LockType, offset, length uint64) p.LockArgs {
	return p.LockArgs{Type: typ, Range: p.Range{Offset: offset, Length: length}, First: true, Stateid: o.Stateid, Owner: p.Owner{Name: []byte("process")}}
}

func (o opened) tryLock(args p.LockArgs) (id p.Stateid, err error) {
	return id, o.do(at(o.file), p.Op{Code: p.OpLock, Args: &args, Result: &id})
}

// lockAll locks the whole file for writing.
func (o opened) lockAll() (p.Stateid, error) { return o.tryLock(o.lockArgs(p.WriteLock, 0, p.ToEnd)) }

func (o opened) reclaimLock() error {
	args := o.lockArgs(p.WriteLock, 0, p.ToEnd)
	args.Reclaim = true
	return second(o.tryLock(args))
}

func (o opened) unlockAll(id p.Stateid) (next p.Stateid) {
	o.tb.Helper()
	o.must(at(o.file), p.Op{Code: p.OpUnlock, Args: &p.UnlockArgs{Stateid: id, Range: p.Range{Length: p.ToEnd}}, Result: &next})
	return next
}

// attrs encodes attributes whose values are words.
func attrs(which p.Attribute, words ...uint32) (a p.Attrs) {
	a.Mask.Add(which)
	for _, w := range words {
		a.Values = xdr.AppendUint32(a.Values, w)
	}
	return a
}

func setAttrs(a p.Attrs) p.Op { return op(p.OpSetattr, &p.SetattrArgs{Attrs: a}) }

func (s *site) awaitStats(what string, holds func(nfs4state.Stats) bool) {
	s.tb.Helper()
	wait.Eventually(s.tb, what, func() bool { return holds(s.table.Stats()) })
}
