package soft

import (
	"net/netip"
	"testing"

	"go.uber.org/goleak"

	"github.com/nfsrdma/nfsrdma/backend/backendtest"
)

var loopback = netip.MustParseAddr("127.0.0.1")

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

func TestContract(t *testing.T) {
	for name, cfg := range map[string]Config{"CRC": {}, "NoCRC": {OptionalCRC: true}} {
		t.Run(name, func(t *testing.T) {
			p := New(cfg)
			backendtest.Run(t, p, loopback)
			if s := &p.count; s.queuePairs.Load() != 0 || s.handshakes.Load() != 0 || s.registeredBytes.Load() != 0 || s.badCRCs.Load() != 0 {
				t.Errorf("left behind: %+v", s)
			}
		})
	}
}
