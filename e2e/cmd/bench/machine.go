package main

import (
	"fmt"
	"os"
	"os/exec"
	"regexp"
	"runtime"
	"strings"

	"github.com/nfsrdma/nfsrdma/e2e/internal/kernel"
	"github.com/nfsrdma/nfsrdma/e2e/internal/rig"
	"github.com/nfsrdma/nfsrdma/e2e/internal/sandbox"
)

// A machine is what the figures were measured on, and with.
type machine struct {
	CPU    string `json:"cpu"`
	Host   string `json:"host"`
	Guests string `json:"guests"`
	Tools  string `json:"tools"`
	Commit string `json:"commit"` // of the latest run that saved a job
}

var cpuModel = regexp.MustCompile(`model name\s*: (.*)`)

func thisMachine() (machine, error) {
	cpuinfo, err := os.ReadFile("/proc/cpuinfo")
	if err != nil {
		return machine{}, err
	}
	model := "unknown CPU"
	if m := cpuModel.FindSubmatch(cpuinfo); m != nil {
		model = string(m[1])
	}
	k, err := kernel.Cached(kernel.Linux612)
	if err != nil {
		return machine{}, err
	}
	tools := []string{runtime.Version()}
	for _, name := range []string{"fio", "nfs-ganesha", "libnfs-dev", "iperf3", "sockperf"} {
		tools = append(tools, name+" "+packageVersion(name))
	}
	return machine{
		CPU:    fmt.Sprintf("%s, %d cores", model, runtime.NumCPU()),
		Host:   fmt.Sprintf("Linux %s, with disk images on %s", upstream(firstLine("uname", "-r")), firstLine("findmnt", "-no", "FSTYPE", "-T", sandbox.Dir())),
		Guests: fmt.Sprintf("Linux %s on one CPU each, in QEMU %s without KVM", upstream(k.Release), packageVersion("qemu-system-x86")),
		Tools:  strings.Join(tools, ", "),
		Commit: firstLine("git", "describe", "--always", "--dirty"),
	}, nil
}

func (m machine) table() table {
	t := table{name: "machine", head: []string{"Measured with", ""}}
	t.add("CPU", m.CPU)
	t.add("Host", m.Host)
	t.add("Guests", m.Guests)
	t.add("Tools", m.Tools)
	t.add("Commit", m.Commit)
	return t
}

// describeRun says what is measured, and how busy the machine is already.
func describeRun() (string, error) {
	load, err := os.ReadFile("/proc/loadavg")
	if err != nil {
		return "", err
	}
	subject := "the kernel's, against itself"
	if !rig.UseKernelServer() {
		binary, err := rig.Binary()
		if err != nil {
			return "", err
		}
		subject = firstLine(binary, "version")
	}
	return fmt.Sprintf("The server is %s. The load is %s.", subject, strings.Fields(string(load))[0]), nil
}

func packageVersion(name string) string {
	return upstream(firstLine("dpkg-query", "-W", "-f", "${source:Upstream-Version}", name))
}

// upstream drops what a distribution adds to a version.
func upstream(version string) string { return version[:strings.IndexAny(version+"-", "+-")] }

func firstLine(program string, args ...string) string {
	out, err := exec.Command(program, args...).Output()
	if err != nil || len(out) == 0 {
		return "unknown"
	}
	line, _, _ := strings.Cut(string(out), "\n")
	return line
}
