package metrics_test

import (
	"encoding/json"
	"io"
	"log/slog"
	"net/http"
	"os"
	"regexp"
	"slices"
	"strings"
	"sync/atomic"
	"testing"

	"go.uber.org/goleak"

	"github.com/nfsrdma/nfsrdma/internal/nfs/nfs4state"
	"github.com/nfsrdma/nfsrdma/internal/ops/activity"
	"github.com/nfsrdma/nfsrdma/internal/ops/metrics"
	"github.com/nfsrdma/nfsrdma/internal/testing/transcript"
	"github.com/nfsrdma/nfsrdma/oncrpc"
	"github.com/nfsrdma/nfsrdma/svcrdma"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

func snapshot() metrics.Snapshot {
	return metrics.Snapshot{
		Version: "v1", Backend: "soft", Healthy: true,
		Calls: []activity.Total{
			{
				Program: "nfs", Procedure: "READ", Version: "3", Transport: oncrpc.RDMA, Calls: 7, BytesRead: 4096, Errors: map[string]uint64{"STALE": 2},
				Latency: activity.Latencies{Count: 7, Seconds: 0.5, AtMost: map[float64]uint64{0.001: 3, 1: 7}},
			},
			{Program: "nfs", Procedure: "WRITE", Transport: oncrpc.TCP, Version: "3", Calls: 1, BytesWritten: 500},
			{Program: "nfs", Procedure: "WRITE", Transport: oncrpc.TCP, Version: "4.2", Calls: 2, BytesWritten: 12},
		},
		Operations: []activity.Total{{Procedure: "PUTFH", Transport: oncrpc.TCP, Calls: 3, Errors: map[string]uint64{"STALE": 1}}},
		NFS4:       nfs4state.Stats{Delegations: 4},
		RDMA:       svcrdma.Stats{Open: 2, CompletionErrors: 9},
		RDMAConns:  []svcrdma.ConnStats{{Credits: 64, Running: 1}, {Credits: 2, Running: 2}},
		TCP:        oncrpc.ServerStats{Open: 5},
		Conditions: []metrics.ExportCondition{{Path: "/srv"}},
		Shares: metrics.Shares{Usage: activity.UsageTotals{
			Exports: map[string]activity.Counts{"/srv": {Calls: 8}}, Clients: map[string]activity.Counts{"192.0.2.7": {ReadBytes: 6}},
			Users: map[string]activity.Counts{"4002": {WrittenBytes: 5}},
		}},
	}
}

// serve returns a function that gets a path from a new server.
func serve(t *testing.T, cfg metrics.Config) func(path string) (status int, body string) {
	var logged transcript.Text
	cfg.Snapshot, cfg.Logger = snapshot, slog.New(slog.NewTextHandler(&logged, nil))
	s, err := metrics.Listen("127.0.0.1:0", cfg)
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() {
		if s.Close(); logged.String() != "" {
			t.Error(&logged)
		}
	})
	client := http.Client{Transport: &http.Transport{DisableKeepAlives: true}}
	return func(path string) (int, string) {
		resp, err := client.Get("http://" + s.Addr.String() + path)
		if err != nil {
			t.Fatal(err)
		}
		defer resp.Body.Close()
		body, err := io.ReadAll(resp.Body)
		if err != nil {
			t.Fatal(err)
		}
		return resp.StatusCode, string(body)
	}
}

func TestScrape(t *testing.T) {
	_, body := serve(t, metrics.Config{})("/metrics")
	want := []string{
		`nfsrdmad_build_info{backend="soft",version="v1"} 1`,
		`nfsrdmad_calls_total{procedure="READ",program="nfs",transport="rdma"} 7`,
		`nfsrdmad_call_errors_total{procedure="READ",program="nfs",status="STALE",transport="rdma"} 2`,
		`nfsrdmad_call_duration_seconds_bucket{procedure="READ",program="nfs",transport="rdma",le="0.001"} 3`,
		`nfsrdmad_call_duration_seconds_sum{procedure="READ",program="nfs",transport="rdma"} 0.5`,
		`nfsrdmad_read_bytes_total{transport="rdma"} 4096`,
		`nfsrdmad_written_bytes_total{transport="tcp"} 512`,
		`nfsrdmad_connections{transport="rdma"} 2`,
		`nfsrdmad_connections{transport="tcp"} 5`,
		`nfsrdmad_calls_total{procedure="WRITE",program="nfs",transport="tcp"} 3`,
		`nfsrdmad_nfs_calls_total{nfs_version="4.2",transport="tcp"} 2`,
		`nfsrdmad_nfs4_operations_total{operation="PUTFH",transport="tcp"} 3`,
		`nfsrdmad_nfs4_delegations 4`,
		`nfsrdmad_rdma_credits 66`,
		`nfsrdmad_export_calls_total{export="/srv"} 8`,
		`nfsrdmad_client_read_bytes_total{client="192.0.2.7"} 6`,
		`nfsrdmad_user_written_bytes_total{user="4002"} 5`,
		`nfsrdmad_rdma_running_calls 3`,
		`nfsrdmad_rdma_completion_errors_total 9`,
	}
	for _, line := range want {
		if !strings.Contains(body, "\n"+line+"\n") {
			t.Errorf("missing: %s", line)
		}
	}
}

