package main

import (
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"net"
	"os"
	"path/filepath"
	"sync"
	"syscall"
	"time"

	"golang.org/x/sys/unix"

	"github.com/nfsrdma/nfsrdma/e2e/internal/rig"
	"github.com/nfsrdma/nfsrdma/internal/client/load"
	"github.com/nfsrdma/nfsrdma/internal/nfs/nfsproto"
	"github.com/nfsrdma/nfsrdma/oncrpc"
	"github.com/nfsrdma/nfsrdma/xdr"
)

const (
	slowReadersJob, slowReadersWait = "slow-readers", "slow-readers/wait"
	mostWaitSeconds                 = 20
	// Each slow reader asks for slowReads mebibytes at once, and takes slowBytes each second.
	slowReaders, slowReads, slowBytes = 1000, 16, 48 << 10
	// connsPerHost is what a client makes with nconnect=16.
	connsPerHost = 16
	// ethernetSegment keeps socket buffers as small as on a network. On loopback they start at megabytes.
	ethernetSegment = 1448
)

var fastReader = nativeJob{load.Read, mebibyte, 8}

// dialAsHost makes the nth connection of a fleet, from the loopback address of its host.
func dialAsHost(ctx context.Context, n int) (net.Conn, error) {
	host := n / connsPerHost
	dialer := net.Dialer{
		LocalAddr: &net.TCPAddr{IP: net.IPv4(127, 1, byte(host/250), byte(1+host%250))},
		Control: func(_, _ string, socket syscall.RawConn) (err error) {
			controlErr := socket.Control(func(fd uintptr) {
				err = unix.SetsockoptInt(int(fd), unix.IPPROTO_TCP, unix.TCP_MAXSEG, ethernetSegment)
			})
			return errors.Join(err, controlErr)
		},
	}
	return dialer.DialContext(ctx, "tcp", fmt.Sprint("127.0.0.1:", rig.TCPPort))
}

// appendCall appends the record of a call by the user.
func appendCall(dst []byte, xid int, procedure oncrpc.ProcedureNumber, args xdr.Value) []byte {
	header := oncrpc.CallHeader{XID: oncrpc.XID(xid), Program: nfsproto.Program, Version: nfsproto.Version, Procedure: procedure, Cred: *asUser}
	call := xdr.Encoding(header.Append(nil))
	args.XDR(&call)
	return append(binary.BigEndian.AppendUint32(dst, 1<<31|uint32(len(call.Out))), call.Out...)
}

// withLoopbackExport serves a file of the given contents while f runs.
func withLoopbackExport(ctx context.Context, r *rig.Rig, o *options, contents []byte, f func(url string, file nfsproto.Handle) error) error {
	return onDisk(ctx, r, xfs, func(dir string) error {
		server, export := exportsServer(r, o, dir), filepath.Join(dir, "export")
		if err := errors.Join(makeFiles(export, 1, contents), os.WriteFile(server.Exports, []byte(loopbackLine(export)), 0o644), server.Start(ctx)); err != nil {
			return err
		}
		url := "nfs://127.0.0.1" + export
		files, _, err := lookUpFiles(ctx, url, 1)
		if err == nil {
			err = f(url, files[0])
		}
		return errors.Join(err, server.Stop(ctx))
	})
}

// besideSlowReaders times a client that has just connected, so the server cannot know yet that it is fast.
func besideSlowReaders(ctx context.Context, r *rig.Rig, o *options, report func(finding)) error {
	if !o.jobs.MatchString(slowReadersJob) {
		return nil
	}
	return withLoopbackExport(ctx, r, o, noise(slowReads*mebibyte), func(url string, file nfsproto.Handle) error {
		var longest time.Duration
		alone := func() (sample, error) {
			began := time.Now()
			defer func() { longest = max(longest, time.Since(began)) }()
			return readFast(ctx, url, file, o.turn)
		}
		samples, err := o.alternate([2]contender{easy: alone, hard: func() (sample, error) {
			ctx, cancel := context.WithCancel(ctx)
			var readers sync.WaitGroup
			defer time.Sleep(o.turn) // the next turn must not pay for their leaving
			defer readers.Wait()
			defer cancel()
			if err := startSlowReaders(ctx, &readers, file); err != nil {
				return sample{}, err
			}
			time.Sleep(o.turn) // the server reads their first replies from the file
			return alone()
		}}, sample.perSecond)
		if err == nil {
			report(fastReader.speed(slowReadersJob, samples))
			report(finding{Job: slowReadersWait, Amount: figure(longest.Seconds())})
		}
		return err
	})
}

func readFast(ctx context.Context, url string, file nfsproto.Handle, length time.Duration) (sample, error) {
	v, err := openVolume(ctx, url, asUser)
	if err != nil {
		return sample{}, err
	}
	defer v.Close()
	calls, began := make([]float64, fastReader.depth), time.Now()
	err = forEach(len(calls), len(calls), func(i int) (err error) {
		for buf := make([]byte, mebibyte); err == nil && time.Since(began) < length; calls[i]++ {
			err = readAll(ctx, v, file, uint64(i)*mebibyte, buf)
		}
		return err
	})
	return sample{calls: mean(calls) * float64(len(calls)), elapsed: time.Since(began)}, err
}

// startSlowReaders leaves them running until ctx ends.
func startSlowReaders(ctx context.Context, readers *sync.WaitGroup, file nfsproto.Handle) error {
	var calls []byte
	for i := range slowReads {
		calls = appendCall(calls, 1+i, nfsproto.ProcRead, &nfsproto.RangeArgs{File: file, Offset: uint64(i) * mebibyte, Count: mebibyte})
	}
	for i := range slowReaders {
		conn, err := dialAsHost(ctx, i)
		if err != nil {
			return err
		}
		context.AfterFunc(ctx, func() { conn.Close() })
		if _, err := conn.Write(calls); err != nil {
			return err
		}
		readers.Go(func() {
			for buf := make([]byte, slowBytes); ctx.Err() == nil; {
				select {
				case <-time.After(time.Second):
					_, _ = conn.Read(buf) // it fails once ctx has ended
				case <-ctx.Done():
				}
			}
		})
	}
	return nil
}
