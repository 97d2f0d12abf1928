//go:build e2e

package soak

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"os"
	"path/filepath"

	"github.com/nfsrdma/nfsrdma/internal/client"
	"github.com/nfsrdma/nfsrdma/internal/nfs/nfsproto"
)

const maxFile = 2 << 20

// A worker changes a file of its own at random, and compares it with a model.
type worker struct {
	volume *client.Volume
	id     int
	random *rand.Rand
	noise  []byte
	buf    []byte

	generation int // of the name
	file       nfsproto.Handle
	model      []byte
}

func newWorker(ctx context.Context, v *client.Volume, id int) (*worker, error) {
	source := rand.NewChaCha8([32]byte{byte(id)})
	w := &worker{volume: v, id: id, random: rand.New(source), noise: make([]byte, maxFile), buf: make([]byte, nfsproto.MaxTransfer)}
	_, _ = source.Read(w.noise) // never fails
	return w, w.create(ctx)
}

func (w *worker) name() string { return fmt.Sprintf("file-%d-%d", w.id, w.generation) }

func (w *worker) place() nfsproto.DirOp {
	return nfsproto.DirOp{Dir: w.volume.Root.Handle, Name: nfsproto.Name(w.name())}
}

func (w *worker) create(ctx context.Context) error {
	res, err := w.volume.Create(ctx, nfsproto.CreateArgs{Where: w.place(), How: nfsproto.Guarded})
	w.file, w.model = res.File, w.model[:0]
	return err
}

func (w *worker) resize(size int) {
	w.model = append(w.model[:min(size, len(w.model))], make([]byte, max(size-len(w.model), 0))...)
}

func (w *worker) step(ctx context.Context) error {
	size := 1 + w.random.IntN(1<<w.random.IntN(21))
	at := w.random.IntN(maxFile - size)
	switch n := w.random.IntN(100); {
	case n < 35:
		data := w.noise[w.random.IntN(maxFile-size):][:size]
		res, err := w.volume.Write(ctx, w.file, uint64(at), data, nfsproto.Stability(n%3))
		w.resize(max(len(w.model), at+int(res.Count)))
		copy(w.model[at:], data[:res.Count])
		return err
	case n < 75:
		res, err := w.volume.Read(ctx, w.file, uint64(at), w.buf[:size])
		if want := w.model[min(at, len(w.model)):min(at+size, len(w.model))]; err == nil && !bytes.Equal(w.buf[:res.Count], want) {
			return fmt.Errorf("%d bytes at %d of %s are wrong", size, at, w.name())
		}
		return err
	case n < 90:
		file, err := w.volume.Stat(ctx, w.place())
		if err == nil && (file.Size != uint64(len(w.model)) || !bytes.Equal(file.Handle, w.file)) {
			return fmt.Errorf("%s is %+v, and should have %d bytes", w.name(), file, len(w.model))
		}
		return err
	case n < 93:
		w.resize(at)
		_, err := w.volume.Setattr(ctx, nfsproto.SetattrArgs{File: w.file, Attr: nfsproto.SetAttr{Size: nfsproto.Some(uint64(at))}})
		return err
	case n < 95:
		_, err := w.volume.Commit(ctx, nfsproto.RangeArgs{File: w.file})
		return err
	case n < 97:
		from := w.place()
		w.generation++
		_, err := w.volume.Rename(ctx, nfsproto.RenameArgs{From: from, To: w.place()})
		return err
	case n < 98:
		entries, err := w.volume.List(ctx, w.volume.Root.Handle)
		for _, e := range entries {
			if string(e.Name) == w.name() {
				return nil
			}
		}
		return errors.Join(fmt.Errorf("%s is not listed", w.name()), err)
	}
	if _, err := w.volume.Remove(ctx, w.place()); err != nil {
		return err
	}
	if _, err := w.volume.Getattr(ctx, w.file); !errors.Is(err, nfsproto.ErrStale) {
		return errors.Join(errors.New("a removed file is not stale"), err)
	}
	return w.create(ctx)
}

// audit compares the model with the server's own copy.
func (w *worker) audit(dir string) error {
	data, err := os.ReadFile(filepath.Join(dir, w.name()))
	if err == nil && !bytes.Equal(data, w.model) {
		return fmt.Errorf("%s differs on the server", w.name())
	}
	return err
}
