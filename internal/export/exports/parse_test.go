package exports

import (
	"errors"
	"fmt"
	"regexp"
	"slices"
	"strings"
	"testing"
)

// wantDiagnostics compares each diagnostic, as "LINE: SEVERITY: CAUSE; REMEDY", with
// a text in which … stands for anything.
func wantDiagnostics(t *testing.T, s site, got []Diagnostic, want ...string) {
	t.Helper()
	if len(got) != len(want) {
		t.Fatalf("diagnostics are %q, want %q", got, want)
	}
	for i, d := range got {
		text := s.shorten(fmt.Sprintf("%d: %s: %s; %s", d.Position.Line, d.Severity, d.Cause, d.Remedy))
		if !regexp.MustCompile("^" + strings.ReplaceAll(regexp.QuoteMeta(want[i]), "…", ".*")).MatchString(text) {
			t.Errorf("diagnostic is %q, want %q", text, want[i])
		}
	}
}

func TestShapes(t *testing.T) {
	s := newSite(t)
	for name, tc := range map[string]struct{ text, want, diagnostic string }{
		"tabs and a comment":     {"$R/a\tgpu01(rw)  login1  # note\n", "$R/a gpu01(rw) login1()", ""},
		"comment against a list": {"$R/a h(rw)#note", "$R/a h(rw)", ""},
		"quoted path":            {`"$R/cryo em/run 7" h(rw)`, "$R/cryo em/run 7 h(rw)", ""},
		"octal escape":           {`$R/raw\040frames h(ro)`, "$R/raw frames h()", ""},
		"accents":                {"$R/données h", "$R/données h()", ""},
		"trailing slash":         {"$R/a/ h(rw)", "$R/a h(rw)", ""},
		"dash options":           {"$R/a -rw,async b1 kiosk(ro) -ro guest", "$R/a b1(rw,async) kiosk(async) guest(async)", ""},
		"dash options end":       {"$R/a -rw h\n$R/b h", "$R/a h(rw)\n$R/b h()", ""},
		"joined lines":           {"$R/a \\\n  h1(rw)\\\n  h2 \\ \n h3", "$R/a h1(rw) h2() h3()", ""},
		"one path on two lines":  {"$R/a *\n$R/b h\n$R/a h(rw)", "$R/a h(rw) *()\n$R/b h()", ""},
		"order of kinds":         {"$R/a * @g n? 10.0.0.0/8 h", "$R/a h() 10.0.0.0/8() n?() @g() *()", ""},
		"empty list":             {"$R/a h() i(rw,)", "$R/a h() i(rw)", ""},
		"last option wins":       {"$R/a h(rw,async,ro,sync)", "$R/a h()", ""},
		"rights": {
			"$R/a h(rw,insecure,no_root_squash,all_squash,anonuid=7,anongid=8,crossmnt,nohide,nordirplus,no_auth_nlm)",
			"$R/a h(rw,insecure,no_root_squash,all_squash,anonuid=7,anongid=8,crossmnt,nohide,nordirplus,insecure_locks)", "",
		},
		"old nobody":              {"$R/a h(anonuid=-2)", "$R/a h(anonuid=4294967294)", ""},
		"harmless options":        {"$R/a h(no_subtree_check,no_wdelay,no_acl,pnfs,sec=sys,xprtsec=none:tls)", "$R/a h()", ""},
		"fsid":                    {"$R/a h(fsid=root)\n$R/b h(fsid=0x10)", "$R/a fsid=0 h()\n$R/b fsid=16 h()", ""},
		"fsid as a UUID":          {"$R/a h(fsid=C0FFEE00-1111-2222-3333-444455556666)", "$R/a fsid=c0ffee00111122223333444455556666 h()", ""},
		"mountpoint":              {"$R/a h(mp)\n$R/b h(mountpoint=/mnt/x/)", "$R/a mp=$R/a h()\n$R/b mp=/mnt/x h()", ""},
		"rights per flavor":       {"$R/a h(sec=sys,ro,sec=krb5p,rw,no_root_squash)", "$R/a h()", "1: warning: sec=krb5p is not served…-tags gssapi"},
		"sys among flavors":       {"$R/a h(sec=krb5:sys,rw)", "$R/a h(rw)", "1: warning: sec=krb5 is not served"},
		"two fsids":               {"$R/a h(fsid=1) i(fsid=2)", "$R/a fsid=1 h() i()", "1: warning: …fsid=2 is ignored"},
		"subtree_check":           {"$R/a h(subtree_check)", "$R/a h()", "1: warning: subtree_check is not done"},
		"shadowed network":        {"$R/a 10.40.0.0/255.255.252.0 10.40.1.0/24(rw)", "$R/a 10.40.0.0/255.255.252.0() 10.40.1.0/24(rw)", "1: warning: 10.40.1.0/24 never matches"},
		"host bits":               {"$R/a 10.0.0.7/24", "$R/a 10.0.0.7/24()", "1: warning: …admits all of 10.0.0.0/24"},
		"starred address":         {"$R/a 10.50.*(rw)", "$R/a 10.50.*(rw)", "1: warning: …; write 10.50.0.0/16"},
		"bracketed address":       {"$R/a 2001:db8:40::/64(rw) [2001:db8:41::8](rw)", "$R/a 2001:db8:40::/64(rw) [2001:db8:41::8](rw)", "1: warning: …without the brackets"},
		"unspecified address":     {"$R/a 0.0.0.0", "$R/a 0.0.0.0()", "1: warning: …write * to admit everyone"},
		"no client":               {"$R/a", "$R/a *()", "1: warning: $R/a has no client, so everyone may"},
		"only options":            {"$R/a (rw)", "$R/a *(rw)", "1: warning: …for everyone"},
		"space in a list":         {"$R/a h(rw, sync)", "$R/a h(rw)", "1: warning: …exportfs refuses"},
		"upper case":              {"$R/a h(RW)", "$R/a h(rw)", "1: warning: RW is read as rw, but exportfs refuses it"},
		"host twice":              {"$R/a h\n$R/a H(rw)", "$R/a h()", "2: warning: …already exported to H at $R/exports:1"},
		"network twice":           {"$R/a 10.0.0.0/8 10.0.0.0/255.0.0.0(rw)", "$R/a 10.0.0.0/8()", "1: warning: …already exported"},
		"missing directory":       {"$R/gone h\n$R/a h", "$R/gone h()\n$R/a h()", "1: warning: $R/gone does not exist"},
		"decomposed accent":       {"$R/donne\u0301es h", "$R/donne\u0301es h()", `1: warning: …donne\u0301es…accents`},
		"invisible character":     {"$R/a\u00ad\\012 h", "$R/a\u00ad\n h()", `1: warning: $R/a\u00ad\n does not exist`},
		"a file":                  {"$R/exports h", "$R/exports h()", "1: warning: …is not a directory"},
		"empty":                   {"# nothing yet\n\n", "", "0: warning: nothing is exported"},
		"kerberos":                {"$R/a h(rw) i(sec=krb5)\n$R/b h", "$R/a h(rw)\n$R/b h()", "1: not exported: …sec=krb5"},
		"two mountpoints":         {"$R/a h(mp=/x) i(mp=/y)", "$R/a mp=/x h()", "1: not exported: …already has mountpoint=/x"},
		"signed handles":          {"$R/a h(sign_fh)", "$R/a h()", ""},
		"escapes in a client":     {`$R/a 10.0.0.\061(r\167)`, "$R/a 10.0.0.1(rw)", ""},
		"fsid wraps":              {"$R/a h(fsid=-1)\n$R/b h(fsid=4294967297)", "$R/a fsid=4294967295 h()\n$R/b fsid=1 h()", ""},
		"one fsid for two groups": {"$R/a h(fsid=0) 10.0.0.0/8\n$R/b i(fsid=0) 11.0.0.0/8", "$R/a fsid=0 h() 10.0.0.0/8()\n$R/b i() 11.0.0.0/8()", "2: warning: $R/b is known by its path"},
		"a flavor inherits":       {"$R/a -rw h(sec=krb5,ro,sec=sys)", "$R/a h()", "1: warning: sec=krb5 is not served"},
		"kerberos by default":     {"$R/a -sec=krb5i h(rw)", "", "1: not exported: …sec=krb5i"},
		"kerberos as client":      {"$R/a gss/krb5(rw)", "", "1: not exported: …gss/krb5"},
		"TLS":                     {"$R/a h(xprtsec=mtls)", "", "1: not exported: …xprtsec=mtls"},
		"referral":                {"$R/a h(refer=/x@other)", "", "1: not exported: …refer=/x@other"},
	} {
		t.Run(name, func(t *testing.T) {
			table, diagnostics, err := s.load(t, tc.text, newDirectory())
			must(t, err)
			if got := s.shorten(spell(table)); got != tc.want {
				t.Errorf("read as %q, want %q", got, tc.want)
			}
			if tc.diagnostic == "" {
				wantDiagnostics(t, s, diagnostics)
			} else {
				wantDiagnostics(t, s, diagnostics, tc.diagnostic)
			}
		})
	}
}

