package rpcrdma

import (
	"strings"
	"testing"

	"pgregory.net/rapid"

	"github.com/nfsrdma/nfsrdma/internal/testing/seeded"
)

const (
	linuxClient = "\xf6\xab\x0e\x18\x01\x01\x03\x03"
	linuxServer = "\xf6\xab\x0e\x18\x01\x00\x03\x03"
)

func TestPrivateDataBytes(t *testing.T) {
	for data, want := range map[string]PrivateData{
		linuxClient:                        {4096, 4096, true},
		linuxServer:                        {4096, 4096, false},
		"\xf6\xab\x0e\x18\x01\x00\x00\xff": {1024, 256 << 10, false},
	} {
		if got := want.Append(nil); string(got) != data {
			t.Errorf("%+v gave %x", want, got)
		}
		// InfiniBand pads the data, and MPA revision 2 puts its own first.
		for _, received := range []string{data, data + strings.Repeat("\x00", 48), "\x80\x80\x40\x00" + data} {
			if got := ParsePrivateData([]byte(received)); got != want {
				t.Errorf("%x gave %+v", received, got)
			}
		}
	}
	if got := ParsePrivateData([]byte("\xf6\xab\x0e\x18\x01\xfe\x03\x03")); got != (PrivateData{4096, 4096, false}) {
		t.Errorf("reserved flags gave %+v", got)
	}
}

func TestForeignPrivateDataGivesTheDefaults(t *testing.T) {
	for _, data := range []string{"", linuxClient[:7], "pad" + linuxClient[:7], "\xf7" + linuxClient[1:], "\xf6\xab\x0e\x18\x02\x01\x03\x03"} {
		if got := ParsePrivateData([]byte(data)); got != (PrivateData{1024, 1024, false}) {
			t.Errorf("%x gave %+v", data, got)
		}
	}
}

func TestSizesRoundDownAndBothSidesAgree(t *testing.T) {
	seeded.Check(t, func(t *rapid.T) {
		announce := func() PrivateData {
			size := rapid.IntRange(-1, 2*MaxInline)
			p := PrivateData{SendSize: size.Draw(t, "send"), RecvSize: size.Draw(t, "recv")}
			got := ParsePrivateData(p.Append(nil))
			if want := min(max(p.RecvSize/1024, 1), 256) * 1024; got.RecvSize != want {
				t.Fatalf("%+v became %+v", p, got)
			}
			return got
		}
		a, b := announce(), announce()
		aSend, aRecv := a.Thresholds(b)
		if bSend, bRecv := b.Thresholds(a); aSend != bRecv || bSend != aRecv || aSend > b.RecvSize || aSend > a.SendSize {
			t.Fatalf("%+v and %+v: %d, %d", a, b, aSend, aRecv)
		}
	})
}

func FuzzPrivateData(f *testing.F) {
	f.Add([]byte(linuxClient))
	f.Add([]byte("x" + linuxServer + "x"))
	f.Fuzz(func(t *testing.T, data []byte) {
		p := ParsePrivateData(data)
		if min(p.SendSize, p.RecvSize) < MinInline || max(p.SendSize, p.RecvSize) > MaxInline || ParsePrivateData(p.Append(nil)) != p {
			t.Fatalf("%+v", p)
		}
	})
}
