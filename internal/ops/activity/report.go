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
}

// A Report is the activity of an interval. Each list has the busiest first, and
// all text has been through [Printable]. Scripts rely on the names in JSON.
type Report struct {
	Time       time.Time   `json:"time"`
	Seconds    float64     `json:"seconds"`
	Total      Counts      `json:"total"`
	Clients    []Client    `json:"clients"`
	Users      []User      `json:"users"`
	Exports    []Export    `json:"exports"`
	Procedures []Procedure `json:"procedures"`
	Files      []File      `json:"files"`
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
	Counts
}

// A User is who callers claim to be, before squashing.
type User struct {
	// UID is nil for AUTH_NONE.
	UID *oncrpc.UID `json:"uid"`
	Counts
}

// An Export is the calls on the files of an export.
type Export struct {
	Path string `json:"path"`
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

// rank makes a row of each of the limit busiest keys. Ties go by order.
func rank[K comparable, R any](g grouping[K], limit int, order func(a, b K) int, row func(K, Counts) R) []R {
	keys := slices.SortedFunc(maps.Keys(g), func(a, b K) int {
		if c := cmp.Compare(g[b].load(), g[a].load()); c != 0 {
			return c
		}
		return order(a, b)
	})
	rows := make([]R, min(limit, len(keys)))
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

// anonymousUser stands for AUTH_NONE among user ids.
const anonymousUser int64 = -1

// Report returns the activity since the last report, or since the watch began.
// Calls of it must not overlap.
func (w *Watch) Report() Report {
	var flows []flow
	var total callSum
	files, now := grouping[localfs.Handle]{}, w.meter.clock()
	for i := range w.shards {
		flows = w.shards[i].take(flows, files, &total)
	}
	r := Report{Time: time.Now().UTC().Round(time.Millisecond), Seconds: (now - w.since).Seconds(), Unlisted: total.Calls}
	w.since = now
	if w.names.Delegations != nil {
		r.Delegations = w.names.Delegations()
	}

	clients, users, exports, procedures := grouping[clientKey]{}, grouping[int64]{}, grouping[string]{}, grouping[uint16]{}
	machines := map[clientKey][]byte{}
	for i := range flows {
		f := &flows[i]
		total.add(&f.callSum)
		client, user := clientKey{f.addr, f.transport}, anonymousUser
		if !f.anonymous {
			machines[client], user = f.machine[:f.machineSize], int64(f.uid)
		}
		clients.add(client, &f.callSum)
		users.add(user, &f.callSum)
		procedures.add(f.procedure, &f.callSum)
		if path := w.names.Export(f.export); path != "" {
			exports.add(path, &f.callSum)
		}
	}

	r.Total = total.counts()
	r.Clients = rank(clients, len(clients), clientKey.compare, func(k clientKey, c Counts) Client {
		return Client{k.addr, k.transport.String(), Printable(string(machines[k])), c}
	})
	r.Users = rank(users, len(users), cmp.Compare, func(uid int64, c Counts) User {
		if uid == anonymousUser {
			return User{nil, c}
		}
		return User{new(oncrpc.UID(uid)), c}
	})
	r.Exports = rank(exports, len(exports), strings.Compare, func(path string, c Counts) Export { return Export{Printable(path), c} })
	all := w.meter.all()
	r.Procedures = rank(procedures, len(procedures), cmp.Compare, func(i uint16, c Counts) Procedure {
		return Procedure{all[i].program, all[i].name, all[i].version, c}
	})
	byBytes := func(a, b localfs.Handle) int { return slices.Compare(a.Bytes(), b.Bytes()) }
	r.Files = rank(files, maxFiles, byBytes, func(h localfs.Handle, c Counts) File {
		path, inode := w.names.File(&h)
		return File{Printable(path), Printable(w.names.Export(h.Export())), inode, c}
	})
	return r
}

// Printable returns s if a terminal shows it as it is. Otherwise, or if s starts
// with a quotation mark, it returns s as a quoted Go string.
func Printable(s string) string {
	if utf8.ValidString(s) && !strings.HasPrefix(s, `"`) && !strings.ContainsFunc(s, func(r rune) bool { return !strconv.IsPrint(r) }) {
		return s
	}
	return strconv.Quote(s)
}
