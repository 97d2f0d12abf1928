// Package trace adds to an error the lines of the test that led to it. End-to-end
// checks return their failures and have no testing.T, which would name the line.
package trace

import (
	"errors"
	"fmt"
	"path/filepath"
	"reflect"
	"runtime"
	"slices"
	"strings"
)

// A tracedError has lines of test files, the innermost first.
type tracedError struct {
	error
	lines []string
}

func (e *tracedError) Error() string {
	return strings.TrimRight(e.error.Error(), "\n") + "\n\tat " + strings.Join(e.lines, ", ")
}

func (e *tracedError) Unwrap() error { return e.error }

// Error adds the calling lines to err, unless it is nil or already has lines.
func Error(err error) error { return withLines(err, nil) }

// Join is [errors.Join], with [Error] applied to each argument.
func Join(errs ...error) error {
	traced := make([]error, len(errs))
	for i, err := range errs {
		traced[i] = Error(err)
	}
	return errors.Join(traced...)
}

// InTurn runs steps up to the first that fails. If that step's error has no lines, it
// gets the line on which the step's function begins, and then the calling lines.
func InTurn(steps ...func() error) error {
	for _, step := range steps {
		if err := step(); err != nil {
			entry := reflect.ValueOf(step).Pointer()
			return withLines(err, testLine(runtime.FuncForPC(entry).FileLine(entry)))
		}
	}
	return nil
}

// Step is for a helper that returns a step. The helper's caller is no longer on the
// stack when the step runs, so Step notes the calling lines now.
func Step(step func() error) func() error {
	made := callingLines()
	return func() error {
		if err := step(); err != nil {
			return fmt.Errorf("%w\n\tin the step made at %s", Error(err), strings.Join(made, ", "))
		}
		return nil
	}
}

func withLines(err error, innermost []string) error {
	if _, traced := errors.AsType[*tracedError](err); traced || err == nil {
		return err
	}
	if lines := slices.Concat(innermost, callingLines()); len(lines) > 0 {
		return &tracedError{err, lines}
	}
	return err
}

func callingLines() (lines []string) {
	callers := make([]uintptr, 64)
	frames := runtime.CallersFrames(callers[:runtime.Callers(1, callers)])
	for more := true; more; {
		var frame runtime.Frame
		frame, more = frames.Next()
		lines = append(lines, testLine(frame.File, frame.Line)...)
	}
	return lines
}

// testLine returns "file:line" for a line of a test file, and otherwise nothing.
func testLine(file string, line int) []string {
	if !strings.HasSuffix(file, "_test.go") {
		return nil
	}
	return []string{fmt.Sprintf("%s:%d", filepath.Base(file), line)}
}
