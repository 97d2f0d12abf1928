package backendtest

import (
	"errors"
	"fmt"
	"runtime"
	"slices"
	"sync"
	"testing"
)

// A tester is the part of [testing.T] that the cases use.
type tester interface {
	Helper()
	Error(args ...any)
	Errorf(format string, args ...any)
	Fatal(args ...any)
	Fatalf(format string, args ...any)
	Cleanup(f func())
	subtest(name string, test func(tester))
}

// A goTest is the tester under 'go test'.
type goTest struct{ *testing.T }

func (t goTest) subtest(name string, test func(tester)) {
	t.Run(name, func(t *testing.T) { test(goTest{t}) })
}

// A recorder is the tester of other programs. It keeps the first failure.
type recorder struct {
	cleanups []func()

	mu      sync.Mutex
	failure error
}

// record runs a test and its cleanups, each in a goroutine that Fatal may end.
func record(test func(tester)) error {
	r := new(recorder)
	apart := func(f func()) {
		var done sync.WaitGroup
		done.Go(f)
		done.Wait()
	}
	apart(func() { test(r) })
	for _, cleanup := range slices.Backward(r.cleanups) {
		apart(cleanup)
	}
	return r.first()
}

func (r *recorder) first() error {
	r.mu.Lock()
	defer r.mu.Unlock()
	return r.failure
}

func (r *recorder) fail(err error) {
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.failure == nil {
		r.failure = err
	}
}

func (*recorder) Helper()                             {}
func (r *recorder) Cleanup(f func())                  { r.cleanups = append(r.cleanups, f) }
func (r *recorder) Error(args ...any)                 { r.fail(errors.New(fmt.Sprint(args...))) }
func (r *recorder) Errorf(format string, args ...any) { r.fail(fmt.Errorf(format, args...)) }
func (r *recorder) Fatal(args ...any)                 { r.Error(args...); runtime.Goexit() }
func (r *recorder) Fatalf(format string, args ...any) { r.Errorf(format, args...); runtime.Goexit() }

// subtest runs nothing after a failure, since its own would not be kept.
func (r *recorder) subtest(name string, test func(tester)) {
	if r.first() != nil {
		return
	}
	if err := record(test); err != nil {
		r.fail(fmt.Errorf("%s: %w", name, err))
	}
}
