package top

import (
	"net/netip"
	"strings"
	"testing"
	"time"

	"github.com/rivo/uniseg"

	"github.com/nfsrdma/nfsrdma/internal/ops/activity"
	"github.com/nfsrdma/nfsrdma/internal/ops/limit"
	"github.com/nfsrdma/nfsrdma/oncrpc"
)

func report() *activity.Report {
	big := activity.Counts{Calls: 2400, ReadBytes: 2400 << 20, Latency: 412 * time.Microsecond}
	small := activity.Counts{Calls: 9000, Errors: 1, WrittenBytes: 3 << 10}
	r := &activity.Report{
		Time: time.Date(2030, 1, 1, 12, 0, 0, 0, time.Local), Seconds: 2, Total: big,
		Clients: []activity.Client{
			{Address: netip.MustParseAddr("192.0.2.1"), Transport: "rdma", Name: "node1", Counts: big},
			{Address: netip.MustParseAddr("2001:db8::1"), Transport: "tcp", Name: "a-very-long-name.example.org", Counts: small},
		},
		Users: []activity.User{
			{UID: new(oncrpc.UID(3999999999)), Flavor: "krb5p", Principal: "ada@LAB", Cap: new(limit.Cap), Counts: big},
			{Flavor: "none", Counts: small},
		},
		Exports:     []activity.Export{{Path: "/srv", Counts: big}},
		Procedures:  []activity.Procedure{{Program: "nfs", Name: "READ", Counts: big}},
		Directories: []activity.Directory{{Path: "/srv/set", Subdirectories: true, Counts: big}},
		Files:       []activity.File{{Path: "/srv/" + strings.Repeat("深い/", 10) + "file", Counts: big}},
	}
	for range 30 {
		r.Files = append(r.Files, activity.File{Export: "/srv", Inode: 12})
	}
	return r
}

func screen(v *view, width, height int) string {
	var b strings.Builder
	for _, l := range v.lines(width, height) {
		b.WriteString("\n" + l.text)
	}
	return b.String()
}

func newView(keys string) *view {
	v := &view{users: userNames{}}
	v.show(report())
	for _, key := range keys {
		v.press(key)
	}
	return v
}

func TestOverview(t *testing.T) {
	want := `
12:00:00  1200 calls/s, read 1.17 GiB/s, write 0/s, latency 412 us
CLIENT                               CALLS/s   READ/s  WRITE/s  LATENCY ERRORS/s
192.0.2.1 node1                rdma     1200 1.17 GiB        0   412 us        0
2001:db8::1 a-very-long-name... tcp     4500        0 1.50 KiB        -      0.5
USER                                 CALLS/s   READ/s  WRITE/s  LATENCY ERRORS/s
3999999999 ada@LAB   [capped] krb5p     1200 1.17 GiB        0   412 us        0
anonymous                      none     4500        0 1.50 KiB        -      0.5
EXPORT                               CALLS/s   READ/s  WRITE/s  LATENCY ERRORS/s
/srv                                    1200 1.17 GiB        0   412 us        0
PROCEDURE                            CALLS/s   READ/s  WRITE/s  LATENCY ERRORS/s
READ                            nfs     1200 1.17 GiB        0   412 us        0
DIRECTORY                            CALLS/s   READ/s  WRITE/s  LATENCY ERRORS/s
/srv/set                  and below     1200 1.17 GiB        0   412 us        0
FILE (2 of 31)                       CALLS/s   READ/s  WRITE/s  LATENCY ERRORS/s
...い/深い/深い/深い/深い/深い/file     1200 1.17 GiB        0   412 us        0
/srv (inode 12)                            0        0        0        -        0
q:quit a:all c:clients u:users e:exports p:procs d:dirs f:files s:sort (busiest)`
	if got := screen(newView(""), 80, 17); got != want {
		t.Errorf("got%s\nwant%s", got, want)
	}
}

func TestKeys(t *testing.T) {
	if got := screen(newView("cs"), 80, 24); strings.Contains(got, "USER") || !strings.Contains(got, "ERRORS/s\n2001:db8::1") || !strings.Contains(got, "(calls)") {
		t.Errorf("clients by calls:%s", got)
	}
	if got, want := screen(newView("fssssssa"), 80, 24), screen(newView(""), 80, 24); got != want {
		t.Errorf("back at the start:%s", got)
	}
	v := newView(" ")
	v.show(&activity.Report{Seconds: 1})
	if got := screen(v, 80, 24); !strings.Contains(got, "node1") || !strings.Contains(got, "paused") {
		t.Errorf("paused:%s", got)
	}
}

func TestAnySize(t *testing.T) {
	for _, v := range []*view{newView(""), newView("f"), {notice: "waiting"}} {
		for width := 0; width < 140; width += 3 {
			for _, height := range []int{0, 1, 2, 3, 4, 7, 12, 24, 60} {
				lines := v.lines(width, height)
				if len(lines) != height {
					t.Fatalf("%d lines at %dx%d", len(lines), width, height)
				}
				for y := 1; y < height-1 && width > 20; y++ {
					if w := uniseg.StringWidth(lines[y].text); w > width || w > 0 && w != uniseg.StringWidth(lines[1].text) {
						t.Fatalf("line %d is out of line at %dx%d:%s", y, width, height, screen(v, width, height))
					}
				}
			}
		}
	}
}

func TestPlainTextCutsNothing(t *testing.T) {
	var out strings.Builder
	r := report()
	r.Unlisted = 40
	if err := Printer(&out)(r); err != nil {
		t.Fatal(err)
	}
	got := out.String()
	if !strings.Contains(got, r.Files[0].Path) || !strings.Contains(got, r.Clients[1].Name) ||
		strings.Count(got, "inode 12") != 30 || !strings.Contains(got, "20 calls/s not listed") {
		t.Errorf("got\n%s", got)
	}
}
