package daemon

import "testing"

func TestNotListeningForRDMAIsAProblem(t *testing.T) {
	policy := start(t, loopback(t)).policy
	for choice, want := range map[Backend]int{BackendVerbs: 1, BackendOff: 0} {
		d := Server{rdma: &rdmaService{choice: choice}, locks: new(lockService), policy: policy}
		if got := d.problems(); len(got) != want {
			t.Errorf("with --backend %s and no listener: %q", choice, got)
		}
		if d.stopping.Store(true); len(d.problems()) != 1 {
			t.Errorf("with --backend %s, shutting down is healthy", choice)
		}
	}
}
