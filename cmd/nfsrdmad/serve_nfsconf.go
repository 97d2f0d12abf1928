package main

import (
	"errors"
	"fmt"
	"io/fs"
	"log/slog"
	"net"
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"time"

	"github.com/spf13/pflag"

	"github.com/nfsrdma/nfsrdma/internal/daemon"
	"github.com/nfsrdma/nfsrdma/internal/export/exports"
	"github.com/nfsrdma/nfsrdma/internal/export/nfsconf"
)

// applyNFSConf gives the flags that the command line and the environment have left
// alone their values from nfs.conf, if the server stands in for the kernel's by
// serving the host's own exports. root is "/" outside tests.
func (o *serveOptions) applyNFSConf(root string) error {
	if !o.servesHostExports(root) {
		return nil
	}
	o.IgnoredEtab = filepath.Join(root, exports.HostEtab)
	h := hostSettings{conf: nfsconf.Read(nfsConfFiles(root, o.Logger)...), flags: o.flags, log: o.Logger}
	for _, problem := range h.conf.Problems {
		h.log.Warn(msgNFSConf, "finding", problem)
	}
	if err := h.applyVersions(); err != nil {
		return err
	}
	if s, ok := h.get("exports", "rootdir"); ok && filepath.Clean(s.Value) != "/" {
		return fmt.Errorf("%s puts the exports beneath %s, where nfsrdmad would not look; remove rootdir, and write their full paths", s.Position, s.Value)
	}

	h.apply("manage-gids", "mountd", "manage-gids", switchValue)
	h.apply("grace-period", "nfsd", "grace-time", secondsValue)
	h.apply("lease-time", "nfsd", "lease-time", leaseValue)
	h.apply("tcp-port", "nfsd", "port", portValue)
	h.apply("rdma-port", "nfsd", "rdma-port", portValue)
	if s, ok := h.get("nfsd", "rdma"); ok {
		if _, isSwitch := s.Bool(); !isSwitch { // older files give the port here
			h.apply("rdma-port", "nfsd", "rdma", portValue)
		}
	}
	h.apply("mount-port", "mountd", "port", portValue)
	// Failing that, rpc.mountd takes its port from /etc/services, where Red Hat lists 20048.
	if port, err := portValue(nfsconf.Setting{Value: "mountd"}); err == nil {
		h.set("mount-port", port, "/etc/services")
	}
	h.warnOfTheRest()
	return nil
}

const msgNFSConf = "nfs.conf needs attention"

// sameFile also holds for one name that does not exist.
func sameFile(a, b string) bool {
	a, _ = filepath.Abs(a) // on failure it is empty, and no file
	infoA, errA := os.Stat(a)
	infoB, errB := os.Stat(b)
	return a == b || errA == nil && errB == nil && os.SameFile(infoA, infoB)
}

// nfsConfFiles lists the files in the order of reading. The vendor's count only
// where the host has no nfs.conf of its own.
func nfsConfFiles(root string, log *slog.Logger) (files []string) {
	bases := []string{filepath.Join(root, "etc/nfs.conf")}
	if _, err := os.Stat(bases[0]); errors.Is(err, fs.ErrNotExist) {
		bases = []string{filepath.Join(root, "usr/etc/nfs.conf"), bases[0]}
	}
	for _, base := range bases {
		extra, err := exports.ExtraFiles(base+".d", ".conf")
		if err != nil {
			log.Warn(msgNFSConf, "finding", err.Error())
		}
		files = append(append(files, base), extra...)
	}
	return files
}

// hostSettings carries nfs.conf over to the flags.
type hostSettings struct {
	conf  *nfsconf.Conf
	flags *pflag.FlagSet
	log   *slog.Logger
}

func (h hostSettings) get(section, name string) (nfsconf.Setting, bool) {
	return h.conf.Get(nfsconf.Key{Section: section, Name: name})
}

func (h hostSettings) isSwitched(s nfsconf.Setting, want bool) bool {
	on, ok := s.Bool()
	if !ok {
		h.ignore(s, errNotSwitch)
	}
	return ok && on == want
}

func (h hostSettings) ignore(s nfsconf.Setting, why error) {
	h.log.Warn(msgNFSConf, "finding", fmt.Sprintf("%s: %q is ignored; %v", s.Position, s.Value, why))
}

