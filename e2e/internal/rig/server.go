package rig

import (
	"cmp"
	"context"
	"encoding/json"
	"fmt"
	"net/netip"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"sync"
	"syscall"

	"github.com/nfsrdma/nfsrdma/e2e/internal/agent"
	"github.com/nfsrdma/nfsrdma/e2e/internal/sandbox"
)

// The usual ports of NFS.
const (
	RDMAPort = 20049
	TCPPort  = 2049
)

// An Export is a served directory and the way to it.
type Export struct {
	Addr                         netip.Addr
	Dir                          string
	RDMAPort, TCPPort, MountPort int
	Version                      Version // default V3
}

// By returns the same directory by another version.
func (e Export) By(v Version) Export {
	e.Version = v
	return e
}

// At returns the same way to another directory.
func (e Export) At(dir string) Export {
	e.Dir = dir
	return e
}

// Line returns a line of an exports file that admits the whole subnet.
func Line(dir, options string) string {
	return fmt.Sprintf("%s %s(insecure,no_subtree_check,%s)\n", dir, sandbox.Subnet, options)
}

// A Server serves an exports file, or else one directory to the whole subnet
// without squashing root.
type Server interface {
	// Start returns once the server listens.
	Start(context.Context) error
	// Kill stops the server without a word to its clients.
	Kill(context.Context) error
	// Reload applies the exports file again.
	Reload(context.Context) error
	Export() Export
}

// ServerVariable names the environment variable that replaces nfsrdmad: by the
// binary at an absolute path, or by the kernel's server if it is "kernel".
const ServerVariable = "NFSRDMA_E2E_SERVER"

// UseKernelServer reports whether ServerVariable asks for the kernel's server.
func UseKernelServer() bool { return os.Getenv(ServerVariable) == "kernel" }

var built = sandbox.Build("nfsrdmad", "build", "-tags=verbs,gssapi", sandbox.Module+"/cmd/nfsrdmad")

// Binary is the nfsrdmad under test.
var Binary sandbox.Program = sync.OnceValues(func() (string, error) {
	given := os.Getenv(ServerVariable)
	if given == "" || UseKernelServer() {
		return built()
	}
	// A guest has a /tmp of its own, so it may not see the original.
	program, err := os.ReadFile(given)
	if err != nil {
		return "", fmt.Errorf("%s: %w", ServerVariable, err)
	}
	path := filepath.Join(sandbox.Dir(), "nfsrdmad")
	return path, os.WriteFile(path, program, 0o755)
})

// A Daemon is "nfsrdmad serve" on the usual ports.
type Daemon struct {
	Node      *Node
	Dir       string
	Exports   string   // the path of an exports file, to serve instead of Dir
	Etab      string   // the path of the table of exportfs, likewise
	Backend   string   // the ready line must confirm it
	StateDir  string   // default: beneath Node.Dir
	Flags     []string // further flags of serve
	User      uint32   // 0 is root
	Program   string   // the path of a copy of Binary, to run instead
	OpenFiles int      // RLIMIT_NOFILE, if not 0; a guest has 4096
	// SquashRoot gives Dir the server's default, which most tests turn off.
	SquashRoot bool

	Process *agent.Process // of the latest Start
}

// Export implements Server.
func (d *Daemon) Export() Export {
	return Export{Addr: d.Node.Addr, Dir: d.Dir, RDMAPort: RDMAPort, TCPPort: TCPPort, MountPort: TCPPort}
}

