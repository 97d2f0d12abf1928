package nlm

import (
	"os"
	"syscall"
	"testing"

	"github.com/nfsrdma/nfsrdma/internal/export/exports"
	"github.com/nfsrdma/nfsrdma/internal/nfs/nsm"
	"github.com/nfsrdma/nfsrdma/oncrpc"
)

// ownedBy returns p on a new socket that belongs to uid.
func (w *world) ownedBy(uid int, p process, transport oncrpc.Transport) *process {
	conn := w.dial(p.Host, transport)
	raw, err := conn.(syscall.Conn).SyscallConn()
	must(w.tb, err)
	must(w.tb, raw.Control(func(fd uintptr) { must(w.tb, syscall.Fchown(int(fd), uid, -1)) }))
	p.rpc, p.cred.UID = oncrpc.NewClient(conn, oncrpc.ClientConfig{}), oncrpc.UID(uid)
	w.tb.Cleanup(func() { p.rpc.Close() })
	return &p
}

func TestALocalUserCannotRestartThisHost(t *testing.T) {
	if os.Geteuid() != 0 {
		t.Skip("only root can give a socket to another user")
	}
	for name, announce := range map[string]func(*world, *process){
		"FREE_ALL": func(_ *world, p *process) { p.send(procFreeAll) },
		"SM_NOTIFY": func(w *world, p *process) {
			header := oncrpc.CallHeader{Program: nsm.ProgramNumber, Version: nsm.Version, Procedure: 6}
			must(w.tb, p.rpc.Do(w.tb.Context(), &oncrpc.Request{CallHeader: header, Args: p.encode(procFreeAll)}, new(oncrpc.Reply)))
		},
		"LOCK": func(_ *world, p *process) {
			p.do(procLock, granted)
			p.do(procUnlock, granted)
		},
	} {
		for _, transport := range []oncrpc.Transport{oncrpc.TCP, oncrpc.UDP} {
			t.Run(name+"/"+transport.String(), func(t *testing.T) {
				w := newWorld(t, trusting)
				restarted := *w.process(0, oncrpc.TCP)
				other := w.create("g", 0o666)
				table, err := exports.ForDirectory(w.Path("a"), exports.DirectoryOptions{NoRootSquash: true})
				must(t, err)
				must(t, w.Policy.SetTable(table))
				restarted.do(procLock, granted)
				restarted.state, restarted.handle = restarted.state+2, other
				announce(w, w.ownedBy(1234, restarted, transport))
				w.expect("node0 exclusive")
				announce(w, w.ownedBy(0, restarted, transport))
				w.expect()
			})
		}
	}
}
