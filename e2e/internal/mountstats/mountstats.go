// Package mountstats reads the Linux client's counters.
package mountstats

import (
	"fmt"
	"strconv"
	"strings"
)

// Path is the file that Parse understands.
const Path = "/proc/self/mountstats"

// A Transport is the Linux client's account of one connection.
type Transport struct {
	Proto    string
	Connects int64
	Sends    int64
	Replies  int64 // that found their call
	BadXIDs  int64 // replies that found none

	// Only RDMA has these. The chunk counts are of segments.
	ReadChunks, WriteChunks, ReplyChunks int64
	BadReplies                           int64
	LongCalls                            int64 // calls sent whole in a chunk at position zero
}

// Surplus is the number of sends that no matched reply accounts for: repeats of a
// call, and calls that are lost or still running.
func (t Transport) Surplus() int64 { return t.Sends - t.Replies }

// Parse returns the transports of the mount at dir.
func Parse(text, dir string) ([]Transport, error) {
	var all []Transport
	var ours bool
	for line := range strings.Lines(text) {
		f := strings.Fields(line)
		if len(f) > 4 && f[0] == "device" {
			ours = f[4] == dir
		}
		if !ours || len(f) < 2 || f[0] != "xprt:" {
			continue
		}
		t := Transport{Proto: f[1]}
		columns := map[int]*int64{4: &t.Connects, 7: &t.Sends, 8: &t.Replies, 9: &t.BadXIDs}
		if t.Proto == "rdma" {
			columns[12], columns[13], columns[14] = &t.ReadChunks, &t.WriteChunks, &t.ReplyChunks
			columns[21], columns[22] = &t.BadReplies, &t.LongCalls
		}
		for i, field := range columns {
			if i >= len(f) {
				return nil, fmt.Errorf("mountstats: short line %q", line)
			}
			var err error
			if *field, err = strconv.ParseInt(f[i], 10, 64); err != nil {
				return nil, fmt.Errorf("mountstats: %q: %w", line, err)
			}
		}
		all = append(all, t)
	}
	if len(all) == 0 {
		return nil, fmt.Errorf("mountstats shows no transport for %s", dir)
	}
	return all, nil
}

// Calls returns how many calls the mount at dir has made, for each kind that it has used.
func Calls(text, dir string) (map[string]int64, error) {
	calls := map[string]int64{}
	var ours, table bool
	for line := range strings.Lines(text) {
		switch f := strings.Fields(line); {
		case len(f) > 4 && f[0] == "device":
			ours, table = f[4] == dir, false
		case len(f) > 0 && f[0] == "per-op":
			table = ours
		case table && len(f) > 1 && f[1] != "0":
			n, err := strconv.ParseInt(f[1], 10, 64)
			if err != nil {
				return nil, fmt.Errorf("mountstats: %q: %w", line, err)
			}
			calls[strings.TrimSuffix(f[0], ":")] = n
		}
	}
	if len(calls) == 0 {
		return nil, fmt.Errorf("mountstats shows no calls for %s", dir)
	}
	return calls, nil
}
