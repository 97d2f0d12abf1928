package oncrpc

import (
	"bytes"
	"math/rand/v2"
	"slices"
	"sync"
	"testing"

	"github.com/nfsrdma/nfsrdma/internal/testing/wait"
	"github.com/nfsrdma/nfsrdma/xdr"
)

// edgeSizes lie around each size at which a call changes its way through the server.
func edgeSizes() (sizes []int) {
	for _, edge := range []int{0, headSize, maxSmallCall, ownSize, inlineSize, batchSize, 2 * batchSize, maxTestBulk} {
		for _, delta := range []int{-49, -48, -44, -37, -36, -32, -3, -1, 0, 1, 2} {
			if n := edge + delta; n >= 0 && n <= maxTestBulk {
				sizes = append(sizes, n)
			}
		}
	}
	return sizes
}

func TestTCPBytesOnTheWire(t *testing.T) {
	p := newRig(t, ServerConfig{}).dial()
	p.write(fromHex(t, `8000002c 01020304 00000000 00000002 20000001 00000003 00000001
		00000000 00000000 00000000 00000000 cafef00d`))
	want := fromHex(t, `8000001c 01020304 00000001 00000000 00000000 00000000 00000000 cafef00d`)
	if got := recordOf(p.receive()); !bytes.Equal(got, want) {
		t.Errorf("got %x, want %x", got, want)
	}
}

// Each call leaves the buffers dirty for the next, whose padding must still be zero.
func TestTCPMovesEverySize(t *testing.T) {
	p := newRig(t, ServerConfig{}).dial()
	for i, n := range edgeSizes() {
		xid, data := XID(i), clientPattern(n)
		p.send(xid, procRead, words(uint32(n+3), 0xee))
		p.receive()
		p.send(xid, procRead, words(uint32(n), 0x55))
		p.expect(replyOf(xid, filled(n, 0x55)))
		p.send(xid, procWrite, xdr.AppendOpaque(nil, data))
		p.expect(replyOf(xid, words(checksum(data))))
		p.send(xid, procEcho, data) // outgrows its declared room
		p.expect(replyOf(xid, xdr.AppendFixed(nil, data)))
	}
}

func TestTCPJoinsFragments(t *testing.T) {
	p := newRig(t, ServerConfig{}).dial()
	for i, c := range []struct{ data, fragment int }{{5, 1}, {5, 3}, {5000, 7}, {100_000, 4000}, {maxTestBulk, 100_001}} {
		xid, data := XID(i), clientPattern(c.data)
		p.write(clientFrame(callOf(xid, procWrite, xdr.AppendOpaque(nil, data)), c.fragment))
		p.expect(replyOf(xid, words(checksum(data))))
		p.write(clientFrame(callOf(xid, procRead, words(uint32(c.data), 7)), 10))
		p.expect(replyOf(xid, filled(c.data, 7)))
	}
	// Empty fragments may come first and last.
	p.write(slices.Concat(words(0, 0, 40), callOf(9, procNull, nil), words(0, 1<<31)))
	p.expect(replyOf(9, nil))
}

func TestTCPReplyMayExceedTheRecordLimit(t *testing.T) {
	p := newRig(t, ServerConfig{MaxRecord: 100}).dial()
	for _, fragment := range []int{10, 100} {
		p.write(clientFrame(callOf(1, procRead, words(50_001, 7)), fragment))
		p.expect(replyOf(1, filled(50_001, 7)))
	}
}

