//go:build e2e

package e2e

import (
	"bytes"
	"context"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"syscall"

	"github.com/nfsrdma/nfsrdma/e2e/internal/agent"
	"github.com/nfsrdma/nfsrdma/e2e/internal/rig"
	"github.com/nfsrdma/nfsrdma/e2e/internal/sandbox"
	"github.com/nfsrdma/nfsrdma/e2e/internal/trace"
)

// tshark captures a mount's whole life, and has Wireshark decode it from MPA to
// NFS. The capture stays with the logs of a failure.
func (j *workloadRun) tshark(ctx context.Context) error {
	pcap := filepath.Join(j.Logs(), j.name+".pcap")
	traffic := func() error { return j.everyKindOfCall(ctx) }
	if j.version != rig.V3 {
		traffic = func() error { return trace.Join(j.everyKindOfCall(ctx), j.space(ctx), j.xattrs(ctx), j.callbacks(ctx)) }
	}
	if err := j.capture(ctx, pcap, traffic); err != nil {
		return err
	}
	// Without these options a port number can outvote the MPA handshake, and a
	// retransmission can break the framing.
	decode := func(args ...string) (string, error) {
		return j.Host.Run(ctx, append([]string{"tshark", "-2", "-n", "-r", pcap,
			"-o", "tcp.try_heuristic_first:TRUE", "-o", "tcp.reassemble_out_of_order:TRUE"}, args...)...)
	}

	// Whether a CRC is right shows only in the text.
	text, err := decode("-O", "iwarp_mpa", "-Y", "iwarp_mpa")
	if err != nil {
		return err
	}
	fpdus, good := strings.Count(text, "ULPDU length:"), strings.Count(text, "(Good CRC32)")
	crcs := expect(!strings.Contains(text, "Bad CRC32") && fpdus > 0 && (good == fpdus || rig.UseKernelServer()), // which asks for no CRC
		"%d of %d FPDUs have a good CRC", good, fpdus)

	args := []string{"-T", "fields"}
	for _, field := range frameFields {
		args = append(args, "-e", field)
	}
	table, err := decode(args...)
	if err != nil {
		return err
	}
	return trace.Join(crcs, judgeFrames(table, j.version))
}

func (j *workloadRun) capture(ctx context.Context, pcap string, traffic func() error) error {
	tcpdump, err := j.Host.Start(ctx, agent.Command{Args: []string{
		"tcpdump", "-Z", "root", "-i", sandbox.Bridge, "-B", "131072", "-U", "-w", pcap,
		fmt.Sprintf("tcp port %d or udp port 4791 or udp port 9", rig.RDMAPort), // iWARP, RoCE and the marker
	}})
	if err != nil {
		return err
	}
	if err := tcpdump.Until(ctx, func() bool { return strings.Contains(tcpdump.Stderr(), "listening on") }); err != nil {
		return err
	}
	if err := traffic(); err != nil {
		return err
	}
	// tcpdump drops what it has not read when it is stopped, so wait until a
	// last datagram has reached the file.
	const marker = "the capture is complete"
	if _, err := j.Client.Run(ctx, "bash", "-c", fmt.Sprintf("echo %s >/dev/udp/%s/9", marker, j.Host.Addr)); err != nil {
		return err
	}
	err = waitUntil(ctx, func() bool {
		data, _ := os.ReadFile(pcap)
		return bytes.Contains(data, []byte(marker))
	})
	if err != nil {
		return err
	}
	if err := tcpdump.Signal(ctx, syscall.SIGINT); err != nil {
		return err
	}
	if err := tcpdump.Wait(ctx); err != nil {
		return err
	}
	return expect(strings.Contains(tcpdump.Stderr(), "\n0 packets dropped by kernel"), "the capture is incomplete:\n%s", tcpdump.Stderr())
}

// everyKindOfCall makes the client send each of the 22 procedures, and each
// kind of chunk.
func (j *workloadRun) everyKindOfCall(ctx context.Context) error {
	archive, err := writeArchive(j.Host.Dir, slices.Concat(sourceTree(10), oddities()))
	if err != nil {
		return err
	}
	sizes := []int{1, 1001, 4096, 8190, 65536, mib}
	err = j.mounted(ctx, mountSpec{uses: readChunks}, func(dir string) error {
		return trace.Join(work(ctx, j.Client, "matrix-write", dir, sizes...), unpack(ctx, j.Client, archive, dir+"/tree"))
	})
	if err != nil {
		return err
	}
	err = j.mounted(ctx, mountSpec{uses: writeChunks | replyChunks}, func(dir string) error {
		return trace.Join(work(ctx, j.Client, "matrix-read", dir, sizes...), work(ctx, j.Client, "manifest", dir+"/tree"))
	})
	if err != nil {
		return err
	}
	return j.mounted(ctx, mountSpec{options: []string{"nordirplus"}}, func(dir string) error {
		return j.Client.RunAll(ctx, []string{"mv", dir + "/tree", dir + "/moved"}, []string{"rm", "-r", dir + "/moved"}, []string{"stat", "-f", dir})
	})
}

