//go:build e2e

package e2e

import (
	"debug/elf"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"testing"

	"github.com/nfsrdma/nfsrdma/e2e/internal/sandbox"
)

// onHost runs a script in the checkout, with a new directory as $1. Guests see that
// directory too.
func onHost(script string, args ...string) (dir, output string, err error) {
	if dir, err = os.MkdirTemp(sandbox.Dir(), "install-"); err != nil {
		return "", "", err
	}
	cmd := exec.Command("sh", append([]string{"-ec", `chmod 755 "$1"; ` + script, "sh", dir}, args...)...)
	cmd.Dir = ".."
	cmd.Env = append(os.Environ(), "GOPROXY=off", "GIT_CONFIG_GLOBAL=/dev/null", "MAKEFLAGS=")
	out, err := cmd.CombinedOutput()
	if err != nil {
		err = fmt.Errorf("%s: %w\n%s", script, err, out)
	}
	return dir, string(out), err
}

const firstVersion, secondVersion = "1.0.0", "1.0.1"

// Each of these returns a directory or a file that is made once.
var (
	firstRelease  = sync.OnceValues(func() (string, error) { return makeDist("VERSION=" + firstVersion) })
	secondRelease = sync.OnceValues(func() (string, error) {
		parts := "PARTS=deb"
		if long() {
			parts += " rpm"
		}
		return makeDist("VERSION="+secondVersion, parts)
	})

	// published has the repository origin.git, with the checkout's files as they are
	// now, and a clone of it.
	published = sync.OnceValues(func() (string, error) {
		dir, _, err := onHost(`
			git init -q --bare -b main "$1/origin.git"
			git --git-dir="$1/origin.git" --work-tree=. add -A
			git --git-dir="$1/origin.git" --work-tree=. -c user.name=test -c user.email=test@example.com commit -qm test
			git clone -q "file://$1/origin.git" "$1/clone"`)
		return dir, err
	})
	goInstalled = sync.OnceValues(func() (string, error) {
		repository, err := published()
		if err != nil {
			return "", err
		}
		dir, _, err := onHost(`cd "$2/clone"; GOBIN="$1" go install -tags verbs ./cmd/nfsrdmad`, repository)
		return filepath.Join(dir, "nfsrdmad"), err
	})
)

func makeDist(variables ...string) (string, error) {
	if !long() {
		variables = append(variables, "BUILDFLAGS=") // with -trimpath, no compiled package could be used again
	}
	dir, _, err := onHost(`
		make -sq nfpm || { echo "nfpm needs the network, so run 'make nfpm' first"; exit 1; }
		dir=$1; shift
		make dist DIST="$dir" "$@"`, variables...)
	return dir, err
}

// checkReleaseFiles looks at what no guest runs.
func checkReleaseFiles(t *testing.T) {
	release, err := firstRelease()
	if err != nil {
		t.Fatal(err)
	}
	inRelease := func(script string) string {
		_, out, err := onHost(`cd "$2"; `+script, release)
		if err != nil {
			t.Fatal(err)
		}
		return out
	}
	if out := inRelease(`sha256sum -c SHA256SUMS`); strings.Count(out, ": OK") != 5 {
		t.Errorf("there should be three binaries and two packages:\n%s", out)
	}
	for arch, machine := range map[string]elf.Machine{"amd64": elf.EM_X86_64, "arm64": elf.EM_AARCH64} {
		f, err := elf.Open(staticBinary(release, arch))
		if err != nil {
			t.Fatal(err)
		}
		if dynamic := slices.ContainsFunc(f.Progs, func(p *elf.Prog) bool { return p.Type == elf.PT_INTERP }); dynamic || f.Machine != machine {
			t.Errorf("the binary for %s is for %v; dynamic: %v", arch, f.Machine, dynamic)
		}
		f.Close()
	}
	if out := inRelease(`./nfsrdmad-linux-amd64-verbs version`); !strings.Contains(out, " "+firstVersion+" ") || !strings.Contains(out, "verbs") || !strings.Contains(out, "krb5p") {
		t.Errorf("the verbs build says %q", out)
	}

	for _, listing := range []string{`dpkg-deb -c *.deb`, `rpm --dbpath "$1" -qpl *.rpm`} {
		files := inRelease(listing)
		for _, name := range []string{
			"/usr/bin/nfsrdmad", "/lib/systemd/system/nfsrdmad.service", "/etc/default/nfsrdmad", "/man8/nfsrdmad.8.gz",
			"/man8/nfsrdmad-serve.8.gz", "/bash-completion/completions/nfsrdmad", "/nfsrdmad.fish", "/_nfsrdmad", "/copyright",
		} {
			if !strings.Contains(files, name+"\n") {
				t.Errorf("%s lacks %s", listing, name)
			}
		}
		if strings.Contains(files, "/var/") {
			t.Errorf("%s: a package that owns the state would remove it:\n%s", listing, files)
		}
	}
	out := inRelease(`dpkg-deb -x *.deb "$1"; PATH="$1/usr/bin:$PATH"
		bash -c '_get_comp_words_by_ref() { cur=--rdma-p words=(nfsrdmad serve --rdma-p) cword=2; }
			. "$0"; __start_nfsrdmad; echo "${COMPREPLY[@]}"' "$1/usr/share/bash-completion/completions/nfsrdmad" 2>/dev/null`)
	if out != "--rdma-port\n" {
		t.Errorf("bash completes 'nfsrdmad serve --rdma-p' to %q", out)
	}
}

// checkLibrary has the example get this module as any other would: by its import
// path, from git, with no replace directive.
func checkLibrary(t *testing.T) {
	repository, err := published()
	if err != nil {
		t.Fatal(err)
	}
	_, out, err := onHost(`
		cp examples/checksum/*.go "$1"
		cd "$1"
		export GOPROXY="file://$(go env GOMODCACHE)/cache/download" GOMODCACHE="$1/.modules" GOPRIVATE="$3" GOSUMDB=off GOFLAGS=-modcacherw
		export GIT_CONFIG_COUNT=1 GIT_CONFIG_KEY_0="url.file://$2/origin.git.insteadOf" GIT_CONFIG_VALUE_0="https://$3"
		go mod init example.com/checksum
		go get "$3/svcrdma@main"
		go test -v .`, repository, sandbox.Module)
	if err != nil || !strings.Contains(out, "--- PASS: TestSum") {
		t.Errorf("%v\n%s", err, out)
	}
}
