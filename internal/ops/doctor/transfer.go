package doctor

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/nfsrdma/nfsrdma/backend"
	"github.com/nfsrdma/nfsrdma/internal/client"
	"github.com/nfsrdma/nfsrdma/internal/nfs/nfsproto"
	"github.com/nfsrdma/nfsrdma/oncrpc"
	"github.com/nfsrdma/nfsrdma/rpcrdma"
)

// Transfers grow, so that the first to be lost tells the cause.
const (
	// onePacket fits, with its headers, any packet that Ethernet carries.
	onePacket size = 512
	// fullPackets fills the largest packet of any fabric, and is still no burst.
	fullPackets = 16 * kibibyte
	// modestTransfer is what every server takes.
	modestTransfer = 32 * kibibyte
)

// try makes one call within the timeout. Its error is JUKEBOX if that is all the
// server has answered by then.
func (r *reaching) try(ctx context.Context, call func(context.Context) error) error {
	ctx, cancel := r.deadline(ctx, r.Timeout)
	defer cancel()
	before := r.nfs.Stats()
	err := call(ctx)
	if err == nil {
		return nil
	}
	if err = cmp.Or(context.Cause(ctx), err); lost(err) && repeated(before, r.nfs.Stats()) {
		return nfsproto.ErrJukebox
	}
	return err
}

// tryCall is try for a procedure with arguments and a result.
func tryCall[A, R any](ctx context.Context, r *reaching, call func(context.Context, A) (R, error), args A) (res R, err error) {
	err = r.try(ctx, func(ctx context.Context) (err error) {
		res, err = call(ctx, args)
		return err
	})
	return res, err
}

// repeated reports whether a call got JUKEBOX on the connection that it last went over.
func repeated(before, after client.Stats) bool {
	if after.Reconnects != before.Reconnects {
		return after.Jukeboxes > 0 // each connection counts from zero
	}
	return after.Jukeboxes > before.Jukeboxes
}

// lost reports whether a call got no answer at all.
func lost(err error) bool {
	return !postponed(err) && (errors.Is(err, context.DeadlineExceeded) || errors.Is(err, client.ErrUnavailable))
}

func postponed(err error) bool { return errors.Is(err, nfsproto.ErrJukebox) }

// stalled reports whether a call's time ran out.
func stalled(err error) bool { return lost(err) || postponed(err) }

func (r *reaching) checkNull(ctx context.Context, s *step) {
	start := time.Now()
	switch err := r.try(ctx, r.ping); {
	case err == nil:
		s.say("answered in %v", time.Since(start).Round(10*time.Microsecond))
	case lost(err):
		s.say("no answer in %v", r.Timeout)
		r.explainDeadLink(s, "The connection came about, but the smallest call gets no answer.")
	default:
		s.say("%v", err)
		s.find(Problem, callFailed, "What listens on RDMA port %d does not answer as NFS: %v.", r.RDMAPort, err).fix(askServer, "nfsrdmad doctor")
	}
}

func (r *reaching) explainDeadLink(s *step, symptom string) {
	s.find(Problem, linkDead, "%s The link has died, or the server hangs. The MTU is not to blame.", symptom).
		fix("See whether the link is up, and whether its error counters grow", "rdma link show", "rdma statistic show").
		fix("On the server, see whether it still answers", "nfsrdmad doctor")
}

func (r *reaching) checkTransfers(ctx context.Context, working bool) {
	lack := "needs the NULL call"
	if working && r.root == nil && !r.found(mountNeedsRoot) && !r.nfs4.works() && !r.needsKerberos() {
		working, lack = false, "needs an export"
	}
	if working {
		lack = "needs the small transfer"
	}
	working = r.checkIf(working, lack, "small transfer", func(s *step) { r.checkSmall(ctx, s) })
	sent := r.checkIf(working, lack, "large, to server", func(s *step) { r.checkSending(ctx, s) })
	switch {
	case !working:
	case !sent && (r.found(mtuFault) || r.found(linkDead)):
		working, lack = false, "would be lost too"
	case r.needsKerberos():
		working, lack = false, "needs an export without Kerberos"
	case r.root == nil:
		working, lack = false, "needs an export by NFSv3"
	}
	r.checkIf(working, lack, "large, from server", func(s *step) { r.checkReceiving(ctx, s) })
}

// pad sends n bytes. An RPC error is an answer too, and so shows that they arrived.
func (r *reaching) pad(ctx context.Context, n size) error {
	err := r.try(ctx, func(ctx context.Context) error { return r.null(ctx, int(n)) })
	if _, answered := errors.AsType[oncrpc.AcceptStat](err); answered {
		return nil
	}
	return err
}

