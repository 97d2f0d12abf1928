package main

import (
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	mathrand "math/rand/v2"
	"os"
	"path/filepath"
	"strconv"
	"sync/atomic"
	"time"

	"golang.org/x/sys/unix"

	"github.com/nfsrdma/nfsrdma/e2e/internal/rig"
	"github.com/nfsrdma/nfsrdma/internal/client"
	"github.com/nfsrdma/nfsrdma/internal/client/load"
	"github.com/nfsrdma/nfsrdma/internal/nfs/nfsproto"
)

// diskBytes is the size of a job's files together.
const diskBytes = 512 * mebibyte

// A diskJob has some streams, each of which goes once through its own part of a
// file that is not cached. Calls of 1 MiB go in order to the end, and if they are
// WRITEs they fill a new file, which is then synced. Smaller calls go in random
// order for one turn's time, and WRITEs are stable.
type diskJob struct {
	name, label    string
	least          figure
	nativeJob      // its depth is for each of our streams; each of fio's is a thread
	streams, files int
}

var diskJobs = []diskJob{
	{"cold-random-read", "cold random read 4 KiB, 32 callers", 0.6, nativeJob{load.Read, 4096, 1}, 32, 1},
	{"cold-read-1", "cold sequential read", 0.9, nativeJob{load.Read, mebibyte, 8}, 1, 1},
	{"cold-read-32", "… in 32 streams", 0.9, nativeJob{load.Read, mebibyte, 2}, 32, 32},
	{"streaming-write-1", "streaming write", 0.9, nativeJob{load.Write, mebibyte, 8}, 1, 1},
	{"streaming-write-32", "… in 32 streams", 0.9, nativeJob{load.Write, mebibyte, 2}, 32, 32},
	{"stable-write-1", "stable write 4 KiB, 64 callers, one file", 0.9, nativeJob{load.Write, 4096, 1}, 64, 1},
	{"stable-write-32", "… in 32 files", 0.9, nativeJob{load.Write, 4096, 1}, 64, 32},
}

func diskClaims() (claims []claim) {
	for _, j := range diskJobs {
		claims = append(claims, claim{j.name, j.label, atLeast(j.least)})
	}
	return claims
}

func (j diskJob) random() bool  { return j.size < mebibyte }
func (j diskJob) appends() bool { return j.op == load.Write && !j.random() }

// part returns the file of a stream, and the bytes that it has there.
func (j diskJob) part(stream int) (file, offset, length int) {
	length = diskBytes / j.streams
	return stream % j.files, stream / j.files * length, length
}

func againstLocalFio(ctx context.Context, r *rig.Rig, o *options, report func(finding)) error {
	var errs []error
	for _, j := range diskJobs {
		if !o.jobs.MatchString(j.name) {
			continue
		}
		errs = append(errs, onDisk(ctx, r, xfs, func(dir string) error {
			return withNativeServer(ctx, r, o, "disk-"+j.name, dir, func(s *nativeServer) error {
				// One connection lasts the job, as a mount's does. The server frees its buffers with the last one.
				v, err := s.open(ctx, overTCP)
				if err != nil {
					return err
				}
				defer v.Close()
				buffers := make([][]byte, j.streams*j.depth)
				for i := range buffers {
					buffers[i] = noise(j.size)
				}
				cold := func(turn contender) contender {
					return func() (sample, error) {
						if err := j.prepare(dir); err != nil {
							return sample{}, err
						}
						return turn()
					}
				}
				samples, err := o.alternate([2]contender{
					cold(func() (sample, error) { return j.served(ctx, s, v, buffers, o.turn) }),
					cold(func() (sample, error) { return j.local(ctx, r.Host, dir, o.turn) }),
				}, sample.perSecond)
				if err == nil {
					speed := j.speed(j.name, samples)
					speed.Ratio.Generator = generatorBusy(samples[ours])
					report(speed)
				}
				return err
			})
		}))
	}
	return errors.Join(errs...)
}

// noise returns data that no disk can compress.
func noise(size int) []byte {
	data := make([]byte, size)
	rand.Read(data)
	return data
}

