package main

import (
	"context"
	"errors"
	"fmt"
	"os"
	"strings"
	"time"

	"golang.org/x/sys/unix"

	"github.com/nfsrdma/nfsrdma/e2e/internal/rig"
)

const (
	slowIOPS = 500
	// throttleRules, being those of the root cgroup, also hold back the journal and the
	// kernel's write-back. Only version 1 of cgroups has them.
	throttleRules = "/sys/fs/cgroup/blkio/blkio.throttle.%s_iops_device"
	// firstSlowLoop is far above the loop devices that are handed to other programs, since
	// a run that is killed leaves its device throttled.
	firstSlowLoop = 5000
)

// canThrottle says so if it cannot.
func canThrottle(job string) bool {
	_, err := os.Stat(fmt.Sprintf(throttleRules, "write"))
	if err != nil {
		fmt.Printf("%s is left out, as it needs the blkio controller of cgroup v1\n", job)
	}
	return err == nil
}

// onSlowDisk is onDisk, with a disk that does slowIOPS each way once prepare has returned.
func onSlowDisk(ctx context.Context, r *rig.Rig, prepare, f func(dir string) error) (err error) {
	control, err := os.OpenFile("/dev/loop-control", os.O_RDWR, 0)
	if err != nil {
		return err
	}
	defer control.Close()
	number := firstSlowLoop
	for errors.Is(unix.IoctlSetInt(int(control.Fd()), unix.LOOP_CTL_ADD, number), unix.EEXIST) {
		number++
	}
	defer func() { err = errors.Join(err, removeLoop(control, number)) }()
	return onLoop(ctx, r, xfs, fmt.Sprint("/dev/loop", number), func(dir string) error {
		if err := prepare(dir); err != nil {
			return err
		}
		device, err := r.Host.Shell(ctx, `sync --file-system "$1"; mountpoint --fs-devno "$1"`, dir)
		if err != nil {
			return err
		}
		limit := func(iops int) (err error) {
			for _, way := range []string{"read", "write"} {
				err = errors.Join(err, os.WriteFile(fmt.Sprintf(throttleRules, way), fmt.Append(nil, strings.TrimSpace(device), " ", iops), 0))
			}
			return err
		}
		if err = limit(slowIOPS); err == nil {
			err = checkSlow(ctx, r.Host, dir)
		}
		if err == nil {
			err = f(dir)
		}
		return errors.Join(err, limit(0))
	})
}

// checkSlow keeps a job from passing on a disk that the throttle has missed.
func checkSlow(ctx context.Context, host *rig.Node, dir string) error {
	began := time.Now()
	_, err := host.Run(ctx, "dd", "if=/dev/zero", "of="+dir+"/probe", "bs=4k", fmt.Sprint("count=", slowIOPS), "oflag=direct", "status=none")
	if elapsed := time.Since(began); err == nil && elapsed < time.Second/2 {
		return fmt.Errorf("the throttled disk took %d writes in %v", slowIOPS, elapsed)
	}
	return err
}

// removeLoop gives the unmounting some time to end.
func removeLoop(control *os.File, number int) error {
	for end := time.Now().Add(10 * time.Second); ; time.Sleep(50 * time.Millisecond) {
		if err := unix.IoctlSetInt(int(control.Fd()), unix.LOOP_CTL_REMOVE, number); !errors.Is(err, unix.EBUSY) || time.Now().After(end) {
			return os.NewSyscallError(fmt.Sprint("removing /dev/loop", number), err)
		}
	}
}
