package client_test

import (
	"bytes"
	"errors"
	"io"
	"os"
	"testing"
	"testing/iotest"

	"github.com/nfsrdma/nfsrdma/internal/client"
	"github.com/nfsrdma/nfsrdma/internal/nfs/nfsproto"
	"github.com/nfsrdma/nfsrdma/internal/testing/servertest"
	"github.com/nfsrdma/nfsrdma/oncrpc"
	"github.com/nfsrdma/nfsrdma/xdr"
)

const block = 32 << 10

// openSmall makes modest files take many calls.
func openSmall(s *servertest.Server) *client.Volume {
	v := s.Open(client.Config{})
	v.ReadSize, v.WriteSize = block, block
	v.SetCommitWindow(16 * block)
	return v
}

func wantRead(t *testing.T, v *client.Volume, file client.File, want []byte) {
	t.Helper()
	var got bytes.Buffer
	if err := v.ReadTo(t.Context(), file, &got); err != nil || !bytes.Equal(got.Bytes(), want) {
		t.Errorf("read %d other bytes, %v; want %d", got.Len(), err, len(want))
	}
}

func write(t *testing.T, v *client.Volume, file client.File, data []byte) error {
	return v.WriteFrom(t.Context(), file.Handle, bytes.NewReader(data), int64(len(data)))
}

func TestWholeFiles(t *testing.T) {
	servertest.Each(t, func(t *testing.T, s *servertest.Server) {
		v := openSmall(s)
		for _, size := range []int{0, 1, 4096, block - 1, block, block + 1, 16 * block, 41*block + 3} {
			data := noise(size)
			for _, source := range []io.Reader{bytes.NewReader(data), iotest.HalfReader(bytes.NewReader(data))} {
				must(t, v.WriteFrom(t.Context(), put(t, s, v, nil).Handle, source, int64(size)))
				wantOnDisk(t, s.Path("f"), data)
			}
			file := put(t, s, v, data)
			for _, file.Size = range []uint64{file.Size, 0, file.Size / 2, file.Size*2 + block} {
				wantRead(t, v, file, data)
			}
		}
	})
}

func TestShortTransfers(t *testing.T) {
	servertest.Each(t, func(t *testing.T, s *servertest.Server) {
		v, data := openSmall(s), noise(5*block)
		s.Hook(nfsproto.ProcWrite, func(call *oncrpc.Call, reply *oncrpc.Reply, next oncrpc.Handler) error {
			var args nfsproto.WriteArgs
			_ = xdr.Parse(call.Args, &args)
			short := *call
			args.Count = min(args.Count, 10_001)
			short.Args, short.Bulk = xdr.Append(nil, &args), call.Bulk[:args.Count]
			return next.ServeRPC(&short, reply)
		})
		s.Hook(nfsproto.ProcRead, func(call *oncrpc.Call, reply *oncrpc.Reply, next oncrpc.Handler) error {
			var args nfsproto.RangeArgs
			_ = xdr.Parse(call.Args, &args)
			short := *call
			args.Count = min(args.Count, 10_001)
			short.Args = xdr.Append(nil, &args)
			return next.ServeRPC(&short, reply)
		})
		file := put(t, s, v, nil)
		must(t, write(t, v, file, data))
		wantOnDisk(t, s.Path("f"), data)
		wantRead(t, v, file, data)

		s.Hook(nfsproto.ProcWrite, servertest.Edit(func(res *nfsproto.WriteResult) { res.Count = 0 }))
		wantError(t, write(t, v, file, data), "WRITE took no data")
		s.Hook(nfsproto.ProcWrite, servertest.Edit(func(res *nfsproto.WriteResult) { res.Count++ }))
		wantError(t, write(t, v, file, data), "more than was sent")
		s.Hook(nfsproto.ProcRead, servertest.Edit(func(res *nfsproto.ReadResult) { res.EOF = false }))
		wantError(t, v.ReadTo(t.Context(), file, io.Discard), "READ gave no data")
	})
}

func TestTransfersSurviveARestart(t *testing.T) {
	servertest.Each(t, func(t *testing.T, s *servertest.Server) {
		v, data := openSmall(s), noise(40*block)
		file := put(t, s, v, nil)
		s.After(nfsproto.ProcWrite, 28, func() {
			// The crash loses what is not committed: all after the first window.
			s.Stop()
			if err := os.Truncate(s.Path("f"), 16*block); err != nil {
				t.Error(err)
			}
			s.Restart()
		})
		must(t, write(t, v, file, data))
		wantOnDisk(t, s.Path("f"), data)

		s.After(nfsproto.ProcRead, 20, s.Restart)
		file.Size = uint64(len(data))
		wantRead(t, v, file, data)
		if v.Stats().Reconnects < 2 {
			t.Errorf("%+v", v.Stats())
		}
	})
}

func TestServerThatKeepsLosingData(t *testing.T) {
	s := servertest.New(t, oncrpc.TCP)
	v := openSmall(s)
	s.Hook(nfsproto.ProcCommit, servertest.Edit(func(res *nfsproto.CommitResult) { res.Verifier++ }))
	wantError(t, write(t, v, put(t, s, v, nil), noise(2*block)), "write verifier changed")
}

func TestFailingSourceOrSink(t *testing.T) {
	s := servertest.New(t, oncrpc.RDMA)
	v := openSmall(s)
	file := put(t, s, v, noise(20*block))
	reader, writer := io.Pipe()
	reader.CloseWithError(os.ErrInvalid)
	if err := v.ReadTo(t.Context(), file, writer); !errors.Is(err, os.ErrInvalid) {
		t.Errorf("a failing sink gives %v", err)
	}
	source := io.MultiReader(bytes.NewReader(noise(3*block+1)), iotest.ErrReader(os.ErrInvalid))
	if err := v.WriteFrom(t.Context(), file.Handle, source, 0); !errors.Is(err, os.ErrInvalid) {
		t.Errorf("a failing source gives %v", err)
	}
}
