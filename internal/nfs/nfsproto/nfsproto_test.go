package nfsproto

import (
	"bytes"
	"encoding/hex"
	"errors"
	"io/fs"
	"math"
	"reflect"
	"strings"
	"testing"

	"github.com/nfsrdma/nfsrdma/oncrpc"
	"github.com/nfsrdma/nfsrdma/xdr"
)

var (
	fullHandle = Handle(bytes.Repeat([]byte{0xfe}, MaxHandle))
	someAttr   = Attr{TypeChar, 0o4755, 3, 4, 5, 6 << 32, 7, Device{8, 9}, 10, 11, Time{12, 13}, Time{14, 15}, Time{16, 17}}
	somePost   = PostOpAttr{true, someAttr}
	someWCC    = WCC{PreOpAttr{true, 1, Time{2, 3}, Time{4, 5}}, somePost}
	someSet    = SetAttr{Some[Mode](1), Some[oncrpc.UID](2), Some[oncrpc.GID](3), Some[uint64](4), SetTime{How: ServerTime}, SetTime{ClientTime, Time{5, 6}}}
	someOp     = DirOp{Handle{1}, Name("ab")}
)

// The parts that recur, written out from RFC 1813, 2.6.
const (
	attrWords = "4 9ed 3 4 5 6 0 0 7 8 9 0 a 0 b c d e f 10 11 "
	postWords = "1 " + attrWords
	wccWords  = "1 0 1 2 3 4 5 " + postWords
	setWords  = "1 1 1 2 1 3 1 0 4 1 2 5 6 "
	fhWords   = "1 1000000 "
	opWords   = fhWords + "2 61620000 "
)

var fullHandleWords = "40 " + strings.Repeat("fefefefe ", 16)