func TestHealth(t *testing.T) {
	var problems atomic.Pointer[[]string]
	problems.Store(new([]string))
	get := serve(t, metrics.Config{Problems: func() []string { return *problems.Load() }})
	if status, body := get("/healthz"); status != http.StatusOK || body != "ok\n" {
		t.Errorf("got %d %q", status, body)
	}
	noted := serve(t, metrics.Config{Problems: func() []string { return nil }, Notes: func() []string { return []string{"no locks"} }})
	if status, body := noted("/healthz"); status != http.StatusOK || body != "ok\nnote: no locks\n" {
		t.Errorf("got %d %q", status, body)
	}
	problems.Store(&[]string{"no device"})
	if status, body := get("/healthz"); status != http.StatusServiceUnavailable || body != "no device\n" {
		t.Errorf("got %d %q", status, body)
	}
}

func TestProfilesOnlyOnRequest(t *testing.T) {
	for profiles, want := range map[bool]int{false: http.StatusNotFound, true: http.StatusOK} {
		if status, _ := serve(t, metrics.Config{Profiles: profiles})("/debug/pprof/goroutine"); status != want {
			t.Errorf("with Profiles %v: got %d", profiles, status)
		}
	}
}

func TestManualListsEveryMetric(t *testing.T) {
	manual, err := os.ReadFile("../../../docs/operating.md")
	if err != nil {
		t.Fatal(err)
	}
	_, scrape := serve(t, metrics.Config{})("/metrics")
	names := captures(`# TYPE nfsrdmad_(\w+)`, scrape)
	if len(names) == 0 {
		t.Fatal("no metrics in:", scrape)
	}
	for _, name := range names {
		if !strings.Contains(string(manual), "`"+name+"`") {
			t.Errorf("%s is missing", name)
		}
	}
}

// The e2e tests also put these queries to a real Prometheus.
func TestDashboardUsesRealNames(t *testing.T) {
	var dashboard struct {
		Panels []struct {
			Title   string
			Targets []struct{ Expr, LegendFormat string }
		}
	}
	text, err := os.ReadFile("../../../contrib/grafana-dashboard.json")
	if err == nil {
		err = json.Unmarshal(text, &dashboard)
	}
	if err != nil || len(dashboard.Panels) == 0 {
		t.Fatal("no panels:", err)
	}

	_, scrape := serve(t, metrics.Config{})("/metrics")
	labels := map[string][]string{}
	for _, series := range regexp.MustCompile(`(?m)^(\w+)(\{.*\})? `).FindAllStringSubmatch(scrape, -1) {
		labels[series[1]] = append(captures(`(\w+)="`, series[2]), "instance")
	}
	for _, panel := range dashboard.Panels {
		for _, target := range panel.Targets {
			names := captures(`(\w+)\{`, target.Expr)
			if len(names) == 0 {
				t.Errorf("%s: no selector in %s", panel.Title, target.Expr)
			}
			used := slices.Concat(captures(`(\w+)=`, target.Expr), captures(`\{\{(\w+)`, target.LegendFormat),
				captures(`(\w+)`, strings.Join(captures(`by \((.*?)\)`, target.Expr), ",")))
			for _, name := range names {
				if labels[name] == nil {
					t.Errorf("%s: there is no metric %s", panel.Title, name)
				} else if i := slices.IndexFunc(used, func(l string) bool { return !slices.Contains(labels[name], l) }); i >= 0 {
					t.Errorf("%s: %s has no label %s", panel.Title, name, used[i])
				}
			}
		}
	}
}

func captures(pattern, text string) (found []string) {
	for _, m := range regexp.MustCompile(pattern).FindAllStringSubmatch(text, -1) {
		found = append(found, m[1])
	}
	return found
}
