package doctor

import (
	"os/exec"
	"strings"
	"testing"
)

func TestQuotedTextIsOneWordToBash(t *testing.T) {
	for _, text := range []string{"", "/plain", "a b", "it's", "$(echo x)`echo y`", "*", "~", "größe", "\x1b[2J'\\", "two\nlines", "\xff7", "\u202e"} {
		word := Quote(text)
		out, err := exec.Command("bash", "-c", "printf '[%s]' "+word).Output()
		if err != nil || string(out) != "["+text+"]" || plain(word) != word {
			t.Errorf("%q is quoted as %s, which bash reads as %q, %v", text, word, out, err)
		}
	}
}

func TestPrinter(t *testing.T) {
	var out strings.Builder
	p := Printer{Out: &out, Width: 44}
	r := (&Machine{Progress: p.Check}).newRun()
	p.Title("The title")
	r.check("first", func(s *step) {
		s.say("a detail that needs two lines")
		s.find(Warning, tcpMount, "Mild.").fix("Do this", "true")
	})
	r.check("second", func(s *step) {
		s.say("lost")
		s.find(Problem, mtuFault, "A cause that is longer than one line is wrapped.").fix("Run these", "a command that is longer than one line is not", "true")
	})
	r.checkIf(false, "needs the second", "third", nil)
	p.Conclude(&r.report)
	const want = `The title

warn  first               a detail that
                          needs two lines
FAIL  second              lost
--    third               needs the second

FAIL  mtu
      A cause that is longer than one line
      is wrapped.

      Run these:
          a command that is longer than one line is not
          true

warn  tcp-mount
      Mild.

      Do this:
          true

Found 1 problem and 1 warning. The commands need root.
`
	if out.String() != want {
		t.Errorf("got:\n%s", &out)
	}
}
