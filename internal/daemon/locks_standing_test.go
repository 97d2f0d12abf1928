package daemon

import (
	"cmp"
	"log/slog"
	"regexp"
	"strings"
	"testing"

	"github.com/nfsrdma/nfsrdma/internal/export"
	"github.com/nfsrdma/nfsrdma/internal/export/exporttest"
	"github.com/nfsrdma/nfsrdma/internal/nfs/nlm"
	"github.com/nfsrdma/nfsrdma/internal/nfs/nsm"
	"github.com/nfsrdma/nfsrdma/internal/nfs/portmap"
	"github.com/nfsrdma/nfsrdma/oncrpc"
)

func TestLockStanding(t *testing.T) {
	for name, c := range map[string]struct {
		status        portmap.Status
		problem, note string
	}{
		"registered":        {status: portmap.Status{Mode: portmap.Registered}},
		"unprivileged":      {status: portmap.Status{Unprivileged: true}, note: "clients cannot take file locks.*run as root or start rpcbind"},
		"not listed":        {problem: "clients cannot take file locks.*does not list this server"},
		"lockd has entry":   {status: portmap.Status{Mode: portmap.Registered, Unlisted: []oncrpc.ProgramNumber{nlm.ProgramNumber}}, problem: "this host's own has the entry"},
		"statd has notices": {status: portmap.Status{Mode: portmap.Registered, Unlisted: []oncrpc.ProgramNumber{nsm.ProgramNumber}}, note: "rpc.statd gets the clients' restart notices"},
	} {
		t.Run(name, func(t *testing.T) {
			d := Server{rdma: &rdmaService{choice: BackendOff}, locks: &lockService{log: slog.New(slog.DiscardHandler)}}
			d.policy = exporttest.NewSite(t, "$D/a *", export.Config{}).Policy
			d.fs = d.policy.FS()
			d.locks.update(standingOf(c.status))
			if got := strings.Join(d.problems(), " "); !regexp.MustCompile(cmp.Or(c.problem, "^$")).MatchString(got) {
				t.Errorf("the problems are %q, want %q", got, c.problem)
			}
			if got := strings.Join(d.locks.notes(), " "); !regexp.MustCompile(cmp.Or(c.note, "^$")).MatchString(got) {
				t.Errorf("the notes are %q, want %q", got, c.note)
			}
			if got := d.locks.available(); got == (c.problem != "" || c.status.Unprivileged) {
				t.Errorf("available gives %v", got)
			}
		})
	}
}