var samples = []struct {
	msg   xdr.Value
	words string
	max   int // if the sample is the largest of its kind
}{
	{&HandleArgs{Handle{1}}, fhWords, 0},
	{&GetattrResult{OK, someAttr}, "0 " + attrWords, MaxGetattrResult},
	{&GetattrResult{Status: ErrStale}, "46", 0},
	{&SetattrArgs{Handle{1}, someSet, Some(Time{7, 8})}, fhWords + setWords + "1 7 8", 0},
	{&SetattrArgs{File: Handle{1}}, fhWords + "0 0 0 0 0 0 0", 0},
	{&WCCResult{OK, someWCC}, "0 " + wccWords, MaxWCCResult},
	{&WCCResult{Status: ErrNotSync}, "2712 0 0", 0},
	{&someOp, opWords, 0},
	{&LookupResult{OK, fullHandle, somePost, somePost}, "0 " + fullHandleWords + postWords + postWords, MaxLookupResult},
	{&LookupResult{Status: ErrNoEnt, DirAttr: somePost}, "2 " + postWords, 0},
	{&AccessArgs{Handle{1}, AccessRead | AccessExecute}, fhWords + "21", 0},
	{&AccessResult{OK, somePost, AccessDelete}, "0 " + postWords + "10", MaxAccessResult},
	{&AccessResult{Status: ErrIO}, "5 0", 0},
	{&ReadlinkResult{OK, somePost, 9}, "0 " + postWords + "9", MaxReadlinkResult},
	{&ReadlinkResult{Status: ErrInval}, "16 0", 0},
	{&RangeArgs{Handle{1}, 2<<32 + 3, 4}, fhWords + "2 3 4", 0},
	{&ReadResult{OK, somePost, 7, true}, "0 " + postWords + "7 1 7", MaxReadResult},
	{&ReadResult{Status: ErrIsDir}, "15 0", 0},
	{&WriteArgs{Handle{1}, 5, 7, FileSync}, fhWords + "0 5 7 2 7", 0},
	{&WriteResult{OK, someWCC, 7, DataSync, 9}, "0 " + wccWords + "7 1 0 9", MaxWriteResult},
	{&WriteResult{Status: ErrDQuot}, "45 0 0", 0},
	{&CreateArgs{Where: someOp, How: Guarded, Attr: someSet}, opWords + "1 " + setWords, 0},
	{&CreateArgs{Where: someOp, How: Exclusive, Verifier: 9}, opWords + "2 0 9", 0},
	{&MkdirArgs{someOp, someSet}, opWords + setWords, 0},
	{&SymlinkArgs{someOp, someSet, 9}, opWords + setWords + "9", 0},
	{&MknodArgs{someOp, TypeBlock, someSet, Device{8, 1}}, opWords + "3 " + setWords + "8 1", 0},
	{&MknodArgs{Where: someOp, Type: TypeFIFO, Attr: someSet}, opWords + "7 " + setWords, 0},
	{&MknodArgs{Where: someOp, Type: TypeRegular}, opWords + "1", 0},
	{&CreateResult{OK, fullHandle, somePost, someWCC}, "0 1 " + fullHandleWords + postWords + wccWords, MaxCreateResult},
	{&CreateResult{}, "0 0 0 0 0", 0},
	{&CreateResult{Status: ErrExist}, "11 0 0", 0},
	{&RenameArgs{someOp, DirOp{Handle{2}, Name("c")}}, opWords + "1 2000000 1 63000000", 0},
	{&RenameResult{OK, someWCC, someWCC}, "0 " + wccWords + wccWords, MaxRenameResult},
	{&RenameResult{Status: ErrXDev, ToWCC: someWCC}, "12 0 0 " + wccWords, 0},
	{&LinkArgs{Handle{2}, someOp}, "1 2000000 " + opWords, 0},
	{&LinkResult{OK, somePost, someWCC}, "0 " + postWords + wccWords, MaxLinkResult},
	{&ReaddirArgs{Handle{1}, 2, 3, 4}, fhWords + "0 2 0 3 4", 0},
	{&ReaddirplusArgs{Handle{1}, 2, 3, 4, 5}, fhWords + "0 2 0 3 4 5", 0},
	{&ReaddirResult{ListingHead{OK, somePost, 1}, []Entry{{2, Name("ab"), 3}}, true}, "0 " + postWords + "0 1 1 0 2 2 61620000 0 3 0 1", 0},
	{&ReaddirResult{ListingHead: ListingHead{OK, somePost, 1}}, "0 " + postWords + "0 1 0 0", ListingHeadSize + ListingEndSize},
	{&ReaddirResult{ListingHead: ListingHead{Status: ErrTooSmall, DirAttr: somePost}}, "2715 " + postWords, MaxReaddirFailure},
	{
		&ReaddirplusResult{Entries: []EntryPlus{{Entry{2, Name("ab"), 3}, somePost, Handle{1}}, {Entry: Entry{4, Name("ab"), 5}}}},
		"0 0 0 0 1 0 2 2 61620000 0 3 " + postWords + "1 " + fhWords + "1 0 4 2 61620000 0 5 0 0 0 0", 0,
	},
	{&FsstatResult{OK, somePost, 1, 2, 3, 4, 5, 6, 7}, "0 " + postWords + "0 1 0 2 0 3 0 4 0 5 0 6 7", MaxFsstatResult},
	{
		&FsinfoResult{OK, somePost, TransferSizes{1, 2, 3}, TransferSizes{4, 5, 6}, 7, 8, Time{9, 10}, HasLinks | CanSetTime},
		"0 " + postWords + "1 2 3 4 5 6 7 0 8 9 a 11", MaxFsinfoResult,
	},
	{&PathconfResult{OK, somePost, 1, 2, true, false, false, true}, "0 " + postWords + "1 2 1 0 0 1", MaxPathconfResult},
	{&CommitResult{OK, someWCC, 9}, "0 " + wccWords + "0 9", MaxCommitResult},
	{&GetACLArgs{Handle{1}, ACLAll}, fhWords + "f", 0},
	{&GetACLResult{OK, somePost, ACLs{ACLAccessCount | ACLDefault, ACL{Count: 4}, ACL{1, []ACLEntry{{ACLTagUser, 5, 6}}}}}, "0 " + postWords + "6 4 0 1 1 1002 5 6", 0},
	{&GetACLResult{Status: ErrNotSupp}, "2714 0", 0},
	{&SetACLArgs{Handle{1}, ACLs{Mask: ACLAccess, Access: ACL{1, []ACLEntry{{ACLTagOther, 0, 4}}}}}, fhWords + "1 1 1 20 0 4 0 0", 0},
	{&SetACLResult{OK, somePost}, "0 " + postWords, MaxSetACLResult},
	{&MountArgs{"/a"}, "2 2f610000", 0},
	{&MountResult{OK, Handle{1}, []oncrpc.Flavor{oncrpc.AuthSys}}, "0 " + fhWords + "1 1", 0},
	{&MountResult{Status: ErrAccess}, "d", 0},
	{&DumpResult{[]Mount{{"h", "/a"}}}, "1 1 68000000 2 2f610000 0", 0},
	{&ExportResult{[]Export{{"/a", []string{"h"}}, {Path: "/"}}}, "1 2 2f610000 1 1 68000000 0 1 1 2f000000 0 0", 0},
}

