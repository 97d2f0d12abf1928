package exports

import (
	"cmp"
	"fmt"
	"maps"
	"path"
	"slices"
	"strconv"
	"strings"

	"github.com/agnivade/levenshtein"
)

// settings are all that an option list can say.
type settings struct {
	Options
	fsidNumber, fsidUUID string
	mountpoint           string // "." for the export itself
	subtreeCheck         bool

	// listed has the flavors of every sec= so far, and current marks those of the latest.
	listed  flavorList
	current [MaxFlavors]bool

	// unsupported is an option that restricts access and cannot be honoured.
	unsupported string
	// mistake is the first option that could not be read, which leaves the rights unknown.
	mistake string
}

// A keyword is one option of exports(5).
type keyword struct {
	// flag applies an option that has no value, and value one that has.
	flag  func(*settings)
	value func(s *settings, value string) (remedy string)
}

func harmless(*settings) {}

var keywords = map[string]keyword{
	"ro":             {flag: func(s *settings) { s.ReadOnly = true }},
	"rw":             {flag: func(s *settings) { s.ReadOnly = false }},
	"root_squash":    {flag: func(s *settings) { s.RootSquash = true }},
	"no_root_squash": {flag: func(s *settings) { s.RootSquash = false }},
	"all_squash":     {flag: func(s *settings) { s.AllSquash = true }},
	"no_all_squash":  {flag: func(s *settings) { s.AllSquash = false }},
	"secure":         {flag: func(s *settings) { s.Secure = true }},
	"insecure":       {flag: func(s *settings) { s.Secure = false }},

	"sync":             {flag: func(s *settings) { s.Async = false }},
	"async":            {flag: func(s *settings) { s.Async = true }},
	"hide":             {flag: func(s *settings) { s.NoHide = false }},
	"nohide":           {flag: func(s *settings) { s.NoHide = true }},
	"crossmnt":         {flag: func(s *settings) { s.CrossMount = true }},
	"nocrossmnt":       {flag: func(s *settings) { s.CrossMount = false }},
	"nordirplus":       {flag: func(s *settings) { s.NoReaddirPlus = true }},
	"insecure_locks":   {flag: func(s *settings) { s.InsecureLocks = true }},
	"no_auth_nlm":      {flag: func(s *settings) { s.InsecureLocks = true }},
	"secure_locks":     {flag: func(s *settings) { s.InsecureLocks = false }},
	"auth_nlm":         {flag: func(s *settings) { s.InsecureLocks = false }},
	"subtree_check":    {flag: func(s *settings) { s.subtreeCheck = true }},
	"no_subtree_check": {flag: func(s *settings) { s.subtreeCheck = false }},

	"anonuid":    {value: func(s *settings, v string) string { return setID(&s.AnonUID, v) }},
	"anongid":    {value: func(s *settings, v string) string { return setID(&s.AnonGID, v) }},
	"fsid":       {value: (*settings).setFSID},
	"mountpoint": {flag: (*settings).setOwnMountpoint, value: (*settings).setMountpoint},
	"mp":         {flag: (*settings).setOwnMountpoint, value: (*settings).setMountpoint},
	"sec":        {value: (*settings).setFlavors},
	"xprtsec":    {value: (*settings).setTransportSecurity},

	// A referral sends clients elsewhere; its own directory is not meant for them.
	"refer":       {value: func(s *settings, v string) string { s.unsupported = "refer=" + v; return "" }},
	"squash_uids": {value: func(s *settings, v string) string { s.unsupported = "squash_uids=" + v; return "" }},
	"squash_gids": {value: func(s *settings, v string) string { s.unsupported = "squash_gids=" + v; return "" }},

	// These tune the kernel's server, or concern only NFSv4.
	"wdelay":         {flag: harmless},
	"no_wdelay":      {flag: harmless},
	"acl":            {flag: harmless},
	"no_acl":         {flag: harmless},
	"pnfs":           {flag: harmless},
	"no_pnfs":        {flag: harmless},
	"security_label": {flag: harmless},
	"sign_fh":        {flag: harmless}, // handles are always signed
	"replicas":       {value: func(*settings, string) string { return "" }},
	"reexport":       {value: func(*settings, string) string { return "" }},
}

