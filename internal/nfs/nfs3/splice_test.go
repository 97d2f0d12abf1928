package nfs3_test

import (
	"bytes"
	"crypto/rand"
	"errors"
	"math"
	"os"
	"sync/atomic"
	"testing"

	"github.com/nfsrdma/nfsrdma/internal/client"
	"github.com/nfsrdma/nfsrdma/internal/nfs/nfsproto"
	"github.com/nfsrdma/nfsrdma/internal/testing/servertest"
	"github.com/nfsrdma/nfsrdma/oncrpc"
)

func TestLargeReadsOverTCPAreSpliced(t *testing.T) {
	const size, count = 300_001, 128 << 10
	s, data := servertest.New(t, oncrpc.TCP), make([]byte, size)
	rand.Read(data)
	servertest.Must(t, os.WriteFile(s.Path("f"), data, 0o600))
	var spliced atomic.Bool
	s.Hook(nfsproto.ProcRead, func(call *oncrpc.Call, reply *oncrpc.Reply, next oncrpc.Handler) error {
		err := next.ServeRPC(call, reply)
		spliced.Store(reply.CanSplice() && len(reply.Bulk) == 0)
		return err
	})
	v, buf := s.Open(client.Config{}), make([]byte, count)
	file, err := v.Stat(t.Context(), nfsproto.DirOp{Dir: v.Root.Handle, Name: nfsproto.Name("f")})
	servertest.Must(t, err)

	for _, offset := range []uint64{0, 1, size - count - 1, size - count, size - 1, size, size + 1, math.MaxInt64, math.MaxUint64} {
		want := data[min(offset, size):]
		eof := len(want) <= count
		want = want[:min(len(want), count)]
		res, err := v.Read(t.Context(), file.Handle, offset, buf)
		if err != nil || !bytes.Equal(buf[:res.Count], want) || res.EOF != eof || res.Attr.Size != size || !spliced.Load() {
			t.Errorf("at %d: %+v, %v; spliced: %v", offset, res, err, spliced.Load())
		}
	}
	if _, err := v.Read(t.Context(), v.Root.Handle, 0, buf); !errors.Is(err, nfsproto.ErrIsDir) {
		t.Errorf("a directory gave %v", err)
	}
}
