package client

import (
	"strconv"
	"strings"
	"testing"
	"unicode"
	"unicode/utf8"

	"github.com/nfsrdma/nfsrdma/oncrpc"
)

func TestParseURL(t *testing.T) {
	for text, want := range map[string]URL{
		"nfs://h":                          {oncrpc.TCP, "h", 2049, "/", 0},
		"NFS+RDMA://h/data/":               {oncrpc.RDMA, "h", 20049, "/data/", 0},
		"nfs://h:/data":                    {oncrpc.TCP, "h", 2049, "/data", 0},
		"nfs://h/cryo em/é%23%3F":          {oncrpc.TCP, "h", 2049, "/cryo em/é#?", 0},
		"nfs://[fe80::1%25ib0]/a":          {oncrpc.TCP, "fe80::1%ib0", 2049, "/a", 0},
		"nfs+rdma://[::1]:7/a?mountport=8": {oncrpc.RDMA, "::1", 7, "/a", 8},
	} {
		if got, err := ParseURL(text); err != nil || got != want {
			t.Errorf("%s is %#v, %v; want %#v", text, got, err, want)
		}
	}
	for text, says := range map[string]string{
		"h:data": "write HOST:/PATH, nfs+rdma://", "http://h/": "unknown scheme", "nfs:///data": "no host", "nfs://::1/a": "brackets",
		"nfs://2001:db8::a/a": "brackets", "nfs://me@h/": "no user name", "nfs://h:0/": "1 to 65535", "nfs://h:65536/": "1 to 65535",
		"nfs://h:nfs/": "port", "nfs://h/100%": "%25", "nfs://h/a#b": "%23", "nfs://h/why?": "%3F", "nfs://h/?vers=3": "only option",
		"nfs://h/?mountport=x": "1 to 65535", "nfs://h/a%00": "NUL",
	} {
		if _, err := ParseURL(text); err == nil || !strings.Contains(err.Error(), says) {
			t.Errorf("%s gives %v, want %q", text, err, says)
		}
	}
}

func TestParseHostPath(t *testing.T) {
	for text, want := range map[string]URL{
		"h:/":               {Host: "h", Path: "/"},
		"h.lab:/100%/a:b?#": {Host: "h.lab", Path: "/100%/a:b?#"},
		"[fe80::1%ib0]:/a":  {Host: "fe80::1%ib0", Path: "/a"},
		"nfs://h/a":         {}, "./h:/a": {}, "/h:/a": {}, "h:a": {}, ":/a": {}, "::1:/a": {}, "me@h:/a": {}, "h:2049:/a": {},
	} {
		if got, ok := ParseHostPath(text); got != want || ok != (want != URL{}) {
			t.Errorf("%s is %#v, %v; want %#v", text, got, ok, want)
		}
	}
}

func FuzzParseURL(f *testing.F) {
	f.Add("nfs+rdma://[::1]:7/a b/%1b?mountport=8")
	f.Add("nfs://h//x/../")
	f.Fuzz(func(t *testing.T, text string) {
		if u, err := ParseURL(text); err == nil {
			if again, err := ParseURL(u.String()); err != nil || again != u {
				t.Errorf("%q is %#v, and then %#v, %v", text, u, again, err)
			}
		}
	})
}

func FuzzPrintable(f *testing.F) {
	for _, seed := range []string{"plain é", "\x1b[2J", "a\nb", "\x9b", "\u009b", "\u202egnp.exe", `"quoted"`} {
		f.Add(seed)
	}
	f.Fuzz(func(t *testing.T, name string) {
		got := Printable(name)
		if !utf8.ValidString(got) || strings.ContainsFunc(got, func(r rune) bool { return unicode.In(r, unicode.C) }) {
			t.Errorf("%q is shown as %q", name, got)
		}
		if back, _ := strconv.Unquote(got); got != name && back != name || got == name && strings.HasPrefix(got, `"`) {
			t.Errorf("%q cannot be told from %q", name, got)
		}
	})
}
