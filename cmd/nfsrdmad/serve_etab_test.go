package main

import (
	"context"
	"encoding/json"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/nfsrdma/nfsrdma/internal/client"
	"github.com/nfsrdma/nfsrdma/internal/ops/admin"
	"github.com/nfsrdma/nfsrdma/internal/ops/doctor"
	"github.com/nfsrdma/nfsrdma/internal/testing/servertest"
	"github.com/nfsrdma/nfsrdma/internal/testing/wait"
)

// replaceFile changes a file as exportfs does.
func replaceFile(t *testing.T, file, text string) {
	t.Helper()
	writeFile(t, file+".tmp", text)
	servertest.Must(t, os.Rename(file+".tmp", file))
}

// tryMount mounts from this process, which takes less time than the server needs to notice a change.
func (s *server) tryMount(ctx context.Context, dir string) error {
	u, err := client.ParseURL(s.tcpURL(dir))
	if err != nil {
		return err
	}
	v, err := client.Open(ctx, u, client.Config{})
	if err == nil {
		v.Close()
	}
	return err
}

// awaitStatus waits until the status has text, or lacks it.
func (s *server) awaitStatus(t *testing.T, has bool, text string) {
	t.Helper()
	wait.NoError(t, func() error {
		if out := succeeds(t, "status", "--state-dir", s.stateDir); strings.Contains(out, text) != has {
			return fmt.Errorf("waiting on %q in:\n%s", text, out)
		}
		return nil
	})
}

func TestEtabIsFollowed(t *testing.T) {
	etab := filepath.Join(t.TempDir(), "etab")
	s := startServer(t, "--etab", etab)
	var dir string
	for range 10 {
		dir = openDir(t)
		replaceFile(t, etab, dir+"\t127.0.0.1(rw,insecure)\n")
		servertest.Must(t, s.tryMount(t.Context(), dir))
	}

	replaceFile(t, etab, dir+"\t192.0.2.1(rw,nonsense)\n")
	s.awaitStatus(t, true, `problem: the table of exportfs is rejected, and the exports stay as they were: `+etab+`:1: unknown option "nonsense"`)
	fails(t, []string{"reload", "--state-dir", s.stateDir}, "stay as they were", etab+":1")
	servertest.Must(t, os.Remove(etab))
	s.awaitStatus(t, true, "no such file")
	servertest.Must(t, s.tryMount(t.Context(), dir))

	replaceFile(t, etab, "")
	s.log.Await(t, `"exports":0.*"reloaded"`)
	s.awaitStatus(t, false, "problem:")
	if s.tryMount(t.Context(), dir) == nil {
		t.Error("the export is still served")
	}
}

func TestEtabTakesThePlaceOfOtherExports(t *testing.T) {
	dir := t.TempDir()
	fails(t, serveArgs(t.TempDir(), dir, "--etab", dir+"/etab"), "takes the place of DIR")
	fails(t, serveArgs(t.TempDir(), "--exports", dir+"/exports", "--etab", dir+"/etab"), "takes the place of DIR")
	fails(t, serveArgs(t.TempDir(), "--etab", dir+"/absent/etab"), dir+"/absent/etab")
	// The package's unit always gives --exports.
	t.Setenv("NFSRDMAD_ETAB", dir+"/etab")
	writeFile(t, dir+"/etab", dir+"\t127.0.0.1(rw)\n")
	startServer(t, "--exports", dir+"/exports").awaitStatus(t, true, dir+"  127.0.0.1")
}

func TestStatusAndDoctorTellOfUnappliedFilesAndMissingDisks(t *testing.T) {
	first, second, file := openDir(t), openDir(t), filepath.Join(t.TempDir(), "exports")
	writeFile(t, file, first+" 127.0.0.1(rw)\n")
	s := startServer(t, "--exports", file, "--backend", "off")
	finds := func(id doctor.ID) bool {
		out, _ := program(t, "doctor", "--json", "--portmap", "off", "--state-dir", s.stateDir).Output() // a problem sets the status
		return strings.Contains(string(out), `"`+string(id)+`"`)
	}
	s.awaitStatus(t, false, "differs")
	writeFile(t, file, second+" 127.0.0.1(rw)\n")
	s.awaitStatus(t, true, fmt.Sprintf("note: %s differs from what is served: it adds %s; it lacks %s; 'nfsrdmad reload'", file, second, first))
	if !finds("exports-unapplied") {
		t.Error("doctor does not tell")
	}
	succeeds(t, "reload", "--state-dir", s.stateDir)
	s.awaitStatus(t, false, "differs")

	servertest.Must(t, os.Remove(second))
	problem := "the export " + second + " is missing: there is no such directory"
	s.awaitStatus(t, true, "problem: "+problem)
	s.log.Await(t, "no such directory.*export is missing, and its clients wait")
	var status admin.Status
	servertest.Must(t, json.Unmarshal([]byte(succeeds(t, "status", "--json", "--state-dir", s.stateDir)), &status))
	if status.Exports[0].Condition != "missing" || !slices.Equal(status.Problems, []string{problem}) {
		t.Errorf("got %+v", status)
	}
	if !finds("export-missing") || finds("server-degraded") || finds("exports-unapplied") {
		t.Error("doctor does not name just the missing export")
	}
	servertest.Must(t, os.Mkdir(second, 0o777))
	s.awaitStatus(t, false, "problem:")
}
