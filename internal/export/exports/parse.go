package exports

import (
	"cmp"
	"fmt"
	"path"
	"slices"
	"strings"
)

// A builder collects the exports of one or more files.
type builder struct {
	report
	names    *names
	previous *Table // or nil
	kerberos bool
	pending  []*pendingExport
	byPath   map[string]*pendingExport // by RealPath

	// These are for the [Table].
	lost       []Omission
	incomplete bool
}

// A pendingExport is an export that may still get more clients.
type pendingExport struct {
	*Export
	at     Position
	listed map[string]*Client // those that are served, by identity
}

// A listing is a client entry as it was read, before it joins its export.
type listing struct {
	*Client
	settings settings
	// unserved spells the flavors that it lists in vain.
	unserved string
	// guessed says that the entry may belong to another export, or to none.
	guessed bool
}

func newBuilder(cfg Config) *builder {
	return &builder{names: newNames(cfg), previous: cfg.Previous, kerberos: cfg.Kerberos, byPath: make(map[string]*pendingExport)}
}

func (b *builder) parse(file, text string) {
	for entries := b.scan(file, text); len(entries) > 0; {
		e := entries[0]
		mistake := b.checkPath(file, e)
		for entries = entries[1:]; len(entries) > 0 && entries[0].isStray(); entries = entries[1:] {
			b.incomplete = true
			e.words = append(e.words, withMistake(entries[0].words, b.checkPath(file, entries[0]))...)
		}
		if mistake == "" && !hasClient(e.words) && len(entries) > 0 && !isPath(Unescape(entries[0].words[0].text)) {
			mistake = "it has no client, and the next line has a mistake and may name them"
		}
		if mistake != "" {
			b.salvage(file, e.words, mistake)
		} else {
			b.parseExport(file, e.words)
		}
	}
}

