package main

import (
	"errors"
	"fmt"
	"log/slog"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/spf13/cobra"
)

func TestNFSConf(t *testing.T) {
	const (
		all      = "[mountd]\nmanage-gids=y\nport=20048\n[nfsd]\nport=3049\nrdma=y\nrdma-port=30049\ngrace-time=15\nvers3=y\nvers4=n\n"
		applied  = "manage-gids=true mount-port=20048 tcp-port=3049 rdma-port=30049 grace-period=15s nfs-versions=3"
		defaults = "manage-gids=false tcp-port=2049 rdma-port=20049 nfs-versions=3,4.1,4.2 lease-time=45s"
		own      = "--exports $R/etc/exports"
	)
	type files = map[string]string
	conf := func(text string) files { return files{"etc/nfs.conf": text} }
	for name, tc := range map[string]struct {
		files                  files
		args, environment      string
		flags, warning, refuse string
	}{
		"the host's exports": {files: conf(all), args: own, flags: applied},
		"by another name":    {files: conf(all), args: "--exports $R/link", flags: applied},
		"other exports":      {files: conf(all + "vers3=n"), args: "--exports $R/exports", flags: defaults + " mount-port=0"},
		"a directory":        {files: conf(all), flags: defaults},
		"no nfs.conf":        {args: own, flags: defaults},
		"flags win":          {files: conf(all), args: own + " --manage-gids=false --tcp-port 2049", flags: "manage-gids=false tcp-port=2049 mount-port=20048"},
		"variables win":      {files: conf(all), args: own, environment: "NFSRDMAD_MOUNT_PORT", flags: "mount-port=7 manage-gids=true"},
		"nfs.conf.d": {files: files{
			"etc/nfs.conf": all, "etc/nfs.conf.d/9-a.conf": "[nfsd]\nport=9\ngrace-time=9", "etc/nfs.conf.d/10-b.conf": "[nfsd]\nport=10",
			"etc/nfs.conf.d/z.conf.bak": "[nfsd]\nport=11", "usr/etc/nfs.conf": "[nfsd]\nudp=y",
		}, args: own, flags: "tcp-port=10 grace-period=9s manage-gids=true"},
		"the vendor's file": {files: files{"usr/etc/nfs.conf": all}, args: own, flags: applied},
		"zero is default":   {files: conf("[nfsd]\nport=0\nrdma=n\ngrace-time=0"), args: own, flags: defaults},
		"old spellings":     {files: conf("[nfsd]\nport=nfs\nrdma=30049"), args: own, flags: "tcp-port=2049 rdma-port=30049"},
		"a bad port":        {files: conf("[nfsd]\nport=70000"), args: own, flags: defaults, warning: "nfs.conf:2: \\\"70000\\\" is ignored; give a port"},
		"a bad switch":      {files: conf("[mountd]\nmanage-gids=si"), args: own, flags: defaults, warning: "write y or n"},
		"a bad time":        {files: conf(all + "grace-time=1m"), args: own, flags: "manage-gids=true", warning: "seconds"},
		"a bad line":        {files: conf(all + "oops"), args: own, flags: applied, warning: "is not a setting"},
		"host":              {files: conf("[nfsd]\nhost=192.0.2.1"), args: own, flags: defaults, warning: "--listen"},
		"UDP":               {files: conf("[nfsd]\nudp=y"), args: own, flags: defaults, warning: "not served on UDP"},
		"no TCP":            {files: conf("[nfsd]\ntcp=n"), args: own, flags: defaults, warning: "TCP is always served"},
		"no NFSv3":          {files: conf("[nfsd]\nvers3=n"), args: own, flags: "nfs-versions=4.1,4.2"},
		"no 4.2":            {files: conf("[nfsd]\nvers4=y\nvers4.0=n\nvers4.2=n\nlease-time=20"), args: own, flags: "nfs-versions=3,4.1 lease-time=20s"},
		"vers4 comes first": {files: conf("[nfsd]\nvers4=n\nvers4.0=y\nvers4.1=y"), args: own, flags: "nfs-versions=3"},
		"4.0":               {files: conf("[nfsd]\nvers4.0=y"), args: own, flags: defaults, warning: "4.0 is not served"},
		"a short lease":     {files: conf("[nfsd]\nlease-time=5"), args: own, flags: defaults, warning: "from 10 to 3600"},
		"no version":        {files: conf("[nfsd]\nvers3=n\nvers4=n"), args: own, refuse: "nfs.conf:3: every version"},
		"versions by flag":  {files: conf("[nfsd]\nvers3=n\nvers4=n"), args: own + " --nfs-versions 4.2", flags: "nfs-versions=4.2"},
		"rootdir":           {files: conf("[exports]\nrootdir=/export"), args: own, refuse: "nfs.conf:2 puts the exports beneath /export"},
	} {
		t.Run(name, func(t *testing.T) {
			root := t.TempDir()
			err := errors.Join(os.MkdirAll(root+"/etc/nfs.conf.d", 0o755), os.MkdirAll(root+"/usr/etc", 0o755), os.Symlink("etc/exports", root+"/link"))
			writeFile(t, root+"/etc/exports", "")
			writeFile(t, root+"/exports", "")
			for file, text := range tc.files {
				writeFile(t, filepath.Join(root, file), text)
			}
			if tc.environment != "" {
				t.Setenv(tc.environment, "7")
			}
			var o serveOptions
			cmd := new(cobra.Command)
			o.register(cmd)
			if err := errors.Join(err, cmd.ParseFlags(strings.Fields(strings.ReplaceAll(tc.args, "$R", root))), applyEnvironment(cmd, nil)); err != nil {
				t.Fatal(err)
			}

			var log strings.Builder
			o.Logger = slog.New(slog.NewTextHandler(&log, &slog.HandlerOptions{Level: slog.LevelWarn}))
			err = o.applyNFSConf(root)
			if (err == nil) != (tc.refuse == "") || !strings.Contains(fmt.Sprint(err), tc.refuse) {
				t.Errorf("the error is %v, want %q", err, tc.refuse)
			}
			if (log.Len() == 0) != (tc.warning == "") || !strings.Contains(log.String(), tc.warning) {
				t.Errorf("the warnings are %q, want %q", &log, tc.warning)
			}
			for setting := range strings.FieldsSeq(tc.flags) {
				flag, want, _ := strings.Cut(setting, "=")
				if got := cmd.Flag(flag).Value.String(); got != want {
					t.Errorf("--%s is %s, want %s", flag, got, want)
				}
			}
		})
	}
}
