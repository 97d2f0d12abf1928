package activity

import (
	"cmp"
	"maps"
	"net/netip"
	"slices"
	"strconv"
	"strings"
	"time"
	"unicode/utf8"

	"github.com/nfsrdma/nfsrdma/internal/ops/limit"
	"github.com/nfsrdma/nfsrdma/internal/storage/localfs"
	"github.com/nfsrdma/nfsrdma/oncrpc"
)

const (
	// maxFiles is the number of files in a report.
	maxFiles = 50
	// callWeight is how many bytes count as much as one call, when rows are ranked.
	callWeight = 16 << 10
)

// Names turns ids into paths, or "" if it knows none. It must not wait for a disk.
type Names struct {
	Export func(localfs.ExportID) string
	File   func(*localfs.Handle) (path string, inode uint64)
	// Delegations, if set, counts those that clients hold.
	Delegations func() int
	// Caps, if set, lists those that apply.
	Caps func() []limit.Cap
}

// A Report is the activity of an interval. Each list has the busiest first, and
// all text has been through [Printable]. Scripts rely on the names in JSON.
type Report struct {
	Time        time.Time   `json:"time"`
	Seconds     float64     `json:"seconds"`
	Total       Counts      `json:"total"`
	Clients     []Client    `json:"clients"`
	Users       []User      `json:"users"`
	Exports     []Export    `json:"exports"`
	Procedures  []Procedure `json:"procedures"`
	Directories []Directory `json:"directories"`
	Files       []File      `json:"files"`
	// Unlisted is the calls that are only in Total, because the lists were full.
	Unlisted uint64 `json:"unlisted_calls"`
	// Delegations is how many clients hold at the end of the interval.
	Delegations int `json:"delegations"`
}

// Counts is what happened in the interval.
type Counts struct {
	Calls        uint64 `json:"calls"`
	Errors       uint64 `json:"errors"`
	ReadBytes    uint64 `json:"read_bytes"`
	WrittenBytes uint64 `json:"written_bytes"`
	// Latency is the mean time in the handler, or 0 if no call was sampled.
	Latency time.Duration `json:"mean_latency_ns,omitempty"`
}

// A Client is an address on one transport.
type Client struct {
	Address   netip.Addr `json:"address"`
	Transport string     `json:"transport"`
	// Name is what the client calls itself in AUTH_SYS.
	Name string `json:"name,omitempty"`
	// Cap is that of the narrowest network that it is in.
	Cap *limit.Cap `json:"cap,omitempty"`
	Counts
}

// A User is who callers claim or prove to be, before squashing, with one flavor of authentication.
type User struct {
	// UID is nil for AUTH_NONE, and for a principal that is no local user.
	UID *oncrpc.UID `json:"uid"`
	// Flavor is none, sys, krb5, krb5i or krb5p. The last three have a Principal.
	Flavor    string     `json:"flavor"`
	Principal string     `json:"principal,omitempty"`
	Cap       *limit.Cap `json:"cap,omitempty"`
	Counts
}

// An Export is the calls on the files of an export.
type Export struct {
	Path string     `json:"path"`
	Cap  *limit.Cap `json:"cap,omitempty"`
	Counts
}

// A Procedure is the calls of a procedure.
type Procedure struct {
	Program string `json:"program"`
	Name    string `json:"procedure"`
	// Version is as in [Total].
	Version string `json:"nfs_version,omitempty"`
	Counts
}

// A File is the calls on a file, or on names in a directory.
type File struct {
	// Path is empty if the server knows no name for the file.
	Path   string `json:"path,omitempty"`
	Export string `json:"export"`
	Inode  uint64 `json:"inode"`
	Counts
}

// load says how busy something is.
func (t *callSum) load() uint64 { return t.Calls*callWeight + t.ReadBytes + t.WrittenBytes }

func (t *callSum) counts() Counts {
	c := t.Counts
	if t.timed > 0 {
		c.Latency = t.took / time.Duration(t.timed)
	}
	return c
}

// A grouping adds up calls by key.
type grouping[K comparable] map[K]*callSum

func (g grouping[K]) add(key K, t *callSum) {
	if g[key] == nil {
		g[key] = new(callSum)
	}
	g[key].add(t)
}

// busiest returns the keys, the busiest first. Ties go by order.
func (g grouping[K]) busiest(order func(a, b K) int) []K {
	return slices.SortedFunc(maps.Keys(g), func(a, b K) int {
		if c := cmp.Compare(g[b].load(), g[a].load()); c != 0 {
			return c
		}
		return order(a, b)
	})
}

