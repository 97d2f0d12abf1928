package main

import (
	"bytes"
	"encoding/binary"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"time"

	"golang.org/x/sys/unix"
)

// A meter reads what a server on the host has used, all its threads together.
type meter struct {
	pid      int
	counters []*os.File // of system calls, while they are being counted
}

// A usage is a meter's reading, or the difference of two.
type usage struct {
	cpu      time.Duration
	syscalls uint64
	// The ticks are coarse, and only divide cpu.
	userTicks, systemTicks int
}

func (u usage) since(v usage) usage {
	return usage{u.cpu - v.cpu, u.syscalls - v.syscalls, u.userTicks - v.userTicks, u.systemTicks - v.systemTicks}
}

// system is the part of cpu that was spent in the kernel.
func (u usage) system() time.Duration {
	return u.cpu * time.Duration(u.systemTicks) / time.Duration(max(u.userTicks+u.systemTicks, 1))
}

// meterFor finds the sandbox's process that has arg among its arguments.
func meterFor(arg string) (*meter, error) {
	lines, err := filepath.Glob("/proc/[0-9]*/cmdline")
	if err != nil {
		return nil, err
	}
	for _, path := range lines {
		if line, err := os.ReadFile(path); err == nil && slices.Contains(strings.Split(string(line), "\x00"), arg) {
			pid, err := strconv.Atoi(filepath.Base(filepath.Dir(path)))
			return &meter{pid: pid}, err
		}
	}
	return nil, fmt.Errorf("no process has the argument %s", arg)
}

func (m *meter) read() (u usage, err error) {
	// This is the clock that clock_getcpuclockid(3) gives.
	var t unix.Timespec
	err = unix.ClockGettime(int32(^m.pid<<3|2), &t)
	u.cpu = time.Duration(t.Nano())
	for _, counter := range m.counters {
		var n uint64
		err = errors.Join(err, binary.Read(counter, binary.NativeEndian, &n))
		u.syscalls += n
	}
	stat, statErr := os.ReadFile(fmt.Sprintf("/proc/%d/stat", m.pid))
	if err := errors.Join(err, statErr); err != nil {
		return u, err
	}
	// proc_pid_stat(5) has utime and stime as the 12th and 13th fields after the name.
	fields := strings.Fields(string(stat[bytes.LastIndexByte(stat, ')')+1:]))
	_, err = fmt.Sscan(fields[11]+" "+fields[12], &u.userTicks, &u.systemTicks)
	return u, err
}

// during takes a sample of work, which returns its calls.
func (m *meter) during(work func() (float64, error)) (sample, error) {
	before, err := m.read()
	if err != nil {
		return sample{}, err
	}
	start := time.Now()
	calls, err := work()
	if err != nil {
		return sample{}, err
	}
	after, err := m.read()
	return sample{calls: calls, elapsed: time.Since(start), usage: after.since(before)}, err
}

// A memoryField is a line of proc_pid_status(5).
type memoryField string

const (
	resident     memoryField = "VmRSS:"
	peakResident memoryField = "VmHWM:"
)

func (m *meter) memoryKiB(field memoryField) (kib int, err error) {
	status, err := os.ReadFile(fmt.Sprintf("/proc/%d/status", m.pid))
	if err != nil {
		return 0, err
	}
	_, value, _ := strings.Cut(string(status), string(field))
	_, err = fmt.Sscan(value, &kib)
	return kib, err
}

// openFiles counts the server's descriptors of regular files on dir's filesystem.
func (m *meter) openFiles(dir string) (n int, err error) {
	var home, file unix.Stat_t
	if err := unix.Stat(dir, &home); err != nil {
		return 0, err
	}
	links, err := filepath.Glob(fmt.Sprintf("/proc/%d/fd/*", m.pid))
	for _, link := range links {
		if unix.Stat(link, &file) == nil && file.Dev == home.Dev && file.Mode&unix.S_IFMT == unix.S_IFREG {
			n++
		}
	}
	return n, err
}
