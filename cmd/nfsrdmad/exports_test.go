package main

import (
	"context"
	"errors"
	"fmt"
	"net/netip"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/nfsrdma/nfsrdma/internal/export/exports"
)

// labResolver knows two hosts, and cannot answer for 10.9.9.9.
type labResolver struct{}

func (labResolver) Addresses(_ context.Context, host string) ([]netip.Addr, error) {
	switch strings.TrimSuffix(host, ".") {
	case "gpu01.lab":
		return []netip.Addr{netip.MustParseAddr("10.0.0.1")}, nil
	case "twice.lab":
		return []netip.Addr{netip.MustParseAddr("10.0.0.2"), netip.MustParseAddr("10.1.0.2")}, nil
	}
	return nil, exports.ErrNoSuchName
}

func (labResolver) Names(_ context.Context, addr netip.Addr) ([]string, error) {
	switch addr.String() {
	case "10.0.0.1":
		return []string{"gpu01.lab."}, nil
	case "10.9.9.9":
		return nil, errors.New("timed out")
	}
	return nil, exports.ErrNoSuchName
}

func (labResolver) Netgroup(context.Context, string) ([]string, error) {
	return nil, exports.ErrNoSuchName
}

func TestExportsCommands(t *testing.T) {
	const lab = "$R *(all_squash,insecure) gpu*(rw,no_root_squash)\n$R/sub 10.1.0.0/16(rw,fsid=7)\n"
	for name, tc := range map[string]struct{ file, args, out, err string }{
		"check": {lab, "check $F", `$R  NFSv4 path $R
    gpu*  rw,sync,secure,no_root_squash
    *     ro,sync,insecure,root_squash,all_squash
$R/sub  fsid=7  NFSv4 path $R/sub
    10.1.0.0/16  rw,sync,secure,root_squash
`, ""},
		"check beside a root": {"$R *\n$R/sub *(fsid=0)", "check $F", `$R  NFSv3 only: outside the export with fsid=0
    *  ro,sync,secure,root_squash
$R/sub  fsid=0  NFSv4 path /
    *  ro,sync,secure,root_squash
`, ""},
		"explain beneath a root": {"$R *(fsid=0,insecure)", "explain $F 10.0.0.1 $R/sub", `$R  fsid=0
    $F:1  *  matches
10.0.0.1 may mount $R/sub, by *(ro,sync,insecure,root_squash) at $F:1.
It may only read. Its root acts as user 65534, group 65534.
By NFSv4 the path is /sub.
`, ""},
		"check passes warnings": {"$R typo", "check $F", `$F:1: warning: there is no host named typo
    correct the name, or write the address; if it is part of the path, put the path in double quotes

$R  NFSv4 path $R
    typo  ro,sync,secure,root_squash
`, ""},
		"check fails on an error": {"\n$R *(rww)", "check $F", "$F:2: error: unknown option \"rww\"\n    did you mean rw?\n\n$R\n    *  left out\n", "cannot be served"},
		"check fails on a refusal": {"$R *(xprtsec=tls)", "check $F", `$F:1: not exported: this server cannot honour xprtsec=tls, so each entry that has it is left out
    serve it with the kernel's server, or remove that if plain AUTH_SYS access is acceptable

$R
    *  left out
`, "not all of"},
		"check without a file": {"", "check $R/none", "", "no such file"},
		"check of two files":   {"", "check $F $F", "", "see 'exports check --help'"},
		"explain": {lab, "explain $F 10.0.0.1 $R/sub/x", `$R/sub  fsid=7
    $F:2  10.1.0.0/16  does not match
$R
    $F:1  gpu*  matches
    $F:1  *     matches, but an entry above comes first
10.0.0.1 is named gpu01.lab.
10.0.0.1 may mount $R/sub/x, by gpu*(rw,sync,secure,no_root_squash) at $F:1.
It may read and write. Its root acts as root.
Over TCP it must connect from a port below 1024.
By NFSv4 the path is $R/sub/x.
`, ""},
		"explain a stranger": {lab, "explain $F [2001:db8::1] $R", `$R
    $F:1  gpu*  does not match
    $F:1  *     matches
2001:db8::1 has no name that resolves back to it, so no pattern matches it.
2001:db8::1 may mount $R, by *(ro,sync,insecure,root_squash,all_squash) at $F:1.
It may only read. All its users act as user 65534, group 65534.
By NFSv4 the path is $R.
`, ""},
		"explain a name": {"$R 10.0.0.0/24(insecure)", "explain $F gpu01.lab $R", `gpu01.lab has the address 10.0.0.1.
$R
    $F:1  10.0.0.0/24  matches
10.0.0.1 may mount $R, by 10.0.0.0/24(ro,sync,insecure,root_squash) at $F:1.
It may only read. Its root acts as user 65534, group 65534.
By NFSv4 the path is $R.
`, ""},
		"explain a name of two addresses": {"$R 10.1.0.0/24(insecure)", "explain $F twice.lab $R", `twice.lab has the address 10.0.0.2.
twice.lab has the address 10.1.0.2.
$R
    $F:1  10.1.0.0/24  does not match

$R
    $F:1  10.1.0.0/24  matches
10.1.0.2 may mount $R, by 10.1.0.0/24(ro,sync,insecure,root_squash) at $F:1.
It may only read. Its root acts as user 65534, group 65534.
By NFSv4 the path is $R.
`, "10.0.0.2 may not mount"},
		"explain a refusal": {"$R 10.50.*", "explain $F 10.50.0.1 $R", `$R
    $F:1  10.50.*  does not match
10.50.0.1 has no name that resolves back to it, so no pattern matches it.
$F:1: warning: 10.50.* is a pattern for host names, and matches no address; write 10.50.0.0/16
`, "may not mount"},
		"explain a mistake": {"$R 10.0.0.1(r0) *(rw)", "explain $F 10.0.0.1 $R", `$R
    $F:1  10.0.0.1  may match, but is left out
    $F:1  *         matches
$F:1: error: unknown option "r0"; did you mean ro?
`, "may not mount"},
		"explain a link":          {"$R/sub 10.1.0.0/16", "explain $F 10.0.0.1 $R/link", "$R/link leads to $R/sub.\n$R/sub\n    $F:1  10.1.0.0/16  does not match\n", "may not mount"},
		"explain an outage":       {lab, "explain $F 10.9.9.9 $R", "$R\n    $F:1  gpu*  cannot be looked up\n    $F:1  *     matches\n", "would have to wait"},
		"explain another path":    {lab, "explain $F 10.0.0.1 /elsewhere", "No export contains /elsewhere.\n", "may not mount"},
		"explain an unknown name": {lab, "explain $F gpu02 $R", "", "cannot look up gpu02: no such name"},
		"explain without a host":  {lab, "explain $F $R", "", "is not a host"},
		"explain a relative path": {lab, "explain $F 10.0.0.1 sub", "", "not an absolute path"},
		"explain too little":      {lab, "explain $F", "", "[FILE] HOST PATH"},
	} {
		t.Run(name, func(t *testing.T) {
			root := t.TempDir()
			file := filepath.Join(root, "exports")
			expand := strings.NewReplacer("$R", root, "$F", file).Replace
			if err := errors.Join(os.Symlink("sub", expand("$R/link")), os.Mkdir(expand("$R/sub"), 0o755), os.WriteFile(file, []byte(expand(tc.file)), 0o644)); err != nil {
				t.Fatal(err)
			}
			var out strings.Builder
			cmd := newExportsCommand(exports.Config{Resolver: labResolver{}})
			cmd.SilenceErrors, cmd.SilenceUsage = true, true
			cmd.SetOut(&out)
			cmd.SetArgs(strings.Fields(expand(tc.args)))
			err := cmd.ExecuteContext(t.Context())
			if (err == nil) != (tc.err == "") || err != nil && !strings.Contains(err.Error(), tc.err) {
				t.Errorf("error is %v, want %q", err, tc.err)
			}
			if out.String() != expand(tc.out) {
				t.Errorf("output is\n%s\nwant\n%s", &out, expand(tc.out))
			}
		})
	}
}

// Whatever this host's file holds, and also if it has none.
func TestExportsCommandsDefaultToTheSystemsFile(t *testing.T) {
	run := func(args ...string) string {
		var out strings.Builder
		cmd := newExportsCommand(exports.Config{Resolver: labResolver{}})
		cmd.SilenceErrors, cmd.SilenceUsage = true, true
		cmd.SetOut(&out)
		cmd.SetArgs(args)
		err := cmd.ExecuteContext(t.Context())
		return fmt.Sprint(&out, err)
	}
	for _, args := range [][]string{{"check"}, {"explain", "10.0.0.1", "/data"}} {
		if got, want := run(args...), run(slices.Insert(slices.Clone(args), 1, "/etc/exports")...); got != want {
			t.Errorf("%q gives\n%s\nwant\n%s", args, got, want)
		}
	}
}
