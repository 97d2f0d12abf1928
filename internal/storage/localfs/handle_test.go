package localfs

import (
	"bytes"
	"encoding/hex"
	"fmt"
	"os"
	"testing"

	"golang.org/x/sys/unix"
)

// Clients hold handles like these. If the test fails, the code has to change back.
var version1 = []struct {
	child childID
	typ   Type
	id    fid
	hex   string
}{
	{0, Regular, fid{kindKernel, 1, 8, [32]byte{1, 2, 3, 4, 5, 6, 7, 8}, false}, "01110102ca0ff99e5808561fa1a2a3a400000000000012340102030405060708caa9f1ab036beb27"},
	{childAt("home/ann"), Directory, fid{kindDigest, 0, 8, [32]byte{9}, false}, "012a0002ca0ff99e5808561fa1a2a3a4000000000000123481504e74f39f605d0900000000000000d2113bfd58c80544"},
	{0, Regular, fid{kindGeneration, 0, 12, [32]byte{7: 1, 11: 2}, false}, "01130002ca0ff99e5808561fa1a2a3a4000000000000123400000000000000010000000291f051fda9bfcd14"},
	{0, Symlink, fid{kindBirth, 0, 8, [32]byte{7: 1}, false}, "01540002ca0ff99e5808561fa1a2a3a400000000000012340000000000000001ff47ff0e8663c3eb"},
	{0, FIFO, fid{kind: kindNumber}, "01750002ca0ff99e5808561fa1a2a3a40000000000001234737e249bd357033e"},
	{0, Directory, fid{kind: kindCovered}, "01260002ca0ff99e5808561fa1a2a3a400000000000012348dbc0ad3846b19c0"},
	{0, Regular, fid{kindCovered, 0, 8, [32]byte{7: 5}, false}, "01160002ca0ff99e5808561fa1a2a3a4000000000000123400000000000000055a5fc37fc643a2af"},
	{childAt("home/ann"), Directory, fid{kindPacked, 0x97, 7, [32]byte{32, 0x40, 0x80, 0, 0, 7, 9}, true}, "01af9702ca0ff99e5808561fa1a2a3a4000000000000123481504e74f39f605d20408000000709d19d3a1ec0c46ef2"},
}

func TestHandleFormatVersion1(t *testing.T) {
	signer := newSigner([32]byte{1})
	for _, f := range version1 {
		h := signer.mint(scope{Export{Path: "/srv/data/"}.ID(), 0xa1a2a3a4, 2, f.child}, f.typ, 0x1234, &f.id)
		equal(t, hex.EncodeToString(h.Bytes()), f.hex)
		parsed, err := ParseHandle(h.Bytes())
		if err != nil || parsed != h || !signer.authentic(&parsed) || parsed.child() != f.child || !bytes.Equal(parsed.fid(), f.id.bytes()) {
			t.Errorf("%s does not read back: %v", f.hex, err)
		}
		if h.String() != f.hex[:len(f.hex)-2*macSize] {
			t.Errorf("%s shows the MAC", h.String())
		}
	}
	equal(t, uint64(Export{Path: "/any", FSID: "7"}.ID()), 0x63017b324094585d)
	equal(t, hex.EncodeToString(uuidSuffixOf([16]byte{1})), "aff107b9")
	equal(t, fingerprint(&version1[0].id, 0), 0x8a6be4ad)
	equal(t, fingerprint(&version1[3].id, 2), 0xb64a095f)
	lustre, top := kernelHandle{size: 32, b: [128]byte{1, 7, 3, 8: 9}}, kernelHandle{size: 32, b: [128]byte{1, 2, 3}}
	equal(t, hex.EncodeToString(lustre.pack(nil, &top)), "20408000000709b342386a")
	equal(t, fsidOf(Export{Path: "/srv/data"}.ID(), 0), 0x96ff123acb3b1053)
}

func FuzzParseHandle(f *testing.F) {
	genuine := make(map[string]bool)
	for _, v := range version1 {
		b, _ := hex.DecodeString(v.hex)
		f.Add(b)
		genuine[string(b)] = true
	}
	signer := newSigner([32]byte{1})
	f.Fuzz(func(t *testing.T, b []byte) {
		h, err := ParseHandle(b)
		if err != nil {
			fails(t, err, ErrBadHandle)
			return
		}
		if !bytes.Equal(h.Bytes(), b) || len(h.fid()) > maxFID || signer.authentic(&h) != genuine[string(b)] {
			t.Errorf("%x parses as %v", b, &h)
		}
	})
}

