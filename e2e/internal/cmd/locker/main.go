// Locker takes an exclusive lock on a whole file, in a guest or on the server.
//
//	locker try fcntl|flock PATH      prints "free" or "taken"
//	locker test fcntl PATH           the same, by F_GETLK
//	locker hold fcntl|flock PATH     waits, prints "locked", and unlocks at SIGUSR1
//	locker write fcntl|flock PATH    the same, but writes to the file before it unlocks
//	locker share fcntl|flock PATH    like hold, with a shared lock of a file that is open for reading
//	locker count fcntl|flock PATH N  adds 1 to the number in the file, N times
package main

import (
	"errors"
	"fmt"
	"io"
	"log"
	"os"
	"os/signal"
	"strconv"

	"golang.org/x/sys/unix"
)

type file struct {
	*os.File
	flock bool
}

func main() {
	log.SetFlags(0)
	commands := map[string]func(file) error{"try": file.try, "test": file.test, "hold": file.hold, "write": file.write, "share": file.share, "count": file.count}
	if len(os.Args) < 4 || commands[os.Args[1]] == nil {
		log.Fatal("usage: locker try|test|hold|write|share|count fcntl|flock PATH [N]")
	}
	flags := os.O_RDWR | os.O_CREATE
	if os.Args[1] == "share" {
		flags = os.O_RDONLY
	}
	f, err := os.OpenFile(os.Args[3], flags, 0o666)
	if err == nil {
		err = errors.Join(commands[os.Args[1]](file{f, os.Args[2] == "flock"}), f.Close())
	}
	if err != nil {
		log.Fatal(err)
	}
}

// apply takes the operations of flock(2).
func (f file) apply(how int) error {
	if f.flock {
		return unix.Flock(int(f.Fd()), how)
	}
	command, lock := unix.F_SETLKW, unix.Flock_t{Type: unix.F_WRLCK}
	if how&unix.LOCK_NB != 0 {
		command = unix.F_SETLK
	}
	switch how {
	case unix.LOCK_UN:
		lock.Type = unix.F_UNLCK
	case unix.LOCK_SH:
		lock.Type = unix.F_RDLCK
	}
	return unix.FcntlFlock(f.Fd(), command, &lock)
}

func say(free bool) { fmt.Println(map[bool]string{true: "free", false: "taken"}[free]) }

func (f file) try() error {
	err := f.apply(unix.LOCK_EX | unix.LOCK_NB)
	if err != nil && !errors.Is(err, unix.EAGAIN) {
		return err
	}
	say(err == nil)
	return nil
}

func (f file) test() error {
	lock := unix.Flock_t{Type: unix.F_WRLCK}
	if err := unix.FcntlFlock(f.Fd(), unix.F_GETLK, &lock); err != nil {
		return err
	}
	say(lock.Type == unix.F_UNLCK)
	return nil
}

func (f file) hold() error { return f.holdThen(unix.LOCK_EX, func() error { return nil }) }

func (f file) share() error { return f.holdThen(unix.LOCK_SH, func() error { return nil }) }

func (f file) write() error {
	return f.holdThen(unix.LOCK_EX, func() error {
		_, err := f.WriteString("written")
		return errors.Join(err, f.Sync())
	})
}

func (f file) holdThen(how int, last func() error) error {
	release := make(chan os.Signal, 1)
	signal.Notify(release, unix.SIGUSR1)
	if err := f.apply(how); err != nil {
		return err
	}
	fmt.Println("locked")
	<-release
	return errors.Join(last(), f.apply(unix.LOCK_UN))
}

// count prints how often another process came between two of its rounds.
func (f file) count() error {
	rounds, err := strconv.Atoi(os.Args[len(os.Args)-1])
	if err != nil {
		return err
	}
	last, interleaved := 0, 0
	for range rounds {
		if err := f.apply(unix.LOCK_EX); err != nil {
			return err
		}
		text, err := io.ReadAll(io.NewSectionReader(f, 0, 32))
		if err != nil {
			return err
		}
		n, err := strconv.Atoi(string(text))
		if err != nil {
			return err
		}
		if n != last {
			interleaved++
		}
		last = n + 1
		if _, err := f.WriteAt([]byte(strconv.Itoa(last)), 0); err != nil {
			return err
		}
		if err := f.apply(unix.LOCK_UN); err != nil {
			return err
		}
	}
	fmt.Println(interleaved)
	return nil
}
