package selftest

import (
	"context"
	"errors"
	"fmt"
	"net/netip"
	"slices"
	"strings"
	"time"

	"github.com/nfsrdma/nfsrdma/backend"
	"github.com/nfsrdma/nfsrdma/backend/backendtest"
	"github.com/nfsrdma/nfsrdma/backend/soft"
	"github.com/nfsrdma/nfsrdma/backend/verbs"
	"github.com/nfsrdma/nfsrdma/internal/ops/doctor"
)

// A check says what it has done, or why it failed.
type check func(ctx context.Context, j *job, p backend.Provider) (string, error)

type step struct {
	name   string
	check  check
	strict bool // the sink of each Read is registered for just its bundle
	needed bool // the later steps are pointless without it
	alone  bool // it measures, so one port runs it at a time
}

const linkStep = "link"

var steps = []step{
	{name: "connect", check: checkConnect, needed: true},
	{name: "contract", check: checkContract},
	{name: "contract-strict", check: checkContract, strict: true},
	{name: "sizes", check: onScratch(checkSizes)},
	{name: "sizes-strict", check: onScratch(checkSizes), strict: true},
	{name: "connections", check: onScratch(checkConnections)},
	{name: "reconnects", check: onScratch(checkReconnects)},
	{name: "rates", check: onScratch(measureRates), alone: true},
	{name: linkStep, check: checkLink},
}

// Steps returns the names of the steps, in order.
func Steps() (names []string) {
	for _, s := range steps {
		names = append(names, s.name)
	}
	return names
}

// A skipError says why a step could show nothing.
type skipError string

func (e skipError) Error() string { return string(e) }

func (j *job) do(ctx context.Context) Result {
	s := steps[slices.Index(Steps(), j.Step)]
	if j.Device == "" {
		return s.do(ctx, j, soft.New(soft.Config{}))
	}
	p, err := verbs.New(verbs.Config{StrictRegistration: s.strict})
	if err != nil {
		return Result{Outcome: Failed, Detail: err.Error()}
	}
	defer p.Close()
	return s.do(ctx, j, p)
}

func (s *step) do(ctx context.Context, j *job, p backend.Provider) Result {
	err := checkDevice(ctx, j, p)
	var detail string
	if err == nil {
		detail, err = s.check(ctx, j, p)
	}
	if _, skipped := errors.AsType[skipError](err); skipped {
		return Result{Outcome: Skipped, Detail: err.Error()}
	} else if err != nil {
		return Result{Outcome: Failed, Detail: err.Error()}
	}
	return Result{Outcome: Passed, Detail: detail}
}

// checkDevice keeps one device from earning another's verdict. The kernel picks a
// connection's device by the address, and an interface can have several.
func checkDevice(ctx context.Context, j *job, p backend.Provider) error {
	if j.Device == "" {
		return nil
	}
	ctx, cancel := context.WithTimeout(ctx, j.patience())
	defer cancel()
	ep, err := p.Dial(ctx, netip.AddrPortFrom(j.Addr, 1)) // only Establish would send to the port
	if err != nil {
		return fmt.Errorf("%w; 'nfsrdmad doctor' checks the device", err)
	}
	defer ep.Reject()
	if other := ep.Info().Device; other != j.Device {
		return skipError("connections to its address go through " + other)
	}
	return nil
}

func checkConnect(ctx context.Context, j *job, p backend.Provider) (string, error) {
	return onScratch(func(ctx context.Context, s *scratch) (string, error) {
		if _, err := s.dial(ctx, 1); err != nil {
			return "", err
		}
		return s.provider.describe(), nil
	})(ctx, j, p)
}

// checkContract goes on after a failure, since the other cases tell how far a fault reaches.
// Each may have to sit out a wait, so that ends in time for a result.
func checkContract(_ context.Context, j *job, p backend.Provider) (string, error) {
	start := time.Now()
	var ran int
	var failed []string
	var first error
	for name, err := range backendtest.Check(p, j.Addr, j.patience()) {
		if ran++; err != nil {
			if failed = append(failed, name); first == nil {
				first = err
			}
		}
		if first != nil && time.Since(start) > j.patience()/2 {
			break
		}
	}
	switch len(failed) {
	case 0:
		return fmt.Sprintf("%d cases", ran), nil
	case 1:
		return "", fmt.Errorf("%s: %w", failed[0], first)
	}
	return "", fmt.Errorf("%s: %w; also %s", failed[0], first, strings.Join(failed[1:], ", "))
}

// checkLink is the one step whose packets leave the host. The findings of doctor can name a
// server's files, so only their identifiers are given, and the cause of a wrong MTU.
func checkLink(ctx context.Context, j *job, _ backend.Provider) (string, error) {
	if j.Peer.Host == "" {
		return "", skipError("needs another NFS server on this port's fabric: 'nfsrdmad selftest HOST'")
	}
	const more = "'nfsrdmad doctor HOST' says more"
	peer := j.Peer
	peer.Timeout = j.patience() / 2 // a lost transfer is followed by a small call
	if j.Device == "" {
		peer.Backend = "soft"
	}
	report := doctor.ThisMachine().CheckLink(ctx, peer)
	for _, f := range report.Findings {
		if f.ID == "mtu" {
			return "", fmt.Errorf("%s: wrong MTU. %s", f.Check, f.Cause)
		} else if f.Severity == doctor.Problem {
			return "", fmt.Errorf("%s: %s; %s", f.Check, f.ID, more)
		}
	}
	switch i := slices.IndexFunc(report.Checks, func(c doctor.Check) bool { return c.Status == doctor.Skipped }); i {
	case -1:
		return "large transfers to another server, and from it", nil
	case len(report.Checks) - 1:
		return "large transfers to another server; it offers no large file to read back", nil
	default:
		return "", fmt.Errorf("%s could not be tried: %s; %s", report.Checks[i].Name, report.Checks[i].Detail, more)
	}
}
