package nlm

import (
	"errors"
	"testing"

	"github.com/nfsrdma/nfsrdma/internal/testing/direct"
	"github.com/nfsrdma/nfsrdma/oncrpc"
)

func TestPanicInAMessageCostsOnlyItsAnswer(t *testing.T) {
	w := newWorld(t, "$D/a *(rw,insecure)")
	p := w.process(0, oncrpc.TCP)
	broken, call := &request{manager: w.manager, op: operations[procLock], isMessage: true}, w.callOf(p, 1, procLock+asMessage)
	broken.op.run = func(*Manager, *request) error { panic("on purpose") }
	mux := oncrpc.NewMux(oncrpc.Program{Number: ProgramNumber, Version: Version, Procedures: []oncrpc.Procedure{
		procLock + asMessage: {NewTask: func() oncrpc.Task { return broken }},
	}})
	if _, _, err := direct.Dial(t.Context(), mux, call.Origin).Call(append(call.Append(nil), call.Args...)); !errors.Is(err, oncrpc.SystemErr) {
		t.Fatal(err)
	}

	p.message(procLock, granted) // the same owner, so it comes after
	if w.manager.Close(); mux.Stats().Panics != 1 || len(w.manager.messages) != 0 {
		t.Errorf("%d panics were counted, and %d messages are left", mux.Stats().Panics, len(w.manager.messages))
	}
}
