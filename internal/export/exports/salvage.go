package exports

import (
	"cmp"
	"fmt"
	"net/netip"
	"path"
	"regexp"
	"slices"
	"strconv"
	"strings"
)

// This file guesses whom and what a mistake was about. A guess is never served. It
// only keeps those hosts from other entries that would give them more, so a wrong
// one can make a client wait, and cannot admit one.

const wrongQuotes = "'“”„‘’«»"

// maxPathWords bounds the search for a path that has spaces in it.
const maxPathWords = 16

// lose reports text that cannot be read at all, and returns the cause.
func (b *builder) lose(at Position, cause, remedy string) string {
	cause = b.add(at, Error, cause, remedy)
	b.lost, b.incomplete = append(b.lost, Omission{Position: at, Reason: cause}), true
	return cause
}

// withMistake returns a copy of words, each marked with a mistake that has been reported.
func withMistake(words []word, mistake string) []word {
	words = slices.Clone(words)
	for i := range words {
		words[i].mistake = mistake
	}
	return words
}

// isStray reports whether e has no path, and may be the rest of the entry before.
func (e entry) isStray() bool {
	first := Unescape(e.words[0].text)
	switch {
	case isPath(first), strings.IndexAny(first, wrongQuotes) == 0:
		return false
	case e.cutBy != 0, strings.Contains(first, "("), likeIPv4.MatchString(first), likeIPv6.MatchString(first):
		return true
	}
	return !strings.Contains(first, "/") && !isDirectory("/"+first)
}

// salvage leaves out the clients of an entry whose path is in doubt.
func (b *builder) salvage(file string, words []word, mistake string) {
	b.incomplete = true
	name, rest := guessPath(words)
	b.addClients(Position{file, words[0].line}, name, b.readClients(file, withMistake(rest, mistake)), mistake)
}

// guessPath takes as many words for the path as make the name of a directory.
func guessPath(words []word) (name string, rest []word) {
	for _, text := range strings.FieldsFunc(words[0].text, isBlank) { // an open quote takes the whole line
		rest = append(rest, word{text: text, line: words[0].line})
	}
	rest = append(rest, words[1:]...)
	name, taken := "/", 0
	var parts []string
	for i, w := range rest[:min(len(rest), maxPathWords)] {
		parts = append(parts, strings.Trim(strings.ReplaceAll(Unescape(w.text), "\x00", ""), wrongQuotes+`\`))
		if joined := path.Join("/", strings.Join(parts, " ")); i == 0 || isDirectory(joined) {
			name, taken = joined, i+1
		}
	}
	if before, _, found := strings.Cut(name, "("); found && !isDirectory(name) {
		name = path.Clean(before)
	}
	return name, rest[taken:]
}

// readPieces leaves out every client that a malformed word may name.
func (r *clientReader) readPieces(at Position, w word, mistake string) {
	r.muted, r.bare = true, nil
	text, _, _ := strings.Cut(w.text, " #")
	s := r.defaults
	s.mistake = mistake
	r.incomplete = r.incomplete || strings.Contains(text, "fsid")
	if strings.HasPrefix(text, "(") {
		text = "*" + text
	}
	for _, piece := range strings.FieldsFunc(text, func(c rune) bool { return isBlank(c) || strings.ContainsRune(`(),;\`, c) }) {
		piece = gluedOption.ReplaceAllString(strings.TrimLeft(piece, "-"), "$1")
		if _, isOption := keywords[strings.ToLower(piece)]; !isOption && piece != "" && !strings.Contains(piece, "=") {
			r.list(at, piece, &s, mistake, true)
		}
	}
}

// wrongDashes are what a word processor makes of a hyphen.
const wrongDashes = "‐‑–—−"

// isLooseOptions reports whether text starts with an option and cannot be a client.
// One option alone, such as ro, is a host's name to exportfs.
func isLooseOptions(text string) bool {
	first := strings.TrimLeft(text, wrongDashes+",")
	if end := strings.IndexAny(first, ",=)"); end >= 0 {
		first = first[:end]
	}
	_, isOption := keywords[strings.ToLower(first)]
	return isOption && first != text && !strings.Contains(text, "(")
}

// readLooseOptions leaves out the clients that the options may be meant to restrict:
// the rest of the line and, unless they start with a dash, the client before.
func (r *clientReader) readLooseOptions(at Position, text string) {
	mistake := r.add(at, Error, fmt.Sprintf("the options %+q stand where a client should", text),
		"write CLIENT(OPTIONS), or -OPTIONS with a plain hyphen before the clients, and no spaces between options")
	r.incomplete = r.incomplete || strings.Contains(text, "fsid")
	r.defaults.mistake, r.bare = cmp.Or(r.defaults.mistake, mistake), nil
	if len(r.listings) > 0 && strings.IndexAny(text, wrongDashes) != 0 {
		c := r.listings[len(r.listings)-1].Client
		c.LeftOut, c.unknownRights = cmp.Or(c.LeftOut, mistake), true
	}
}

// leaveOutBoth is for options that may be meant for everyone, or for the client
// before them if that has none.
func (r *clientReader) leaveOutBoth(at Position, s *settings, mistake string) {
	if c := r.bare; c != nil {
		options, _, anyServed := s.entryOptions(r.kerberos)
		c.LeftOut, c.Options, c.unknownRights = mistake, options, c.unknownRights || s.mistake != "" || !anyServed || s.unsupported != ""
	}
	r.incomplete = r.incomplete || s.fsidNumber+s.fsidUUID != ""
	r.list(at, "*", s, mistake, true)
}

var (
	likeIPv4    = regexp.MustCompile(`^@?\d*\.[\d./:-]*$`)
	wholeIPv4   = regexp.MustCompile(`^@?(\d+)(\.\d+){3}([/:-]|$)`)
	likeIPv6    = regexp.MustCompile(`^@?[[:xdigit:]:\[\]/]+$`)
	gluedOption = regexp.MustCompile(`^(\d+\.[\d./]+)[-a-z_]+$`) // an address that has lost its parenthesis
	loneMask    = regexp.MustCompile(`^/[\d.]+\(`)
)

// isPath tells a path from the half of a network that a space has cut off.
func isPath(text string) bool { return path.IsAbs(text) && !loneMask.MatchString(text) }

// guessClient matches the addresses that a malformed name may have meant. It trusts no more
// than its address family, and the first number of a whole IPv4 address.
func (r *clientReader) guessClient(name string) (kind, rule) {
	// ZFS cuts an IPv6 address at its colons, so that only the first piece shows what it is.
	r.inIPv6 = likeIPv6.MatchString(name) && (r.inIPv6 || strings.ContainsAny(name, ":[]"))
	v4, v6 := netip.Prefix{}, !likeIPv4.MatchString(name)
	guess := func(addr netip.Addr) verdict { return decided(v4.Contains(addr) || v6 && addr.Is6()) }
	if !r.inIPv6 {
		v4 = netip.PrefixFrom(netip.IPv4Unspecified(), 0)
	}
	if m := wholeIPv4.FindStringSubmatch(name); m != nil {
		if first, err := strconv.ParseUint(m[1], 10, 8); err == nil {
			v4 = netip.PrefixFrom(netip.AddrFrom4([4]byte{byte(first)}), 8)
		}
	}
	switch {
	case strings.Contains(name, "/"):
		return kindNetwork, guess
	case strings.Index(name, "[") > 0 || strings.ContainsAny(name, "*?"):
		return kindWildcard, guess
	}
	return kindUnread, guess
}
