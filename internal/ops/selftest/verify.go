package selftest

import (
	"bytes"
	"context"
	crand "crypto/rand"
	"errors"
	"fmt"
	"math/rand/v2"
	"os"
	"path/filepath"
	"slices"
	"sync/atomic"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/nfsrdma/nfsrdma/internal/client"
	"github.com/nfsrdma/nfsrdma/internal/nfs/nfsproto"
)

const (
	// offsets is how many places a transfer may start at, so that stale bytes do not pass for fresh ones.
	offsets = 64 << 10
	// extraTime is how long a fast device goes on after the rounds that every device must pass.
	extraTime = time.Second
)

// A workload is verified I/O. A round is one WRITE and one READ of a size, each compared
// with the file itself, so that a fault on the way in cannot undo one on the way out.
type workload struct {
	connections, depth int
	largest            int
	rounds             int // at least
	// size is called before each round. Zero ends the work.
	size func(round int) int
	// breaks says that the step itself ends connections.
	breaks bool
}

// run returns the number of rounds.
func (w workload) run(ctx context.Context, s *scratch) (int, error) {
	truth := make([]byte, offsets+w.largest)
	crand.Read(truth)
	var source nfsproto.Handle
	var verifiers []*verifier
	for range w.connections {
		c, err := s.dial(ctx, w.depth)
		if err == nil && source == nil {
			_, source, err = s.create(ctx, c, truth)
		}
		if err != nil {
			return 0, err
		}
		for range w.depth {
			v := &verifier{client: c, truth: truth, source: source, buffer: make([]byte, w.largest)}
			path, target, err := s.create(ctx, c, nil)
			if v.target = target; err == nil {
				v.file, err = os.OpenFile(path, os.O_RDWR, 0)
			}
			if err != nil {
				return 0, err
			}
			defer v.file.Close()
			verifiers = append(verifiers, v)
		}
	}

	start := time.Now()
	var next, done atomic.Int64
	group, ctx := errgroup.WithContext(ctx)
	for _, v := range verifiers {
		group.Go(func() error {
			for {
				round := int(next.Add(1) - 1)
				if round >= w.rounds && time.Since(start) > extraTime {
					return nil
				}
				size := w.size(round)
				if size == 0 {
					return nil
				}
				if err := v.round(ctx, rand.IntN(offsets), size); err != nil {
					return err
				}
				done.Add(1)
			}
		})
	}
	err := group.Wait()
	// The client repeats what was lost, which would hide the fault.
	if broken, failed := s.reconnects(), s.server.Stats().CompletionErrors; err == nil && !w.breaks && broken+failed > 0 {
		err = fmt.Errorf("%d connections broke, and %d work requests failed", broken, failed)
	}
	return int(done.Load()), err
}

// A verifier reads from source, which holds truth. It writes each byte of truth to the same
// offset of a target of its own, so a WRITE that runs twice around a reconnect does no harm.
type verifier struct {
	client         *client.Client
	truth, buffer  []byte
	source, target nfsproto.Handle
	file           *os.File // the target
}

func (v *verifier) round(ctx context.Context, offset, size int) error {
	want, got := v.truth[offset:][:size], v.buffer[:size]
	clear(got)
	if _, err := v.file.WriteAt(got, int64(offset)); err != nil {
		return err
	}
	written, err := v.client.Write(ctx, v.target, uint64(offset), want, nfsproto.Unstable)
	if err == nil {
		_, err = v.file.ReadAt(got, int64(offset))
	}
	if err == nil {
		err = compare(got[:written.Count], want)
	}
	if err != nil {
		return fmt.Errorf("WRITE of %d bytes: %w", size, err)
	}
	clear(got)
	read, err := v.client.Read(ctx, v.source, uint64(offset), got)
	if err == nil {
		err = compare(got[:read.Count], want)
	}
	if err != nil {
		return fmt.Errorf("READ of %d bytes: %w", size, err)
	}
	return nil
}

func compare(got, want []byte) error {
	if bytes.Equal(got, want) {
		return nil
	}
	for i := range got {
		if got[i] != want[i] {
			return fmt.Errorf("wrong data, first at byte %d", i)
		}
	}
	return fmt.Errorf("only %d arrived", len(got))
}

