package doctor

import (
	"fmt"
	"strconv"
	"strings"
	"unicode"
	"unicode/utf8"
)

func hidden(r rune) bool { return r == utf8.RuneError || !unicode.IsPrint(r) }

// plain escapes whatever could act on a terminal, or begin a line.
func plain(text string) string {
	var b strings.Builder
	for len(text) > 0 {
		r, size := utf8.DecodeRuneInString(text)
		if hidden(r) {
			b.WriteString(strings.Trim(strconv.QuoteToASCII(text[:size]), `"`))
		} else {
			b.WriteRune(r)
		}
		text = text[size:]
	}
	return b.String()
}

// quote makes text one word of a command, and one that can be shown.
func quote(text string) string {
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
	switch n := len(names); {
	case n > shown+1:
		return fmt.Sprintf("%s and %d more", strings.Join(names[:shown], ", "), n-shown)
	case n > 1:
		return strings.Join(names[:n-1], ", ") + " and " + names[n-1]
	}
	return strings.Join(names, "")
}

func count(n int, noun string) string {
	if n == 1 {
		return "1 " + noun
	}
	return fmt.Sprintf("%d %ss", n, noun)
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
