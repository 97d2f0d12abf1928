package client_test

import (
	"errors"
	"fmt"
	"os"
	"slices"
	"strings"
	"sync/atomic"
	"testing"

	"github.com/nfsrdma/nfsrdma/internal/client"
	"github.com/nfsrdma/nfsrdma/internal/nfs/nfsproto"
	"github.com/nfsrdma/nfsrdma/internal/testing/servertest"
	"github.com/nfsrdma/nfsrdma/oncrpc"
)

func TestList(t *testing.T) {
	servertest.Each(t, func(t *testing.T, s *servertest.Server) {
		v := s.Open(client.Config{})
		var want []string
		for i := range 700 {
			want = append(want, fmt.Sprintf("%0200d", i))
			must(t, os.WriteFile(s.Path(want[i]), nil, 0o600))
		}
		var pages atomic.Int32
		for name, hook := range map[string]servertest.Hook{
			"in pages":            nil,
			"without READDIRPLUS": servertest.Refuse(nfsproto.ErrNotSupp),
			"with a repeated name": servertest.Edit(func(res *nfsproto.ReaddirplusResult) {
				if res.EOF {
					res.Entries = append(res.Entries, nfsproto.EntryPlus{Entry: nfsproto.Entry{Name: []byte(want[0])}})
				}
			}),
			"after a bad cookie": servertest.Edit(func(res *nfsproto.ReaddirplusResult) {
				if pages.Add(1) == 2 {
					res.Status = nfsproto.ErrBadCookie
				}
			}),
		} {
			s.Hook(nfsproto.ProcReaddirplus, hook)
			entries, err := v.List(t.Context(), v.Root.Handle)
			if err != nil || !slices.EqualFunc(entries, want, func(e nfsproto.EntryPlus, name string) bool { return string(e.Name) == name }) {
				t.Errorf("%s: %d entries, %v", name, len(entries), err)
			}
		}

		s.Hook(nfsproto.ProcReaddirplus, servertest.Edit(func(res *nfsproto.ReaddirplusResult) { res.Entries, res.EOF = nil, false }))
		if _, err := v.List(t.Context(), v.Root.Handle); !errors.Is(err, client.ErrBadReply) {
			t.Errorf("an endless listing gives %v", err)
		}
	})
}

func TestLocate(t *testing.T) {
	s := servertest.New(t, oncrpc.TCP)
	v := s.Open(client.Config{})
	must(t, os.MkdirAll(s.Path("a/b"), 0o755))
	put(t, s, v, nil)
	for name, target := range map[string]string{
		"deep": "a/b", "a/b/up": "../../f", "absolute": s.Path("a"), "out": "../x", "far": "/elsewhere", "loop": "loop", "dangling": "a/none",
	} {
		must(t, os.Symlink(target, s.Path(name)))
	}
	for name, want := range map[string]string{
		"": "", "a//b/": "/a/b", "deep/up": "/f", "absolute/b": "/a/b", "a/new": "/a/new (missing)", "dangling": "/a/none (missing)",
		"none/x": "no such file", "f/x": "not a directory", "out": "leads out", "far": "leads out", "..": "leads out",
		"loop": "too many levels", strings.Repeat("n", 256): "too long",
	} {
		place, err := v.Locate(t.Context(), s.Path(name), true)
		got := strings.TrimPrefix(place.Path, s.Dir)
		if len(place.File.Handle) == 0 {
			got += " (missing)"
		}
		if err == nil && got != want || err != nil && (want == "" || !strings.Contains(err.Error(), want)) {
			t.Errorf("%s leads to %q, %v; want %q", name, got, err, want)
		}
	}
	if place, err := v.Locate(t.Context(), s.Path("deep/up"), false); err != nil || place.File.Type != nfsproto.TypeSymlink {
		t.Errorf("without following: %+v, %v", place, err)
	}
}
