package doctor

import (
	"fmt"
	"strconv"
	"strings"
	"unicode"
	"unicode/utf8"

	"github.com/dustin/go-humanize/english"
)

func hidden(r rune) bool { return r == utf8.RuneError || !unicode.IsPrint(r) }

// plain escapes whatever could act on a terminal, or begin a line.
func plain(text string) string {
	quoted := strconv.Quote(text)
	return onlyHidden.Replace(quoted[1 : len(quoted)-1])
}

// onlyHidden corrects where Go's quoting differs from hidden.
var onlyHidden = strings.NewReplacer(`\\`, `\`, `\"`, `"`, "\ufffd", `\ufffd`)

// Quote makes text one word of a command, and one that can be shown.
func Quote(text string) string {
	special := func(r rune) bool {
		return r >= utf8.RuneSelf || !unicode.IsLetter(r) && !unicode.IsDigit(r) && !strings.ContainsRune("@%+=:,./-_", r)
	}
	if text != "" && !strings.ContainsFunc(text, special) {
		return text
	}
	if !strings.ContainsFunc(text, hidden) {
		return "'" + strings.ReplaceAll(text, "'", `'\''`) + "'"
	}
	var b strings.Builder
	for _, c := range []byte(text) {
		if special(rune(c)) {
			fmt.Fprintf(&b, `\%03o`, c)
		} else {
			b.WriteByte(c)
		}
	}
	return "$'" + b.String() + "'"
}

// enumerate names the first few of a list.
func enumerate(names []string) string {
	const shown = 4
	if n := len(names); n > shown+1 {
		names = append(names[:shown:shown], fmt.Sprint(n-shown, " more"))
	}
	return english.WordSeries(names, "and")
}

// A size is a number of bytes.
type size uint64

const (
	kibibyte size = 1 << 10
	mebibyte size = 1 << 20
)

func (s size) String() string {
	switch {
	case s >= 10*mebibyte, s > 0 && s%mebibyte == 0:
		return fmt.Sprintf("%d MiB", s/mebibyte)
	case s >= 8*kibibyte:
		return fmt.Sprintf("%d KiB", s/kibibyte)
	}
	return fmt.Sprintf("%d bytes", uint64(s))
}
