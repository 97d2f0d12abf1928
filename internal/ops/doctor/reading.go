package doctor

import (
	"context"
	"path"

	"github.com/nfsrdma/nfsrdma/internal/client"
	"github.com/nfsrdma/nfsrdma/internal/nfs/nfsproto"
)

// The checks in this file read from the server's disk, so a timeout may mean a slow
// disk and not a bad network.

func (r *reaching) checkReceiving(ctx context.Context, s *step) {
	file, err := r.findSample(ctx)
	switch {
	case err != nil:
		// A listing fills packets. They have passed the other way, so only the server's own MTU is in doubt.
		if postponed(err) || !r.compareMTUs(ctx, s) {
			r.explainStall(ctx, s, file.name, err)
		}
	case file.size == 0:
		s.skip("no readable file of %v is near the top of %s, and doctor makes none", fullPackets, client.Printable(r.Path))
		r.compareMTUs(ctx, s)
	default:
		for _, n := range transferSteps(min(file.size, largest(r.info.Read))) {
			if !r.receive(ctx, s, file, n) {
				return
			}
		}
	}
}

// receive reads a file's first n bytes. It blames the network only if they are lost
// twice, and in between the last of them have arrived in a single packet.
func (r *reaching) receive(ctx context.Context, s *step, file sample, n size) bool {
	name := client.Printable(file.name)
	got, err := r.readRange(ctx, file, 0, n)
	if lost(err) {
		if _, err := r.readRange(ctx, file, n-min(n, onePacket), min(n, onePacket)); stalled(err) {
			r.explainStall(ctx, s, file.name, err)
			return false
		}
		if got, err = r.readRange(ctx, file, 0, n); err == nil && len(s.findings) == 0 {
			r.fixFilesystem(s.find(Warning, filesystemSlow, "A read of %v from %s got no answer in %v, and passed when it was repeated. Most likely the server's filesystem was slow to fetch it.", n, name, r.Timeout))
		}
	}
	switch {
	case err == nil:
		s.say("%v, read from %s", got, name)
	case postponed(err):
		r.explainStall(ctx, s, file.name, err)
	default:
		r.explainTransfer(ctx, s, n, err)
	}
	return err == nil
}

func (r *reaching) readRange(ctx context.Context, file sample, offset, n size) (got size, err error) {
	err = r.try(ctx, func(ctx context.Context) error {
		res, err := r.nfs.Read(ctx, file.handle, uint64(offset), make([]byte, n))
		got = size(res.Count)
		return err
	})
	return got, err
}

// A sample is a file or directory of the export.
type sample struct {
	name   string
	handle nfsproto.Handle
	size   size
}

// findSample returns the largest readable file in the first page of the first
// few directories, if any is large enough. It fails only if a call stalls, and
// then returns what that call was about.
func (r *reaching) findSample(ctx context.Context) (best sample, _ error) {
	const mostDirectories, pageBytes = 16, 8 << 10
	queue := []sample{{name: r.Path, handle: r.root}}
	for i := 0; i < len(queue) && i < mostDirectories; i++ {
		dir := queue[i]
		page, err := tryCall(ctx, r, r.nfs.Readdirplus, nfsproto.ReaddirplusArgs{Dir: dir.handle, DirCount: pageBytes, MaxCount: pageBytes})
		if stalled(err) {
			return dir, err
		}
		for _, e := range page.Entries {
			found := sample{path.Join(dir.name, string(e.Name)), e.File, size(e.Attr.Size)}
			switch name := string(e.Name); {
			case name == "." || name == ".." || len(e.File) == 0 || !e.Attr.Present:
			case e.Attr.Type == nfsproto.TypeDirectory:
				queue = append(queue, found)
			// A file that takes no room may be on tape, and reading would fetch it.
			case e.Attr.Type == nfsproto.TypeRegular && e.Attr.Used > 0 && found.size >= max(best.size+1, fullPackets):
				if res, err := tryCall(ctx, r, r.nfs.Access, nfsproto.AccessArgs{File: found.handle, Access: nfsproto.AccessRead}); stalled(err) {
					return found, err
				} else if err == nil && res.Access&nfsproto.AccessRead != 0 {
					best = found
				}
				if best.size >= largest(r.info.Read) {
					return best, nil
				}
			}
		}
	}
	return best, nil
}