// apply sets a flag to what convert makes of a setting. "" asks for the default.
func (h hostSettings) apply(flag, section, name string, convert func(nfsconf.Setting) (string, error)) {
	s, ok := h.get(section, name)
	if !ok {
		return
	}
	if value, err := convert(s); err != nil {
		h.ignore(s, err)
	} else if value != "" {
		h.set(flag, value, s.Position)
	}
}

func (h hostSettings) set(flag, value, source string) {
	if !h.flags.Changed(flag) {
		_ = h.flags.Set(flag, value) // the value is checked
		h.log.Info("a setting of the kernel's server applies", "flag", "--"+flag+"="+value, "from", source)
	}
}

// applyVersions leaves out the versions that are turned off. vers4=n holds for every minor one.
func (h hostSettings) applyVersions() error {
	var off []string // the positions
	isOff := func(name string) bool {
		s, ok := h.get("nfsd", name)
		if ok = ok && h.isSwitched(s, false); ok {
			off = append(off, s.Position)
		}
		return ok
	}
	var versions daemon.Versions
	if !isOff("vers3") {
		versions = append(versions, daemon.NFS3)
	}
	if !isOff("vers4") {
		for _, v := range []daemon.Version{daemon.NFS41, daemon.NFS42} {
			if !isOff("vers" + string(v)) {
				versions = append(versions, v)
			}
		}
		if s, ok := h.get("nfsd", "vers4.0"); ok && h.isSwitched(s, true) {
			h.ignore(s, errors.New("NFS 4.0 is not served; clients that lack 4.1 can use 3"))
		}
	}
	switch source := strings.Join(off, ", "); {
	case len(versions) == 0 && !h.flags.Changed("nfs-versions"):
		return fmt.Errorf("%s: every version of NFS that nfsrdmad serves is turned off; turn on vers3, vers4.1 or vers4.2, or give --nfs-versions", source)
	case len(off) > 0:
		h.set("nfs-versions", versions.String(), source)
	}
	return nil
}

// warnOfTheRest names the settings that clients may notice the lack of.
func (h hostSettings) warnOfTheRest() {
	if s, ok := h.get("nfsd", "host"); ok && !h.flags.Changed("listen") {
		h.ignore(s, errors.New("name the addresses with --listen, which also holds for RDMA, MOUNT and locks"))
	}
	if s, ok := h.get("nfsd", "tcp"); ok && h.isSwitched(s, false) {
		h.ignore(s, errors.New("TCP is always served, since MOUNT and locks share its port"))
	}
	if s, ok := h.get("nfsd", "udp"); ok && h.isSwitched(s, true) {
		h.ignore(s, errors.New("NFS is not served on UDP, so mount with TCP or RDMA"))
	}
}

var errNotSwitch = errors.New("write y or n")

func switchValue(s nfsconf.Setting) (string, error) {
	on, ok := s.Bool()
	if !ok {
		return "", errNotSwitch
	}
	return strconv.FormatBool(on), nil
}

func secondsValue(s nfsconf.Setting) (string, error) {
	switch n, err := strconv.ParseUint(s.Value, 10, 31); {
	case err != nil:
		return "", errors.New("give a whole number of seconds")
	case n == 0:
		return "", nil
	default:
		return fmt.Sprint(n, "s"), nil
	}
}

func leaseValue(s nfsconf.Setting) (string, error) {
	value, err := secondsValue(s)
	if lease, _ := time.ParseDuration(value); value != "" && (lease < leastLease || lease > longestLease) {
		return "", fmt.Errorf("give from %.0f to %.0f seconds", leastLease.Seconds(), longestLease.Seconds())
	}
	return value, err
}

func portValue(s nfsconf.Setting) (string, error) {
	if s.Value == "nfs" || s.Value == "nfsrdma" { // not every /etc/services has them
		return map[string]string{"nfs": "2049", "nfsrdma": "20049"}[s.Value], nil
	}
	switch port, err := net.LookupPort("tcp", s.Value); {
	case err != nil:
		return "", errors.New("give a port up to 65535, or its name in /etc/services")
	case port == 0:
		return "", nil
	default:
		return strconv.Itoa(port), nil
	}
}
