package oncrpc

import (
	"bytes"
	"errors"
	"math"
	"os"
	"path/filepath"
	"syscall"
	"testing"

	"github.com/nfsrdma/nfsrdma/internal/testing/wait"
	"github.com/nfsrdma/nfsrdma/xdr"
)

// What serveFile can be made to do wrong, once it has read the file.
const (
	mishapError = iota + 1
	mishapPanic
	mishapLength
	mishapBoth
	mishapTwice
	mishapSilence
)

func (s *service) serveFile(call *Call, reply *Reply) error {
	d := xdr.NewDecoder(call.Args)
	count, offset, mishap := d.Uint32(), d.Uint32(), d.Uint32()
	n, err := reply.ReadFile(int(s.file.Load()), int64(offset), int(count))
	if n > len(reply.Bulk) {
		s.spliced.Add(1)
	}
	switch mishap {
	case mishapError:
		err = SystemErr
	case mishapPanic:
		panic("on purpose")
	case mishapLength:
		n--
	case mishapBoth:
		reply.Bulk = append(reply.Bulk, 1)
	case mishapTwice:
		n, err = reply.ReadFile(int(s.file.Load()), 0, 1)
	case mishapSilence:
		err = ErrNoReply
	}
	reply.Results = xdr.AppendUint32(reply.Results, uint32(n))
	return err
}

func (r *rig) pipes() int {
	r.server.pipes.mu.Lock()
	defer r.server.pipes.mu.Unlock()
	return r.server.pipes.open
}

func (r *rig) openFile(path string) {
	f, err := os.Open(path)
	if err != nil {
		r.tb.Fatal(err)
	}
	r.file.Store(int32(f.Fd()))
	r.tb.Cleanup(func() { r.shutdown(); f.Close() })
}

// setFile gives the service a file, and returns its contents.
func (r *rig) setFile(size int) []byte {
	path, data := filepath.Join(r.tb.TempDir(), "f"), clientPattern(size)
	if err := os.WriteFile(path, data, 0o600); err != nil {
		r.tb.Fatal(err)
	}
	r.openFile(path)
	return data
}

func TestReadFileRanges(t *testing.T) {
	const size = maxTestBulk + 100_001
	r := newRig(t, ServerConfig{})
	data, p := r.setFile(size), r.dial()
	for _, c := range []struct {
		offset, count int
		spliced       bool
	}{
		{0, maxTestBulk, true},
		{1, maxTestBulk, false}, // one page more than a pipe takes
		{1, maxTestBulk - 1, true},
		{4095, minSplice + 1, true},
		{0, minSplice + 2, true},
		{0, minSplice - 1, false},
		{0, 0, false},
		{size - 5, minSplice, true},
		{size, minSplice, false},
		{size + 1, minSplice, false},
	} {
		before := r.spliced.Load()
		p.send(1, procFile, words(uint32(c.count), uint32(c.offset)))
		p.expect(replyOf(1, xdr.AppendOpaque(nil, data[min(c.offset, size):min(c.offset+c.count, size)])))
		if spliced := r.spliced.Load() > before; spliced != c.spliced {
			t.Errorf("%+v: spliced: %v", c, spliced)
		}
	}
}

func TestAbandonedSpliceReachesNobody(t *testing.T) {
	r := newRig(t, ServerConfig{MaxCalls: 1})
	data, p := r.setFile(200_000), r.dial()
	for mishap := uint32(mishapError); mishap <= mishapSilence; mishap++ {
		if p.send(1, procFile, words(100_000, 7, mishap)); mishap != mishapSilence {
			p.expect(words(1, 1, 0, 0, 0, 5))
		}
		p.send(2, procFile, words(100_001, 0))
		p.expect(replyOf(2, xdr.AppendOpaque(nil, data[:100_001])))
	}

	// This peer leaves in the middle of a record.
	for range 200 {
		p.send(3, procFile, words(199_000, 3))
	}
	p.receive()
	p.Close()
	r.awaitOpen(0)
	p = r.dial()
	p.send(4, procFile, words(100_001, 0))
	p.expect(replyOf(4, xdr.AppendOpaque(nil, data[:100_001])))
}

func TestReadsBeyondThePipesAreCopied(t *testing.T) {
	const calls = 2 * maxPipes
	r := newRig(t, ServerConfig{MaxCalls: calls})
	data, p := r.setFile(maxTestBulk), r.dial()
	for range calls {
		p.send(1, procFile, words(maxTestBulk, 0))
	}
	wait.Eventually(t, "all calls have begun", func() bool { return r.server.Stats().Calls == calls })
	want := replyOf(1, xdr.AppendOpaque(nil, data))
	for range calls {
		p.expect(want)
	}
	if open := r.pipes(); open > maxPipes {
		t.Errorf("%d pipes", open)
	}
}

func TestReadFileWhereSpliceFails(t *testing.T) {
	r := newRig(t, ServerConfig{})
	p := r.dial()
	r.openFile("/proc/self/cmdline")
	want, err := os.ReadFile("/proc/self/cmdline")
	if err != nil {
		t.Fatal(err)
	}
	p.send(1, procFile, words(100_000, 0))
	p.expect(replyOf(1, xdr.AppendOpaque(nil, want)))

	r.openFile(t.TempDir())
	p.send(2, procFile, words(100_000, 0))
	p.expect(words(2, 1, 0, 0, 0, 5))
	r.awaitLog("is a directory")
}

func TestReadFileWithoutAPipe(t *testing.T) {
	r := newRig(t, ServerConfig{})
	data, fd := r.setFile(100), int(r.file.Load())
	reply := Reply{Bulk: make([]byte, 0, 10)}
	if n, err := reply.ReadFile(fd, 3, 50); n != 10 || err != nil || !bytes.Equal(reply.Bulk, data[3:13]) || reply.CanSplice() {
		t.Errorf("%d, %v, %x", n, err, reply.Bulk)
	}
	if n, err := reply.ReadFile(fd, math.MaxInt64-1, 10); n != 0 || err != nil || len(reply.Bulk) != 0 {
		t.Errorf("at the largest offset: %d, %v", n, err)
	}
	if _, err := reply.ReadFile(fd, -1, 10); !errors.Is(err, syscall.EINVAL) {
		t.Errorf("at a negative offset: %v", err)
	}
}