// callbacks makes the server recall a delegation, and wake a client that waits for a lock.
func (j *workloadRun) callbacks(ctx context.Context) error {
	if err := trace.Join(shellStep(ctx, j.ServerNode, `echo old >$1/read`, j.stored)(), awaitGraceEnd(ctx, j.Daemon)); err != nil {
		return err
	}
	return j.mounted(ctx, mountSpec{}, func(dir string) error {
		c := &lockRig{Pair: j.Pair, server: &lockNode{Node: j.ServerNode, dir: j.stored}}
		client := &lockNode{Node: j.Client, dir: dir}
		var holder, waiter locker
		return trace.InTurn(
			func() error { return expectFile(ctx, j.Client, dir+"/read", "old\n") },
			shellStep(ctx, j.ServerNode, `echo new >$1/read`, j.stored),
			func() error { return expectFile(ctx, j.Client, dir+"/read", "new\n") },
			func() (err error) { holder, err = c.server.holds(ctx, "fcntl", "locked"); return err },
			func() (err error) { waiter, err = client.locker(ctx, "hold", "fcntl", "locked"); return err },
			func() error {
				return waitUntil(ctx, func() bool { r, _ := c.report(ctx); return len(r.Locks) > 0 })
			},
			func() error { return trace.Join(holder.release(ctx), waiter.acquires(ctx), waiter.release(ctx)) },
		)
	})
}

// wantedReplies returns the values that tshark must find in replies, by field.
func wantedReplies(version rig.Version) map[string][]int {
	if version == rig.V3 {
		procedures := make([]int, 22)
		for i := range procedures {
			procedures[i] = i
		}
		return map[string][]int{"nfs.procedure_v3": procedures}
	}
	return map[string][]int{
		// ACCESS, CLOSE, COMMIT, CREATE, DELEGRETURN, GETATTR, GETFH, LINK, LOCK, LOCKU, LOOKUP, OPEN, PUTFH,
		// PUTROOTFH, READ, READDIR, READLINK, REMOVE, RENAME, SETATTR, WRITE; sessions; space; xattrs
		"nfs.opcode": {3, 4, 5, 6, 8, 9, 10, 11, 12, 14, 15, 18, 22, 24, 25, 26, 27, 28, 29, 34, 38, 42, 43, 44, 53, 57, 58, 59, 62, 69, 72, 73, 74, 75},
		// CB_RECALL, CB_SEQUENCE, CB_NOTIFY_LOCK
		"nfs.cb.operation": {4, 11, 13},
	}
}

var frameFields = []string{
	"frame.number", "tcp.srcport", "_ws.malformed", "iwarp_rdma.opcode",
	"rpcordma.writes_count", "nfs.procedure_v3", "rpcordma.rdma_length",
	"nfs.opcode", "nfs.cb.operation",
}

// isSend reports whether an RDMAP opcode is Send, or Send with Invalidate.
func isSend(opcode string) bool { return opcode == "0x03" || opcode == "0x04" }

// judgeFrames checks tshark's table of frameFields. A field lists one value for
// each of the frame's messages.
func judgeFrames(table string, version rig.Version) error {
	const read3, read4 = "6", "25"
	wanted := wantedReplies(version)
	var errs []error
	opcodes, answered := map[string]bool{}, map[string]bool{}
	leftOver := false // the server's last frame with a Send went on after it
	for line := range strings.Lines(table) {
		frame := map[string][]string{}
		for i, values := range strings.Split(strings.TrimSuffix(line, "\n"), "\t") {
			frame[frameFields[i]] = strings.FieldsFunc(values, func(r rune) bool { return r == ',' })
		}
		reply := slices.Contains(frame["tcp.srcport"], strconv.Itoa(rig.RDMAPort))
		for _, opcode := range frame["iwarp_rdma.opcode"] {
			opcodes[opcode] = true
		}
		for field := range wanted {
			for _, value := range frame[field] {
				// It is the client that answers a callback.
				if reply != (field == "nfs.cb.operation") {
					answered[field+" "+value] = true
				}
			}
		}
		// tshark wants XDR's padding after READ data in a Write chunk, where
		// RFC 8166, 3.4.6.2 forbids it, and misses the data when the client's
		// segment for that padding comes back empty. It flags the kernel's
		// server for both.
		read := slices.Contains(frame["nfs.procedure_v3"], read3) || slices.Contains(frame["nfs.opcode"], read4)
		unpaddedRead := reply && read && slices.Contains(frame["rpcordma.writes_count"], "1") &&
			slices.ContainsFunc(frame["rpcordma.rdma_length"], func(length string) bool {
				n, _ := strconv.Atoi(length)
				return n == 0 || n%4 != 0
			})
		// It also follows only one message in a TCP segment, and takes the next one's
		// Writes for a part of that message, or of the one in the segment after it.
		mixedUp := false
		if first := slices.IndexFunc(frame["iwarp_rdma.opcode"], isSend); reply && first >= 0 {
			goesOn := first < len(frame["iwarp_rdma.opcode"])-1
			mixedUp, leftOver = read && (goesOn || leftOver), goesOn
		}
		if len(frame["_ws.malformed"]) > 0 && !unpaddedRead && !mixedUp {
			errs = append(errs, fmt.Errorf("malformed frame: %v", frame))
		}
	}
	for field, values := range wanted {
		for _, value := range values {
			errs = append(errs, expect(answered[field+" "+strconv.Itoa(value)], "tshark decoded no reply with %s %d", field, value))
		}
	}
	return trace.Join(append(errs,
		expect(opcodes["0x00"] && opcodes["0x01"] && opcodes["0x02"] && opcodes["0x03"], "want Writes, Reads, Read Responses and Sends; got opcodes %v", opcodes),
		expect(!opcodes["0x07"], "a Terminate was sent"),
	)...)
}
