//go:build e2e

package ops

import (
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net/http"
	"net/url"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"strconv"
	"strings"
	"testing"

	"github.com/nfsrdma/nfsrdma/internal/testing/wait"
	"github.com/nfsrdma/nfsrdma/oncrpc"
)

const (
	metricsAddr    = "127.0.0.1:9749"
	prometheusAddr = "127.0.0.1:9090"
)

func get(url string) ([]byte, error) {
	resp, err := http.Get(url)
	if err != nil {
		return nil, err
	}
	defer resp.Body.Close()
	body, err := io.ReadAll(resp.Body)
	if resp.StatusCode != http.StatusOK {
		return nil, fmt.Errorf("%s: %s: %s", url, resp.Status, body)
	}
	return body, err
}

func TestIdleMemory(t *testing.T) {
	const limitKiB = 30 << 10
	s := startServer(t, "--metrics", metricsAddr)
	for range 20 {
		must(get("http://" + metricsAddr + "/metrics"))
	}
	status := must(os.ReadFile(fmt.Sprintf("/proc/%d/status", s.cmd.Process.Pid)))
	resident := must(strconv.Atoi(string(regexp.MustCompile(`VmRSS:\s*(\d+)`).FindSubmatch(status)[1])))
	if t.Logf("%d KiB are resident", resident); resident > limitKiB {
		t.Errorf("that is over %d", limitKiB)
	}
}

func TestPrometheus(t *testing.T) {
	s := startServer(t, "--metrics", metricsAddr, "--pprof")
	(&load{host: loopback, transport: oncrpc.TCP, name: "a", perSecond: 50}).start(t, s)
	l := (&load{host: bridge, transport: oncrpc.RDMA, name: "b", perSecond: 50}).start(t, s)
	if _, err := l.volume.Stat(t.Context(), l.place("missing")); !errors.Is(err, os.ErrNotExist) {
		t.Fatal("looking up a missing file:", err)
	}
	must(l.volume.NewSession(t.Context())) // for the panels of NFSv4
	must(get("http://" + metricsAddr + "/debug/pprof/heap"))

	promtool := exec.Command("promtool", "check", "metrics")
	promtool.Stdin = bytes.NewReader(must(get("http://" + metricsAddr + "/metrics")))
	if out, err := promtool.CombinedOutput(); err != nil {
		t.Errorf("promtool: %v\n%s", err, out)
	}

	config := filepath.Join(t.TempDir(), "prometheus.yml")
	err := os.WriteFile(config, []byte("scrape_configs: [{job_name: nfs, scrape_interval: 200ms, static_configs: [{targets: ['"+metricsAddr+"']}]}]"), 0o644)
	if err != nil {
		t.Fatal(err)
	}
	launch(t, exec.Command("prometheus", "--config.file", config, "--storage.tsdb.path", t.TempDir(), "--web.listen-address", prometheusAddr))

	var dashboard struct {
		Panels []struct{ Targets []struct{ Expr string } }
	}
	if err := json.Unmarshal(must(os.ReadFile("../../contrib/grafana-dashboard.json")), &dashboard); err != nil || len(dashboard.Panels) == 0 {
		t.Fatal("the dashboard has no panels:", err)
	}
	variables := strings.NewReplacer("$instance", metricsAddr, "$__rate_interval", "10s")
	for _, panel := range dashboard.Panels {
		for _, target := range panel.Targets {
			wait.NoError(t, func() error { return yieldsSeries(variables.Replace(target.Expr)) })
		}
	}
}

func yieldsSeries(query string) error {
	var answer struct {
		Data struct{ Result []json.RawMessage }
	}
	body, err := get("http://" + prometheusAddr + "/api/v1/query?query=" + url.QueryEscape(query))
	if err == nil {
		err = json.Unmarshal(body, &answer)
	}
	if err == nil && len(answer.Data.Result) == 0 {
		err = fmt.Errorf("no series for %s", query)
	}
	return err
}
