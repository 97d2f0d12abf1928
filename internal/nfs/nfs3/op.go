package nfs3

import (
	"github.com/nfsrdma/nfsrdma/internal/export"
	"github.com/nfsrdma/nfsrdma/internal/nfs/nfsproto"
	"github.com/nfsrdma/nfsrdma/internal/storage/localfs"
	"github.com/nfsrdma/nfsrdma/oncrpc"
	"github.com/nfsrdma/nfsrdma/xdr"
)

// An Op is a procedure whose arguments, of type A, begin with a file handle.
type Op[A any] struct {
	Name   string
	Cached bool
	// Results is the size of its largest results. Attrs is how many optional sets of
	// attributes follow the status of a failure.
	Results, Attrs int
	Use            localfs.Use
	// BulkArg says that the arguments end with the length of a bulk item.
	BulkArg bool
	// Handle, if set, returns the handle of [Request.File] in place of the first.
	Handle func(*A) nfsproto.Handle
	// Plan, if set, fits the plan and [Request.Use] to the arguments.
	Plan func(*Request, *A, *oncrpc.Plan)
	// Cache, if set, is tried first, as an [oncrpc.Cache]. It has no [Request.File].
	Cache func(*Request, *A) bool
	// Run passes the results to [Request.Results].
	Run func(*Request, *A)
}

// A Request is a call that its export has admitted.
type Request struct {
	export.Access
	FS    *localfs.FS
	File  localfs.File
	Use   localfs.Use
	RPC   *oncrpc.Call
	Reply *oncrpc.Reply
	// Results encodes into the reply.
	Results xdr.Codec
}

// parser is a pointer to arguments.
type parser[A any] interface {
	*A
	xdr.Value
}

// Procedure returns op for the exports of p.
func Procedure[A any, P parser[A]](p *export.Policy, op Op[A]) oncrpc.Procedure {
	return oncrpc.Procedure{Name: op.Name, Cached: op.Cached, NewTask: func() oncrpc.Task {
		return &task[A, P]{op: &op, policy: p, Request: Request{FS: p.FS()}}
	}}
}

// A task takes a call through its steps: Plan where it was received, perhaps Answer
// there too, and else Go and ServeRPC once it has its turn and its data.
type task[A any, P parser[A]] struct {
	Request
	op     *Op[A]
	policy *export.Policy
	in     xdr.Codec
	args   A
	plan   oncrpc.Plan
}

func (t *task[A, P]) Plan(call *oncrpc.Call) (oncrpc.Plan, error) {
	t.in, t.args = xdr.Decoding(call.Args), *new(A)
	if P(&t.args).XDR(&t.in); t.in.Decoder.Err() != nil {
		return oncrpc.Plan{}, oncrpc.GarbageArgs
	}
	handle := nfsproto.FirstHandle(call.Args)
	if t.op.Handle != nil {
		handle = t.op.Handle(&t.args)
	}
	refusal := t.policy.Check(call, handle, &t.Access)
	t.RPC, t.Use = call, t.op.Use
	t.plan = oncrpc.Plan{Room: oncrpc.Room{Results: t.op.Results}, Volume: t.Volume(), Share: t.Share(), TurnAway: refusal}
	if t.op.BulkArg {
		t.plan.BulkAt = t.in.Decoder.Offset()
	}
	if t.op.Plan != nil {
		t.op.Plan(&t.Request, &t.args, &t.plan)
	}
	if t.Ready() {
		if t.plan.Worker = t; t.op.Cache != nil {
			t.plan.Cache = t
		}
	}
	return t.plan, nil
}

func (t *task[A, P]) Answer(_ *oncrpc.Call, reply *oncrpc.Reply) bool {
	t.Reply, t.Results = reply, xdr.Encoding(reply.Results)
	answered := t.op.Cache(&t.Request, &t.args)
	reply.Results = t.Results.Out
	return answered
}

func (t *task[A, P]) Go(run func()) bool { return t.FS.Go(&t.Call, &t.Handle, t.Use, run) }

func (t *task[A, P]) ServeRPC(call *oncrpc.Call, reply *oncrpc.Reply) error {
	if call.TurnedAway == nil {
		call.TurnedAway = t.Await()
	}
	err := call.TurnedAway
	if err == nil {
		t.File, err = t.FS.OpenOnce(&t.Call, &t.Handle)
	}
	if err != nil {
		reply.Results = xdr.AppendUint32(reply.Results, t.Status(err))
		for range t.op.Attrs {
			reply.Results = xdr.AppendBool(reply.Results, false)
		}
		return nil
	}
	defer t.File.Close()
	t.Reply, t.Results = reply, xdr.Encoding(reply.Results)
	t.op.Run(&t.Request, &t.args)
	reply.Results = t.Results.Out
	return nil
}

func (t *task[A, P]) Release() { t.File, t.Reply = localfs.File{}, nil }

// Status returns the status that an operation's error has earned.
func (r *Request) Status(err error) nfsproto.Status { return Report(&r.Access, r.Outcome(err)) }