// Several connections send calls of all kinds, cut at random, without waiting.
func TestTCPKeepsPipelinedCallsApart(t *testing.T) {
	r := newRig(t, ServerConfig{MaxCalls: 8, BulkMemory: 4 << 20})
	file := r.setFile(1 << 20)
	var all sync.WaitGroup
	for seed := range uint64(3) {
		random, p := rand.New(rand.NewPCG(seed, 1)), r.dial()
		var stream []byte
		want := make(map[XID][]byte)
		for i := range 400 {
			xid, n, fill := XID(seed<<16)+XID(i), random.IntN(1<<random.IntN(19)), byte(1+random.IntN(255))
			var msg []byte
			switch random.IntN(5) {
			case 0:
				msg, want[xid] = callOf(xid, procRead, words(uint32(n), uint32(fill))), filled(n, fill)
			case 1:
				msg, want[xid] = callOf(xid, procWrite, filled(n, fill)), words(checksum(bytes.Repeat([]byte{fill}, n)))
			case 2:
				msg, want[xid] = callOf(xid, procFile, words(uint32(n), uint32(i))), xdr.AppendOpaque(nil, file[i:i+n])
			case 3:
				msg, want[xid] = callOf(xid, procWorker, words(uint32(n), uint32(fill))), filled(n, fill)
			default:
				msg, want[xid] = callOf(xid, procWhere, words(1)), words(0)
			}
			stream = append(stream, clientFrame(msg, 1+random.IntN(8*len(msg)))...)
		}
		all.Go(func() {
			for len(stream) > 0 {
				n, err := p.Write(stream[:min(len(stream), 1+random.IntN(1<<random.IntN(18)))])
				if err != nil {
					t.Error(err)
					return
				}
				stream = stream[n:]
			}
		})
		all.Go(func() {
			for len(want) > 0 {
				msg, err := readReply(p)
				xid := XID(firstWord(msg))
				if err != nil || !bytes.Equal(msg, replyOf(xid, want[xid])) {
					t.Errorf("reply %x: %v, %.64x", xid, err, msg)
					p.Close()
					return
				}
				delete(want, xid)
			}
		})
	}
	all.Wait()
	wait.Eventually(t, "nothing is on loan", func() bool { return r.server.Stats().OnLoan == 0 })
	if calls := r.server.Stats().Calls; calls != 1200 {
		t.Errorf("counted %d calls", calls)
	}
}

func TestTCPAnswersFromTheCacheIfItCan(t *testing.T) {
	p := newRig(t, ServerConfig{}).dial()
	p.send(1, procWhere, words(0))
	p.expect(replyOf(1, words(1)))
	p.send(2, procWhere, words(1))
	p.expect(replyOf(2, words(0)))
}

func TestTCPRunsCallsAtOnce(t *testing.T) {
	r := newRig(t, ServerConfig{MaxCalls: 32})
	p := r.dial()
	for xid := range XID(32) {
		p.send(xid, procHold, nil)
	}
	r.awaitHeld(32)
	p.ping() // needs no task

	// The reply before the call that has to wait is not kept back.
	p.write(append(recordOf(callOf(99, procNull, nil)), recordOf(callOf(32, procHold, nil))...))
	p.expect(replyOf(99, nil))
	if held := r.held.Load(); held != 32 {
		t.Errorf("%d calls run", held)
	}
	r.release()
	seen := make(map[uint32]bool)
	for range 33 {
		seen[firstWord(p.receive())] = true
	}
	if len(seen) != 33 {
		t.Errorf("replies to %v", seen)
	}
}

func TestTCPAnswersWhileTheNextCallIsIncomplete(t *testing.T) {
	p := newRig(t, ServerConfig{}).dial()
	for _, size := range []int{100, 100_000} {
		next := recordOf(callOf(2, procWrite, filled(size, 0)))
		p.write(append(recordOf(callOf(1, procNull, nil)), next[:size/2]...))
		p.expect(replyOf(1, nil))
		p.write(next[size/2:])
		p.expect(replyOf(2, words(0)))
	}
}

func TestTCPOneWayCalls(t *testing.T) {
	r := newRig(t, ServerConfig{MaxCalls: 2})
	p := r.dial()
	for i := range uint32(10) {
		p.send(XID(i), procOneWay, words(i%2))
	}
	wait.Eventually(t, "all have run", func() bool { return r.runs.Load() == 10 })
	p.ping()
}

