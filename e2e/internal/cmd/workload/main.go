// Workload does the tests' file I/O inside a guest, where starting a process
// for each step would take longer than the step. The same commands run on the
// server's own disk, to check what arrived there.
package main

import (
	"bytes"
	"encoding/binary"
	"fmt"
	"hash/fnv"
	"log"
	"math/rand/v2"
	"os"
	"strconv"

	"golang.org/x/sync/errgroup"
)

// Each command takes a path and some numbers.
var commands = map[string]func(path string, numbers []int) error{
	"thresholds":     thresholds,
	"matrix-write":   eachCase(ioCase.write),
	"matrix-read":    eachCase(ioCase.read),
	"matrix-stored":  eachCase(ioCase.stored),
	"manifest":       withTimes.list,
	"rights":         withRights.list,
	"contents":       contentsOnly.list,
	"dir-fill":       fillDir,
	"dir-check":      checkDir,
	"dir-empty":      emptyDir,
	"copy-source":    writeSource,
	"copy":           copyUntilTold,
	"copy-check":     checkCopy,
	"change-prepare": inChange(prepareChange),
	"change":         inChange(func(c change) error { return c.do() }),
	"change-check":   inChange(func(c change) error { return c.check() }),
	"ledger":         ledger,
	"audit":          audit,
	"hold":           hold,
	"fill":           fill,
	"lock":           lock,
	"fsx":            fsx,
	"everyday":       everyday,
	"xattr-set":      setXattrs,
	"xattr-check":    checkXattrs,
	"space-make":     makeSpace,
	"space-check":    checkSpace,
	"excl-create":    createExclusive,
	"excl-check":     checkExclusive,
	"duplicate":      duplicate,
	"samples-write":  eachSample(writeSample),
	"samples-read":   eachSample(readSample),
	"look":           look,
	"dice":           dice,
	"steady-read":    steady(false),
	"steady-write":   steady(true),
}

func main() {
	log.SetFlags(0)
	if len(os.Args) < 3 || commands[os.Args[1]] == nil {
		log.Fatal("usage: workload COMMAND PATH [NUMBER...]")
	}
	var numbers []int
	for _, arg := range os.Args[3:] {
		n, err := strconv.Atoi(arg)
		if err != nil {
			log.Fatal(err)
		}
		numbers = append(numbers, n)
	}
	if err := commands[os.Args[1]](os.Args[2], numbers); err != nil {
		log.Fatal(err)
	}
}

// pattern returns bytes that depend only on name. None is zero, so a lost byte
// never passes for a hole.
func pattern(name string, size int) []byte {
	h := fnv.New64a()
	h.Write([]byte(name))
	random := rand.NewPCG(h.Sum64(), 0)
	b := make([]byte, 0, size+8)
	for len(b) < size {
		b = binary.LittleEndian.AppendUint64(b, random.Uint64()|0x0101010101010101)
	}
	return b[:size]
}

func compare(got, want []byte) error {
	if bytes.Equal(got, want) {
		return nil
	}
	for i := range min(len(got), len(want)) {
		if got[i] != want[i] {
			return fmt.Errorf("bytes at %d are %x, want %x", i, got[i:min(i+8, len(got))], want[i:min(i+8, len(want))])
		}
	}
	return fmt.Errorf("got %d bytes, want %d", len(got), len(want))
}

// inParallel keeps several calls in flight, which also keeps both guests busy.
func inParallel[T any](items []T, do func(T) error) error {
	var group errgroup.Group
	group.SetLimit(8)
	for _, item := range items {
		group.Go(func() error { return do(item) })
	}
	return group.Wait()
}
