package main

import (
	"cmp"
	"encoding/binary"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"regexp"
	"strconv"
	"strings"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/nfsrdma/nfsrdma/e2e/internal/sandbox"
)

// watch opens an event on one CPU, or on any if that is -1, for each thread of the
// server. It fires at every system call of that thread and of those that it starts.
func (m *meter) watch(event unix.PerfEventAttr, cpu int) (events []*os.File, err error) {
	threads, err := os.ReadDir(fmt.Sprintf("/proc/%d/task", m.pid))
	if err != nil {
		return nil, err
	}
	if event.Config, err = syscallTracepoint(); err != nil {
		return nil, fmt.Errorf("count system calls: %w", err)
	}
	event.Type, event.Bits, event.Size = unix.PERF_TYPE_TRACEPOINT, unix.PerfBitInherit, uint32(unsafe.Sizeof(event))
	for _, thread := range threads {
		tid, err := strconv.Atoi(thread.Name())
		if err != nil {
			return events, err
		}
		fd, err := unix.PerfEventOpen(&event, tid, cpu, -1, unix.PERF_FLAG_FD_CLOEXEC)
		if errors.Is(err, unix.ESRCH) {
			continue // it has just ended
		}
		if err != nil {
			return events, fmt.Errorf("count system calls: perf_event_open: %w", err)
		}
		events = append(events, os.NewFile(uintptr(fd), "event"))
	}
	if len(events) == 0 {
		return nil, errors.New("count system calls: the server has ended")
	}
	return events, nil
}

func closeAll(files []*os.File) {
	for _, f := range files {
		f.Close()
	}
}

// counting runs f with system calls counted, which slows the server down.
func (m *meter) counting(f func() error) (err error) {
	defer func() {
		closeAll(m.counters)
		m.counters = nil
	}()
	if m.counters, err = m.watch(unix.PerfEventAttr{}, -1); err != nil {
		return err
	}
	return f()
}

// ringBytes holds some 800,000 system calls. A ring is read once, at the end.
const ringBytes = 64 << 20

// tracing runs f, and returns how often the server made each system call meanwhile.
func (m *meter) tracing(f func() error) (map[string]int, error) {
	// An event that threads inherit can have a ring only if it is for one CPU.
	var cpus unix.CPUSet
	if err := unix.SchedGetaffinity(m.pid, &cpus); err != nil {
		return nil, err
	}
	var rings [][]byte
	for cpu := 0; len(rings) < cpus.Count(); cpu++ {
		if !cpus.IsSet(cpu) {
			continue
		}
		events, err := m.watch(unix.PerfEventAttr{Sample: 1, Sample_type: unix.PERF_SAMPLE_RAW}, cpu)
		defer closeAll(events)
		if err != nil {
			return nil, err
		}
		owner := int(events[0].Fd())
		ring, err := unix.Mmap(owner, 0, os.Getpagesize()+ringBytes, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_SHARED)
		if err != nil {
			return nil, fmt.Errorf("map a ring for system calls: %w", err)
		}
		defer unix.Munmap(ring) //nolint:errcheck // it fails only for what is not mapped
		rings = append(rings, ring)
		for _, event := range events[1:] {
			if err := unix.IoctlSetInt(int(event.Fd()), unix.PERF_EVENT_IOC_SET_OUTPUT, owner); err != nil {
				return nil, fmt.Errorf("share a ring for system calls: %w", err)
			}
		}
	}
	if err := f(); err != nil {
		return nil, err
	}
	counts, names := map[string]int{}, syscallNames()
	for _, ring := range rings {
		if err := eachSyscall(ring, func(number string) { counts[cmp.Or(names[number], number)]++ }); err != nil {
			return nil, err
		}
	}
	return counts, nil
}

func eachSyscall(ring []byte, do func(number string)) error {
	// A sample has a header, a length, the fields of every tracepoint, and then the number.
	const sizeAt, numberAt, sampleBytes = 6, 8 + 4 + 8, 80
	used := (*unix.PerfEventMmapPage)(unsafe.Pointer(&ring[0])).Data_head
	if used+2*sampleBytes > ringBytes {
		return errors.New("too many system calls to trace; lower -files")
	}
	for rest := ring[os.Getpagesize():][:used]; len(rest) > 0; rest = rest[binary.NativeEndian.Uint16(rest[sizeAt:]):] {
		if kind := binary.NativeEndian.Uint32(rest); kind != unix.PERF_RECORD_SAMPLE {
			return fmt.Errorf("the trace of system calls has a gap (record %d)", kind)
		}
		do(strconv.FormatUint(binary.NativeEndian.Uint64(rest[numberAt:]), 10))
	}
	return nil
}

var syscallDefinition = regexp.MustCompile(`#define __NR_(\w+) (\d+)`)

// syscallNames has the names that the C library's headers give to numbers, if any.
func syscallNames() map[string]string {
	header, _ := os.ReadFile("/usr/include/x86_64-linux-gnu/asm/unistd_64.h")
	names := map[string]string{}
	for _, found := range syscallDefinition.FindAllStringSubmatch(string(header), -1) {
		names[found[2]] = found[1]
	}
	return names
}

func syscallTracepoint() (uint64, error) {
	dir, err := os.MkdirTemp(sandbox.Dir(), "tracefs-")
	if err != nil {
		return 0, err
	}
	if err := unix.Mount("tracefs", dir, "tracefs", 0, ""); err != nil {
		return 0, fmt.Errorf("mount tracefs: %w", err)
	}
	text, err := os.ReadFile(filepath.Join(dir, "events/raw_syscalls/sys_enter/id"))
	if err := errors.Join(err, unix.Unmount(dir, 0)); err != nil {
		return 0, err
	}
	return strconv.ParseUint(strings.TrimSpace(string(text)), 10, 64)
}