// checkPath reports and returns the mistake in the first word of e, if it has one.
func (b *builder) checkPath(file string, e entry) (mistake string) {
	at, name := Position{file, e.words[0].line}, Unescape(e.words[0].text)
	switch {
	case e.words[0].mistake != "":
		return e.words[0].mistake
	case strings.Contains(name, "\x00"):
		return b.add(at, Error, fmt.Sprintf("the path %q has a NUL in it", name), `remove \000`)
	case path.IsAbs(name) && strings.HasSuffix(name, `\`):
		return b.add(at, Error, fmt.Sprintf("a backslash does not protect the space after %s", name), `put the path in double quotes, or write the space as \040`)
	case path.IsAbs(name) && strings.HasSuffix(name, ")") && len(e.words) == 1 && !isDirectory(name):
		return b.add(at, Error, fmt.Sprintf("%s looks like a path with options, but no client", name), "write PATH CLIENT(OPTIONS), with a space after the path")
	case path.IsAbs(name):
		return ""
	case e.cutBy != 0:
		return b.add(at, Error, fmt.Sprintf("the comment on line %d ends the entry, so %s is read as a path", e.cutBy, name),
			`move the comment out of the lines that \ joins`)
	case strings.IndexAny(name, wrongQuotes) == 0:
		return b.add(at, Error, fmt.Sprintf("%s starts with the wrong kind of quotation mark", name), `use plain double quotes (")`)
	}
	return b.add(at, Error, fmt.Sprintf("%q is not an absolute path", name), `start it with /, or end the line before with \ if it is a client`)
}

// hasClient reports whether any word after the path may be one.
func hasClient(words []word) bool {
	return slices.ContainsFunc(words[1:], func(w word) bool { return !strings.HasPrefix(w.text, "-") || w.mistake != "" })
}

func (b *builder) parseExport(file string, words []word) {
	at, name := Position{file, words[0].line}, path.Clean(Unescape(words[0].text))
	if !hasClient(words) {
		b.warnOf(at, name, "name the clients, or write * if that is meant", "%s has no client, so everyone may use it")
		words = append(words, word{text: "*", line: at.Line})
	}
	listings := b.readClients(file, words[1:])
	if i := slices.IndexFunc(listings, func(l listing) bool { return !l.served() }); i >= 0 {
		if guess, rest := guessPath(words); guess != name && len(rest) < len(words)-1 && isDirectory(guess) {
			b.salvage(file, words, listings[i].LeftOut) // the path has spaces, and no quotes
			return
		}
	}
	b.addClients(at, name, listings, "none of its clients can be read")
}

// addClients leaves the export out for everyone if it has no listing, for the given reason.
func (b *builder) addClients(at Position, name string, listings []listing, reason string) {
	d := b.exportFor(at, name)
	for _, l := range listings {
		b.addClient(d, l)
	}
	if len(listings) == 0 {
		b.addClient(d, listing{Client: &Client{Name: "*", Position: at, LeftOut: reason, kind: kindAnyone, rule: anyone, unknownRights: true}})
	}
}

func (b *builder) exportFor(at Position, name string) *pendingExport {
	e := newExport(name)
	d := b.byPath[e.RealPath]
	if d == nil {
		d = &pendingExport{Export: e, at: at, listed: make(map[string]*Client)}
		b.byPath[e.RealPath], b.pending = d, append(b.pending, d)
	} else if d.Path != name && d.RealPath != name {
		b.warnOf(at, name, "use one name for both", "%s is the same directory as %s (%s), and is exported under that name", d.Path, d.at.String())
	}
	return d
}

// A clientReader reads the words that follow a path.
type clientReader struct {
	*builder
	defaults settings
	listings []listing
	// bare is the client of the word before, if that has no options.
	bare *Client
	// inIPv6 says that the latest malformed client was a piece of an IPv6 address.
	inIPv6 bool
}

func (b *builder) readClients(file string, words []word) []listing {
	r := clientReader{builder: b, defaults: settings{Options: defaultOptions()}}
	for i := range words {
		w, at := words[i], Position{file, words[i].line}
		if isPath(w.text) && w.mistake == "" {
			w.mistake = b.add(at, Error, fmt.Sprintf("the path %s stands where a client should", w.text),
				`start each export on its own line, and end the line before it without \`)
			b.salvage(file, words[i:], w.mistake)
			words = slices.Concat(words[:i], withMistake(words[i:], w.mistake))
		}
		b.muted = w.mistake != ""
		if list, ok := strings.CutPrefix(w.text, "-"); ok {
			r.readDefaults(at, w, list, i == len(words)-1)
		} else if w.mistake == "" && isLooseOptions(w.text) {
			r.readLooseOptions(at, w.text)
		} else {
			r.readClient(at, w)
		}
		b.muted = false
	}
	return r.listings
}

func (r *clientReader) readDefaults(at Position, w word, list string, last bool) {
	r.applyOptions(at, &r.defaults, Unescape(list))
	if r.defaults.mistake != "" && strings.Contains(list, "(") {
		r.readPieces(at, w, r.defaults.mistake) // it may be a client, with a stray dash
		return
	}
	if last && len(r.listings) > 0 && w.mistake == "" {
		r.leaveOutBoth(at, &r.defaults, r.add(at, Error, fmt.Sprintf("no client follows %s", w.text),
			"put it before the clients that it is for; to mean everyone, add *"))
	}
	r.bare = nil
}

func (r *clientReader) readClient(at Position, w word) {
	name, list, mistake := r.splitClient(at, w.text)
	if mistake != "" {
		r.readPieces(at, w, cmp.Or(w.mistake, mistake))
		return
	}
	s := r.defaults
	r.applyOptions(at, &s, Unescape(list))
	switch {
	case name != "":
	case r.bare != nil:
		// To exportfs these options are for everyone, which after a stray space nobody intends.
		r.leaveOutBoth(at, &s, cmp.Or(w.mistake, r.add(at, Error,
			fmt.Sprintf("the space in \"%s %s\" would give these options to everyone except %[1]s", r.bare.Name, w.text),
			fmt.Sprintf("write \"%s%s\" for that client alone, or \"%[1]s *%[2]s\" for everyone else", r.bare.Name, w.text))))
		return
	default:
		r.warnOf(at, w.text, fmt.Sprintf("write *%s if that is meant", w.text), "%s names no client, so it is for everyone")
	}
	r.list(at, cmp.Or(Unescape(name), "*"), &s, w.mistake, name != w.text)
}

func (r *clientReader) splitClient(at Position, text string) (name, list, mistake string) {
	name, list, hasList := strings.Cut(text, "(")
	list, after, closed := strings.Cut(list, ")")
	switch {
	case text == `\`:
		mistake = r.add(at, Error, `something follows \ on its line`, "a backslash joins lines only as the last character, so move the rest")
	case text == "" || hasList != closed:
		mistake = r.add(at, Error, fmt.Sprintf("%q is not a client", text), "write CLIENT or CLIENT(OPTIONS)")
	case after != "":
		mistake = r.add(at, Error, fmt.Sprintf("%q follows the options of %s", after, cmp.Or(name, "*")), "separate clients with spaces only")
	case strings.Contains(list, "("):
		mistake = r.add(at, Error, fmt.Sprintf("the options of %s are not closed", cmp.Or(name, "*")), "end them with ) before the next client")
	case strings.ContainsAny(name, ",;"):
		mistake = r.add(at, Error, fmt.Sprintf("%q is not one client", name), "separate clients with spaces, and give each its own options")
	}
	return name, list, mistake
}

// list adds a listing. mistake, unless it is empty, was reported earlier.
func (r *clientReader) list(at Position, name string, s *settings, mistake string, hasOptions bool) {
	options, unserved, anyServed := s.entryOptions(r.kerberos)
	c := &Client{Name: name, Position: at, Options: options, unknownRights: s.mistake != ""}
	unsupported, remedy := s.unsupported, "serve it with the kernel's server, or remove that if plain AUTH_SYS access is acceptable"
	if !anyServed {
		unsupported, remedy = "sec="+unserved, kerberosRemedy
	}
	var unread string
	if strings.HasPrefix(name, "gss/") {
		unsupported, c.kind, c.rule = name, kindAnyone, noOne // it names no host
		remedy = fmt.Sprintf("write *(sec=%s,OPTIONS), or name the hosts in place of *", strings.TrimPrefix(name, "gss/"))
	} else if unread = r.parseClient(c); unread != "" {
		if mistake != "" && !hasOptions && (isPath(name) || !strings.ContainsAny(name, "0123456789")) {
			return // it is a path, or a word of prose
		}
		c.kind, c.rule = r.guessClient(name)
	}
	c.LeftOut = cmp.Or(mistake, unread, s.mistake)
	if unsupported != "" {
		c.unknownRights = true
		if c.served() {
			r.refuse(c, unsupported, remedy)
		}
	}
	r.listings = append(r.listings, listing{c, *s, unserved, mistake != ""})
	if r.bare = c; hasOptions {
		r.bare = nil
	}
}

const kerberosRemedy = "Kerberos needs nfsrdmad from its packages, or built with -tags gssapi"

func (b *builder) refuse(c *Client, option, remedy string) {
	c.unknownRights, c.unsupported = true, true
	c.LeftOut = b.add(c.Position, Refusal, "this server cannot honour "+option+", so each entry that has it is left out", remedy)
}

func (b *builder) addClient(d *pendingExport, l listing) {
	c := l.Client
	if first := d.listed[c.identity()]; first != nil {
		if c.served() {
			b.warnOf(c.Position, c.Name, "remove one of the two", "%[2]s is already exported to %[1]s at %[3]s, which wins", d.Path, first.Position.String())
		}
		return
	}
	d.entries, d.NoHide = append(d.entries, c), d.NoHide || c.NoHide
	if !l.guessed {
		b.setExportWide(d, c, &l.settings)
	}
	if !c.served() {
		return
	}
	if l.unserved != "" {
		b.add(c.Position, Warning, fmt.Sprintf("sec=%s is not served, but the entry's other flavors are", l.unserved), kerberosRemedy)
	}
	if l.settings.subtreeCheck {
		b.add(c.Position, Warning, "subtree_check is not done: handles cannot be guessed, but one stays valid if its file is moved out of the export", "write no_subtree_check")
	}
	d.listed[c.identity()], d.CrossMount = c, d.CrossMount || c.CrossMount
}

// setExportWide takes the options that are written for a client but hold for the
// whole export.
func (b *builder) setExportWide(d *pendingExport, c *Client, s *settings) {
	fsid := cmp.Or(s.fsidUUID, s.fsidNumber)
	if d.FSID = cmp.Or(d.FSID, fsid); fsid != "" && fsid != d.FSID {
		b.warnOf(c.Position, "fsid="+fsid, "give all its clients the same fsid", "%[2]s already has fsid=%[3]s, so %[1]s is ignored", d.Path, d.FSID)
	}
	mountpoint := s.mountpoint
	if mountpoint == "." {
		mountpoint = d.Path
	}
	if d.Mountpoint = cmp.Or(d.Mountpoint, mountpoint); mountpoint != "" && mountpoint != d.Mountpoint && c.served() {
		c.unsupported = true
		c.LeftOut = b.add(c.Position, Refusal, fmt.Sprintf("%s already has mountpoint=%s, so each entry with another is left out", d.Path, d.Mountpoint),
			"give all its clients the same mountpoint")
	}
}
