package main

import (
	"bytes"
	"encoding/binary"
	"fmt"
	"io"
	"net"
	"os"
	"path/filepath"
	"regexp"
	"strconv"
	"strings"
	"syscall"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/nfsrdma/nfsrdma/internal/testing/wait"
)

func TestRootIsSquashedUnlessAsked(t *testing.T) {
	if os.Geteuid() != 0 {
		t.Skip("only root can call as root")
	}
	local := filepath.Join(t.TempDir(), "in")
	writeFile(t, local, "data")
	for flag, want := range map[string]uint32{"--read-only=false": 65534, "--no-root-squash": 0} {
		dir := openDir(t)
		succeeds(t, "cp", local, startServer(t, dir, flag).tcpURL(dir+"/f"))
		var st syscall.Stat_t
		if err := syscall.Stat(dir+"/f", &st); err != nil || st.Uid != want || st.Gid != want {
			t.Errorf("%s: the file belongs to %d:%d: %v", flag, st.Uid, st.Gid, err)
		}
	}
}

func TestKeysInsideAnExportAreNotServed(t *testing.T) {
	dir, out := openDir(t), filepath.Join(t.TempDir(), "out")
	for _, name := range []string{"shared.key", "ordinary"} {
		if err := os.WriteFile(filepath.Join(dir, name), []byte(strings.Repeat("ab", 32)), 0o600); err != nil {
			t.Fatal(err)
		}
	}
	s := startServerOn(t, dir+"/state", dir, "--no-root-squash", "--key-file", dir+"/shared.key")
	if err := os.Link(dir+"/state/key", dir+"/alias"); err != nil {
		t.Fatal(err)
	}
	succeeds(t, "cp", s.tcpURL(dir+"/ordinary"), out)
	for _, name := range []string{"shared.key", "state/key", "alias"} {
		fails(t, []string{"cp", s.tcpURL(dir + "/" + name), out}, "permission denied")
	}
}

func TestServeDropsCapabilitiesOnEveryThread(t *testing.T) {
	sets := func(status string) (all uint64) {
		text, _ := os.ReadFile(status) // a thread may have ended
		for _, m := range regexp.MustCompile(`Cap(?:Inh|Prm|Eff|Bnd):\s+(\w+)`).FindAllStringSubmatch(string(text), -1) {
			set, _ := strconv.ParseUint(m[1], 16, 64)
			all |= set
		}
		return all
	}
	if os.Geteuid() != 0 || sets("/proc/self/status")&(1<<unix.CAP_SETPCAP) == 0 {
		t.Skip("there are no capabilities to drop")
	}
	const needless = 1<<unix.CAP_SYS_ADMIN | 1<<unix.CAP_SYS_PTRACE | 1<<unix.CAP_SYS_MODULE | 1<<unix.CAP_NET_RAW |
		1<<unix.CAP_KILL | 1<<unix.CAP_SETPCAP | 1<<unix.CAP_FSETID | 1<<unix.CAP_SYS_RESOURCE
	threads, _ := filepath.Glob(fmt.Sprintf("/proc/%d/task/*/status", startServer(t, openDir(t)).cmd.Process.Pid))
	var held uint64
	for _, status := range threads {
		held |= sets(status)
	}
	if held == 0 || held&needless != 0 {
		t.Errorf("%d threads hold %x", len(threads), held)
	}
}

// A plain mount tries version 4 first, and falls back only on this answer.
func TestOtherVersionsAreToldOfThree(t *testing.T) {
	conn, err := net.Dial("tcp", startServer(t, openDir(t), "--nfs-versions", "3").tcp.String())
	if err != nil {
		t.Fatal(err)
	}
	defer conn.Close()
	_ = conn.SetDeadline(time.Now().Add(wait.Patience))
	record := func(words ...uint32) []byte {
		b, _ := binary.Append(binary.BigEndian.AppendUint32(nil, 1<<31|uint32(4*len(words))), binary.BigEndian, words)
		return b
	}
	const nfs, progMismatch = 100003, 2
	for _, call := range [][2]uint32{{nfs, 4}, {nfs, 2}} {
		want := record(7, 1, 0, 0, 0, progMismatch, 3, 3)
		got := make([]byte, len(want))
		if _, err = conn.Write(record(7, 0, 2, call[0], call[1], 0, 0, 0, 0, 0)); err == nil {
			_, err = io.ReadFull(conn, got)
		}
		if err != nil || !bytes.Equal(got, want) {
			t.Errorf("%v: %x, %v", call, got, err)
		}
	}
}
