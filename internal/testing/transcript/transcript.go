// Package transcript collects what a running server says, for a test to wait on.
package transcript

import (
	"bytes"
	"net"
	"path/filepath"
	"regexp"
	"sync"
	"testing"

	"github.com/nfsrdma/nfsrdma/internal/testing/wait"
)

// A Text is what a running program has written so far.
type Text struct {
	mu   sync.Mutex
	text bytes.Buffer
}

func (l *Text) Write(p []byte) (int, error) {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.text.Write(p)
}

func (l *Text) String() string {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.text.String()
}

// Await returns the first match of a pattern, and its groups.
func (l *Text) Await(t *testing.T, pattern string) []string {
	t.Helper()
	re := regexp.MustCompile(pattern)
	var m []string
	defer func() {
		if m == nil {
			t.Logf("so far there is:\n%s", l)
		}
	}()
	wait.Eventually(t, "the output matches "+pattern, func() bool {
		m = re.FindStringSubmatch(l.String())
		return m != nil
	})
	return m
}

// Systemd plays systemd, and returns the notifications of this process and its children, each on a line.
func Systemd(t *testing.T, watchdogMicroseconds string) *Text {
	addr := &net.UnixAddr{Net: "unixgram", Name: filepath.Join(t.TempDir(), "n")}
	conn, err := net.ListenUnixgram(addr.Net, addr)
	if err != nil {
		t.Fatal(err)
	}
	t.Setenv("NOTIFY_SOCKET", addr.Name)
	t.Setenv("WATCHDOG_USEC", watchdogMicroseconds)
	t.Setenv("WATCHDOG_PID", "")
	heard, done := new(Text), make(chan struct{})
	go func() {
		defer close(done)
		buf := make([]byte, 1024)
		for {
			n, err := conn.Read(buf)
			if err != nil {
				return
			}
			_, _ = heard.Write(append(buf[:n], '\n'))
		}
	}()
	t.Cleanup(func() {
		conn.Close()
		<-done
	})
	return heard
}
