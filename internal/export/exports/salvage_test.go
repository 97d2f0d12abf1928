package exports

import (
	"errors"
	"fmt"
	"net/netip"
	"strings"
	"testing"
	"unicode/utf16"
)

// outcomeOf says what a mount of name from addr gets: rw, ro, wait or refused.
func outcomeOf(t *testing.T, table *Table, addr, name string) string {
	t.Helper()
	_, c, err := Choose(t.Context(), table.Covering(name), netip.MustParseAddr(addr))
	switch {
	case errors.Is(err, ErrLeftOut):
		return "wait"
	case errors.Is(err, ErrRefused):
		return "refused"
	case err != nil:
		return err.Error()
	case c.ReadOnly:
		return "ro"
	}
	return "rw"
}

func TestMistakeCostsWhatItTouches(t *testing.T) {
	s := newSite(t)
	// Each outcome is "HOST PATH=OUTCOME". The path is $R/a if it is not given.
	hosts := map[string]string{"desk": "10.1.0.50", "gpu": "10.1.0.1", "net": "192.0.2.1", "six": "fd00:10::1"}
	for text, outcomes := range map[string]string{
		"$R/a 192.0.2.0/24(rw) [fd00(rw) 10(rw)":     "net=rw; six=wait",
		"$R/a 192.0.2.0/24(rw) [fd00(ro) 10(ro)":     "net=rw; six=wait",
		"$R/a [fd00(ro) ::/0(rw)":                    "six=wait; net=refused",
		"$R/a *(rw,no_root_sqash)\n$R/b *(rw)":       "net=wait; net b=rw",
		"$R/a desk(r0) *(rw)":                        "desk=wait; gpu=rw",
		"$R/a desk(rw,all_sqash) *(ro)":              "desk=wait; gpu=ro",
		"$R/a desk(rw) *(r0)":                        "desk=rw; gpu=wait",
		"$R/a desk(r0)\n$R/a desk(rw)":               "desk=wait",
		"$R/a gpu*(rw) -r0 desk @trainers\n$R/a *":   "desk=wait; gpu=rw; net=ro",
		"$R/a desk(sec=krb5,rw) *(rw)":               "desk=wait; gpu=rw",
		"$R/a gss/krb5(rw) 10.0.0.0/8(ro)":           "desk=ro; net=refused",
		"$R/a 10.1.0.500(ro) 10.1.0.1(rw) *(rw)":     "desk=wait; gpu=rw; net=rw",
		"$R/a 10.1.0.500(rw) *(ro)":                  "desk=ro",
		"$R/a 10.1.0.0/33(ro) 10.0.0.0/8(rw)":        "desk=wait; net=refused",
		"$R/a 10.0.0.0/8(rw) 10.1.0.0/33(ro)":        "desk=rw",
		"$R/a gpu[0-3(ro) 192.0.2.0/24(rw) *(rw)":    "gpu=wait; net=rw",
		"$R/a de$k(ro) *(rw)":                        "desk=wait",
		"$R/a desk (ro) 10.0.0.0/8(rw)":              "desk=wait; gpu=rw; net=wait",
		"$R/a 192.0.2.0/24(rw) desk (rw)":            "desk=wait; gpu=wait; net=rw",
		"$R/a -rw 10.0.0.0/8(rw) desk -ro":           "desk=wait; gpu=rw; net=wait",
		"$R/a 10.1.0.1,desk(ro) *(rw)":               "desk=wait; gpu=wait; net=rw",
		"$R/a 10.1.0.1(ro),desk(ro) *(rw)":           "desk=wait; gpu=wait; net=rw",
		"$R/a 10.1.0.1(ro desk(ro) *(rw)":            "desk=wait; gpu=wait; net=rw",
		"$R/a *(rw) desk(ro # not 10.1.0.1":          "desk=wait; gpu=rw",
		"$R/a *(rw) \\\n# old \\\n desk(ro)":         "desk=wait; gpu=rw",
		"$R/a *(rw)\n  desk(ro)\n$R/b desk(rw)":      "desk=wait; gpu=rw; desk b=rw",
		"$R/a\n  desk(ro)":                           "desk=wait; gpu=refused",
		"$R/a \\ # why\n  desk(ro)":                  "desk=wait; gpu=refused",
		"$R/a -rw\n  “desk”(rw)":                     "desk=wait; gpu=wait",
		"$R/a -rw\n  tmp desk":                       "desk=wait; gpu=wait",
		"$R/a\n  lab.example/24":                     "desk=wait; gpu=wait",
		"$R/a -rw, all_squash,sync desk":             "desk=wait; gpu=refused",
		"$R/a ro,all_squash desk(rw)":                "desk=wait; gpu=refused",
		"$R/a 10.1.0.1(rw) –all_squash desk(rw)":     "desk=wait; gpu=rw",
		"$R/a 10.1.0.1(rw) desk(rw) ,all_squash":     "desk=wait; gpu=rw",
		"$R/a desk(rw,all_squash) anonuid=7":         "desk=wait",
		"$R/a *(rw)\nAsk the admin first!":           "desk=rw",
		"$R/a gpu*(rw) \\\n$R/b desk(rw)":            "gpu=rw; desk=wait; desk b=wait",
		"$R/a $R/b desk(rw)":                         "gpu=refused; desk=wait; desk b=wait",
		"$R/cryo em/run 7 desk(rw)":                  "desk cryo=refused; desk cryo em/run 7=wait",
		"$R *(rw)\n$R/a desk(r0)":                    "desk=wait; desk a/sub=wait; gpu=rw; desk b=rw",
		"$R *(rw)\n$R/a(ro)":                         "desk=wait; desk b=rw",
		"$R *(rw)\n“$R/cryo em” desk(ro)":            "desk cryo em=wait; gpu cryo em=rw",
		"$R *(rw)\n\"$R/cryo em desk(ro)":            "desk cryo em=wait; gpu cryo em=rw",
		"$R *(rw)\n$R/cryo\\ em desk(ro)":            "desk cryo em=wait; gpu cryo em=rw",
		"$R *(rw)\n.$R/a desk(ro)":                   "desk=wait; gpu=rw",
		"$R *(rw)\n$R/a de\x00sk(ro)":                "desk=wait; gpu=rw",
		"$R/a *(rw,fsid=1)\n$R/b desk(rw,fsid=1)":    "desk=rw; desk b=wait",
		"$R/a *(fsid=1,sec=krb5)\n$R/b *(rw,fsid=1)": "desk=wait; desk b=rw",
	} {
		t.Run(text, func(t *testing.T) {
			table, _, _ := s.load(t, text, lab())
			for outcome := range strings.SplitSeq(outcomes, "; ") {
				mount, want, _ := strings.Cut(outcome, "=")
				host, name, named := strings.Cut(mount, " ")
				if !named {
					name = "a"
				}
				if got := outcomeOf(t, table, hosts[host], s.expand("$R/"+name)); got != want {
					t.Errorf("%s: %s, want %s", mount, got, want)
				}
			}
			if len(table.LeftOut()) == 0 {
				t.Error("nothing is listed as left out")
			}
		})
	}
}

