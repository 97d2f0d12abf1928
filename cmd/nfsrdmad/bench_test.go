package main

import (
	"encoding/json"
	"errors"
	"math"
	"os"
	"strings"
	"syscall"
	"testing"

	"github.com/nfsrdma/nfsrdma/internal/testing/servertest"
	"github.com/nfsrdma/nfsrdma/internal/testing/transcript"
	"github.com/nfsrdma/nfsrdma/oncrpc"
)

func TestBenchJSON(t *testing.T) {
	overBoth(t, func(t *testing.T, dir string, url func(string) string) {
		out := succeeds(t, "bench", "--json", "--op", "write", "--size", "4k", "--file-size", "64KiB", "--connections", "2", "--duration", "300ms", url(""))
		var got struct {
			Op                    string
			Seconds, Calls, Bytes float64
			Rate                  float64            `json:"bytes_per_second"`
			Latency               map[string]float64 `json:"latency_ns"`
			Each                  []float64          `json:"calls_per_connection"`
		}
		servertest.Must(t, json.Unmarshal([]byte(out), &got))
		l := got.Latency
		if got.Op != "write" || got.Calls == 0 || got.Bytes != 4096*got.Calls || math.Abs(got.Rate*got.Seconds-got.Bytes) > 1 ||
			len(got.Each) != 2 || got.Each[0]+got.Each[1] != got.Calls || l["p50"] == 0 || l["p50"] > l["p99"] || l["p99"] > l["max"] {
			t.Errorf("got %s", out)
		}
		wantNames(t, dir, "")
	})
}

func TestBenchReadsAnExistingFile(t *testing.T) {
	dir, content := openDir(t), strings.Repeat("0123456", 10_000)
	writeFile(t, dir+"/f", content)
	servertest.Must(t, os.Chmod(dir+"/f", 0o666))
	readOnly := startServer(t, "--read-only", dir)
	for flags, fileSize := range map[string]int64{"--random": 70_000, "--file-size=16k": 16 << 10, "--file-size=1G": 70_000} {
		var got benchJSON
		out := succeeds(t, "bench", "--json", "--size", "4k", "--duration", "50ms", flags, readOnly.rdmaURL(dir+"/f"))
		if json.Unmarshal([]byte(out), &got) != nil || got.FileSize != fileSize || got.Calls == 0 || got.Bytes != 4096*got.Calls {
			t.Errorf("%s gives %s", flags, out)
		}
	}
	succeeds(t, "bench", "--op", "getattr", "--duration", "50ms", readOnly.tcpURL(dir+"/f"))
	fails(t, []string{"bench", readOnly.tcpURL(dir + "/f")}, "70000 bytes", "lower --size")
	fails(t, []string{"bench", readOnly.tcpURL(dir)}, "name an existing file")
	fails(t, []string{"bench", "--op", "write", "--size", "4k", startServer(t, dir).tcpURL(dir + "/f")}, "writing would destroy")
	wantNames(t, dir, "f")
	if got, _ := os.ReadFile(dir + "/f"); string(got) != content {
		t.Error("the file has changed")
	}
}

func TestInterruptedBench(t *testing.T) {
	overBoth(t, func(t *testing.T, dir string, url func(string) string) {
		var out transcript.Text
		cmd := program(t, "bench", "--file-size", "2M", "--duration", "1h", url(""))
		cmd.Stdout = &out
		screen, wait := onTerminal(t, cmd)
		screen.Await(t, `of 1h0m0s: \S+ MiB/s`)
		if err := errors.Join(cmd.Process.Signal(syscall.SIGINT), wait()); err == nil {
			t.Error("it succeeded")
		}
		screen.Await(t, "nfsrdmad: interrupted")
		wantOutput(t, out.String(), `server .*\nwork +read of 1 MiB, depth 8, connections 1, .*\nrate .* MiB/s .*\nlatency .* p99\.9 .*\n`)
		wantNames(t, dir, "")
	})
}

func TestBenchRefusesNonsense(t *testing.T) {
	s := servertest.New(t, oncrpc.TCP)
	for flags, says := range map[string]string{
		"--op mkdir": "getattr", "--size 0": "as in 4096", "--size 1.5M": "whole number", "--file-size 99999999999T": "whole number",
		"--size 2M": "at most 1048576 bytes", "--file-size 1k": "at least --size", "--op getattr --size 4k": "goes with --op read",
		"--sync": "goes with --op write", "--depth 0": "--depth must", "--connections -1": "--connections must", "--duration 0": "--duration must",
		"--depth 1024 --connections 8": "more than 4 GiB",
	} {
		fails(t, append([]string{"bench", s.URL("").String()}, strings.Fields(flags)...), says)
	}
	fails(t, []string{"bench", s.URL("none").String()}, "no such directory")
}
