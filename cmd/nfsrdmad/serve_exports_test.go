package main

import (
	"io"
	"net/http"
	"os"
	"path/filepath"
	"strings"
	"testing"
)

func TestServerStartsDespiteMistakes(t *testing.T) {
	a, b, c, file := openDir(t), openDir(t), openDir(t), filepath.Join(t.TempDir(), "exports")
	text := strings.NewReplacer("/a", a, "/b", b, "/c", c, "rw", "rw,insecure").Replace(`/a 127.0.0.0/24(rw)
/b 127.0.0.0/24(rw) [fd00(rw) 10(rw)
/c *(rw,no_root_sqash)
`)
	writeFile(t, file, text)
	s := startServer(t, "--exports", file, "--metrics", "127.0.0.1:0")
	succeeds(t, "ls", s.tcpURL(a))
	succeeds(t, "ls", s.rdmaURL(b))
	fails(t, []string{"ls", s.tcpURL(c)})
	s.log.Await(t, b+`.*\[fd00 10.*left out`)
	s.log.Await(t, c+`.*left out`)
	wantMatches(t, succeeds(t, "status", "--state-dir", s.stateDir), `^LEFT OUT.*\n`+b+` +\[fd00 .*:2: .*\n`+b+` +10 .*\n`+c+` +\* .*:3: unknown option`)
	wantMatches(t, s.scrape(t), `^nfsrdmad_export_entries_left_out 3$`, `^nfsrdmad_exports 2$`, `^nfsrdmad_healthy 1$`)
	if err := program(t, "exports", "check", file).Run(); err == nil {
		t.Error("exports check passes")
	}

	writeFile(t, file, c+" *(rw,no_root_sqash)\n")
	fails(t, []string{"reload", "--state-dir", s.stateDir}, "stay as they were")
	succeeds(t, "ls", s.tcpURL(a))

	writeFile(t, file, c+" *(rw,insecure)\n")
	succeeds(t, "reload", "--state-dir", s.stateDir)
	succeeds(t, "ls", s.tcpURL(c))
	wantMatches(t, s.scrape(t), `^nfsrdmad_export_entries_left_out 0$`)
}

func (s *server) scrape(t *testing.T) string {
	t.Helper()
	response, err := http.Get("http://" + s.log.Await(t, `"address":"(\S+?)".*serving metrics`)[1] + "/metrics")
	if err != nil {
		t.Fatal(err)
	}
	defer response.Body.Close()
	body, err := io.ReadAll(response.Body)
	if err != nil {
		t.Fatal(err)
	}
	return string(body)
}

func TestServerStartsDespiteAnUnreadableFile(t *testing.T) {
	dir, file := openDir(t), filepath.Join(t.TempDir(), "exports")
	writeFile(t, file, dir+" 127.0.0.1(rw,insecure)\n")
	if err := os.Mkdir(file+".d", 0o755); err != nil {
		t.Fatal(err)
	}
	if err := os.Symlink("gone", file+".d/zfs.exports"); err != nil {
		t.Fatal(err)
	}
	s := startServer(t, "--exports", file)
	succeeds(t, "ls", s.tcpURL(dir))
	s.log.Await(t, `zfs.exports.*cannot be read`)
}