func fromWords(t testing.TB, words string) (msg []byte) {
	t.Helper()
	for w := range strings.FieldsSeq(words) {
		b, err := hex.DecodeString(strings.Repeat("0", 8-len(w)) + w)
		if err != nil {
			t.Fatal(err)
		}
		msg = append(msg, b...)
	}
	return msg
}

func blank(m xdr.Value) xdr.Value {
	return reflect.New(reflect.TypeOf(m).Elem()).Interface().(xdr.Value)
}

func TestWireFormat(t *testing.T) {
	for _, s := range samples {
		want := fromWords(t, s.words)
		if got := xdr.Append(nil, s.msg); !bytes.Equal(got, want) {
			t.Errorf("%T encodes as\n%x, want\n%x", s.msg, got, want)
		}
		got := blank(s.msg)
		if err := xdr.Parse(want, got); err != nil || !reflect.DeepEqual(got, s.msg) {
			t.Errorf("parsed %+v, %v; want %+v", got, err, s.msg)
		}
		if s.max != 0 && s.max != len(want) {
			t.Errorf("the largest %T has %d bytes, but its limit is %d", s.msg, len(want), s.max)
		}
		for n := range want {
			if xdr.Parse(want[:n], blank(s.msg)) == nil {
				t.Errorf("%T parses when cut to %d of %d bytes", s.msg, n, len(want))
			}
		}
	}
}

func TestInvalidMessages(t *testing.T) {
	for name, tc := range map[string]struct {
		msg   xdr.Value
		words string
	}{
		"empty handle":         {new(HandleArgs), "0"},
		"long handle":          {new(HandleArgs), "41 " + strings.Repeat("1 ", 17)},
		"empty name":           {new(DirOp), fhWords + "0"},
		"slash in name":        {new(DirOp), fhWords + "3 612f6200"},
		"NUL in name":          {new(DirOp), fhWords + "3 61006200"},
		"long name":            {new(DirOp), fhWords + "100 " + strings.Repeat("61616161 ", 64)},
		"slash in entry":       {new(ReaddirResult), "0 0 0 0 1 0 2 4 2e2e2f61 0 3 0 1"},
		"WRITE length differs": {new(WriteArgs), fhWords + "0 5 7 2 8"},
		"READ length differs":  {new(ReadResult), "0 0 7 1 8"},
		"stability":            {new(WriteArgs), fhWords + "0 5 7 3 7"},
		"create mode":          {new(CreateArgs), opWords + "3 " + setWords},
		"time mode":            {new(MkdirArgs), opWords + "0 0 0 0 3 0 0 0"},
		"file type":            {new(MknodArgs), opWords + "8"},
		"flavor count":         {new(MountResult), "0 " + fhWords + "ffffffff"},
	} {
		if xdr.Parse(fromWords(t, tc.words), tc.msg) == nil {
			t.Errorf("%s: accepted", name)
		}
	}
}

