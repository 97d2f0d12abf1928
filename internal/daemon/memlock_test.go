package daemon

import (
	"log/slog"
	"strings"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/nfsrdma/nfsrdma/frmr"
	"github.com/nfsrdma/nfsrdma/svcrdma"
)

func TestPinnedMemoryStaysWithinMemlock(t *testing.T) {
	o := Config{BulkMiB: 1024, ReceiveMiB: 1024, MaxConns: 4096, MaxConnsPerAddress: 1024}
	ample := o.AmpleMemlock()
	for _, limit := range []uint64{LeastMemlock, 8 * mebibyte, 4096 * mebibyte, ample - 1, ample, unix.RLIM_INFINITY} {
		cfg := svcrdma.Config{
			Bulk: frmr.Config{Limit: o.BulkMiB * mebibyte}, ReceiveMemory: o.ReceiveMiB * mebibyte,
			MaxConns: o.MaxConns, MaxConnsPerAddress: o.MaxConnsPerAddress,
		}
		var log strings.Builder
		if err := shareMemlock(&cfg, limit, slog.New(slog.NewTextHandler(&log, nil))); err != nil {
			t.Fatal(err)
		}
		if pinned := 2*cfg.Bulk.Limit + cfg.ReceiveMemory + cfg.MaxConns*queueMemory; uint64(pinned) > limit {
			t.Errorf("a limit of %d bytes lets the server pin %d", limit, pinned)
		}
		if cfg.MaxConnsPerAddress < 2 || cfg.Bulk.Limit < mebibyte {
			t.Errorf("a limit of %d bytes leaves no room for a transfer and a reconnect: %+v", limit, cfg)
		}
		if warned := strings.Contains(log.String(), "RLIMIT_MEMLOCK"); warned != (limit < ample) {
			t.Errorf("with a limit of %d bytes, where %d are ample, the log is %q", limit, ample, log.String())
		}
	}
}
