package transfer

import (
	"context"
	"errors"
	"io/fs"
	"os"

	"golang.org/x/sys/unix"

	"github.com/nfsrdma/nfsrdma/internal/client"
	"github.com/nfsrdma/nfsrdma/internal/nfs/nfsproto"
)

// A node is an entry with its directory.
type node struct {
	dir directory
	entry
}

func (n node) String() string { return n.dir.path(n.name) }

// copyData makes a file of the given name beside target, with source's contents.
// One of the two is local, and the other remote.
func (c *copier) copyData(ctx context.Context, source, target node, name string, mode fs.FileMode) (entry, error) {
	if dir, ok := target.dir.(*localDir); ok {
		file, err := dir.open(name, unix.O_WRONLY|unix.O_CREAT|unix.O_EXCL, mode)
		if err != nil {
			return entry{}, err
		}
		// What is replaced may be the only copy, so its successor must outlive a crash.
		return entry{name: name, exists: true, mode: mode}, c.download(ctx, source, file, target.exists)
	}

	file, err := openSource(ctx, source)
	if err != nil {
		return entry{}, err
	}
	defer file.Close()
	defer context.AfterFunc(ctx, func() { file.Close() })()
	dir := target.dir.(*remoteDir)
	made, err := dir.create(ctx, name, mode)
	if err != nil {
		return entry{}, err
	}
	return made, dir.volume.WriteFrom(ctx, made.handle, &progressReader{source: file, advance: c.advance}, source.size)
}

func openSource(ctx context.Context, source node) (*os.File, error) {
	dir := source.dir.(*localDir)
	if source.mode.IsRegular() {
		return dir.open(source.name, unix.O_RDONLY|unix.O_NOFOLLOW, 0)
	}
	return dir.openStream(ctx, source.entry, os.O_RDONLY)
}

// download fills file and closes it.
func (c *copier) download(ctx context.Context, source node, file *os.File, sync bool) error {
	defer context.AfterFunc(ctx, func() { file.Close() })()
	remote := client.File{Handle: source.handle, Attr: nfsproto.Attr{Size: uint64(source.size)}}
	err := source.dir.(*remoteDir).volume.ReadTo(ctx, remote, progressWriter{file, c.advance})
	if err == nil && sync {
		err = file.Sync()
	}
	if closeErr := file.Close(); err == nil {
		err = closeErr
	}
	return bare(err)
}

// copyToStream writes into a local device or FIFO, such as /dev/null or /dev/stdout.
func (c *copier) copyToStream(ctx context.Context, source, target node) error {
	dir, ok := target.dir.(*localDir)
	if !ok {
		return errors.New("the target is not a regular file, and NFS cannot write to it")
	}
	file, err := dir.openStream(ctx, target.entry, os.O_WRONLY)
	if err != nil {
		return err
	}
	return c.download(ctx, source, file, false)
}
