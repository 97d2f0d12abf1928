package nfs4state

import (
	"bytes"
	"errors"
	"maps"
	"net/netip"
	"os"
	"slices"
	"testing"
	"time"

	"github.com/nfsrdma/nfsrdma/internal/export/exporttest"
	"github.com/nfsrdma/nfsrdma/internal/storage/state"
	"github.com/nfsrdma/nfsrdma/oncrpc"
)

var gpu1 = recordKey{identity: identity{host{netip.MustParseAddr("192.0.2.2"), true}, "Linux NFSv4.2 gpu1", netip.MustParseAddr("192.0.2.1"), oncrpc.RDMA}}

// fixture returns a state directory with the files of version 1, which edit may change.
func fixture(t *testing.T, edit func(name string, content []byte) []byte) *state.Dir {
	dir, err := state.Open(t.TempDir())
	exporttest.Must(t, err)
	t.Cleanup(func() { dir.Close() })
	for _, name := range []string{RecordName, journalName} {
		content, err := os.ReadFile("testdata/v1/" + name)
		exporttest.Must(t, err)
		exporttest.Must(t, dir.Write(name, edit(name, content)))
	}
	return dir
}

func replacing(file, from, to string) func(string, []byte) []byte {
	return func(name string, content []byte) []byte {
		if name != file {
			return content
		}
		return bytes.Replace(content, []byte(from), []byte(to), 1)
	}
}

func TestVersion1Opens(t *testing.T) {
	dir := fixture(t, replacing("", "", ""))
	list, err := loadClients(dir)
	odd := recordKey{identity{host{addr: netip.MustParseAddr("2001:db8::2")}, "odd \"bytes\" \xff\n", netip.MustParseAddr("2001:db8::1"), oncrpc.TCP}, 1000, "host/odd@LAB"}
	if want := map[recordKey]holdings{gpu1: holdsDelegation, odd: 0}; err != nil || list.lease != 45*time.Second || !maps.Equal(list.clients, want) {
		t.Fatalf("%+v, %v", list, err)
	}
	if got := filesOf(dir, list.clients); !slices.Equal(got, []journalEntry{{gpu1.tag(), 1234, holdsDelegation}}) {
		t.Error(got)
	}
}

func TestClientsThatCannotBeReadStopTheStart(t *testing.T) {
	for want, edits := range map[error][][2]string{
		state.ErrNewer:   {{"clients 1", "clients 2"}},
		state.ErrDamaged: {{"end\n", ""}, {"192.0.2.2", "192.0.2"}, {"rdma p", "udp p"}, {"lease 45", "lease"}, {"holds 1\n", "holds 1\r\n"}},
	} {
		for _, edit := range edits {
			if _, err := loadClients(fixture(t, replacing(RecordName, edit[0], edit[1]))); !errors.Is(err, want) {
				t.Errorf("%q: got %v, want %v", edit, err, want)
			}
		}
	}
}

func TestJournalInDoubtStandsForEveryFile(t *testing.T) {
	for name, edit := range map[string][2]string{
		"another boot": {"closed", "0a1b2c"}, "a later version": {"delegated 1", "delegated 2"}, "cut": {"stranger", ""},
	} {
		dir := fixture(t, replacing(journalName, edit[0], edit[1]))
		if got := filesOf(dir, map[recordKey]holdings{gpu1: holdsDelegation}); !slices.Equal(got, []journalEntry{{gpu1.tag(), anyFile, holdsDelegation}}) {
			t.Errorf("%s: %v", name, got)
		}
	}
}
