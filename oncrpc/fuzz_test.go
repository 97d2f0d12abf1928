package oncrpc

import (
	"bufio"
	"bytes"
	"errors"
	"io"
	"net"
	"slices"
	"testing"
	"time"

	"github.com/nfsrdma/nfsrdma/internal/rpc"
)

// splitRecords is the model of record marking. It stops at the first record that
// is incomplete or too long.
func splitRecords(stream []byte, limit int) (records [][]byte) {
	for record := []byte{}; len(stream) >= 4; {
		mark := firstWord(stream)
		size := int(mark << 1 >> 1)
		if size > len(stream)-4 || len(record)+size > limit {
			break
		}
		record, stream = append(record, stream[4:4+size]...), stream[4+size:]
		if mark>>31 == 1 {
			records, record = append(records, record), []byte{}
		}
	}
	return records
}

func FuzzRecords(f *testing.F) {
	f.Add(slices.Concat(clientFrame([]byte("fragments"), 2), recordOf(nil), words(0, 0xffffffff)))
	f.Fuzz(func(t *testing.T, stream []byte) {
		const limit = 64
		var got [][]byte
		for r := bufio.NewReaderSize(bytes.NewReader(stream), 16); ; {
			first, err := readFragment(r)
			if err != nil {
				break
			}
			record, err := readRecord(r, first, make([]byte, limit))
			if err != nil {
				break
			}
			got = append(got, record)
		}
		if want := splitRecords(stream, limit); !slices.EqualFunc(got, want, bytes.Equal) {
			t.Fatalf("got %x, want %x", got, want)
		}
	})
}

// A playback is a connection whose peer sends a script in pieces, and stops.
type playback struct {
	net.Conn
	script  []byte
	piece   int
	written bytes.Buffer
}

func (p *playback) Read(buf []byte) (int, error) {
	if len(p.script) == 0 {
		return 0, io.EOF
	}
	n := copy(buf, p.script[:min(p.piece, len(p.script))])
	p.script = p.script[n:]
	return n, nil
}

func (p *playback) Write(data []byte) (int, error) { return p.written.Write(data) }
func (*playback) Close() error                     { return nil }
func (*playback) SetDeadline(time.Time) error      { return nil }

// FuzzConnection checks a whole connection against an exchange that is given
// each record by itself.
func FuzzConnection(f *testing.F) {
	f.Add(slices.Concat(
		recordOf(callOf(1, procRead, words(30_001, 1))), recordOf(callOf(2, procRead, words(5, 2))),
		clientFrame(callOf(3, procWrite, filled(9, 3)), 20), recordOf(callOf(4, procOneWay, words(1))),
		recordOf(callOf(5, procHold, nil)), recordOf(callOf(6, procEcho, make([]byte, 70))), recordOf(words(7)),
	), uint16(7))
	for _, c := range refusals() {
		f.Add(recordOf(c.call), uint16(1000))
	}
	s := newService()
	s.release()
	program := s.program()
	// What is left answers the same in whatever order the calls run.
	program.Procedures[procWhere], program.Procedures[procCount], program.Procedures[procWrite].Cached = Null(), Null(), false
	mux := NewMux(program)

	f.Fuzz(func(t *testing.T, script []byte, piece uint16) {
		const limit = 100_000
		model := openSession(t.Context(), mux, Origin{}, 1)
		defer model.Close()
		var want [][]byte
		for _, msg := range splitRecords(script, limit) {
			reply, err := answer(model, msg)
			if errors.Is(err, rpc.ErrNotCall) {
				break
			}
			if err == nil {
				want = append(want, reply)
			}
		}

		server, conn := NewServer(mux, ServerConfig{MaxCalls: 3, MaxRecord: limit}), &playback{script: script, piece: int(piece) + 1}
		c := &tcpConn{server: server, socket: conn}
		if err := c.Open(); err != nil {
			t.Fatal(err)
		}
		_ = c.Serve() // a bad record ends it with an error
		got := splitRecords(conn.written.Bytes(), 2*maxTestBulk)
		slices.SortFunc(got, bytes.Compare)
		slices.SortFunc(want, bytes.Compare)
		if !slices.EqualFunc(got, want, bytes.Equal) || conn.written.Len() != len(slices.Concat(got...))+4*len(got) {
			t.Fatalf("got %.64x\nwant %.64x", got, want)
		}
		if stats := server.pool.Stats(); stats.OnLoan != 0 || stats.Allocated != 0 {
			t.Fatalf("%+v", stats)
		}
	})
}