func TestMistakes(t *testing.T) {
	s := newSite(t)
	for text, want := range map[string]string{
		"$R/a gpu01 (rw,no_root_squash)": `1: error: …"gpu01(rw,no_root_squash)" for that client alone, or "gpu01 *(rw,no_root_squash)"`,
		"$R/a gpu01\u00a0(rw)":           "1: error: the space in",
		"$R/a gpu01 \\\n (rw)":           "2: error: the space in",
		"$R/a h1 \\\n# h2 \\\n h3(rw)":   "3: error: the comment on line 2 ends the entry",
		"$R/a h1 \\\n# h2\n h3(rw)":      "3: error: the comment on line 2 ends the entry",
		"$R/a h1 \\ # why\n":             `1: error: something follows \`,
		"\n\n$R/a h(rww)":                `3: error: unknown option "rww"; did you mean rw?`,
		"$R/a h(no_root_sqash)":          "1: error: …did you mean no_root_squash?",
		"$R/a h(readonly)":               "1: error: …did you mean ro?",
		"$R/a h(vers=3)":                 "1: error: …it is a mount option",
		"$R/a h(rw;sync)":                "1: error: …separate options with commas",
		"$R/a h(rw sync)":                "1: error: …separate options with commas",
		"$R/a h(rw=1)":                   "1: error: option rw takes no value",
		"$R/a h(anonuid)":                "1: error: option anonuid needs a value",
		"$R/a h(anonuid=nobody)":         "1: error: …give a number",
		"$R/a h(anonuid=4294967295)":     "1: error: …give a number",
		"$R/a h(anongid=-1)":             "1: error: …give a number",
		"$R/a h(fsid=1O)":                "1: error: …not a value for fsid",
		"$R/a h(mp=mnt)":                 "1: error: …give an absolute path",
		"$R/a h(sec=krb6,sec=sys)":       "1: error: …not a value for sec",
		"$R/a h(xprtsec=ssl)":            "1: error: …not a value for xprtsec",
		"$R/a h(fsid=1)\n$R/b h(fsid=1)": "2: error: $R/b has fsid=1, as $R/a has",
		"$R/a h(rw":                      "1: error: …not closed",
		"$R/a h(rw),i(rw)":               "1: error: …separate clients with spaces",
		"$R/a h,i(rw)":                   "1: error: …is not one client",
		"$R/a h -rw":                     "1: error: no client follows -rw",
		"$R/a h \\\n$R/b h2":             "2: error: the path $R/b stands where a client should",
		"$R/a(rw)":                       "1: error: …with a space after the path",
		`"$R/cryo em h(rw)`:              "1: error: a quotation mark is not closed",
		"“$R/a” h":                       "1: error: …wrong kind of quotation mark",
		`$R/raw\ frames h`:               "1: error: a backslash does not protect the space",
		`$R/a\000 h`:                     "1: error: …NUL",
		"data h":                         "1: error: …not an absolute path",
		"$R/a 10.0.0.1-10.0.0.9":         "1: error: …is a range",
		"$R/a 10.0.0.256":                "1: error: …not an address",
		"$R/a 010.0.0.1":                 "1: error: …no leading zeros",
		"$R/a 10.0.0.1:2049":             "1: error: …no port",
		"$R/a 10.0.0.0/33":               "1: error: …not a netmask",
		"$R/a 10.0.0.0/":                 "1: error: …not a netmask",
		"$R/a 10.0.0.0/255.0.255":        "1: error: …not a netmask",
		"$R/a h(rw i(ro)":                "1: error: the options of h are not closed",
		"$R/a h\n\x00\x00":               "2: error: the line has NUL bytes",
		"$R/a 10.0.0/24":                 "1: error: …not a network",
		"$R/a [2001:db8::]/64":           "1: error: …without brackets",
		"$R/a gpu[0-3":                   "1: error: …not a pattern",
		"$R/a gpu\u201301":               `1: error: "gpu\u201301" is not a host name`,
		"\xff\xfe/\x00a\x00":             "1: error: the file is in UTF-16",
	} {
		t.Run(want, func(t *testing.T) {
			_, _, err := s.load(t, text, newDirectory())
			failures, _ := errors.AsType[FileError](err)
			wantDiagnostics(t, s, failures, want)
		})
	}
}