func FuzzMessages(f *testing.F) {
	for i, s := range samples {
		f.Add(uint8(i), append(fromWords(f, s.words), "data"...))
	}
	f.Fuzz(func(t *testing.T, kind uint8, msg []byte) {
		if offset, ok := ReadBulk(msg); ok && (offset < 0 || offset%4 != 0 || offset+4 > len(msg)) {
			t.Fatalf("length word at %d of %d bytes", offset, len(msg))
		}
		m := blank(samples[int(kind)%len(samples)].msg)
		if xdr.Parse(msg, m) != nil {
			return
		}
		encoded, again := xdr.Append(nil, m), blank(m)
		if err := xdr.Parse(encoded, again); err != nil || !reflect.DeepEqual(m, again) || len(encoded) > len(msg) {
			t.Fatalf("%+v came back as %+v, %v", m, again, err)
		}
		if r, ok := m.(*ReadResult); ok && r.Status == OK {
			if offset, ok := ReadBulk(msg); !ok || offset != len(encoded)-4 {
				t.Fatalf("length word of %T at %d, %v; want %d", m, offset, ok, len(encoded)-4)
			}
		}
	})
}

func TestFailureHasNoBulkItem(t *testing.T) {
	failure := fromWords(t, "5 0 0 0 0")
	if _, ok := ReadBulk(failure); ok {
		t.Error("found data in a failed READ")
	}
}

func TestListItemSizes(t *testing.T) {
	for _, e := range []EntryPlus{{Entry{1, Name("abcde"), 2}, somePost, Handle{1}}, {Entry: Entry{Name: Name("abcd")}}} {
		if e.Size() != xdr.Unit+len(xdr.Append(nil, &e)) || e.Entry.Size() != xdr.Unit+len(xdr.Append(nil, &e.Entry)) {
			t.Errorf("wrong size for %+v", e)
		}
	}
	m := Mount{"host1", "/a"}
	if m.Size()+4 != len(xdr.Append(nil, &DumpResult{[]Mount{m}})) {
		t.Error("wrong size for a mount")
	}
}

func TestNFSMessagesDoNotAllocate(t *testing.T) {
	buf := make([]byte, 0, 1024)
	for _, s := range samples {
		switch s.msg.(type) {
		case *MountArgs, *MountResult, *DumpResult, *ExportResult, *GetACLResult, *SetACLArgs:
			continue
		}
		m, c := blank(s.msg), new(xdr.Codec)
		roundTrip := func() {
			*c = xdr.Encoding(buf)
			s.msg.XDR(c)
			*c = xdr.Decoding(c.Out)
			m.XDR(c)
		}
		if n := testing.AllocsPerRun(10, roundTrip); n != 0 {
			t.Errorf("%T: %v allocations", m, n)
		}
	}
}

func TestTimesOutOfRangeAreClamped(t *testing.T) {
	for sec, want := range map[int64]Time{-1: {}, 1 << 31: {1 << 31, 5}, 1 << 32: {math.MaxUint32, 5}} {
		if got := UnixTime(sec, 5); got != want {
			t.Errorf("UnixTime(%d) = %v, want %v", sec, got, want)
		}
	}
}

func TestStatusAsError(t *testing.T) {
	if OK.Err() != nil || !errors.Is(ErrNoEnt.Err(), fs.ErrNotExist) || errors.Is(ErrStale, fs.ErrNotExist) {
		t.Error("statuses match the wrong errors")
	}
	if got := Status(9999).Error(); got != "NFS status 9999" {
		t.Errorf("an unknown status reads %q", got)
	}
}
