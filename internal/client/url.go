package client

import (
	"cmp"
	"errors"
	"fmt"
	"net"
	"net/url"
	"regexp"
	"strconv"
	"strings"
	"unicode"
	"unicode/utf8"

	"github.com/nfsrdma/nfsrdma/oncrpc"
)

const (
	schemeTCP  = "nfs"
	schemeRDMA = "nfs+rdma"

	defaultTCPPort  = 2049
	defaultRDMAPort = 20049
)

// A URL names a server, the way to reach it, and a path on it.
type URL struct {
	// Transport is oncrpc.TCP or oncrpc.RDMA.
	Transport oncrpc.Transport
	Host      string
	Port      uint16
	// Path is absolute, and otherwise as it was written.
	Path string
	// MountPort is the TCP port of MOUNT, or zero if it has to be found.
	MountPort uint16
}

// IsURL reports whether s is meant as a URL, right or wrong, and not as a local path.
func IsURL(s string) bool {
	scheme, _, ok := strings.Cut(s, "://")
	return ok && scheme != "" && !strings.Contains(scheme, "/")
}

// hostPath matches HOST:/PATH. As for scp, a slash before the colon makes a local path.
var hostPath = regexp.MustCompile(`^(?s)(?:\[([^/\[\]]+)\]|([^/:\[\]@\s]+)):(/.*)$`)

// ParseHostPath parses HOST:/PATH, as mount has it: the path has no escapes, and an IPv6
// address is in brackets. That form names no transport, so the result needs [URL.Over].
func ParseHostPath(s string) (u URL, ok bool) {
	m := hostPath.FindStringSubmatch(s)
	if m == nil || IsURL(s) {
		return u, false
	}
	return URL{Host: m[1] + m[2], Path: m[3]}, true
}

// Over returns u with a transport, and that transport's usual port.
func (u URL) Over(transport oncrpc.Transport) URL {
	if u.Transport, u.Port = transport, defaultTCPPort; transport == oncrpc.RDMA {
		u.Port = defaultRDMAPort
	}
	return u
}

// ParseURL parses nfs+rdma://HOST[:PORT]/PATH or nfs://HOST[:PORT]/PATH, with an
// optional ?mountport=N.
func ParseURL(s string) (URL, error) {
	u, err := parseURL(s)
	if err != nil {
		return URL{}, fmt.Errorf("bad URL %q: %w", s, err)
	}
	return u, nil
}

var bareIPv6 = regexp.MustCompile(`^[^:]*://[^/\[@]*:[^/\[@]*:`)

func parseURL(s string) (u URL, err error) {
	const form = "write HOST:/PATH, nfs+rdma://HOST[:PORT]/PATH or nfs://HOST[:PORT]/PATH"
	if !IsURL(s) {
		return u, errors.New(form)
	}
	if bareIPv6.MatchString(s) {
		return u, errors.New("write an IPv6 address in brackets, as in nfs://[::1]/PATH")
	}
	parsed, err := url.Parse(s)
	if _, ok := errors.AsType[url.EscapeError](err); ok || strings.Contains(s, "#") {
		return u, errors.New("in a path, write % as %25, # as %23 and ? as %3F")
	}
	if err != nil {
		return u, fmt.Errorf("%w; %s", errors.Unwrap(err), form)
	}
	u = URL{Host: parsed.Hostname(), Path: cmp.Or(parsed.Path, "/")}
	switch parsed.Scheme {
	case schemeTCP:
		u = u.Over(oncrpc.TCP)
	case schemeRDMA:
		u = u.Over(oncrpc.RDMA)
	default:
		return u, errors.New("unknown scheme; " + form)
	}
	switch {
	case u.Host == "":
		return u, errors.New("no host; " + form)
	case parsed.User != nil:
		return u, errors.New("NFS takes no user name: calls carry this process's own ids")
	case strings.Contains(u.Path, "\x00"):
		return u, errors.New("a path cannot hold a NUL")
	}
	if port := parsed.Port(); port != "" {
		if u.Port, err = parsePort(port); err != nil {
			return u, err
		}
	}
	if parsed.RawQuery != "" || parsed.ForceQuery {
		port, ok := strings.CutPrefix(parsed.RawQuery, "mountport=")
		if !ok || strings.Contains(port, "&") {
			return u, errors.New("the only option is ?mountport=N; in a path, write ? as %3F")
		}
		u.MountPort, err = parsePort(port)
	}
	return u, err
}

func parsePort(s string) (uint16, error) {
	port, err := strconv.ParseUint(s, 10, 16)
	if err != nil || port == 0 {
		return 0, fmt.Errorf("port %q is not a number from 1 to 65535", s)
	}
	return uint16(port), nil
}

// String returns the URL in a form that ParseURL accepts, with no control characters.
func (u URL) String() string {
	out := url.URL{Scheme: schemeTCP, Host: net.JoinHostPort(u.Host, strconv.Itoa(int(u.Port))), Path: u.Path}
	if u.Transport == oncrpc.RDMA {
		out.Scheme = schemeRDMA
	}
	if u.MountPort != 0 {
		out.RawQuery = "mountport=" + strconv.Itoa(int(u.MountPort))
	}
	return out.String()
}

// Printable returns a name as text that is harmless on a terminal. A name that is
// not plain text, or that could be mistaken for a quoted one, is quoted.
func Printable(name string) string {
	if utf8.ValidString(name) && !strings.HasPrefix(name, `"`) && !strings.ContainsFunc(name, func(r rune) bool { return !unicode.IsGraphic(r) }) {
		return name
	}
	return strconv.QuoteToGraphic(name)
}
