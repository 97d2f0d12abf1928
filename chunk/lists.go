package chunk

import (
	"cmp"
	"errors"
	"fmt"
	"slices"

	"github.com/nfsrdma/nfsrdma/backend"
	"github.com/nfsrdma/nfsrdma/xdr"
)

// MaxSegments is the most segments that [Lists.Parse] accepts in one header:
// enough for 1 MiB in single pages, with a head, a tail and a pad.
const MaxSegments = 260

// maxWriteChunks bounds a Write list, whose chunks may have no segments.
const maxWriteChunks = 16

// Encoded sizes.
const (
	segmentSize     = 16
	readSegmentSize = 2*xdr.Unit + segmentSize
	chunkHeaderSize = 2 * xdr.Unit
)

var (
	errSegments  = fmt.Errorf("%w: more than %d segments", ErrInvalid, MaxSegments)
	errChunks    = fmt.Errorf("%w: more than %d Write chunks", ErrInvalid, maxWriteChunks)
	errTruncated = fmt.Errorf("%w: a list is cut short or badly encoded", ErrInvalid)
	errUnaligned = fmt.Errorf("%w: a position is not a multiple of 4", ErrInvalid)
	errTooSmall  = fmt.Errorf("%w: a chunk is too small for the reply", ErrInvalid)
)

// Lists holds the three chunk lists of a transport header.
type Lists struct {
	// Reads is in order of position.
	Reads []ReadChunk
	// Writes may hold chunks of no segments, which ask for a result inline.
	Writes []Chunk
	// Reply counts only if HasReply is set.
	Reply    Chunk
	HasReply bool

	// Storage that Parse reuses.
	segments []Segment
	unsorted []readSegment
}

type readSegment struct {
	position uint32
	Segment
}

// Reset empties the lists, and keeps their storage.
func (l *Lists) Reset() {
	l.Reads, l.Writes, l.Reply, l.HasReply = l.Reads[:0], l.Writes[:0], nil, false
	l.segments, l.unsorted = l.segments[:0], l.unsorted[:0]
}

// Parse decodes the lists at the start of msg into l, reusing its storage, and
// returns what follows them.
func (l *Lists) Parse(msg []byte) (rest []byte, err error) {
	l.Reset()
	d := xdr.NewDecoder(msg)
	l.parseReads(&d)
	for d.Bool() {
		if len(l.Writes) == maxWriteChunks {
			d.Fail(errChunks)
		}
		l.Writes = append(l.Writes, l.parseChunk(&d))
	}
	if l.HasReply = d.Bool(); l.HasReply {
		l.Reply = l.parseChunk(&d)
	}
	switch err = d.Err(); {
	case err == nil:
		return d.Rest(), nil
	case errors.Is(err, xdr.ErrTooLong):
		err = errSegments
	case !errors.Is(err, ErrInvalid):
		err = errTruncated
	}
	l.Reset()
	return nil, err
}

// parseReads groups segments by position, even if they are not neighbours.
func (l *Lists) parseReads(d *xdr.Decoder) {
	for d.Bool() {
		s := readSegment{d.Uint32(), parseSegment(d)}
		if s.position%xdr.Unit != 0 {
			d.Fail(errUnaligned)
		}
		if len(l.unsorted) == MaxSegments {
			d.Fail(errSegments)
		}
		l.unsorted = append(l.unsorted, s)
	}
	if d.Err() != nil {
		return
	}
	slices.SortStableFunc(l.unsorted, func(a, b readSegment) int { return cmp.Compare(a.position, b.position) })
	start := 0
	for i, s := range l.unsorted {
		l.segments = append(l.segments, s.Segment)
		if i+1 == len(l.unsorted) || l.unsorted[i+1].position != s.position {
			l.Reads = append(l.Reads, ReadChunk{s.position, slices.Clip(l.segments[start:])})
			start = i + 1
		}
	}
}

func (l *Lists) parseChunk(d *xdr.Decoder) Chunk {
	start := len(l.segments)
	for range d.Count(MaxSegments-start, segmentSize) {
		l.segments = append(l.segments, parseSegment(d))
	}
	return slices.Clip(l.segments[start:])
}

func parseSegment(d *xdr.Decoder) Segment {
	return Segment{Key: backend.Key(d.Uint32()), Length: d.Uint32(), Offset: d.Uint64()}
}

// Append appends the encoded lists.
func (l *Lists) Append(dst []byte) []byte {
	for _, c := range l.Reads {
		for _, s := range c.Segments {
			dst = s.append(xdr.AppendUint32(xdr.AppendBool(dst, true), c.Position))
		}
	}
	dst = xdr.AppendBool(dst, false)
	for _, c := range l.Writes {
		dst = c.append(xdr.AppendBool(dst, true))
	}
	dst = xdr.AppendBool(xdr.AppendBool(dst, false), l.HasReply)
	if l.HasReply {
		dst = l.Reply.append(dst)
	}
	return dst
}

func (c Chunk) append(dst []byte) []byte {
	dst = xdr.AppendUint32(dst, uint32(len(c)))
	for _, s := range c {
		dst = s.append(dst)
	}
	return dst
}

func (s Segment) append(dst []byte) []byte {
	return xdr.AppendUint64(xdr.AppendUint32(xdr.AppendUint32(dst, s.Key), s.Length), s.Offset)
}

// Size returns the number of bytes that Append adds.
func (l *Lists) Size() int {
	n := 3 * xdr.Unit
	for _, c := range l.Reads {
		n += len(c.Segments) * readSegmentSize
	}
	for _, c := range l.Writes {
		n += chunkHeaderSize + len(c)*segmentSize
	}
	if l.HasReply {
		n += xdr.Unit + len(l.Reply)*segmentSize
	}
	return n
}
