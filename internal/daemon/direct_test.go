package daemon

import (
	"bytes"
	"crypto/rand"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/nfsrdma/nfsrdma/backend"
	"github.com/nfsrdma/nfsrdma/backend/soft"
	"github.com/nfsrdma/nfsrdma/internal/client"
	"github.com/nfsrdma/nfsrdma/internal/nfs/nfsproto"
	"github.com/nfsrdma/nfsrdma/internal/testing/pagecache"
	"github.com/nfsrdma/nfsrdma/oncrpc"
)

func TestDirectIOMustNameAnExport(t *testing.T) {
	cfg := loopback(t)
	cfg.DirectIO = []string{filepath.Join(cfg.Dir, "beneath")}
	if _, err := Start(t.Context(), cfg); err == nil || !strings.Contains(err.Error(), "beneath is not an export") {
		t.Errorf("got %v", err)
	}
}

func TestDirectIOServesBothTransportsAndOutlastsReloads(t *testing.T) {
	pagecache.MustBeAvoidable(t)
	check := func(err error) {
		t.Helper()
		if err != nil {
			t.Fatal(err)
		}
	}
	cfg, dir := loopback(t), t.TempDir()
	cfg.Dir, cfg.ExportsFile, cfg.DirectIO = "", filepath.Join(t.TempDir(), "exports"), []string{dir}
	export := func(dir string) {
		check(os.WriteFile(cfg.ExportsFile, []byte(dir+"/ 127.0.0.1(rw,insecure,no_root_squash)\n"), 0o600))
	}
	export(dir)
	d := start(t, cfg)
	for _, next := range []string{t.TempDir(), dir} {
		export(next)
		r, err := d.Reload()
		if check(err); strings.Contains(strings.Join(r.Warnings, ""), "--direct-io") == (next == dir) {
			t.Errorf("with %s: %q", next, r.Warnings)
		}
	}

	reach, data, buf := d.Reach(), make([]byte, 1<<20), make([]byte, 1<<20)
	rand.Read(data)
	for transport, port := range map[oncrpc.Transport]uint16{oncrpc.TCP: reach.TCP.Port(), oncrpc.RDMA: reach.RDMA.Port()} {
		u := client.URL{Transport: transport, Host: "127.0.0.1", Port: port, MountPort: reach.TCP.Port(), Path: dir}
		v, err := client.Open(t.Context(), u, client.Config{Providers: []backend.Provider{soft.New(soft.Config{})}})
		check(err)
		defer v.Close()
		path := filepath.Join(dir, transport.String())
		check(os.WriteFile(path, nil, 0o600))
		file, err := v.Stat(t.Context(), nfsproto.DirOp{Dir: v.Root.Handle, Name: nfsproto.Name(transport.String())})
		check(err)
		_, err = v.Write(t.Context(), file.Handle, 0, data, nfsproto.Unstable)
		check(err)
		for _, size := range []int{len(data), len(data) / 2, len(data)/2 - 1} {
			check(os.Truncate(path, int64(size)))
			res, err := v.Read(t.Context(), file.Handle, 0, buf)
			if check(err); !bytes.Equal(buf[:res.Count], data[:size]) || !res.EOF {
				t.Errorf("%v, %d bytes: %+v", transport, size, res)
			}
			if n := pagecache.Pages(t, path); n != 0 && size%2 == 0 {
				t.Errorf("%v, %d bytes: %d pages are cached", transport, size, n)
			}
		}
	}
}
