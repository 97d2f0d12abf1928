package oncrpc

import (
	"github.com/nfsrdma/nfsrdma/xdr"
)

// A Program is one version of an RPC program.
type Program struct {
	Name    string
	Number  ProgramNumber
	Version Version
	// Procedures is indexed by procedure number.
	Procedures []Procedure
}

// A Procedure declares what a transport must know before it runs a call. It has
// either a Handler, or NewTask. With neither, the answer is PROC_UNAVAIL.
type Procedure struct {
	// Name is for logs and metrics.
	Name string
	// Cached says that the procedure is not idempotent: a retransmission gets
	// the first reply, and does not run. It cannot have a bulk result.
	Cached bool

	// Handler runs the call.
	Handler Handler
	// MaxResults is the size of the largest [Reply.Results].
	MaxResults int
	// Room, if set, replaces MaxResults for a procedure that has a bulk result,
	// or whose largest reply depends on its arguments. args is unchecked.
	Room func(args []byte) Room
	// BulkArg, if set, declares a bulk argument, and returns the offset of its
	// length word in the unchecked args. A chunk at any other position is
	// refused before the call runs (RFC 8166, 6.1).
	BulkArg func(args []byte) (offset int, ok bool)
	// Inline is as in [Plan].
	Inline bool

	// NewTask replaces the five fields above, for a procedure that parses its
	// arguments once and plans each call by them.
	NewTask func() Task
}

// Null is procedure 0 of every program: it takes and returns nothing.
func Null() Procedure {
	return Procedure{Name: "NULL", Inline: true, Handler: HandlerFunc(func(*Call, *Reply) error { return nil })}
}

// A Task holds one call's state, from its parsed arguments to its results. It is
// reused for call after call, so that a call allocates nothing.
type Task interface {
	// Plan parses [Call.Args], up to the length word of a bulk argument. It sees a
	// connection's calls in the order of their arrival, unless they use Kerberos,
	// and must not block. Its error is the answer.
	//
	// A call that has waited for a cap is released, and planned again.
	//
	// Args may be only the start of a large call on TCP. Unless a bulk argument begins
	// there, the task is released, and the call is planned anew once it is complete.
	Plan(*Call) (Plan, error)
	// ServeRPC runs the call, unless it is answered otherwise or its connection fails.
	Handler
	// Release follows each Plan, and must not block.
	Release()
}

// Room is the most that each part of a [Reply] can take, in bytes.
type Room struct {
	Results, Bulk, Tail int
}

// A Plan says what a call needs, and where it runs.
type Plan struct {
	Room Room
	// BulkAt is where in [Call.Args] the length word of the bulk argument ends, or zero.
	BulkAt int

	// TurnAway, if set, becomes [Call.TurnedAway] at once, so that nothing is borrowed or pulled.
	TurnAway error

	// Inline says that the handler never blocks. A small call then runs on the goroutine
	// that receives, which saves a hand-off and lets replies share a system call.
	Inline bool
	// Cache, if set, may answer a small call on that goroutine, in place of the handler.
	// A [Procedure.Cached] call, or one with a bulk argument, has no use for it.
	Cache Cache

	// Volume, if not zero, names what the handler may hang on, such as a disk. The calls
	// of one volume get only a part of the credits, the memory and the threads, so that
	// other calls go on. The rest wait in order, or are [Call.TurnedAway] if it does hang.
	Volume Volume
	// Window, if not zero, is how many calls the connection may have at once by the program's own
	// rules. If that is fewer than its credits, a volume gets its part of those.
	Window int
	// Share says whose call it is, so that users get fair shares of the server.
	Share Share
	// Worker, if set, may run the handler in place of a new goroutine.
	Worker Worker
}

// A Volume is a value of [Plan.Volume]. A program has a bounded number of them.
type Volume uint64

// A Cache answers calls from memory.
type Cache interface {
	// Answer fills in the reply, or reports false. It neither blocks nor changes anything.
	Answer(*Call, *Reply) bool
}

// A Worker runs handlers, perhaps one after another or on a thread of its own.
type Worker interface {
	// Go has run called once, or reports false. It must not block. run blocks only in
	// the handler, or to wait for an earlier copy of the same call.
	Go(run func()) bool
}

// Tasks returns p.NewTask, or its equivalent for p.Handler. It is nil if p has neither.
func (p Procedure) Tasks() func() Task {
	if p.NewTask != nil || p.Handler == nil {
		return p.NewTask
	}
	return func() Task { return handlerTask{&p} }
}

// A handlerTask plans calls by a procedure's declarations.
type handlerTask struct{ *Procedure }

func (t handlerTask) Plan(call *Call) (Plan, error) {
	plan := Plan{Room: Room{Results: t.MaxResults}, Inline: t.Inline}
	if t.Room != nil {
		plan.Room = t.Room(call.Args)
	}
	if t.BulkArg != nil {
		offset, ok := t.BulkArg(call.Args)
		if !ok || offset < 0 {
			return plan, GarbageArgs
		}
		plan.BulkAt = offset + xdr.Unit
	}
	return plan, nil
}

func (t handlerTask) ServeRPC(call *Call, reply *Reply) error { return t.Handler.ServeRPC(call, reply) }

func (handlerTask) Release() {}