func (r *reaching) checkSmall(ctx context.Context, s *step) {
	if err := r.pad(ctx, onePacket); err != nil {
		r.explainTransfer(ctx, s, onePacket, err)
		return
	}
	if s.say("%v sent", onePacket); r.root == nil {
		return
	}
	var err error
	if r.info, err = tryCall(ctx, r, r.nfs.Fsinfo, r.root); err == nil {
		s.say("%s, and the export's attributes received", s.Detail)
		return
	}
	s.say("%v", reason(err))
	switch {
	case errors.Is(err, nfsproto.ErrStale), errors.Is(err, nfsproto.ErrBadHandle):
		s.find(Problem, twoServers, "The server on RDMA port %d does not know the file handle that MOUNT gave on TCP port %d. They are two different servers.", r.RDMAPort, r.MountPort).
			fix("Name the MOUNT port of the one that you mean; for nfsrdmad that is its --tcp-port", fmt.Sprintf("nfsrdmad doctor 'nfs+rdma://%v/?mountport=PORT'", r.at(r.RDMAPort))).
			fix("Or stop the other; on the server, this names it", "nfsrdmad doctor")
	case stalled(err):
		r.explainStall(ctx, s, r.Path, err)
	default:
		s.find(Problem, callFailed, "The server answers NULL, but fails a call on %s: %v.", client.Printable(r.Path), reason(err)).fix(askServer, "nfsrdmad doctor")
	}
}

// explainStall explains a call that timed out although it moved little data.
func (r *reaching) explainStall(ctx context.Context, s *step, name string, err error) {
	const cause = "The server answers NULL, but a call on %s %s. Most likely its filesystem hangs, or is overloaded."
	name = client.Printable(name)
	switch {
	case postponed(err):
		s.say("told to try again later")
		r.fixFilesystem(s.find(Problem, filesystemSlow, cause, name, fmt.Sprintf("has been told for %v to try again later", r.Timeout)))
	case r.try(ctx, r.ping) != nil:
		s.say("no answer, nor to NULL since then")
		r.explainDeadLink(s, "NULL was answered a moment ago, and now nothing is.")
	default:
		s.say("no answer in %v, while NULL passes", r.Timeout)
		r.fixFilesystem(s.find(Problem, filesystemSlow, cause, name, fmt.Sprintf("gets no answer in %v", r.Timeout)))
	}
}

func (r *reaching) fixFilesystem(f *Finding) {
	f.fix("On the server, look for errors of the disk, and for threads that wait for it, in state D", "dmesg --level err,warn", "ps -eL -o pid,stat,wchan:32,comm").
		fix(waitLonger, r.longerTimeoutCommand())
}

const waitLonger = "If it is only slow, wait longer"

func (r *reaching) longerTimeoutCommand() string {
	subject := r.Host
	if r.Path != "" {
		subject = r.source(r.Path)
	}
	return fmt.Sprintf("nfsrdmad doctor --timeout %v %s", 6*r.Timeout, Quote(subject))
}

// largest returns the size in which a mount would move data.
func largest(sizes nfsproto.TransferSizes) size {
	return min(cmp.Or(size(sizes.Max), modestTransfer), nfsproto.MaxTransfer)
}

// transferSteps are the sizes by which a transfer grows: a few full packets, and then n bytes.
func transferSteps(n size) []size { return []size{min(n, fullPackets), n} }

func (r *reaching) checkSending(ctx context.Context, s *step) {
	for _, n := range transferSteps(largest(r.info.Write)) {
		if err := r.pad(ctx, n); err != nil {
			r.explainTransfer(ctx, s, n, err)
			return
		}
		s.say("%v, as the padding of a NULL call", n)
	}
}

func (r *reaching) explainTransfer(ctx context.Context, s *step, n size, err error) {
	_, refused := errors.AsType[nfsproto.Status](err)
	s.say("%v lost", n)
	switch {
	case refused, errors.Is(err, rpcrdma.ErrChunk):
		s.skip("the server refuses the call: %v", err)
	case errors.Is(err, backend.ErrNoMemory):
		s.skip("doctor cannot lock %v of memory; raise 'ulimit -l'", n)
	case !lost(err):
		s.say("%v: %v", n, err)
		s.find(Problem, callFailed, "A transfer of %v failed: %v.", n, err).fix(askServer, "nfsrdmad doctor")
	case r.try(ctx, r.ping) != nil:
		s.say("%v lost, and small calls too since then", n)
		r.explainDeadLink(s, fmt.Sprintf("A transfer of %v was lost, and now the smallest call is too.", n))
	case n <= fullPackets:
		s.say("%v lost, while small calls pass", n)
		r.explainMTU(ctx, s, n)
	default:
		s.say("%v lost, while %v pass", n, fullPackets)
		s.find(Problem, largeTransferLost, "Packets of full size pass, so the MTU is right, but %v did not within %v. Bursts are dropped on the way, or the link or the server is overloaded.", n, r.Timeout).
			fix("See whether retries or drops grow. RoCE needs flow control on every hop", "rdma statistic show", "ethtool -S "+Quote(r.via.name)).
			fix(waitLonger, r.longerTimeoutCommand())
	}
}
