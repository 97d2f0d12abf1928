package nfs4

import (
	"errors"
	"os"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	p "github.com/nfsrdma/nfsrdma/internal/nfs/nfs4proto"
	"github.com/nfsrdma/nfsrdma/internal/nfs/nfs4state"
	"github.com/nfsrdma/nfsrdma/internal/testing/wait"
)

// delegatedSite has a file f that one client has closed but holds a delegation of, and another client.
func delegatedSite(t *testing.T, lease time.Duration) (s *site, other *client, holder opened) {
	s = newSite(t, everyone, nfs4state.Config{Lease: lease})
	var fs unix.Statfs_t
	must(t, unix.Statfs(s.Dir, &fs))
	switch fs.Type {
	case unix.EXT4_SUPER_MAGIC, unix.XFS_SUPER_MAGIC, unix.BTRFS_SUPER_MAGIC, unix.TMPFS_MAGIC:
	default:
		t.Skipf("nothing is delegated on the filesystem of %s", s.Dir)
	}
	s.put("f", "old")
	s.put("g", "new")
	holder = s.mount("1").open("f", reading)
	equal(t, holder.Delegation.Type, p.ReadDelegation)
	holder.close()
	return s, s.mount("2"), holder
}

func (o opened) giveBack() {
	o.tb.Helper()
	o.must(at(o.file), op(p.OpDelegReturn, &o.Delegation.Stateid))
}

// patiently repeats a call that is told to wait.
func patiently(call func() error) (err error) {
	for err = p.ErrDelay; errors.Is(err, p.ErrDelay); {
		err = call()
	}
	return err
}

func TestChangeByAClientWaitsForTheReturn(t *testing.T) {
	renaming := func(from, to string) func(*client, p.Handle) error {
		return func(c *client, _ p.Handle) error {
			return c.do(at(c.dir), op(p.OpSaveFH, nil), op(p.OpRename, &p.RenameArgs{From: p.Name(from), To: p.Name(to)}))
		}
	}
	for name, change := range map[string]func(*client, p.Handle) error{
		"open":     func(c *client, _ p.Handle) error { return second(c.tryName("f", writing)) },
		"write":    func(c *client, f p.Handle) error { return opened{client: c, file: f}.write(0, "new") },
		"truncate": func(c *client, f p.Handle) error { return c.do(at(f), setAttrs(attrs(p.AttrSize, 0, 0))) },
		"chmod":    func(c *client, f p.Handle) error { return c.do(at(f), setAttrs(attrs(p.AttrMode, 0))) },
		"link": func(c *client, f p.Handle) error {
			return c.do(at(f), op(p.OpSaveFH, nil), at(c.dir), named(p.OpLink, "h"))
		},
		"unlink":      func(c *client, _ p.Handle) error { return c.do(at(c.dir), named(p.OpRemove, "f")) },
		"rename":      renaming("f", "h"),
		"rename over": renaming("g", "f"),
	} {
		t.Run(name, func(t *testing.T) {
			s, other, holder := delegatedSite(t, longLease)
			before, done := s.stat("f"), make(chan error, 1)
			go func() { done <- patiently(func() error { return change(other, holder.file) }) }()
			recall := holder.awaitCallback(p.CallbackRecall)
			equal(t, recall.Delegation, holder.Delegation.Stateid)
			equal(t, string(recall.File), string(holder.file))
			// It opens what its programs have opened under the delegation.
			must(t, second(holder.tryOpen(holder.file, p.OpenArgs{Claim: p.ClaimDelegatedHandle, Delegation: recall.Delegation, Share: reading})))
			equal(t, len(done), 0)
			equal(t, s.stat("f"), before)
			holder.giveBack()
			must(t, <-done)
		})
	}
}

func TestChangeByALocalProgramRecalls(t *testing.T) {
	for name, change := range map[string]func(*site) error{
		"write":       func(s *site) error { return os.WriteFile(s.path("f"), []byte("new"), 0) },
		"truncate":    func(s *site) error { return os.Truncate(s.path("f"), 0) },
		"chmod":       func(s *site) error { return os.Chmod(s.path("f"), 0) },
		"unlink":      func(s *site) error { return os.Remove(s.path("f")) },
		"rename over": func(s *site) error { return os.Rename(s.path("g"), s.path("f")) },
	} {
		t.Run(name, func(t *testing.T) {
			s, _, holder := delegatedSite(t, longLease)
			done := make(chan error, 1)
			go func() { done <- change(s) }()
			holder.awaitCallback(p.CallbackRecall)
			holder.giveBack()
			must(t, <-done)
		})
	}
}

func TestReadersShareAndNobodyGetsAFileThatChanges(t *testing.T) {
	s, other, holder := delegatedSite(t, longLease)
	shared := other.open("f", reading)
	equal(t, shared.Delegation.Type, p.ReadDelegation)
	equal(t, s.content("f"), "old")
	equal(t, s.table.Stats().Recalled, 0)
	equal(t, s.table.Delegations()[1].Path, s.path("f"))

	must(t, os.Chmod(s.path("f"), 0o644))
	for _, o := range []opened{holder, shared} {
		o.awaitCallback(p.CallbackRecall)
		o.giveBack()
	}
	equal(t, holder.open("f", reading).Delegation.Type, p.NoDelegation)

	writer := other.open("g", writing)
	equal(t, holder.open("g", reading).Delegation.Type, p.NoDelegation)
	writer.close()
	local, err := os.OpenFile(s.path("g"), os.O_WRONLY, 0)
	must(t, err)
	equal(t, holder.open("g", reading).Delegation.Type, p.NoDelegation)
	must(t, local.Close())
	equal(t, holder.open("g", reading).Delegation.Type, p.ReadDelegation)
}

