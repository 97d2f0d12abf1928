package client

import (
	"context"
	"errors"
	"io"
	"sync"

	"golang.org/x/sync/errgroup"

	"github.com/nfsrdma/nfsrdma/internal/nfs/nfsproto"
)

const (
	// commitWindow bounds what a server's restart makes us send again, and how long
	// one COMMIT takes.
	commitWindow = 128 << 20
	// maxRewrites bounds how often a window is sent again.
	maxRewrites = 5
)

var errVerifier = errors.New("the server lost data before committing it (its write verifier changed); check its log for restarts and disk errors")

// ReadTo writes all of a file to w, in order, with several READs in progress.
// The file's size is only a hint: it ends where the server says so.
func (v *Volume) ReadTo(ctx context.Context, file File, w io.Writer) error {
	block := uint64(v.ReadSize)
	if file.Size < block {
		block = min(block, file.Size&^(pageSize-1)+pageSize)
	}
	buffers, err := v.pool.get(ctx, file.Size/block+1)
	if err != nil {
		return err
	}
	defer v.pool.put(buffers)

	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	var reads sync.WaitGroup
	defer reads.Wait()
	var queue []chan readBlock // in the order of the file
	for next := uint64(0); ; queue = queue[1:] {
		// A block past the known size is read only once it is known to be needed.
		for ; len(queue) == 0 || len(queue) < len(buffers) && next*block < file.Size; next++ {
			b, offset, done := buffers[next%uint64(len(buffers))], next*block, make(chan readBlock, 1)
			reads.Go(func() { done <- v.readFull(ctx, file.Handle, offset, b, int(block)) })
			queue = append(queue, done)
		}
		read := <-queue[0]
		if read.err == nil {
			_, read.err = w.Write(read.data)
		}
		if read.err != nil {
			cancel() // not at the end of the file, since a cancelled call may cost the connection
		}
		if read.err != nil || read.eof {
			return read.err
		}
	}
}

type readBlock struct {
	data []byte
	eof  bool
	err  error
}

func (c *Client) readFull(ctx context.Context, file nfsproto.Handle, offset uint64, b *Buffer, size int) readBlock {
	buf, err := b.Bytes()
	for n := 0; err == nil; {
		var res nfsproto.ReadResult
		res, err = c.Read(ctx, file, offset+uint64(n), buf[n:size])
		switch n += int(res.Count); {
		case err != nil:
		case n == size || res.EOF:
			return readBlock{data: buf[:n], eof: res.EOF}
		case res.Count == 0:
			err = badReply(errors.New("READ gave no data before the end of the file"))
		}
	}
	return readBlock{err: err}
}

// WriteFrom writes all of r to the start of a file, with several WRITEs in progress,
// and returns once the data is on the server's stable storage. size is a hint.
//
// If r can seek, the writes are unstable and are followed by COMMIT, and what the
// server has lost meanwhile is read and sent again. Otherwise each one is stable.
func (v *Volume) WriteFrom(ctx context.Context, file nfsproto.Handle, r io.Reader, size int64) error {
	stable, blocks := nfsproto.FileSync, uint64(maxInFlight)
	seeker, _ := r.(io.Seeker)
	if seeker != nil {
		if _, err := seeker.Seek(0, io.SeekCurrent); err != nil {
			seeker = nil
		} else if blocks = uint64(size)/uint64(v.WriteSize) + 1; blocks > 1 {
			stable = nfsproto.Unstable
		}
	}
	buffers, err := v.pool.get(ctx, blocks)
	if err != nil {
		return err
	}
	defer v.pool.put(buffers)

	for start, rewrites := uint64(0), 0; ; {
		w := window{volume: v, file: file, stable: stable, source: r, start: start, next: start}
		err := w.write(ctx, buffers)
		if errors.Is(err, errVerifier) && seeker != nil && rewrites < maxRewrites {
			rewrites++
			if _, err := seeker.Seek(-int64(w.next-start), io.SeekCurrent); err != nil {
				return err
			}
			continue
		}
		if err != nil || w.eof {
			return err
		}
		start, rewrites = w.next, 0
	}
}

// A window is the part of a file that one COMMIT covers.
type window struct {
	volume *Volume
	file   nfsproto.Handle
	stable nfsproto.Stability
	start  uint64

	reading sync.Mutex
	source  io.Reader
	next    uint64
	eof     bool

	mu       sync.Mutex
	unstable bool              // some data awaits COMMIT
	verifier nfsproto.Verifier // of that data
	mixed    bool              // not all of it has the same verifier
}

func (w *window) write(ctx context.Context, buffers []*Buffer) error {
	group, groupCtx := errgroup.WithContext(ctx)
	for _, b := range buffers {
		group.Go(func() error { return w.run(groupCtx, b) })
	}
	if err := group.Wait(); err != nil || !w.unstable {
		return err
	}
	res, err := w.volume.Commit(ctx, nfsproto.RangeArgs{File: w.file, Offset: w.start, Count: uint32(w.next - w.start)})
	if err == nil && (w.mixed || res.Verifier != w.verifier) {
		return errVerifier
	}
	return err
}

func (w *window) run(ctx context.Context, b *Buffer) error {
	for {
		buf, err := b.Bytes()
		if err != nil {
			return err
		}
		data, offset, err := w.take(buf[:w.volume.WriteSize])
		if err != nil || len(data) == 0 {
			return err
		}
		for len(data) > 0 {
			res, err := w.volume.Write(ctx, w.file, offset, data, w.stable)
			if err != nil {
				return err
			}
			if res.Count == 0 {
				return badReply(errors.New("WRITE took no data"))
			}
			w.note(res)
			data, offset = data[res.Count:], offset+uint64(res.Count)
		}
	}
}

// take reads the window's next block into buf. There is none at its end.
func (w *window) take(buf []byte) (data []byte, offset uint64, err error) {
	w.reading.Lock()
	defer w.reading.Unlock()
	if w.eof || w.next-w.start >= w.volume.commitWindow {
		return nil, 0, nil
	}
	n, err := io.ReadFull(w.source, buf)
	offset = w.next
	w.next += uint64(n)
	w.eof = err != nil
	if err == io.EOF || err == io.ErrUnexpectedEOF { // ReadFull's own, and no failure of the source
		err = nil
	}
	return buf[:n], offset, err
}

func (w *window) note(res nfsproto.WriteResult) {
	if res.Committed == nfsproto.FileSync {
		return
	}
	w.mu.Lock()
	defer w.mu.Unlock()
	w.mixed = w.mixed || w.unstable && res.Verifier != w.verifier
	w.unstable, w.verifier = true, res.Verifier
}
