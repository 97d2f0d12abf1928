package selftest

import (
	"net/netip"
	"os"
	"os/exec"
	"regexp"
	"testing"
	"time"

	"github.com/nfsrdma/nfsrdma/backend/verbs"
	"github.com/nfsrdma/nfsrdma/internal/ops/doctor"
	"github.com/nfsrdma/nfsrdma/internal/testing/wait"
)

// Each script stands in for a worker, and leaves a scratch directory.
func TestVerdicts(t *testing.T) {
	const prelude = `read -r job; dir=${job##*'"Dir":"'}; dir=${dir%%'"'*}; mkdir "$dir"; : >"$dir/file"
		result() { printf 'a library speaks\n{"Outcome":"%s","Detail":"%s"}\n' "$1" "$2"; exit; }
		`
	ports := []doctor.Port{
		{Name: "a0", Device: "a0", Fabric: verbs.RoCE, Firmware: "20.1.2.3", Active: true, Addrs: []netip.Addr{loopback}, MTU: 9000},
		{Name: "a1", Device: "a1", Active: true, Addrs: []netip.Addr{loopback}},
		{Name: "a2", Device: "a2", Active: true},
		{Name: "a3", Device: "a3"},
	}
	for name, tc := range map[string]struct {
		script  string
		timeout time.Duration
		want    string
	}{
		"one fails": {`case $job in *'"sizes"'*a1*) result FAILED "192.0.2.7:20049 lost $dir/f";; *'"link"'*) result skipped;; esac; result passed`, wait.Patience,
			`a0: RoCE, firmware 20.1.2.3, MTU 9000\n(?s:.*)sizes +FAILED .* ADDRESS:20049 lost SCRATCH/f\n  sizes-strict +passed(?s:.*)` +
				`  a0: passed within this host; its link was not tested\n  a1: FAILED at sizes\n` +
				`  a2: not tested: the port has no IP address\n  a3: not tested: the port is down\n$`},
		"no connection": {`case $job in *a0*) result FAILED;; esac; result passed`, wait.Patience, `  a0: FAILED at connect\n  a1: passed\n`},
		"crash": {`case $job in *reconnects*) printf 'SIGSEGV\nPC=0\n\ngoroutine 1\n' >&2; exit 2;; esac; result passed`, wait.Patience,
			`died \(exit status 2\): SIGSEGV; PC=0\n(?s:.*)  a0: FAILED at reconnects\n`},
		"hang": {`read -r never`, 100 * time.Millisecond, `connect +FAILED .* no result after 100ms.*\n\na1(?s:.*)  a0: FAILED at connect\n`},
	} {
		t.Run(name, func(t *testing.T) {
			tmp := t.TempDir()
			t.Setenv("TMPDIR", tmp)
			cfg := Config{Timeout: tc.timeout, Worker: func() *exec.Cmd { return exec.Command("sh", "-c", prelude+tc.script) }}
			report, err := cfg.run(t.Context(), ports)
			if err != nil {
				t.Fatal(err)
			}
			if text := report.Text("v1"); !regexp.MustCompile(tc.want).MatchString(text) || !report.Any(Failed) {
				t.Errorf("the report is\n%s\nwhich does not match\n%s", text, tc.want)
			}
			if left, err := os.ReadDir(tmp); err != nil || len(left) > 0 {
				t.Errorf("left behind: %v, %v", left, err)
			}
		})
	}
}

func TestRedact(t *testing.T) {
	for text, want := range map[string]string{
		"dial RDMA 192.0.2.7:20049: refused":         "dial RDMA ADDRESS:20049: refused",
		"server 10.0.0.1:7-10.0.0.2:8 and 10.1.1.1.": "server ADDRESS:7-ADDRESS:8 and ADDRESS.",
		"[2001:db8::7]:20049, [fe80::1%ib0.8001]:7":  "[ADDRESS]:20049, [ADDRESS]:7",
		"to 2001:db8::7: lost, ::ffff:192.0.2.7":     "to ADDRESS: lost, ADDRESS",
		"{Local:2001:db8::7 Peer:fd00::1}":           "{Local:ADDRESS Peer:ADDRESS}",
		"enx525400123456 of rocex525400fffe123456":   "enxADDRESS of rocexADDRESS",
		"mlx5_0: {ID:1 Op:SEND} after 1.5s":          "mlx5_0: {ID:1 Op:SEND} after 1.5s",
	} {
		if got := redact(text); got != want {
			t.Errorf("%q becomes %q, want %q", text, got, want)
		}
	}
}