func TestAlteredHandlesAreRefused(t *testing.T) {
	s := newSite(t)
	h := s.file("f", "", 0o644)
	s.is(h, nil)
	for bit := range 8 * len(h.Bytes()) {
		b := bytes.Clone(h.Bytes())
		b[bit/8] ^= 1 << (bit % 8)
		if altered, err := ParseHandle(b); err == nil {
			fails(t, second(s.GetAttr(with(s.c, func(c *Call) { c.CrossMounts = true }), &altered)), unix.ESTALE)
		}
	}
	s.is(new(Handle), unix.ESTALE)
	s.cfg.Key[0]++
	s.restart()
	s.is(h, unix.ESTALE)
	equal(t, s.Stats().Scans, 0)
}

func TestHandlesLast(t *testing.T) {
	eachWay(t, func(t *testing.T, s *site) {
		h := s.file("a/b/f", "data", 0o644)
		dir := s.find("a/b")
		must(t, os.Symlink("f", s.path("a/b/l")))
		link := s.find("a/b/l")
		before, _ := s.attr(h)
		must(t, os.Link(s.path("a/b/f"), s.path("hard")))
		equal(t, *s.find("hard"), *h)

		s.stop()
		must(t, os.Remove(s.path("hard")))
		s.mkdirAll("c")
		s.move("a/b", "c/d")
		s.move("c/d/f", "c/g")
		s.exports = []Export{{Path: s.path("a")}, s.exports[0]}
		s.start()

		s.holds(h, "data")
		s.is(link, nil)
		after, _ := s.attr(h)
		equal(t, [2]uint64{after.FSID, after.FileID}, [2]uint64{before.FSID, before.FileID})
		equal(t, *s.find("c/g"), *h)
		equal(t, *s.find("c/d"), *dir)
	})
}

func TestHandlesFromAStrictContainerWorkOutside(t *testing.T) {
	s := newSite(t, byHints)
	h := s.file("d/f", "data", 0o644)
	s.deny = nil
	s.restart()
	s.holds(h, "data")
	s.holds(s.find("d/f"), "data")
}

func TestFSIDOptionOutlastsAMove(t *testing.T) {
	s := newSite(t, func(s *site) { s.exports[0].FSID = "7" })
	h := s.file("f", "data", 0o644)
	s.stop()
	s.exports[0].Path = s.base + "/deeper/moved"
	must(t, os.Mkdir(s.base+"/deeper", 0o755))
	must(t, os.Rename(s.path(""), s.exports[0].Path))
	s.start()
	s.holds(h, "data")
	equal(t, *s.find("f"), *h)
}

func TestDeletedFileStaysStale(t *testing.T) {
	eachWay(t, func(t *testing.T, s *site) {
		var old []*Handle
		for i := range 20 {
			h := s.file("f", fmt.Sprint(i), 0o644)
			if h.kind() >= kindBirth && !s.traits().memory {
				equal(t, s.logged.has("file handles are weak"), true)
				return
			}
			s.holds(h, fmt.Sprint(i))
			must(t, os.Remove(s.path("f")))
			s.is(h, unix.ESTALE)
			old = append(old, h)
		}
		s.put("f", "new", 0o644)
		s.restart()
		for _, h := range old[:3] {
			s.is(h, unix.ESTALE)
		}
	})
}

func TestExportsComeAndGo(t *testing.T) {
	s := newSite(t)
	h := s.file("f", "data", 0o644)
	s.is(h, nil)
	must(t, s.SetExports(nil))
	s.is(h, unix.ESTALE)
	must(t, s.SetExports(s.exports))
	s.is(h, nil)
	for _, bad := range [][]Export{{{Path: "relative"}}, {{Path: "/a", FSID: "1"}, {Path: "/b", FSID: "1"}}} {
		if s.SetExports(bad) == nil {
			t.Errorf("%v was accepted", bad)
		}
	}
	s.is(h, nil)

	must(t, os.Rename(s.path(""), s.base+"/away"))
	s.restart()
	fails(t, second(s.GetAttr(s.c, h)), unix.EAGAIN)
	equal(t, s.logged.has("export is missing"), true)
	s.mkdirAll("")
	if h.kind() < kindNumber {
		s.is(h, unix.ESTALE)
	}
	must(t, os.Remove(s.path("")))
	must(t, os.Rename(s.base+"/away", s.path("")))
	s.forget()
	s.holds(h, "data")
}