// edgeSizes lie around the limits of packets, pages and segments, and around the size at
// which a call or a reply, with its headers, no longer fits a Send.
func edgeSizes() (sizes []int) {
	for size := 1; size <= nfsproto.MaxTransfer; size *= 2 {
		sizes = append(sizes, max(size-1, 1), size, min(size+1, nfsproto.MaxTransfer))
	}
	const headers = 256
	for size := inlineSize - headers; size < inlineSize; size += 4 {
		sizes = append(sizes, size)
	}
	slices.Sort(sizes)
	return slices.Compact(sizes)
}

// checkSizes moves the edge sizes, and then all the others from 1 up for as long as there is time.
func checkSizes(ctx context.Context, s *scratch) (string, error) {
	sizes := edgeSizes()
	edges := len(sizes)
	for size := 1; size <= 16*inlineSize; size++ {
		if _, isEdge := slices.BinarySearch(sizes[:edges], size); !isEdge {
			sizes = append(sizes, size)
		}
	}
	sizes = append(sizes, 0)
	rounds, err := workload{
		connections: 1, depth: 4, largest: nfsproto.MaxTransfer, rounds: edges,
		size: func(round int) int { return sizes[min(round, len(sizes)-1)] },
	}.run(ctx, s)
	if err == nil {
		err = checkLongMessages(ctx, s, s.clients[0])
	}
	if n := s.server.Stats(); err == nil && min(n.ReadChunks, n.WriteChunks, n.ReplyChunks) == 0 {
		err = fmt.Errorf("a kind of chunk went unused: %d Read, %d Write, %d Reply", n.ReadChunks, n.WriteChunks, n.ReplyChunks)
	}
	return fmt.Sprintf("%d sizes from 1 B to 1 MiB, a long call and a long reply", rounds), err
}

// checkLongMessages has a whole call in a Read chunk, and a whole reply in a Reply chunk.
func checkLongMessages(ctx context.Context, s *scratch, c *client.Client) error {
	if err := c.PaddedNull(ctx, 16*inlineSize); err != nil {
		return fmt.Errorf("a long call: %w", err)
	}
	const names, nameLength = 32, 200
	for i := range names {
		if err := os.WriteFile(filepath.Join(s.Dir, fmt.Sprintf("%0*d", nameLength, i)), nil, 0o600); err != nil {
			return err
		}
	}
	want, err := os.ReadDir(s.Dir)
	if err != nil {
		return err
	}
	got, err := c.List(ctx, s.root)
	if err == nil && !slices.EqualFunc(got, want, func(a nfsproto.EntryPlus, b os.DirEntry) bool { return string(a.Name) == b.Name() }) {
		err = errors.New("wrong names")
	}
	if err != nil {
		return fmt.Errorf("a long reply: %w", err)
	}
	return nil
}

// mixedSize makes each power of two below largest equally likely.
func mixedSize(largest int) int { return 1 + rand.IntN(max(largest>>rand.IntN(10), 1)) }

func checkConnections(ctx context.Context, s *scratch) (string, error) {
	const connections, largest = 64, 128 << 10
	rounds, err := workload{
		connections: connections, depth: 1, largest: largest, rounds: 2 * connections,
		size: func(int) int { return mixedSize(largest) },
	}.run(ctx, s)
	return fmt.Sprintf("%d at once, %d transfers", connections, 2*rounds), err
}

// checkReconnects breaks all connections, from each side in turn, while calls are in progress.
func checkReconnects(ctx context.Context, s *scratch) (string, error) {
	const connections, depth, largest, cuts = 2, 4, 512 << 10, 8
	const interval = 2 * connections * depth
	rounds, err := workload{
		connections: connections, depth: depth, largest: largest, rounds: (cuts + 1) * interval, breaks: true,
		size: func(round int) int {
			if round > 0 && round%interval == 0 {
				s.provider.cut(side(round/interval) % sides)
			}
			return mixedSize(largest)
		},
	}.run(ctx, s)
	if err == nil && s.reconnects() == 0 {
		err = errors.New("a disconnect does not end a connection")
	}
	return fmt.Sprintf("%d, during %d transfers", s.reconnects(), 2*rounds), err
}
