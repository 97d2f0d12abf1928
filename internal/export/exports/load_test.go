package exports

import (
	"errors"
	"io/fs"
	"net/netip"
	"os"
	"slices"
	"strings"
	"testing"
	"testing/synctest"
	"time"
)

func TestExtraFiles(t *testing.T) {
	s := newSite(t)
	for name, text := range map[string]string{
		"10-late.exports": "$R/a late", "9-early.exports": "$R/a early\n$R/b h(rw)",
		"old.exports.bak": "nonsense", ".#swap.exports": "nonsense", "README": "nonsense",
	} {
		s.write(t, "exports.d/"+name, text)
	}
	must(t, os.Mkdir(s.expand("$R/exports.d/dir.exports"), 0o755))

	table, diagnostics, err := Load(s.expand("$R/exports"), Config{Resolver: newDirectory()})
	must(t, err)
	wantDiagnostics(t, s, diagnostics, "0: warning: the file does not exist")
	if len(table.Exports()) != 2 {
		t.Errorf("without the main file: %q", spell(table))
	}

	table, _, err = s.load(t, "$R/a main", newDirectory())
	must(t, err)
	if got, want := s.shorten(spell(table)), "$R/a main() early() late()\n$R/b h(rw)"; got != want {
		t.Errorf("read as %q, want %q", got, want)
	}

	s.write(t, "exports.d/bad.exports", "\n$R/b i(rww)")
	if _, _, err = s.load(t, "$R/a main", newDirectory()); err == nil || !strings.HasPrefix(s.shorten(err.Error()), "$R/exports.d/bad.exports:2: ") {
		t.Errorf("error is %v, want one that names the file and line", err)
	}
}

func TestUnreadableFiles(t *testing.T) {
	s := newSite(t)
	if _, _, err := Load(s.expand("$R/exports"), Config{}); !errors.Is(err, fs.ErrNotExist) {
		t.Errorf("a missing file gives %v", err)
	}
	if _, _, err := Load(s.expand("$R/a"), Config{}); err == nil || !strings.Contains(err.Error(), "is a directory") {
		t.Errorf("a directory gives %v", err)
	}
	s.write(t, "huge", "")
	must(t, os.Truncate(s.expand("$R/huge"), maxFileSize+1))
	if _, _, err := Load(s.expand("$R/huge"), Config{}); err == nil || !strings.Contains(err.Error(), "too large") {
		t.Errorf("a huge file gives %v", err)
	}
}

func TestReloadTakesNoFSIDAway(t *testing.T) {
	s := newSite(t)
	before, _, err := s.load(t, "$R/b i(fsid=0)", newDirectory())
	must(t, err)
	for text, refused := range map[string]bool{"$R/a h(fsid=0)\n$R/b i(fsid=0)": true, "$R/b i(fsid=0)\n$R/a h(fsid=0)": false} {
		s.write(t, "exports", text)
		if _, _, err := Load(s.expand("$R/exports"), Config{Previous: before}); (err != nil) != refused {
			t.Errorf("%q gives %v", text, err)
		}
	}
}

func TestLoadLooksNothingUp(t *testing.T) {
	d := newDirectory()
	table(t, "$R/a h @g n*", d)
	if len(d.asked) > 0 {
		t.Errorf("Load asked %v", d.asked)
	}
}

