package doctor

import (
	"context"
	"sync/atomic"
	"testing"
	"time"

	"github.com/nfsrdma/nfsrdma/internal/nfs/nfsproto"
	"github.com/nfsrdma/nfsrdma/oncrpc"
	"github.com/nfsrdma/nfsrdma/xdr"
)

func TestUnmountsOnlyItsOwnEntry(t *testing.T) {
	of := func(hosts ...string) *nfsproto.DumpResult {
		list := new(nfsproto.DumpResult)
		for _, host := range hosts {
			list.Mounts = append(list.Mounts, nfsproto.Mount{Host: host, Path: "/data"})
		}
		return list
	}
	for _, c := range []struct {
		name          string
		before, after *nfsproto.DumpResult // nil if DUMP fails
		unmounts      bool
	}{
		{"new by address", of("192.0.2.9"), of("192.0.2.9", "127.0.0.1"), true},
		{"new by name", of(), of("client.example"), true},
		{"mounted by address", of("127.0.0.1"), of("127.0.0.1"), false},
		{"mounted by name", of("client.example"), of("client.example"), false},
		{"another address mounts meanwhile", of("client.example"), of("client.example", "192.0.2.9"), false},
		{"another name mounts meanwhile", of("127.0.0.1"), of("127.0.0.1", "other.example"), false},
		{"hidden list", of(), of(), false},
		{"first DUMP fails", nil, of("127.0.0.1"), false},
		{"second DUMP fails", of(), nil, false},
	} {
		t.Run(c.name, func(t *testing.T) {
			t.Parallel()
			var mounted, unmounted atomic.Bool
			w := newWay(t)
			w.Path = "/data"
			w.MountPort = serveTCP(t, oncrpc.Program{Name: "mount", Number: nfsproto.MountProgram, Version: nfsproto.MountVersion, Procedures: []oncrpc.Procedure{
				nfsproto.MountProcNull: oncrpc.Null(),
				nfsproto.MountProcMnt: answering(func([]byte) []byte {
					mounted.Store(true)
					return xdr.Append(nil, &nfsproto.MountResult{Root: []byte("root")})
				}),
				nfsproto.MountProcDump: answering(func([]byte) []byte {
					if list := map[bool]*nfsproto.DumpResult{false: c.before, true: c.after}[mounted.Load()]; list != nil {
						return xdr.Append(nil, list)
					}
					return nil
				}),
				nfsproto.MountProcUmnt: answering(func([]byte) []byte { unmounted.Store(true); return nil }),
			}})
			if w.check(); !mounted.Load() || unmounted.Load() != c.unmounts {
				t.Errorf("MNT is sent: %v, and UMNT: %v", mounted.Load(), unmounted.Load())
			}
		})
	}
}

func TestMountThatHangs(t *testing.T) {
	r := &reaching{run: newFake(t).newRun(), Target: Target{Host: "nas", Timeout: time.Second}}
	r.check("exports", func(s *step) {
		r.explainRefusal(s, "/data", context.DeadlineExceeded, []nfsproto.Export{{Path: "/data"}}, []string{"/data"})
	})
	expect(t, &r.report, "filesystem-slow", "--timeout 6s nas")
}