func TestRecallIsRepeatedAndFindsANewConnection(t *testing.T) {
	s, _, holder := delegatedSite(t, longLease)
	holder.hangUp()
	holder.dial()
	holder.must()
	equal(t, holder.notices, p.NoticeNoBackchannel)
	equal(t, holder.open("g", reading).Delegation.Type, p.NoDelegation)
	must(t, os.Chmod(s.path("f"), 0o644))
	holder.answer.Store(uint32(p.ErrBadStateid)) // as if it had overtaken the grant
	must(t, holder.raw(op(p.OpBindConnToSession, &p.Binding{Session: holder.session, Direction: p.Both})))
	holder.awaitCallback(p.CallbackRecall)
	holder.answer.Store(uint32(p.OK))
	holder.awaitCallback(p.CallbackRecall)
	holder.giveBack()
	equal(t, holder.notices, 0)
}

func TestClientThatKeepsADelegationLosesIt(t *testing.T) {
	t.Parallel()
	s, other, holder := delegatedSite(t, shortLease)
	done := make(chan error, 1)
	go func() { done <- patiently(func() error { return second(other.tryName("f", writing)) }) }()
	wait.Eventually(t, "the open goes on", func() bool { return holder.do() != nil || len(done) > 0 })
	must(t, <-done)
	holder.Stateid = holder.Delegation.Stateid
	fails(t, second(holder.read(1)), p.ErrDelegRevoked)
	equal(t, holder.notices, p.NoticeDelegationRevoked)
	equal(t, s.table.Stats().Revoked, 1)

	// It may have had locks under the delegation, which others have had since.
	s.crash()
	holder.comeBack()
	fails(t, second(holder.reclaim(reading)), p.ErrNoGrace)
}

func TestSilentHolderHoldsUpALocalWriterForALease(t *testing.T) {
	t.Parallel()
	s, _, holder := delegatedSite(t, shortLease)
	holder.hangUp()
	s.put("f", "new")
	equal(t, s.table.Stats().Revoked, 1)
	holder.dial()
	holder.must(op(p.OpFreeStateid, &holder.Delegation.Stateid))
	holder.must()
	equal(t, holder.notices&p.NoticeDelegationRevoked, 0)
}

func TestDelegationThatItsClientDoesNotKnowLeavesNoTrace(t *testing.T) {
	t.Parallel()
	s, _, holder := delegatedSite(t, shortLease)
	holder.answer.Store(uint32(p.ErrBadHandle))
	must(t, os.Chmod(s.path("f"), 0o644))
	s.awaitStats("it ends", func(st nfs4state.Stats) bool { return holder.do() != nil || st.Delegations == 0 })
	holder.must()
	equal(t, holder.notices, 0)
}

func TestAFileIsDelegatedOnceItsLastWriterIsDone(t *testing.T) {
	for name, finish := range map[string]func(opened){
		"close": opened.close,
		"downgrade": func(o opened) {
			o.must(at(o.file), op(p.OpOpenDowngrade, &p.DowngradeArgs{Stateid: o.Stateid, Share: reading}))
		},
	} {
		t.Run(name, func(t *testing.T) {
			s, reader, _ := delegatedSite(t, longLease)
			first, last := s.mount("3").open("g", writing), s.mount("4").open("g", writing)
			closed := s.watchCloses("g")
			// Until the end a write is uncommitted, so that no pause of this test closes the file.
			must(t, errors.Join(first.write(0, "a"), last.write(1, "b")))
			finish(first)
			equal(t, closed(), false)

			last.must(at(last.file), p.Op{Code: p.OpCommit, Args: new(p.CommitArgs), Result: new(p.Verifier)})
			finish(last)
			equal(t, closed(), true)
			equal(t, reader.open("g", reading).Delegation.Type, p.ReadDelegation)
			equal(t, closed(), false)
		})
	}
}

// watchCloses returns a function that reports whether a file has had an IN_CLOSE_WRITE since its last call.
func (s *site) watchCloses(name string) func() bool {
	fd, err := unix.InotifyInit1(unix.IN_NONBLOCK | unix.IN_CLOEXEC)
	must(s.tb, err)
	s.tb.Cleanup(func() { unix.Close(fd) })
	must(s.tb, second(unix.InotifyAddWatch(fd, s.path(name), unix.IN_CLOSE_WRITE)))
	return func() bool {
		n, _ := unix.Read(fd, make([]byte, 4096))
		return n > 0
	}
}

// It proves something where a new file takes the inode number of a removed one, as on XFS, and on ext4 with a journal.
func TestARecallDoesNotCountAgainstALaterFile(t *testing.T) {
	s, other, holder := delegatedSite(t, longLease)
	removed := make(chan error, 1)
	go func() { removed <- patiently(func() error { return other.do(at(other.dir), named(p.OpRemove, "f")) }) }()
	holder.awaitCallback(p.CallbackRecall)
	holder.giveBack()
	must(t, <-removed)
	s.put("later", "")
	equal(t, other.open("later", reading).Delegation.Type, p.ReadDelegation)
}
