//go:build e2e

package e2e

import (
	"context"
	"fmt"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
)

const (
	kib = 1 << 10
	mib = 1 << 20
)

// around returns every size within reach of each centre.
func around(reach int, centres ...int) []int {
	var sizes []int
	for _, centre := range centres {
		for size := max(1, centre-reach); size <= centre+reach; size++ {
			sizes = append(sizes, size)
		}
	}
	return sizes
}

// sizes does direct and buffered I/O at the sizes where the way of the data
// changes. 128 KiB is one segment on rdma_rxe.
func (j *workloadRun) sizes(ctx context.Context) error {
	if !j.full {
		return j.matrix(ctx, 4*kib, 2, slices.Concat(around(2, 1, 4*kib), around(1, mib)))
	}
	return j.matrix(ctx, 4*kib, 8, slices.Concat(
		around(8, 1, 4*kib), around(1, 8*kib, 64*kib, 128*kib), around(4, mib), []int{3*mib + 5}))
}

// sizesSmallInline makes the client offer the protocol's smallest inline size.
// A reply that ignores the offer breaks the connection.
func (j *workloadRun) sizesSmallInline(ctx context.Context) error {
	setInline := func(size int) error {
		for _, name := range []string{"rdma_max_inline_read", "rdma_max_inline_write"} {
			if err := j.Client.WriteFile(ctx, "/proc/sys/sunrpc/"+name, fmt.Sprint(size)); err != nil {
				return err
			}
		}
		return nil
	}
	if err := setInline(kib); err != nil {
		return err
	}
	if err := j.matrix(ctx, kib, 4, around(1, kib, 4*kib)); err != nil {
		return err
	}
	return setInline(4 * kib)
}

// matrix writes a file of each size, and of each within reach of the mount's
// two inline thresholds. It checks them on the server's disk, and reads them
// back through a fresh mount.
func (j *workloadRun) matrix(ctx context.Context, inline, reach int, sizes []int) error {
	err := j.mounted(ctx, mountSpec{uses: readChunks}, func(dir string) error {
		if j.rdma() {
			out, err := workOutput(ctx, j.Client, "thresholds", filepath.Dir(dir))
			if err != nil {
				return err
			}
			var write, read int
			if _, err := fmt.Sscan(out, &write, &read); err != nil {
				return err
			}
			// The headers take less than 640 bytes on every device.
			if min(write, read) < inline-640 || max(write, read) >= inline {
				return fmt.Errorf("WRITEs are inline up to %d bytes and READs up to %d; want a little under %d", write, read, inline)
			}
			sizes = append(sizes, around(reach, write, read)...)
		}
		slices.Sort(sizes)
		sizes = slices.Compact(sizes)
		return work(ctx, j.Client, "matrix-write", dir, sizes...)
	})
	if err != nil {
		return err
	}
	if err := work(ctx, j.ServerNode, "matrix-stored", j.stored, sizes...); err != nil {
		return err
	}
	return j.mounted(ctx, mountSpec{uses: writeChunks}, func(dir string) error {
		return work(ctx, j.Client, "matrix-read", dir, sizes...)
	})
}

// fio writes at random with many calls in flight, and verifies through a fresh
// mount.
func (j *workloadRun) fio(ctx context.Context) error {
	run := func(phase string) func(string) error {
		return func(dir string) error {
			out, err := j.Client.Run(ctx, "fio", "--thread", "--directory="+dir, "--fallocate=none", "--randseed=1",
				"--rw=randwrite", "--verify=crc32c", "--verify_fatal=1", "--verify_state_save=0", "--end_fsync=1", phase,
				"--name=direct-small", "--size=4M", "--bsrange=512-16k", "--direct=1", "--ioengine=libaio", "--iodepth=32",
				"--name=direct-large", "--size=32M", "--bsrange=64k-1M", "--direct=1", "--ioengine=libaio", "--iodepth=8",
				"--name=buffered", "--size=16M", "--bsrange=1k-256k",
				"--name=mapped", "--size=4M", "--bs=16k", "--ioengine=mmap")
			if err != nil {
				return err
			}
			return expect(phase != "--verify_only" || strings.Count(out, " read: IOPS=") == 4, "fio did not verify every job:\n%s", out)
		}
	}
	if err := j.mounted(ctx, mountSpec{uses: readChunks}, run("--do_verify=0")); err != nil {
		return err
	}
	return j.mounted(ctx, mountSpec{uses: writeChunks}, run("--verify_only"))
}

// window checks that the client's window, which starts small, opens to all 128
// credits. The client counts it in 256ths of a call.
func (j *workloadRun) window(ctx context.Context) error {
	return j.mounted(ctx, mountSpec{}, func(dir string) error {
		const script = `
			dd if=/dev/zero of="$1/file" bs=512 count=180 oflag=direct
			cat /sys/kernel/sunrpc/xprt-switches/*/xprt-*-rdma/xprt_info`
		info, err := j.Client.Shell(ctx, script, dir)
		if err != nil {
			return err
		}
		return expect(strings.Contains(info, fmt.Sprintf("cong_win=%d\n", 128*256)), "the window is not full:\n%s", info)
	})
}

// nconnect spreads calls over four connections, each of which must carry
// chunks. The client takes them in turn, so a WRITE and its COMMIT part ways.
func (j *workloadRun) nconnect(ctx context.Context) error {
	sizes := append(around(4, 32*kib), mib+1)
	v := mountSpec{options: []string{"nconnect=4"}, conns: 4, uses: readChunks}
	if err := j.mounted(ctx, v, func(dir string) error { return work(ctx, j.Client, "matrix-write", dir, sizes...) }); err != nil {
		return err
	}
	if err := work(ctx, j.ServerNode, "matrix-stored", j.stored, sizes...); err != nil {
		return err
	}
	v.uses = writeChunks
	return j.mounted(ctx, v, func(dir string) error { return work(ctx, j.Client, "matrix-read", dir, sizes...) })
}

// restart kills the server during a copy. The copy must go on with its open
// files, see no error, and arrive whole.
func (j *workloadRun) restart(ctx context.Context) error {
	if err := work(ctx, j.ServerNode, "copy-source", j.stored); err != nil {
		return err
	}
	var passes int
	err := j.mounted(ctx, mountSpec{uses: readChunks | writeChunks, breaks: true}, func(dir string) error {
		copying, err := startWork(ctx, j.Client, "copy", dir)
		if err != nil {
			return err
		}
		finished := func() int { return strings.Count(copying.Stdout(), "\n") }
		if err := copying.Until(ctx, func() bool { return finished() >= 2 }); err != nil {
			return err
		}
		if err := j.Server.Kill(ctx); err != nil {
			return err
		}
		if err := j.Server.Start(ctx); err != nil {
			return err
		}
		if err := copying.Signal(ctx, syscall.SIGUSR1); err != nil {
			return err
		}
		err = copying.Wait(ctx)
		passes = finished()
		return err
	})
	if err != nil {
		return err
	}
	return work(ctx, j.ServerNode, "copy-check", j.stored, passes)
}