// rank makes a row of each of the n busiest keys.
func rank[K comparable, R any](g grouping[K], n int, order func(a, b K) int, row func(K, Counts) R) []R {
	keys := g.busiest(order)
	rows := make([]R, min(n, len(keys)))
	for i := range rows {
		rows[i] = row(keys[i], g[keys[i]].counts())
	}
	return rows
}

type clientKey struct {
	addr      netip.Addr
	transport oncrpc.Transport
}

func (a clientKey) compare(b clientKey) int {
	return cmp.Or(a.addr.Compare(b.addr), cmp.Compare(a.transport, b.transport))
}

// Report returns the activity since the last report, or since the watch began.
// Calls of it must not overlap.
func (w *Watch) Report() Report {
	var flows []flow
	var total callSum
	now := w.meter.clock()
	for i := range w.shards {
		flows = w.shards[i].takeFlows(flows, &total)
	}
	r := Report{Time: time.Now().UTC().Round(time.Millisecond), Seconds: (now - w.since).Seconds(), Unlisted: total.Calls}
	w.since = now
	if w.names.Delegations != nil {
		r.Delegations = w.names.Delegations()
	}

	clients, users, exports, procedures := grouping[clientKey]{}, grouping[user]{}, grouping[string]{}, grouping[uint16]{}
	machines := map[clientKey][]byte{}
	for i := range flows {
		f := &flows[i]
		total.add(&f.callSum)
		client := clientKey{f.addr, f.transport}
		if f.flavor == oncrpc.AuthSys {
			machines[client] = f.machine[:f.machineSize]
		}
		clients.add(client, &f.callSum)
		users.add(f.user, &f.callSum)
		procedures.add(f.procedure, &f.callSum)
		if path := w.names.Export(f.export); path != "" {
			exports.add(path, &f.callSum)
		}
	}

	var marks capList
	if w.names.Caps != nil {
		marks = w.names.Caps()
	}
	r.Total = total.counts()
	r.Clients = rank(clients, len(clients), clientKey.compare, func(k clientKey, c Counts) Client {
		return Client{Address: k.addr, Transport: k.transport.String(), Name: Printable(string(machines[k])), Cap: marks.ofClient(k.addr), Counts: c}
	})
	r.Users = rank(users, len(users), user.compare, func(u user, c Counts) User {
		row := User{Flavor: u.flavor.String(), Principal: Printable(u.principal), Counts: c}
		if !u.anonymous {
			row.UID, row.Cap = &u.uid, marks.ofUser(u.uid)
		}
		return row
	})
	r.Exports = rank(exports, len(exports), strings.Compare, func(path string, c Counts) Export {
		return Export{Printable(path), marks.ofExport(path), c}
	})
	all := w.meter.all()
	r.Procedures = rank(procedures, len(procedures), cmp.Compare, func(i uint16, c Counts) Procedure {
		return Procedure{all[i].program, all[i].name, all[i].version, c}
	})
	r.Files, r.Directories = w.takeFiles()
	return r
}

// A capList finds the cap that marks a row, or nil.
type capList []limit.Cap

func (list capList) ofUser(uid oncrpc.UID) *limit.Cap {
	return list.last(func(c *limit.Cap) bool { return c.UID != nil && *c.UID == uid })
}

// ofClient relies on the order of [limit.Table.List], where a network comes before those within it.
func (list capList) ofClient(addr netip.Addr) *limit.Cap {
	return list.last(func(c *limit.Cap) bool { return c.Client.Contains(addr.WithZone("")) })
}

func (list capList) ofExport(path string) *limit.Cap {
	return list.last(func(c *limit.Cap) bool { return c.Export == path })
}

func (list capList) last(matches func(*limit.Cap) bool) *limit.Cap {
	for _, c := range slices.Backward(list) {
		if matches(&c) {
			c.Export = Printable(c.Export)
			return &c
		}
	}
	return nil
}

// Printable returns s if a terminal shows it as it is. Otherwise, or if s starts
// with a quotation mark, it returns s as a quoted Go string.
func Printable(s string) string {
	if utf8.ValidString(s) && !strings.HasPrefix(s, `"`) && !strings.ContainsFunc(s, func(r rune) bool { return !strconv.IsPrint(r) }) {
		return s
	}
	return strconv.Quote(s)
}
