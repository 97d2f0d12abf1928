package main

import (
	"errors"
	"fmt"
	"os"
	"os/signal"
	"sync/atomic"
	"time"

	"golang.org/x/sync/errgroup"
	"golang.org/x/sys/unix"
)

// steady reads or writes directly, with numbers[0] calls of numbers[1] bytes outstanding, and at most
// numbers[2] a second, if given. At each SIGUSR1 it prints the seconds and the calls so far.
// At SIGTERM it checks the data, and ends.
func steady(writes bool) func(path string, numbers []int) error {
	return func(path string, numbers []int) error {
		depth, size := numbers[0], numbers[1]
		signals := make(chan os.Signal, 1)
		signal.Notify(signals, unix.SIGUSR1, unix.SIGTERM)
		f, err := os.OpenFile(path, os.O_RDWR|os.O_CREATE|unix.O_DIRECT, 0o644)
		if err != nil {
			return err
		}
		want := alignedBuffer(depth * size)
		copy(want, pattern(path, len(want)))
		if !writes {
			if _, err := f.WriteAt(want, 0); err != nil {
				return err
			}
		}
		pace := func() {}
		if len(numbers) > 2 {
			ticks := time.Tick(time.Second / time.Duration(numbers[2]))
			pace = func() { <-ticks }
		}
		var calls atomic.Int64
		var ending atomic.Bool
		var group errgroup.Group
		for at := 0; at < len(want); at += size {
			group.Go(func() (err error) {
				for part, got := want[at:at+size], alignedBuffer(size); err == nil && !ending.Load(); calls.Add(1) {
					if pace(); writes {
						_, err = f.WriteAt(part, int64(at))
					} else if _, err = f.ReadAt(got, int64(at)); err == nil {
						err = compare(got, part)
					}
				}
				return err
			})
		}
		for began, s := time.Now(), os.Signal(nil); s != unix.SIGTERM; s = <-signals {
			fmt.Println(time.Since(began).Seconds(), calls.Load())
		}
		ending.Store(true)
		got := alignedBuffer(len(want))
		err = group.Wait()
		_, readErr := f.ReadAt(got, 0)
		return errors.Join(err, readErr, compare(got, want), f.Close())
	}
}