// prepare leaves the files empty if the job appends, and else full, and none of them cached.
func (j diskJob) prepare(dir string) error {
	for i := range j.files {
		f, err := os.OpenFile(filepath.Join(dir, strconv.Itoa(i)), os.O_WRONLY|os.O_CREATE, 0o644)
		if err != nil {
			return err
		}
		if err := errors.Join(j.fill(f), f.Chown(user, user), f.Sync(), unix.Fadvise(int(f.Fd()), 0, 0, unix.FADV_DONTNEED), f.Close()); err != nil {
			return err
		}
	}
	return nil
}

func (j diskJob) fill(f *os.File) error {
	if j.appends() {
		return f.Truncate(0)
	}
	info, err := f.Stat()
	if err != nil || info.Size() > 0 {
		return err
	}
	data := noise(mebibyte)
	for range diskBytes / j.files / mebibyte {
		if _, err := f.Write(data); err != nil {
			return err
		}
	}
	return nil
}

// local is a turn of fio, which goes through the page cache as the server does.
func (j diskJob) local(ctx context.Context, host *rig.Node, dir string, turn time.Duration) (sample, error) {
	args := []string{"--ioengine=psync", "--group_reporting", "--invalidate=0", "--fallocate=none", fmt.Sprint("--bs=", j.size)}
	if j.random() {
		args = append(args, "--rw=rand"+string(j.op), "--sync=1", "--overwrite=1", fmt.Sprintf("--runtime=%dms", turn.Milliseconds()))
	} else {
		args = append(args, "--rw="+string(j.op), "--end_fsync=1")
	}
	for stream := range j.streams {
		file, offset, length := j.part(stream)
		args = append(args, fmt.Sprint("--name=stream", stream), "--filename="+filepath.Join(dir, strconv.Itoa(file)),
			fmt.Sprint("--offset=", offset), fmt.Sprint("--size=", length))
	}
	rates, err := runFio(ctx, host, args)
	if err != nil {
		return sample{}, err
	}
	if len(rates) != 1 {
		return sample{}, fmt.Errorf("fio reports %d rates", len(rates))
	}
	return sample{calls: rates[0], elapsed: time.Second}, nil
}

// served is a turn of our own client, with a buffer for each call in progress.
func (j diskJob) served(ctx context.Context, s *nativeServer, v *client.Volume, buffers [][]byte, turn time.Duration) (sample, error) {
	handles, blocks := make([]nfsproto.Handle, j.streams), make([][]int, j.streams)
	for stream := range j.streams {
		file, offset, length := j.part(stream)
		found, err := v.Lookup(ctx, nthFile(v.Root.Handle, file))
		if err != nil {
			return sample{}, err
		}
		var offsets []int
		for at := 0; at < length; at += j.size {
			offsets = append(offsets, offset+at)
		}
		if j.random() {
			mathrand.Shuffle(len(offsets), func(a, b int) { offsets[a], offsets[b] = offsets[b], offsets[a] })
		}
		handles[stream], blocks[stream] = found.File, offsets
	}
	stability := nfsproto.FileSync
	if j.appends() {
		stability = nfsproto.Unstable
	}
	call := func(file nfsproto.Handle, offset uint64, buf []byte) error {
		if j.op == load.Read {
			return readAll(ctx, v, file, offset, buf)
		}
		res, err := v.Write(ctx, file, offset, buf, stability)
		if err == nil && int(res.Count) != len(buf) {
			err = fmt.Errorf("a WRITE took %d of %d bytes", res.Count, len(buf))
		}
		return err
	}
	self := meter{pid: os.Getpid()}
	before, beforeErr := self.read()
	got, err := s.during(func() (float64, error) {
		var calls atomic.Int64
		end := time.Now().Add(turn)
		err := forEach(j.streams, j.streams, func(stream int) error {
			err := forEach(len(blocks[stream]), j.depth, func(i int) error {
				if j.random() && time.Now().After(end) {
					return nil
				}
				calls.Add(1)
				// forEach gives each of its goroutines the numbers with one remainder.
				return call(handles[stream], uint64(blocks[stream][i]), buffers[stream*j.depth+i%j.depth])
			})
			if err == nil && j.appends() {
				_, err = v.Commit(ctx, nfsproto.RangeArgs{File: handles[stream]})
			}
			return err
		})
		return float64(calls.Load()), err
	})
	after, afterErr := self.read()
	got.generator = after.since(before).cpu
	return got, errors.Join(err, beforeErr, afterErr)
}
