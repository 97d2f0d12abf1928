package admin

import (
	"context"
	"net/netip"
	"time"
)

// Status describes a running server. Scripts rely on the names in JSON.
type Status struct {
	Version string    `json:"version"`
	PID     int       `json:"pid"`
	Started time.Time `json:"started"`
	Backend string    `json:"backend"`
	// NFSVersions are those that are served, such as 3 and 4.2.
	NFSVersions []string `json:"nfs_versions"`
	// Delegates says that NFSv4 clients may get delegations.
	Delegates bool `json:"delegates"`
	// Problems is why the server is not healthy.
	Problems []string `json:"problems"`
	// Notes is what it does not do although it is healthy.
	Notes       []string     `json:"notes"`
	Listeners   []Listener   `json:"listeners"`
	Exports     []Export     `json:"exports"`
	LeftOut     []Omission   `json:"left_out"`
	Unapplied   []Difference `json:"unapplied"`
	Connections []Connection `json:"connections"`
	NFS4Clients []NFS4Client `json:"nfs4_clients"`
	// Keytab is the file that --keytab names.
	Keytab     string      `json:"keytab,omitempty"`
	Principals []Principal `json:"principals"`
}

// A Listener is an address that the server listens on.
type Listener struct {
	// Transport is rdma, tcp or udp, mount-tcp or mount-udp for MOUNT's own port, or
	// http for the metrics.
	Transport string         `json:"transport"`
	Address   netip.AddrPort `json:"address"`
}

// An Export is a directory, and who may use it.
type Export struct {
	Path string `json:"path"`
	// Mountpoint, if set, must be mounted for the export to be served.
	Mountpoint string `json:"mountpoint,omitempty"`
	// Condition is available, missing, hung or failing. With the last three, Problem is one of the server's.
	Condition string  `json:"condition"`
	Problem   string  `json:"problem,omitempty"`
	Clients   []Grant `json:"clients"`
}

// A Difference is a file that does not agree with the exports that are served.
type Difference struct {
	File string `json:"file"`
	// Change says how, as in "it adds /data".
	Change string `json:"change"`
	// Exportfs says that File is the table of exportfs, which this server does not follow.
	Exportfs bool `json:"exportfs"`
}

// A Grant is an entry of an export, spelt as in exports(5).
type Grant struct {
	Hosts   string `json:"hosts"`
	Options string `json:"options"`
}

// An Omission is an entry of the exports that is not served. Path and Hosts are
// empty for text that could not be read at all.
type Omission struct {
	Path  string `json:"path"`
	Hosts string `json:"hosts"`
	// Position is FILE:LINE, or only FILE.
	Position string `json:"position"`
	Reason   string `json:"reason"`
}

// A Connection is a client's open connection.
type Connection struct {
	Address   netip.Addr     `json:"address"`
	Port      uint16         `json:"port"`
	Local     netip.AddrPort `json:"local"`
	Transport string         `json:"transport"`
	Calls     uint64         `json:"calls"`
	// RDMA is nil on TCP.
	RDMA *RDMAConnection `json:"rdma,omitempty"`
}

// An RDMAConnection is what the two ends have agreed on, and how much is in use.
type RDMAConnection struct {
	Credits            int  `json:"credits"`
	Running            int  `json:"running_calls"`
	InlineCall         int  `json:"inline_call_bytes"`
	InlineReply        int  `json:"inline_reply_bytes"`
	RemoteInvalidation bool `json:"remote_invalidation"`
}

// An NFS4Client is a client that the server has state for, connected or not.
type NFS4Client struct {
	Address   netip.Addr `json:"address"`
	Transport string     `json:"transport"`
	// Name is the client's own choice, quoted unless it is plain text.
	Name        string `json:"name"`
	Version     string `json:"nfs_version"`
	Opens       int    `json:"opens"`
	Delegations int    `json:"delegations"`
	// Callbacks says that its back channel works.
	Callbacks     bool    `json:"callbacks"`
	SilentSeconds float64 `json:"silent_seconds"`
}

// ReadStatus asks the server that runs on stateDir to describe itself.
func ReadStatus(ctx context.Context, stateDir string) (Status, error) {
	return ask[Status](ctx, stateDir, statusRequest, "")
}