func TestCovering(t *testing.T) {
	s := newSite(t)
	must(t, os.Symlink("b", s.expand("$R/link")))
	table, diagnostics, err := s.load(t, "$R/a *\n$R/a/sub *\n$R/link h\n$R/b i\n", newDirectory())
	must(t, err)
	wantDiagnostics(t, s, diagnostics)
	for name, want := range map[string][]string{
		"$R/a":            {"$R/a ."},
		"$R/a//sub/x/":    {"$R/a/sub x", "$R/a sub/x"},
		"$R/a/sub":        {"$R/a/sub .", "$R/a sub"},
		"$R/a/subway":     {"$R/a subway"},
		"$R/a/../b/x":     {"$R/link x"},
		"$R/link/x":       {"$R/link x"},
		"$R/a/..":         nil,
		"$R/ab":           nil,
		"a":               nil,
		"$R/a/sub/../../": nil,
	} {
		var got []string
		for _, p := range table.Covering(s.expand(name)) {
			got = append(got, s.shorten(p.Export.Path)+" "+p.Rest)
		}
		if !slices.Equal(got, want) {
			t.Errorf("%s is covered by %q, want %q", name, got, want)
		}
	}
	if got := table.Exports()[2].ClientNames(); !slices.Equal(got, []string{"h", "i"}) {
		t.Errorf("two names of one directory have the clients %q", got)
	}
}

func TestRootCoversEverything(t *testing.T) {
	if got := table(t, "/ *", newDirectory()).Covering("/x/y"); len(got) != 1 || got[0].Rest != "x/y" {
		t.Errorf("got %+v", got)
	}
}

func TestForDirectory(t *testing.T) {
	s := newSite(t)
	t.Chdir(string(s))
	table, err := ForDirectory("a/", DirectoryOptions{})
	must(t, err)
	if got, want := s.shorten(spell(table)), "$R/a localhost(rw,insecure)"; got != want {
		t.Errorf("got %q, want %q", got, want)
	}
	wantMatch(t, table.Exports()[0], "::1", "localhost")
	wantMatch(t, table.Exports()[0], "198.51.100.77", ErrRefused)

	table, err = ForDirectory("a", DirectoryOptions{Allow: []netip.Prefix{netip.MustParsePrefix("10.1.2.3/8")}, ReadOnly: true, NoRootSquash: true})
	must(t, err)
	if got, want := s.shorten(spell(table)), "$R/a 10.0.0.0/8(no_root_squash)"; got != want {
		t.Errorf("got %q, want %q", got, want)
	}
	wantMatch(t, table.Exports()[0], "127.0.0.1", ErrRefused)

	if _, err := ForDirectory("", DirectoryOptions{}); err == nil {
		t.Error("an empty name exports the working directory")
	}
}

func TestOwnAddressesAreFollowed(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		own, failure := "10.0.0.1", errOutage
		e := &Export{entries: []*Client{{Name: "own", rule: (&thisHostRule{list: func() (map[netip.Addr]bool, error) {
			return map[netip.Addr]bool{netip.MustParseAddr(own): true}, failure
		}}).test}}}
		e.index = newIndex(e.entries, nil)
		wantMatch(t, e, "10.0.0.1", ErrLookup)
		failure = nil
		wantMatch(t, e, "10.0.0.1", "own")
		own = "10.0.0.2"
		time.Sleep(ownAddressLife)
		wantMatch(t, e, "10.0.0.1", ErrRefused)
		own, failure = "10.0.0.3", errOutage
		time.Sleep(ownAddressLife)
		wantMatch(t, e, "10.0.0.2", "own")
	})
}

func TestSquash(t *testing.T) {
	for options, want := range map[string][]uint32{ // for the ids 0, 1000 and -1
		"root_squash":                    {nobody, 1000, nobody},
		"no_root_squash":                 {0, 1000, nobody},
		"all_squash,anonuid=7,anongid=7": {7, 7, 7},
	} {
		o := &export(t, "*("+options+")", newDirectory()).Clients[0].Options
		ids := []uint32{0, 1000, invalidID}
		for i, id := range ids {
			if o.SquashUID(id) != want[i] || o.SquashGID(id) != want[i] {
				t.Errorf("%s: %d becomes %d:%d, want %d", options, id, o.SquashUID(id), o.SquashGID(id), want[i])
			}
		}
		if o.AllSquash {
			want = nil
		}
		if got := AppendGroups(ids[:0], o, ids); !slices.Equal(got, want) {
			t.Errorf("%s: groups are %v, want %v", options, got, want)
		}
	}
}
