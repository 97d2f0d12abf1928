package client_test

import (
	"bytes"
	"errors"
	"fmt"
	"math/rand/v2"
	"net"
	"os"
	"strings"
	"sync"
	"testing"

	"go.uber.org/goleak"

	"github.com/nfsrdma/nfsrdma/backend"
	"github.com/nfsrdma/nfsrdma/backend/soft"
	"github.com/nfsrdma/nfsrdma/internal/client"
	"github.com/nfsrdma/nfsrdma/internal/client/rdma"
	"github.com/nfsrdma/nfsrdma/internal/nfs/nfsproto"
	"github.com/nfsrdma/nfsrdma/internal/testing/servertest"
	"github.com/nfsrdma/nfsrdma/oncrpc"
	"github.com/nfsrdma/nfsrdma/xdr"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

var (
	must     = servertest.Must
	overSoft = client.Config{Providers: []backend.Provider{soft.New(soft.Config{})}}
)

func noise(size int) []byte {
	data := make([]byte, size)
	_, _ = rand.NewChaCha8([32]byte{byte(size)}).Read(data)
	return data
}

func in(v *client.Volume, name string) nfsproto.DirOp {
	return nfsproto.DirOp{Dir: v.Root.Handle, Name: nfsproto.Name(name)}
}

// put makes the file f on the server's disk, and looks it up.
func put(t *testing.T, s *servertest.Server, v *client.Volume, data []byte) client.File {
	t.Helper()
	must(t, os.WriteFile(s.Path("f"), data, 0o644))
	file, err := v.Stat(t.Context(), in(v, "f"))
	must(t, err)
	return file
}

func wantOnDisk(t *testing.T, path string, want []byte) {
	t.Helper()
	if got, err := os.ReadFile(path); err != nil || !bytes.Equal(got, want) {
		t.Errorf("the server has %d other bytes, %v; want %d", len(got), err, len(want))
	}
}

func wantError(t *testing.T, err error, says string) {
	t.Helper()
	if err == nil || !strings.Contains(err.Error(), says) || strings.Contains(err.Error(), "\n") {
		t.Errorf("error is %v, want one line with %q", err, says)
	}
}

func TestEveryProcedure(t *testing.T) {
	servertest.Each(t, func(t *testing.T, s *servertest.Server) {
		v, ctx := s.Open(client.Config{}), t.Context()
		ok := func(_ any, err error) { t.Helper(); must(t, err) }
		mode := nfsproto.SetAttr{Mode: nfsproto.Some[nfsproto.Mode](0o750)}
		must(t, v.Null(ctx))
		made, err := v.Create(ctx, nfsproto.CreateArgs{Where: in(v, "a"), How: nfsproto.Guarded, Attr: mode})
		must(t, err)
		ok(v.Write(ctx, made.File, 1<<32, []byte("far"), nfsproto.Unstable))
		ok(v.Commit(ctx, nfsproto.RangeArgs{File: made.File}))
		ok(v.Setattr(ctx, nfsproto.SetattrArgs{File: made.File, Attr: nfsproto.SetAttr{Mode: nfsproto.Some[nfsproto.Mode](0o640)}}))
		ok(v.Link(ctx, nfsproto.LinkArgs{File: made.File, Link: in(v, "hard")}))
		ok(v.Rename(ctx, nfsproto.RenameArgs{From: in(v, "a"), To: in(v, "b")}))
		if attr, err := v.Getattr(ctx, made.File); err != nil || attr.Size != 1<<32+3 || attr.Nlink != 2 || attr.Mode != 0o640 {
			t.Errorf("attributes are %+v, %v", attr, err)
		}
		if res, err := v.Access(ctx, nfsproto.AccessArgs{File: made.File, Access: nfsproto.AccessRead}); err != nil || res.Access != nfsproto.AccessRead {
			t.Errorf("access is %+v, %v", res, err)
		}
		ok(v.Remove(ctx, in(v, "hard")))
		ok(v.Mkdir(ctx, nfsproto.MkdirArgs{Where: in(v, "dir"), Attr: mode}))
		ok(v.Rmdir(ctx, in(v, "dir")))
		ok(v.Mknod(ctx, nfsproto.MknodArgs{Where: in(v, "fifo"), Type: nfsproto.TypeFIFO, Attr: mode}))
		ok(v.Fsstat(ctx, v.Root.Handle))
		ok(v.Pathconf(ctx, v.Root.Handle))
		if _, err := v.Lookup(ctx, in(v, "a")); !errors.Is(err, os.ErrNotExist) {
			t.Errorf("the old name gives %v", err)
		}
		if left, _ := os.ReadDir(s.Dir); fmt.Sprint(left) != "[- b p fifo]" {
			t.Errorf("the server has %v", left)
		}
	})
}

func TestEverySizeInEveryForm(t *testing.T) {
	for _, inline := range []int{1024, 8192} {
		servertest.Each(t, func(t *testing.T, s *servertest.Server) {
			v, ctx := s.Open(client.Config{RDMA: rdma.Config{Inline: inline}}), t.Context()
			buffer := v.NewBuffer(1 << 20)
			defer buffer.Free()
			registered, err := buffer.Bytes()
			must(t, err)
			sizes := []int{1, 2, 3, 4095, 4096, 4097, 65537, 1<<20 - 1, 1 << 20}
			for size := inline - 300; size <= inline+1; size += 3 {
				sizes = append(sizes, size)
			}
			file, data := put(t, s, v, nil), noise(2<<20)
			for i, size := range sizes {
				for _, buf := range [][]byte{registered[:size], make([]byte, size)} {
					want := data[i:][:size]
					copy(buf, want)
					must(t, os.Truncate(s.Path("f"), 0))
					_, err := v.Write(ctx, file.Handle, 0, buf, nfsproto.Unstable)
					must(t, err)
					wantOnDisk(t, s.Path("f"), want)
					clear(buf)
					if res, err := v.Read(ctx, file.Handle, 0, buf); err != nil || int(res.Count) != size || !bytes.Equal(buf, want) {
						t.Fatalf("%d bytes read back as %d others, %v", size, res.Count, err)
					}
				}
			}
			if res, err := v.Read(ctx, file.Handle, 1<<30, registered); err != nil || res.Count != 0 || !res.EOF {
				t.Errorf("past the end: %+v, %v", res, err)
			}
			target := strings.Repeat("x/", 2000)
			link, err := v.Symlink(ctx, in(v, "link"), target, nfsproto.SetAttr{})
			must(t, err)
			if got, err := v.Readlink(ctx, link.File); err != nil || got != target {
				t.Errorf("a long link reads back as %d bytes, %v", len(got), err)
			}
			if st := s.RDMAStats(); s.Transport == oncrpc.RDMA && (v.Stats().Reconnects > 0 || min(st.ReadChunks, st.WriteChunks, st.RemoteInvalidations) == 0) {
				t.Errorf("stats are %+v", st)
			}
		})
	}
}

func TestMoreCallersThanCredits(t *testing.T) {
	servertest.Each(t, func(t *testing.T, s *servertest.Server) {
		v, data := s.Open(client.Config{RDMA: rdma.Config{Credits: 4}}), noise(1<<20)
		file := put(t, s, v, data)
		var callers sync.WaitGroup
		for i := range 32 {
			callers.Go(func() {
				buf := make([]byte, 1+i*999)
				for offset := range uint64(40) { // enough for the keys' variants to wrap around
					if _, err := v.Read(t.Context(), file.Handle, offset, buf); err != nil || !bytes.HasPrefix(data[offset:], buf) {
						t.Errorf("wrong data, %v", err)
					}
				}
			})
		}
		callers.Wait()
	})
}

func TestOpenOutsideTheExport(t *testing.T) {
	u := servertest.New(t, oncrpc.TCP).URL("")
	export := strings.TrimSuffix(u.Path, "/")
	u.Path = export + "-not/x"
	_, err := client.Open(t.Context(), u, client.Config{})
	wantError(t, err, "is not exported; give a path within "+export)
}

func TestWrongTransportForThePort(t *testing.T) {
	servertest.Each(t, func(t *testing.T, s *servertest.Server) {
		u, config := s.URL(""), overSoft
		u.Transport, config.Timeout = oncrpc.TCP+oncrpc.RDMA-u.Transport, shortTimeout
		_, err := client.Open(t.Context(), u, config)
		wantError(t, err, "check th")
	})
}

// serveMapper runs a port mapper that gives one answer.
func serveMapper(t *testing.T, answer uint16) (port uint16) {
	l, err := net.Listen("tcp", "127.0.0.1:0")
	must(t, err)
	s := oncrpc.NewServer(oncrpc.NewMux(oncrpc.Program{Number: 100000, Version: 2, Procedures: []oncrpc.Procedure{3: {
		MaxResults: 4, Handler: oncrpc.HandlerFunc(func(_ *oncrpc.Call, reply *oncrpc.Reply) error {
			reply.Results = xdr.AppendUint32(reply.Results, uint32(answer))
			return nil
		}),
	}}}), oncrpc.ServerConfig{})
	var serving sync.WaitGroup
	serving.Go(func() { _ = s.Serve(l) })
	t.Cleanup(func() { _ = s.Shutdown(t.Context()); serving.Wait() })
	return l.Addr().(*net.TCPAddr).AddrPort().Port()
}

func TestSearchForMount(t *testing.T) {
	s := servertest.New(t, oncrpc.RDMA)
	u := s.URL("")
	mount, knows, ignorant := u.MountPort, serveMapper(t, u.MountPort), serveMapper(t, 0)
	u.MountPort = 0
	c, err := client.Dial(t.Context(), u, overSoft)
	must(t, err)
	defer c.Close()
	for _, ports := range [][2]uint16{{mount, ignorant}, {ignorant, knows}} {
		c.SearchMountAt(ports[0], ports[1])
		m, err := c.Mounter(t.Context())
		must(t, err)
		if list, err := m.Exports(t.Context()); err != nil || len(list) != 1 || list[0].Path != s.Dir {
			t.Errorf("exports are %v, %v", list, err)
		}
		m.Close()
	}
	c.SearchMountAt(ignorant, ignorant)
	_, err = c.Mounter(t.Context())
	wantError(t, err, "add ?mountport=N")
}