func TestEveryMistakeIsReportedInOrder(t *testing.T) {
	s := newSite(t)
	_, diagnostics, _ := s.load(t, "$R/gone h\n$R/a h(rww)\n$R/b h(rw\n$R/b h(RW)", newDirectory())
	wantDiagnostics(t, s, diagnostics, "1: warning", "2: error", "3: error", "4: warning")
}

func TestRepeatsAreSaidOnce(t *testing.T) {
	s := newSite(t)
	var text strings.Builder
	for i := range 94 {
		fmt.Fprintf(&text, "$R/a node%d(RW, subtree_check) 10.0.%[1]d.1/24\n", i)
	}
	table, diagnostics, err := s.load(t, text.String(), newDirectory())
	must(t, err)
	wantDiagnostics(t, s, append(diagnostics, table.CheckNames(t.Context())...),
		"1: warning: RW is read…(likewise line 2, …line 9, and 85 more); write it", "1: warning: the spaces in",
		"1: warning: 10.0.0.1/24 admits all…(likewise 10.0.1.1/24, …10.0.93.1/24)", "1: warning: subtree_check",
		"1: warning: there is no host named node0 (likewise node1, …node93)")
}

func TestExportLeftOutBeneathAnother(t *testing.T) {
	s := newSite(t)
	_, diagnostics, err := s.load(t, "$R/a h\n$R/a/sub h(sec=krb5)", newDirectory())
	must(t, err)
	wantDiagnostics(t, s, diagnostics, "2: not exported", "2: warning: the clients of $R/a …still reach $R/a/sub")
}