// applyOptions changes s by a comma-separated list.
func (b *builder) applyOptions(at Position, s *settings, list string) {
	for item := range strings.SplitSeq(list, ",") {
		fail := func(cause, remedy string) {
			s.mistake = cmp.Or(s.mistake, b.add(at, Error, cause, remedy))
			// It may have been the fsid that the clients' handles carry.
			b.incomplete = b.incomplete || strings.Contains(item, "=") || strings.Contains(strings.ToLower(item), "fsid")
		}
		name, value, hasValue := strings.Cut(item, "=")
		name, value = strings.TrimFunc(name, isBlank), strings.TrimFunc(value, isBlank)
		if name == "" && !hasValue {
			continue
		}
		lower := strings.ToLower(name)
		k, known := keywords[lower]
		switch {
		case !known:
			fail(fmt.Sprintf("unknown option %q", name), suggestOption(lower))
			if levenshtein.ComputeDistance(lower, "mountpoint") <= 2 {
				s.setMountpoint(value) // it would have guarded the export's other clients too
			}
			continue
		case hasValue && k.value == nil:
			fail(fmt.Sprintf("option %s takes no value", lower), "remove ="+value)
		case !hasValue && k.flag == nil:
			fail(fmt.Sprintf("option %s needs a value", lower), "write "+lower+"=VALUE")
		case hasValue:
			if remedy := k.value(s, value); remedy != "" {
				fail(fmt.Sprintf("%q is not a value for %s", value, lower), remedy)
			}
		default:
			s.setFlag(k.flag)
		}
		if lower != name {
			b.warnOf(at, name, "write it in lower case", "%s is read as %s, but exportfs refuses it", lower)
		}
	}
	if strings.ContainsFunc(list, isBlank) && !strings.Contains(list, "=/") {
		b.warnOf(at, "("+list+")", "remove them", "the spaces in %s are ignored, but exportfs refuses them")
	}
}

func setID(id *uint32, value string) (remedy string) {
	n, err := strconv.ParseInt(value, 10, 64)
	// Old files have -2, which wraps around as it does in the kernel.
	if err != nil || n < -1<<31 || n >= invalidID || n == -1 {
		return "give a number from 0 to 4294967294, as id(1) prints it"
	}
	*id = uint32(n)
	return ""
}

func (s *settings) setFSID(value string) (remedy string) {
	value = strings.ToLower(value)
	if value == "root" {
		value = "0"
	}
	digits := strings.Map(func(r rune) rune {
		if strings.ContainsRune("0123456789abcdef", r) {
			return r
		}
		return -1
	}, value)
	if len(digits) == 32 {
		s.fsidUUID = digits
		return ""
	}
	// Like exportfs, this reads 0x10 and 010 as C does, and keeps the low 32 bits.
	n, err := strconv.ParseInt(value, 0, 64)
	if err != nil {
		return "give root, a number, or a UUID of 32 hex digits"
	}
	s.fsidNumber = strconv.FormatUint(uint64(uint32(n)), 10)
	return ""
}

func (s *settings) setOwnMountpoint() { s.mountpoint = "." }

func (s *settings) setMountpoint(value string) (remedy string) {
	switch {
	case value == "":
		s.setOwnMountpoint()
	case path.IsAbs(value):
		s.mountpoint = path.Clean(value)
	default:
		return "give an absolute path, or none to mean the export itself"
	}
	return ""
}

func (s *settings) setTransportSecurity(value string) (remedy string) {
	policies := strings.Split(strings.ToLower(value), ":")
	for _, p := range policies {
		if p != "none" && p != "tls" && p != "mtls" {
			return "list none, tls or mtls, with colons between them"
		}
	}
	if !slices.Contains(policies, "none") {
		s.unsupported = "xprtsec=" + value
	}
	return ""
}

// clientOptions are those that people bring from fstab.
var clientOptions = strings.Fields(`hard soft intr nolock vers nfsvers proto port rdma tcp udp rsize wsize
	timeo retrans nconnect noatime noac actimeo nosuid nodev noexec defaults _netdev`)

func suggestOption(name string) (remedy string) {
	if slices.Contains(clientOptions, name) {
		return "it is a mount option, so move it to the client's mount command or fstab"
	}
	if strings.ContainsFunc(name, isBlank) || strings.Contains(name, ";") {
		return "separate options with commas"
	}
	if meant, ok := map[string]string{"readonly": "ro", "read-only": "ro", "readwrite": "rw", "read-write": "rw"}[name]; ok {
		return "did you mean " + meant + "?"
	}
	name = name[:min(len(name), 64)]
	nearest := slices.MinFunc(slices.Sorted(maps.Keys(keywords)), func(a, b string) int {
		return levenshtein.ComputeDistance(name, a) - levenshtein.ComputeDistance(name, b)
	})
	if levenshtein.ComputeDistance(name, nearest) > max(2, len(name)/2) {
		return "exports(5) lists the options"
	}
	return "did you mean " + nearest + "?"
}
