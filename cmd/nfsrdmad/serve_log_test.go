package main

import (
	"strings"
	"syscall"
	"testing"

	"github.com/nfsrdma/nfsrdma/internal/testing/servertest"
	"github.com/nfsrdma/nfsrdma/internal/testing/transcript"
)

func TestLogOnATerminalIsTextThatNoClientControls(t *testing.T) {
	var stdout transcript.Text
	cmd := program(t, serveArgs(t.TempDir(), openDir(t))...)
	cmd.Stdout, cmd.Env = &stdout, append(cmd.Env, "NO_COLOR=1")
	screen, wait := onTerminal(t, cmd)
	port := stdout.Await(t, `tcp=127.0.0.1:(\d+)`)[1]
	fails(t, []string{"ls", "nfs://127.0.0.1:" + port + "/%1B%5B2J%0Aforged?mountport=" + port})
	screen.Await(t, `\d\d:\d\d:\d\d WRN mount refused .*x1b\[2J.*nforged.*the path is in no export`)
	servertest.Must(t, cmd.Process.Signal(syscall.SIGTERM))
	servertest.Must(t, wait())
	if text := screen.String(); strings.Contains(text, "\x1b") || strings.Contains(text, "\nforged") {
		t.Errorf("the terminal got %q", text)
	}
}
