package selftest

import (
	"fmt"
	"os"
	"regexp"
	"runtime"
	"slices"
	"strings"
	"time"

	"golang.org/x/sys/unix"

	"github.com/nfsrdma/nfsrdma/internal/ops/doctor"
)

// An Outcome is how a step ended.
type Outcome string

// The outcomes.
const (
	Passed  Outcome = "passed"
	Skipped Outcome = "skipped"
	Failed  Outcome = "FAILED"
)

// A Result is one step on one port.
type Result struct {
	Step    string
	Outcome Outcome
	Detail  string
	Elapsed time.Duration

	hung bool
}

// A PortReport has the results of one port.
type PortReport struct {
	doctor.Port
	Results []Result
	// Untested says why the port gets no verdict, if it gets none.
	Untested string

	abandoned bool // a failure has made the later steps pointless
}

func (p *PortReport) add(s step, res Result) {
	if res.Outcome == Skipped && s.name != linkStep {
		p.Untested = res.Detail
		return
	}
	p.Results = append(p.Results, res)
	p.abandoned = res.hung || s.needed && res.Outcome == Failed
}

func (p *PortReport) stepsThat(outcome Outcome) (names []string) {
	for _, res := range p.Results {
		if res.Outcome == outcome {
			names = append(names, res.Step)
		}
	}
	return names
}

func (p *PortReport) verdict(partial bool) string {
	switch passed, failed := p.stepsThat(Passed), p.stepsThat(Failed); {
	case len(failed) > 0:
		return fmt.Sprintf("%s at %s", Failed, strings.Join(failed, ", "))
	case p.Untested != "":
		return "not tested: " + p.Untested
	case len(passed) == 0:
		return "not tested"
	case partial:
		return fmt.Sprintf("%s %s; the other steps were not run", Passed, strings.Join(passed, ", "))
	case len(p.stepsThat(Skipped)) > 0:
		return fmt.Sprintf("%s within this host; its link was not tested", Passed)
	}
	return string(Passed)
}

func (p *PortReport) describe() string {
	facts := []string{string(p.Fabric)}
	for _, fact := range [][2]string{{"driver ", p.Driver}, {"model ", p.Model}, {"firmware ", p.Firmware}, {"", p.Rate}} {
		if fact[1] != "" {
			facts = append(facts, fact[0]+fact[1])
		}
	}
	if p.MTU != 0 {
		facts = append(facts, fmt.Sprint("MTU ", p.MTU))
	}
	return strings.Join(facts, ", ")
}

// A Report has the results of a run.
type Report struct {
	Ports []*PortReport
	// Partial says that only some steps were asked for.
	Partial bool
	Elapsed time.Duration
}

// Any reports whether a step had that outcome on some port.
func (r *Report) Any(outcome Outcome) bool {
	return slices.ContainsFunc(r.Ports, func(p *PortReport) bool { return len(p.stepsThat(outcome)) > 0 })
}

// Text returns the report for pasting in public: it has no address, and no host's name.
func (r *Report) Text(version string) string {
	var b strings.Builder
	fmt.Fprintf(&b, "nfsrdmad selftest %s\n%s\n", version, describeHost())
	for _, p := range r.Ports {
		fmt.Fprintf(&b, "\n%s: %s\n", redact(p.Name), p.describe())
		for _, res := range p.Results {
			fmt.Fprintf(&b, "  %-15s  %-7s %4.1fs  %s\n", res.Step, res.Outcome, res.Elapsed.Seconds(), redact(res.Detail))
		}
	}
	fmt.Fprintf(&b, "\nVerdict, after %.0fs\n", r.Elapsed.Seconds())
	for _, p := range r.Ports {
		fmt.Fprintf(&b, "  %s\n", redact(p.Name+": "+p.verdict(r.Partial)))
	}
	return b.String()
}

var verbsLibrary = regexp.MustCompile(`libibverbs\.so\.([\d.]+)`)

func describeHost() string {
	var system unix.Utsname
	_ = unix.Uname(&system) // it cannot fail
	// Whoever builds a kernel may name it after the host.
	release := unix.ByteSliceToString(system.Release[:])
	if host, _, _ := strings.Cut(unix.ByteSliceToString(system.Nodename[:]), "."); host != "" {
		release = regexp.MustCompile(`\b`+regexp.QuoteMeta(host)+`\b`).ReplaceAllString(release, "HOST")
	}
	text := fmt.Sprintf("Linux %s, %s, CPUs %d", release, runtime.GOARCH, runtime.NumCPU())
	maps, _ := os.ReadFile("/proc/self/maps") // without it, the version is left out
	if m := verbsLibrary.FindSubmatch(maps); m != nil {
		text += ", libibverbs " + string(m[1])
	}
	return text
}

var (
	// An IPv6 address has eight groups or a double colon, and perhaps a zone.
	ipAddress = regexp.MustCompile(strings.NewReplacer("GROUP", `[\da-f]{1,4}`, "IPV4", `\d+(?:\.\d+){3}`).Replace(
		`(?:(?:\bGROUP(?::GROUP)*)?::(?:(?:GROUP:)*(?:IPV4|GROUP))?|\bGROUP(?::GROUP){7})(?:%[\w.-]+)?|IPV4`))
	// udev can name a device after its MAC address or GUID, as in enx525400123456.
	hardwareAddress = regexp.MustCompile(`\b([a-z]+x)[\da-f]{12,16}\b`)
)

// redact replaces the addresses in what a provider or the system has said.
func redact(text string) string {
	return hardwareAddress.ReplaceAllString(ipAddress.ReplaceAllString(text, "ADDRESS"), "${1}ADDRESS")
}