func TestMisspeltMountpointGuardsTheExport(t *testing.T) {
	s := newSite(t)
	for option, want := range map[string]string{"mountpiont": "$R/a", "mount_point=$R/b": "$R/b", "no_root_sqash": ""} {
		table, _, _ := s.load(t, "$R/a gpu01(rw,"+option+") desk(rw)", lab())
		if got := table.Exports()[0].Mountpoint; got != s.expand(want) {
			t.Errorf("with %s the mountpoint is %q, want %q", option, got, want)
		}
	}
}

func TestFileInUTF16WidensNothing(t *testing.T) {
	s := newSite(t)
	text := []byte{0xff, 0xfe}
	for _, unit := range utf16.Encode([]rune(s.expand("$R/a \\\r\n desk(ro)\r\n"))) {
		text = append(text, byte(unit), byte(unit>>8))
	}
	s.write(t, "exports.d/windows.exports", string(text))
	table, diagnostics, _ := s.load(t, "$R/a *(rw)", lab())
	wantDiagnostics(t, s, diagnostics, "1: error: the file is in UTF-16")
	if got := fmt.Sprint(outcomeOf(t, table, "10.1.0.50", s.expand("$R/a")), " ", outcomeOf(t, table, "10.1.0.1", s.expand("$R/a"))); got != "wait rw" {
		t.Errorf("got %s", got)
	}
}

// Whichever byte of the narrower entry is lost, or slips in, a file that is reported as
// mistaken gives its host no more than the sound file does.
func TestNoSlipWidensRights(t *testing.T) {
	s := newSite(t)
	for _, form := range []struct{ before, entry, after string }{
		{"$R/a ", "10.1.0.50(ro,sync)", " 10.0.0.0/8(rw)"},
		{"$R/a *(rw)", " \\\n  10.1.0.0/24(ro)", "\n"},
		{"$R *(rw)\n$R/a ", "-ro,sync 10.1.0.50", "\n"},
	} {
		for i := range len(form.entry) {
			for _, slip := range []string{" ", "\n", "(", ")", ",", ";", "\"", "\\", "\x00", "/", "-", "!"} {
				for _, entry := range []string{form.entry[:i] + slip + form.entry[i:], form.entry[:i] + form.entry[i+1:]} {
					text := form.before + entry + form.after
					table, _, err := s.load(t, text, lab())
					if err != nil && outcomeOf(t, table, "10.1.0.50", s.expand("$R/a")) == "rw" {
						t.Errorf("%q lets the host write", text)
					}
				}
			}
		}
	}
}