func TestTCPRefusalsKeepTheConnection(t *testing.T) {
	p := newRig(t, ServerConfig{}).dial()
	for _, tail := range []int{0, 100_000} {
		for _, c := range refusals() {
			p.write(recordOf(append(c.call, make([]byte, tail)...)))
			p.expect(c.reply)
		}
	}
	p.ping()
}

func TestTCPConfinesPanics(t *testing.T) {
	r := newRig(t, ServerConfig{})
	p := r.dial()
	for _, args := range [][]byte{words(0), words(1), make([]byte, 100_000)} {
		p.send(7, procPanic, args)
		p.expect(words(7, 1, 0, 0, 0, 5))
	}
	p.ping()
	if panics := r.mux.Stats().Panics; panics != 3 || !r.log.has("on purpose") {
		t.Errorf("counted %d panics, logged: %v", panics, r.log.has("on purpose"))
	}
}

func TestTCPDropsWhatIsNoCall(t *testing.T) {
	r := newRig(t, ServerConfig{MaxRecord: 1000})
	for name, stream := range map[string][]byte{
		"empty record":       words(1 << 31),
		"short record":       recordOf(words(1, 0)),
		"a reply":            recordOf(replyOf(1, nil)),
		"reply in fragments": clientFrame(replyOf(1, nil), 5),
		"over the limit":     words(1<<31 | 1001),
		"largest mark":       words(0xffffffff),
		"fragments add up":   clientFrame(callOf(1, procWrite, filled(957, 1)), 100),
		"HTTP":               []byte("GET / HTTP/1.1\r\n\r\n"),
	} {
		t.Log(name)
		p := r.dial()
		p.write(stream)
		p.expectClosed()
	}
	p := r.dial()
	p.send(1, procWrite, filled(956, 0)) // exactly the limit
	p.expect(replyOf(1, words(0)))
	if runs := r.runs.Load(); runs != 1 {
		t.Errorf("%d calls ran", runs)
	}
}

func TestTCPRunsNoPartialCall(t *testing.T) {
	r := newRig(t, ServerConfig{})
	for _, size := range []int{8, 10_000, 500_000} {
		msg := callOf(1, procWrite, filled(size, 1))
		for _, stream := range [][]byte{recordOf(msg), clientFrame(msg, len(msg)-1)} {
			p := r.dial()
			p.write(stream[:len(stream)-1])
			p.stopSending()
			p.expectClosed()
		}
	}
	if runs := r.runs.Load(); runs != 0 {
		t.Errorf("%d calls ran", runs)
	}
}

func TestTCPAnswersAPeerThatStoppedSending(t *testing.T) {
	r := newRig(t, ServerConfig{})
	p := r.dial()
	p.send(1, procCount, words(1))
	p.send(2, procNull, nil)
	p.stopSending()
	p.expect(replyOf(2, nil))
	r.release()
	p.expect(replyOf(1, words(1)))
	p.expectClosed()
}

func TestTCPCancelsTheCallsOfALostConnection(t *testing.T) {
	r := newRig(t, ServerConfig{})
	p := r.dial()
	p.send(1, procHold, nil)
	r.awaitHeld(1)
	p.Close()
	r.awaitOpen(0)
	if r.cancelled.Load() != 1 {
		t.Error("the call's context was not cancelled")
	}
}

func TestTCPRetransmissionFromANewPort(t *testing.T) {
	r := newRig(t, ServerConfig{})
	first := r.dial()
	first.send(1, procCount, words(0))
	first.expect(replyOf(1, words(1)))
	first.send(2, procCount, words(1))
	r.awaitHeld(1)
	first.Close()

	second := r.dial()
	second.send(2, procCount, words(1)) // waits for the original, and holds up nothing
	second.send(1, procCount, words(0))
	second.expect(replyOf(1, words(1)))
	r.release()
	second.expect(replyOf(2, words(2)))

	stranger := r.dialFrom(2)
	stranger.send(1, procCount, words(0))
	stranger.expect(replyOf(1, words(3)))
}