// Start implements Server.
func (d *Daemon) Start(ctx context.Context) error {
	binary, err := Binary()
	if err != nil {
		return err
	}
	what := []string{d.Dir, "--allow", sandbox.Subnet.String()}
	if !d.SquashRoot {
		what = append(what, "--no-root-squash")
	}
	if d.Exports != "" {
		what = []string{"--exports", d.Exports}
	}
	if d.Etab != "" {
		what = []string{"--etab", d.Etab}
	}
	d.StateDir = cmp.Or(d.StateDir, filepath.Join(d.Node.Dir, "state"))
	args := slices.Concat([]string{cmp.Or(d.Program, binary), "serve", "--backend", d.Backend, "--state-dir", d.StateDir}, what, d.Flags)
	if d.OpenFiles != 0 {
		args = append([]string{"prlimit", fmt.Sprint("--nofile=", d.OpenFiles)}, args...)
	}
	p, err := d.Node.Start(ctx, agent.Command{Args: args, User: d.User})
	if err != nil {
		return err
	}
	d.Process = p
	if err := p.Until(ctx, func() bool { return strings.Contains(p.Stdout(), "\n") }); err != nil {
		return err
	}
	return d.checkReady(p.Stdout())
}

func (d *Daemon) checkReady(line string) error {
	var rdma, tcp, backend string
	_, err := fmt.Sscanf(line, "ready rdma=%s tcp=%s backend=%s", &rdma, &tcp, &backend)
	listens := func(addr string, port int) bool { return strings.HasSuffix(addr, ":"+strconv.Itoa(port)) }
	ok := listens(rdma, RDMAPort) && backend == d.Backend
	if d.Backend == "off" {
		ok = rdma == "none"
	}
	if err != nil || !ok || !listens(tcp, TCPPort) {
		return fmt.Errorf("serve --backend %s printed %q\n%s", d.Backend, line, d.Process.Stderr())
	}
	return nil
}

// Kill implements Server, with SIGKILL.
func (d *Daemon) Kill(ctx context.Context) error { return d.Process.Kill(ctx) }

// Reload implements Server, with "nfsrdmad reload".
func (d *Daemon) Reload(ctx context.Context) error {
	_, err := d.Node.Nfsrdmad(ctx, "reload", "--state-dir", d.StateDir)
	return err
}

// Nfsrdmad runs a subcommand of the binary under test.
func (n *Node) Nfsrdmad(ctx context.Context, args ...string) (string, error) {
	binary, err := Binary()
	if err != nil {
		return "", err
	}
	return n.Run(ctx, append([]string{binary}, args...)...)
}

// Stop sends SIGTERM, and fails unless the server exits with status 0.
func (d *Daemon) Stop(ctx context.Context) error {
	if err := d.Process.Signal(ctx, syscall.SIGTERM); err != nil {
		return err
	}
	return d.Process.Wait(ctx)
}

// Counters are the server's totals since its start.
type Counters struct {
	Connections         int64 `json:"rdma_connections"`
	Calls               int64 `json:"rdma_calls"`
	Bundles             int64 `json:"rdma_bundles"`
	ReadChunks          int64 `json:"rdma_read_chunks"`
	WriteChunks         int64 `json:"rdma_write_chunks"`
	ReplyChunks         int64 `json:"rdma_reply_chunks"`
	RemoteInvalidations int64 `json:"rdma_remote_invalidations"`
	Errors              int64 `json:"rdma_errors"`
	TCPCalls            int64 `json:"tcp_calls"`
	CacheHits           int64 `json:"cache_hits"`
}

// Counters makes the server log its counters, and returns them.
func (d *Daemon) Counters(ctx context.Context) (Counters, error) {
	p := d.Process
	seen := strings.LastIndexByte(p.Stderr(), '\n') + 1
	if err := p.Signal(ctx, syscall.SIGUSR1); err != nil {
		return Counters{}, err
	}
	var entry struct {
		Message string `json:"message"`
		Counters
	}
	err := p.Until(ctx, func() bool {
		for line := range strings.Lines(p.Stderr()[seen:]) {
			if json.Unmarshal([]byte(line), &entry) == nil && entry.Message == "counters" {
				return true
			}
		}
		return false
	})
	return entry.Counters, err
}

// MountCommands returns the commands that the server has printed for pasting.
func (d *Daemon) MountCommands() []string {
	var commands []string
	for line := range strings.Lines(d.Process.Stderr()) {
		if line = strings.TrimSpace(line); strings.HasPrefix(strings.TrimPrefix(line, "sudo "), "mount ") {
			commands = append(commands, line)
		}
	}
	return commands
}