func TestWaysOfSavingGiveTheCleanResult(t *testing.T) {
	const clean = "# lab\n$R/a -async h1(rw) \\\n  10.0.0.0/24\n\n\"$R/raw frames\" @g(rw,fsid=7) # late\n$R/données *\n"
	const want = "$R/a h1(rw,async) 10.0.0.0/24(async)\n$R/raw frames fsid=7 @g(rw)\n$R/données *()"
	blanks := func(blank string) string {
		return strings.ReplaceAll(strings.ReplaceAll(clean, " ", blank), "raw"+blank, "raw ")
	}
	s := newSite(t)
	for name, text := range map[string]string{
		"clean":               clean,
		"CRLF":                strings.ReplaceAll(clean, "\n", "\r\n"),
		"CR":                  strings.ReplaceAll(clean, "\n", "\r"),
		"byte-order mark":     byteOrderMark + clean,
		"mark before a path":  strings.ReplaceAll(clean, "\n$R", "\n"+byteOrderMark+"$R"),
		"tabs":                blanks("\t"),
		"no-break spaces":     blanks("\u00a0"),
		"zero-width spaces":   blanks(" \u200b"),
		"indented and padded": strings.ReplaceAll(clean, "\n", " \t\n  "),
		"no last newline":     strings.TrimSpace(clean),
		"Latin-1 comment":     "# donn\xe9es\n" + clean,
	} {
		t.Run(name, func(t *testing.T) {
			table, diagnostics, err := s.load(t, text, newDirectory())
			must(t, err)
			wantDiagnostics(t, s, diagnostics)
			if got := s.shorten(spell(table)); got != want {
				t.Errorf("read as %q, want %q", got, want)
			}
		})
	}
}

// FuzzParse checks that a file gives a sound table, and diagnostics with a place
// and a remedy, and that writing a table out and reading it again changes no rights.
func FuzzParse(f *testing.F) {
	for _, seed := range []string{
		"/a -rw,async b1 kiosk(ro) -ro guest\n", "\"/b c\" 10.0.0.0/255.0.0.0(rw,fsid=1) \\\r\n @g n[0-3]?.x *\n",
		"/a\\040b ::1(anonuid=-2,mp) fe80::1%eth0 ::ffff:10.0.0.0/104", "/a h (rw) #x\n/a gss/krb5", "/a\\012 h(sec=sys:krb5, RW)\x1b",
	} {
		f.Add(seed)
	}
	parse := func(text string) (*Table, []Diagnostic, error) {
		b := newBuilder(Config{Resolver: newDirectory()})
		b.parse("exports", text)
		return b.finish(0)
	}
	f.Fuzz(func(t *testing.T, text string) {
		table, diagnostics, _ := parse(text)
		for _, d := range diagnostics {
			if d.Cause == "" || d.Remedy == "" || d.Position.Line > len(text) || strings.ContainsAny(d.String(), "\n\r\x1b") {
				t.Fatalf("unsound diagnostic %q", d)
			}
		}
		if len(table.LeftOut()) > 0 && !slices.ContainsFunc(diagnostics, func(d Diagnostic) bool { return d.Severity != Warning }) {
			t.Fatalf("%v is left out in silence", table.LeftOut())
		}
		for _, e := range table.All() {
			if len(e.Entries()) == 0 || !strings.HasPrefix(e.Path, "/") {
				t.Fatalf("unsound export %+v", e)
			}
			for _, c := range e.Clients {
				again, _, err := parse(fmt.Sprintf("/x \"%s\"(%s)", c.Name, &c.Options))
				if err != nil || again.Exports()[0].Clients[0].Options != c.Options || again.Exports()[0].Clients[0].kind != c.kind {
					t.Fatalf("%s(%s) does not survive being written out: %v", c.Name, &c.Options, err)
				}
			}
		}
	})
}
