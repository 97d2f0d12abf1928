package nfs4

import (
	"cmp"
	"errors"
	"os"
	"path/filepath"
	"testing"
	"time"

	"go.uber.org/goleak"

	"github.com/nfsrdma/nfsrdma/internal/export"
	"github.com/nfsrdma/nfsrdma/internal/export/exporttest"
	"github.com/nfsrdma/nfsrdma/internal/nfs/nfs4proto"
	"github.com/nfsrdma/nfsrdma/internal/nfs/nfs4state"
	"github.com/nfsrdma/nfsrdma/internal/storage/locks"
	"github.com/nfsrdma/nfsrdma/internal/storage/state"
	"github.com/nfsrdma/nfsrdma/oncrpc"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

const (
	everyone = "$D/a 198.51.100.0/24(rw,no_root_squash)"
	// shortLease is for tests that wait for one to end. No other test does.
	shortLease, longLease = time.Second, time.Hour
)

var must = exporttest.Must

// A site is a server. Its export is the directory a, unless it is given others.
type site struct {
	*exporttest.Site
	tb       testing.TB
	cfg      nfs4state.Config
	stateDir string
	table    *nfs4state.Table
	mux      *oncrpc.Mux
	// wrap, if set, changes the program at the next start.
	wrap func(oncrpc.Program) oncrpc.Program
}

func newSite(tb testing.TB, exports string, cfg nfs4state.Config) *site {
	s := &site{Site: exporttest.NewSite(tb, exports, export.Config{}), tb: tb, cfg: cfg, stateDir: tb.TempDir()}
	s.start()
	tb.Cleanup(s.stop)
	return s
}

func plainSite(tb testing.TB) *site { return newSite(tb, everyone, nfs4state.Config{}) }

func (s *site) start() {
	var err error
	s.cfg.FS, s.cfg.Lease = s.Policy.FS(), cmp.Or(s.cfg.Lease, longLease)
	s.cfg.Locks = locks.New(locks.Config{Grace: s.cfg.Lease})
	s.cfg.Store, err = state.Open(s.stateDir)
	must(s.tb, err)
	s.table, err = nfs4state.Open(s.cfg)
	must(s.tb, err)
	program := Program(Config{Policy: s.Policy, State: s.table, Minors: []nfs4proto.Minor{1, 2}})
	if s.wrap != nil {
		program = s.wrap(program)
	}
	s.mux = oncrpc.NewMux(program)
	s.table.Start()
}

func (s *site) stop() {
	must(s.tb, s.table.Close())
	s.cfg.Locks.Close()
	must(s.tb, s.cfg.Store.Close())
	if panics := s.mux.Stats().Panics; panics > 0 {
		s.tb.Errorf("%d calls panicked", panics)
	}
}

// snapshot returns a copy of the state directory, as a crash would leave it.
func (s *site) snapshot() string {
	dir := filepath.Join(s.tb.TempDir(), "state")
	must(s.tb, os.CopyFS(dir, os.DirFS(s.stateDir)))
	must(s.tb, os.Chmod(filepath.Join(dir, "key"), 0o600))
	return dir
}

// crash restarts the server without what a clean stop writes.
func (s *site) crash() {
	dir := s.snapshot()
	s.stop()
	s.stateDir = dir
	s.start()
}

// powerCut also loses the file that is never synced.
func (s *site) powerCut() {
	dir := s.snapshot()
	s.stop()
	s.stateDir = dir
	must(s.tb, os.Truncate(filepath.Join(dir, "delegated"), 0))
	s.start()
}

func (s *site) path(name string) string { return s.Path("a/" + name) }

func (s *site) put(name, content string) {
	must(s.tb, os.WriteFile(s.path(name), []byte(content), 0o666))
}

func (s *site) content(name string) string {
	content, err := os.ReadFile(s.path(name))
	must(s.tb, err)
	return string(content)
}

func (s *site) exists(name string) bool {
	_, err := os.Lstat(s.path(name))
	return err == nil
}

func fails(tb testing.TB, err, want error) {
	tb.Helper()
	if !errors.Is(err, want) {
		tb.Fatalf("got %v, want %v", err, want)
	}
}

func equal[T comparable](tb testing.TB, got, want T) {
	tb.Helper()
	if got != want {
		tb.Fatalf("got %v, want %v", got, want)
	}
}

func second[A any](_ A, err error) error { return err }
