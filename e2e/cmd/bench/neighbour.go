package main

import (
	"context"
	"errors"
	"path/filepath"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/nfsrdma/nfsrdma/e2e/internal/rig"
	"github.com/nfsrdma/nfsrdma/internal/client"
	"github.com/nfsrdma/nfsrdma/internal/nfs/nfsproto"
)

// A neighbour is another host, which reads cached files on the same disk as a cliff's load.
const (
	neighbourSuffix = "/neighbour"
	neighbourFiles  = 1000
)

func neighbourDir(dir string) string { return filepath.Join(dir, "neighbour") }

func (s sample) neighbourPerSecond() float64 { return s.neighbour }

func readPage(ctx context.Context, v *client.Volume, _ nfsproto.DirOp, file nfsproto.Handle) error {
	return readAll(ctx, v, file, 0, make([]byte, 4096))
}

func restart(ctx context.Context, server *rig.Daemon) error {
	if err := server.Stop(ctx); err != nil {
		return err
	}
	return server.Start(ctx)
}

// withNeighbour starts the server anew for each turn, or else the easy side would pay for
// the files that the hard side has left open.
func withNeighbour(ctx context.Context, server *rig.Daemon, dir string, turn contender, length time.Duration) (contender, error) {
	reader := cliff{files: [2]int{easy: neighbourFiles}, users: [2]int{easy: 1}, call: readPage}
	reads, err := reader.contender(ctx, "nfs://127.0.0.1"+neighbourDir(dir), easy, length)
	return func() (sample, error) {
		if err := restart(ctx, server); err != nil {
			return sample{}, err
		}
		var beside sample
		var group errgroup.Group
		group.Go(func() (err error) { beside, err = reads.take(); return err })
		s, err := turn()
		err = errors.Join(err, group.Wait())
		s.neighbour = beside.perSecond()
		return s, err
	}, err
}
