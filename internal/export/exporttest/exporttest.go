// Package exporttest runs RPC programs over a temporary directory, for their tests.
package exporttest

import (
	"bytes"
	"errors"
	"net/netip"
	"os"
	"path/filepath"
	"reflect"
	"sync/atomic"
	"testing"

	"github.com/nfsrdma/nfsrdma/internal/export"
	"github.com/nfsrdma/nfsrdma/internal/export/exports"
	"github.com/nfsrdma/nfsrdma/internal/nfs/nfsproto"
	"github.com/nfsrdma/nfsrdma/internal/storage/localfs"
	"github.com/nfsrdma/nfsrdma/internal/testing/direct"
	"github.com/nfsrdma/nfsrdma/oncrpc"
	"github.com/nfsrdma/nfsrdma/xdr"
)

// A Site is a directory with the subdirectories a and b, and a policy for it.
type Site struct {
	Dir    string
	Policy *export.Policy
	// Names resolves the host names of the tables that are loaded later.
	Names exports.Resolver

	tb testing.TB
}

// NewSite exports what text, in the form of exports(5), says. In text, $D stands
// for the site's directory. cfg needs neither FS nor Table.
func NewSite(tb testing.TB, text string, cfg export.Config) *Site {
	tb.Helper()
	dir, err := filepath.EvalSymlinks(tb.TempDir())
	Must(tb, err)
	s := &Site{Dir: dir, tb: tb}
	for _, name := range []string{"a", "b"} {
		Must(tb, os.Mkdir(s.Path(name), 0o777))
		Must(tb, os.Chmod(s.Path(name), 0o777))
	}
	cfg.FS, err = localfs.New(localfs.Config{Key: [32]byte{1}})
	Must(tb, err)
	tb.Cleanup(func() { Must(tb, cfg.FS.Close()) })
	cfg.Table = s.table(text)
	s.Policy, err = export.New(cfg)
	Must(tb, err)
	return s
}

// Must ends the test if err is not nil.
func Must(tb testing.TB, err error) {
	tb.Helper()
	if err != nil {
		tb.Fatal(err)
	}
}

// Path returns the absolute path of a name in the site.
func (s *Site) Path(name string) string { return filepath.Join(s.Dir, name) }

// Reload replaces the exports.
func (s *Site) Reload(text string) {
	s.tb.Helper()
	Must(s.tb, s.Policy.SetTable(s.table(text)))
}

// Restart replaces the exports as a start of the server does, despite mistakes.
func (s *Site) Restart(text string) {
	s.tb.Helper()
	table, err := s.load(text)
	if _, mistakes := errors.AsType[exports.FileError](err); !mistakes {
		Must(s.tb, err)
	}
	Must(s.tb, s.Policy.SetTable(table))
}

func (s *Site) table(text string) *exports.Table {
	s.tb.Helper()
	table, err := s.load(text)
	Must(s.tb, err)
	return table
}

func (s *Site) load(text string) (*exports.Table, error) {
	s.tb.Helper()
	file := s.Path("exports")
	Must(s.tb, os.WriteFile(file, []byte(os.Expand(text, func(string) string { return s.Dir })), 0o600))
	table, _, err := exports.Load(file, exports.Config{Resolver: s.Names, Kerberos: true})
	return table, err
}

// From returns a call over TCP from peer, by the user that runs the test.
func From(peer string) *oncrpc.Call {
	return &oncrpc.Call{
		CallHeader: oncrpc.CallHeader{Cred: oncrpc.Credential{Flavor: oncrpc.AuthSys, UID: oncrpc.UID(os.Geteuid()), GID: oncrpc.GID(os.Getegid())}},
		Origin:     oncrpc.Origin{Transport: oncrpc.TCP, Peer: netip.MustParseAddrPort(peer)},
	}
}

// Mount returns the handle of a directory in the site, as call gets it.
func (s *Site) Mount(call *oncrpc.Call, name string) nfsproto.Handle {
	s.tb.Helper()
	root, _, err := s.Policy.Mount(call, s.Path(name))
	Must(s.tb, err)
	return root.Bytes()
}

// Do runs op if the export of handle admits call.
func (s *Site) Do(call *oncrpc.Call, handle nfsproto.Handle, op func(*export.Access) error) error {
	var a export.Access
	if err := s.Policy.Check(call, handle, &a); err != nil {
		return err
	}
	if err := a.Await(); err != nil {
		return err
	}
	return a.Outcome(op(&a))
}

// Lookup returns the handle of a name in dir, as call gets it.
func (s *Site) Lookup(call *oncrpc.Call, dir nfsproto.Handle, name string) nfsproto.Handle {
	s.tb.Helper()
	var found localfs.Object
	Must(s.tb, s.Do(call, dir, func(a *export.Access) error {
		f, err := a.Open()
		if err == nil {
			defer f.Close()
			found, _, err = f.Lookup(&a.Call, []byte(name))
		}
		return err
	}))
	return found.Handle.Bytes()
}

// A Caller runs a program's procedures as a transport does, and holds them to
// what they declare. It is not safe for concurrent use.
type Caller struct {
	// Call is the origin and the credential of the next calls.
	oncrpc.Call

	tb      testing.TB
	program oncrpc.Program
}

// NewCaller returns a caller whose calls start out like from.
func NewCaller(tb testing.TB, program oncrpc.Program, from *oncrpc.Call) *Caller {
	return &Caller{Call: *from, tb: tb, program: program}
}

var lastXID atomic.Uint32

// Raw runs a call whose arguments include any bulk item.
func (c *Caller) Raw(proc oncrpc.ProcedureNumber, args []byte) (results, bulk []byte, err error) {
	c.tb.Helper()
	c.XID, c.Program, c.Version, c.Procedure = oncrpc.XID(lastXID.Add(1)), c.program.Number, c.program.Version, proc
	return direct.Dial(c.tb.Context(), oncrpc.MuxConfig{CacheEntries: 1}.NewMux(c.program), c.Origin).Call(append(c.Append(nil), args...))
}

// Do runs a call that RPC must accept, parses its results into res, and returns
// its bulk result. args and res may be nil.
func (c *Caller) Do(proc oncrpc.ProcedureNumber, args xdr.Value, bulkArg []byte, res xdr.Value) []byte {
	c.tb.Helper()
	var msg, parsed []byte
	if args != nil {
		msg = xdr.AppendFixed(xdr.Append(nil, args), bulkArg)
	}
	results, bulk, err := c.Raw(proc, msg)
	Must(c.tb, err)
	if res != nil {
		reflect.ValueOf(res).Elem().SetZero()
		Must(c.tb, xdr.Parse(results, res))
		parsed = xdr.Append(nil, res)
	}
	if !bytes.Equal(parsed, results) {
		c.tb.Fatalf("procedure %d sent stray bytes:\n%x, which parse as\n%x", proc, results, parsed)
	}
	return bulk
}
