package load

import (
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"io"
	"path"

	"github.com/nfsrdma/nfsrdma/internal/client"
	"github.com/nfsrdma/nfsrdma/internal/nfs/nfsproto"
)

const scratchPrefix = ".nfsrdmad-bench-"

// A scratch is the file that a run works in. Its name is random, so whatever has
// that name is ours.
type scratch struct {
	volume *client.Volume
	where  nfsproto.DirOp
	shown  string
	handle nfsproto.Handle
	absent bool // the server refused to create it
}

func newScratch(ctx context.Context, v *client.Volume, dir string) (*scratch, error) {
	place, err := v.Locate(ctx, dir, true)
	if err == nil && place.File.Type != nfsproto.TypeDirectory {
		err = errors.New("no such directory; name one in which a scratch file can be made, or a file to read")
	}
	if err != nil {
		return nil, fmt.Errorf("%s: %w", v.Name(dir), client.Advise(err))
	}
	name := scratchPrefix + rand.Text()
	return &scratch{volume: v, where: nfsproto.DirOp{Dir: place.File.Handle, Name: nfsproto.Name(name)}, shown: v.Name(path.Join(place.Path, name))}, nil
}

// create makes the file, with size bytes on stable storage.
func (s *scratch) create(ctx context.Context, size int64) error {
	lingering, cancel := client.Linger(ctx)
	defer cancel()
	res, err := s.volume.Create(lingering, nfsproto.CreateArgs{Where: s.where, How: nfsproto.Guarded, Attr: nfsproto.SetAttr{Mode: nfsproto.Some[nfsproto.Mode](0o600)}})
	if err == nil || errors.Is(err, nfsproto.ErrExist) { // from a retransmission
		var file client.File
		file, err = s.volume.Complete(ctx, s.where, res.File, res.Attr)
		s.handle = file.Handle
	} else {
		s.absent = errors.Is(err, nfsproto.ErrROFS) || errors.Is(err, nfsproto.ErrAccess) || errors.Is(err, nfsproto.ErrPerm)
	}
	if err == nil {
		err = s.volume.WriteFrom(ctx, s.handle, io.NewSectionReader(noise{}, 0, size), size)
	}
	if errors.Is(err, nfsproto.ErrNoSpace) || errors.Is(err, nfsproto.ErrDQuot) {
		err = fmt.Errorf("%w; lower --file-size", err)
	}
	if err != nil {
		err = fmt.Errorf("cannot make the scratch file %s: %w", s.shown, client.Advise(err))
	}
	if s.absent {
		err = fmt.Errorf("%w; to measure reads, name an existing file instead", err)
	}
	return err
}

// remove works even if ctx has ended.
func (s *scratch) remove(ctx context.Context) error {
	if s.absent {
		return nil
	}
	cleanup, cancel := client.Linger(ctx)
	defer cancel()
	if _, err := s.volume.Remove(cleanup, s.where); err != nil && !errors.Is(err, nfsproto.ErrNoEnt) {
		return fmt.Errorf("the scratch file %s may be left; remove it by hand", s.shown)
	}
	return nil
}

// noise is data that no filesystem can compress or deduplicate.
type noise struct{}

func (noise) ReadAt(p []byte, _ int64) (int, error) { return rand.Read(p) }
