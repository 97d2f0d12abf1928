package soft

import (
	"bytes"
	"slices"
	"testing"
	"unsafe"

	"pgregory.net/rapid"

	"github.com/nfsrdma/nfsrdma/backend/soft/internal/wire"
	"github.com/nfsrdma/nfsrdma/internal/testing/seeded"
)

func (h *mmsghdr) bytes() (b []byte) {
	for _, v := range unsafe.Slice(h.Iov, h.Iovlen) {
		b = append(b, bytesOf(v)...)
	}
	return b
}

// TCP cuts a batch only between FPDUs, and however little of it the socket takes
// at a time, the stream is the same.
func TestBatch(t *testing.T) {
	data := noise(wire.MaxFPDU)
	seeded.Check(t, func(t *rapid.T) {
		b := batch{sum: wire.Checksum{Enabled: true}}
		b.reset()
		b.setMSS(rapid.SampledFrom([]int{136, 536, 1447, 1448, 8948, 65483}).Draw(t, "mss"))
		most := b.maxPayload(wire.Write)
		sizes := rapid.OneOf(rapid.Just(most), rapid.IntRange(0, most), rapid.IntRange(0, min(most, 2*copySize)))
		var stream []byte
		ends := []int{0}
		for _, size := range rapid.SliceOfN(sizes, 1, 2*batchFrames).Draw(t, "sizes") {
			if !b.full() {
				b.add(&wire.Header{Op: wire.Write, Last: true, Length: size}, data[:size])
				stream = append(stream, fpdus(true, tagged(ctlWrite, 0, 0, data[:size]))...)
				ends = append(ends, len(stream))
			}
		}

		start := 0
		for _, record := range b.unsent() {
			end := start + len(record.bytes())
			for cut := start; cut < end; cut += b.mss {
				if !slices.Contains(ends, cut) {
					t.Fatalf("TCP cuts at %d, and FPDUs end at %v", cut, ends)
				}
			}
			start = end
		}

		for written := 0; !b.empty(); {
			var unsent []byte
			for _, record := range b.unsent() {
				unsent = append(unsent, record.bytes()...)
			}
			i, _ := slices.BinarySearch(ends, written)
			if !bytes.Equal(unsent, stream[written:]) || !bytes.Equal(b.peek(b.missing()), stream[written:ends[i]]) {
				t.Fatalf("the rest is wrong after %d bytes", written)
			}
			n := rapid.IntRange(0, len(unsent)).Draw(t, "taken")
			b.consume(n)
			written += n
		}
	})
}
