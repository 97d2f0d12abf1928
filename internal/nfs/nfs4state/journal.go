package nfs4state

import (
	"bytes"
	"encoding/binary"
	"errors"
	"fmt"
	"os"
	"slices"
	"sync"

	"github.com/nfsrdma/nfsrdma/internal/storage/state"
)

// The journal lists the files that are delegated or opened with a deny mode, so that
// after a restart only changes to those wait. It is an array that is changed in place and
// never synced, so it is whole only while the kernel that cached it runs, or after a clean
// stop. Its header says which. docs/formats.md describes it.
const (
	journalName   = "delegated"
	journalMagic  = "nfsrdmad delegated 1 "
	journalClosed = "closed"
	headerSize    = 64
	entrySize     = 32 // so that none spans two pages
)

// anyFile stands for every file that existed when the grace period began.
const anyFile = ^uint64(0)

// A journalEntry says that a client holds something of a file. Only the inode number
// names that, since device numbers change. Its namesakes on other disks wait too.
type journalEntry struct {
	client clientTag
	inode  uint64
	held   holdings
}

func (e journalEntry) bytes() []byte {
	b := binary.BigEndian.AppendUint64(make([]byte, 0, entrySize), uint64(e.client))
	return append(binary.BigEndian.AppendUint64(b, e.inode), byte(e.held))[:entrySize]
}

// thisBoot differs after each start of the kernel.
func thisBoot() string {
	id, _ := os.ReadFile("/proc/sys/kernel/random/boot_id") // without it, only a clean stop counts
	return string(bytes.TrimSpace(id))
}

func journalHeader(boot string) []byte {
	return fmt.Appendf(nil, "%-*s\n", headerSize-1, journalMagic+boot)
}

// readJournal reports false if the journal is missing, or may be.
func readJournal(dir *state.Dir) (entries []journalEntry, whole bool) {
	content, err := dir.Read(journalName)
	if err != nil || len(content) < headerSize || len(content)%entrySize != 0 {
		return nil, false
	}
	if header, boot := content[:headerSize], thisBoot(); !bytes.Equal(header, journalHeader(journalClosed)) && (boot == "" || !bytes.Equal(header, journalHeader(boot))) {
		return nil, false
	}
	for b := range slices.Chunk(content[headerSize:], entrySize) {
		if e := (journalEntry{clientTag(binary.BigEndian.Uint64(b)), binary.BigEndian.Uint64(b[8:]), holdings(b[16])}); e.held != 0 {
			entries = append(entries, e)
		}
	}
	return entries, true
}

// A journal is that file, open for changes.
type journal struct {
	file *os.File

	mu     sync.Mutex
	length int64   // in entries
	free   []int64 // indexes below length
}

// A note is an entry in a journal.
type note struct {
	journal *journal
	index   int64
}

// createJournal replaces the file with one of the given entries, and returns their notes.
func createJournal(dir *state.Dir, entries []journalEntry) (j *journal, notes []*note, err error) {
	j = &journal{length: int64(len(entries))}
	content := journalHeader(thisBoot())
	for i, e := range entries {
		content, notes = append(content, e.bytes()...), append(notes, &note{j, int64(i)})
	}
	if err = dir.Write(journalName, content); err == nil {
		j.file, err = dir.Edit(journalName)
	}
	return j, notes, err
}

func (j *journal) add(e journalEntry) (*note, error) {
	j.mu.Lock()
	n := &note{j, j.length}
	if last := len(j.free) - 1; last >= 0 {
		n.index, j.free = j.free[last], j.free[:last]
	} else {
		j.length++
	}
	j.mu.Unlock()
	if err := n.write(e); err != nil {
		n.remove()
		return nil, err
	}
	return n, nil
}

func (n *note) write(e journalEntry) error {
	_, err := n.journal.file.WriteAt(e.bytes(), headerSize+n.index*entrySize)
	return err
}

// remove may be called on nil, and after the journal is closed, when it changes nothing.
func (n *note) remove() {
	if n == nil {
		return
	}
	_ = n.write(journalEntry{}) // an entry too many only makes a change wait
	n.journal.mu.Lock()
	defer n.journal.mu.Unlock()
	n.journal.free = append(n.journal.free, n.index)
}

// close makes the journal good for after a reboot.
func (j *journal) close() error {
	err := j.file.Sync()
	if err == nil {
		_, err = j.file.WriteAt(journalHeader(journalClosed), 0)
	}
	return errors.Join(err, j.file.Sync(), j.file.Close())
}
