package exports

import (
	"fmt"
	"regexp"
	"strconv"
	"strings"
	"unicode"
	"unicode/utf8"
)

const byteOrderMark = "\uFEFF"

// A word is a path, a list of default options, or a client with its options.
type word struct {
	text string // without its quotes; octal escapes are still in it
	line int
	// mistake, once reported, is why the word cannot be taken as it stands.
	mistake string
}

// An entry is one logical line.
type entry struct {
	words []word
	// cutBy is the line of a comment that ended the previous entry, when that
	// comment stood among lines joined by backslashes.
	cutBy int
}

// A scanner splits a file into entries. Bytes that are not UTF-8 pass through,
// since a path may be in any encoding.
type scanner struct {
	*builder
	file string
	// mistake is that of every word on the current line.
	mistake string

	entries []entry
	entry   entry
	joined  bool // the previous line ended in a backslash
}

func (b *builder) scan(file, text string) []entry {
	s := scanner{builder: b, file: file}
	var ofFile string
	if strings.HasPrefix(text, "\xff\xfe") || strings.HasPrefix(text, "\xfe\xff") {
		ofFile = b.lose(Position{file, 1}, "the file is in UTF-16", "save it as UTF-8")
		text = strings.ReplaceAll(text[2:], "\x00", "")
	}
	text = strings.NewReplacer("\r\n", "\n", "\r", "\n").Replace(text)
	for i, line := range strings.Split(text, "\n") {
		if s.mistake = ofFile; strings.Contains(line, "\x00") {
			s.mistake = b.lose(Position{file, i + 1}, "the line has NUL bytes in it", "write it again, and save the file as UTF-8")
		}
		s.scanLine(i+1, strings.ReplaceAll(line, "\x00", ""))
	}
	s.endEntry()
	return s.entries
}

func (s *scanner) endEntry() {
	if len(s.entry.words) > 0 {
		s.entries = append(s.entries, s.entry)
		s.entry = entry{}
	}
}

// isBlank includes no-break and zero-width spaces, which come with text pasted
// from a web page.
func isBlank(r rune) bool { return unicode.IsSpace(r) || r == '\u200b' || r == '\uFEFF' }

func (s *scanner) scanLine(number int, line string) {
	wasJoined := s.joined
	s.joined = false
	for {
		line = strings.TrimLeftFunc(line, isBlank)
		switch {
		case line == "":
			s.endEntry()
			return
		case line[0] == '#':
			cut := len(s.entry.words) > 0 && wasJoined || strings.HasSuffix(strings.TrimRightFunc(line, isBlank), `\`)
			s.endEntry()
			if cut && s.entry.cutBy == 0 {
				s.entry.cutBy = number
			}
			return
		case isJoin(line):
			s.joined = true
			return
		}
		line = s.scanWord(number, line)
	}
}

func isJoin(rest string) bool {
	return rest[0] == '\\' && strings.TrimLeftFunc(rest[1:], isBlank) == ""
}

// scanWord takes one word from line. Blanks belong to it between quotes, and
// between the parentheses of a client.
func (s *scanner) scanWord(number int, line string) (rest string) {
	var (
		text           strings.Builder
		quoted, inList bool
		isPath         = len(s.entry.words) == 0
	)
	for line != "" {
		r, size := utf8.DecodeRuneInString(line)
		if !quoted && !inList && (isBlank(r) || isJoin(line)) {
			break
		}
		if r == '"' {
			quoted = !quoted
		} else {
			text.WriteString(line[:size])
		}
		line = line[size:]
		if !quoted && !isPath && (r == '(' || r == ')') {
			inList = r == '('
			if !inList && strings.HasPrefix(line, "#") {
				break
			}
		}
	}
	w := word{text.String(), number, s.mistake}
	switch at := (Position{s.file, number}); {
	case w.mistake != "":
	case quoted:
		w.mistake = s.add(at, Error, "a quotation mark is not closed", `end the path with " on the same line`)
	case inList:
		w.mistake = s.add(at, Error, fmt.Sprintf("the options in %q are not closed", w.text), "end them with ) on the same line")
	}
	s.entry.words = append(s.entry.words, w)
	return line
}

var octalEscape = regexp.MustCompile(`\\[0-3][0-7][0-7]`)

// Unescape replaces octal escapes such as \040, which exports(5) and /proc/self/mounts both use.
func Unescape(text string) string {
	return octalEscape.ReplaceAllStringFunc(text, func(escape string) string {
		b, _ := strconv.ParseUint(escape[1:], 8, 8) // the pattern admits only a byte
		return string([]byte{byte(b)})
	})
}
