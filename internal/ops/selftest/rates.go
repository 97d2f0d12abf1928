package selftest

import (
	"context"
	"fmt"
	"strings"
	"time"

	"github.com/nfsrdma/nfsrdma/internal/client"
	"github.com/nfsrdma/nfsrdma/internal/client/load"
)

const (
	mebibyte = 1 << 20
	// Each measurement takes rateTime, or less if the ports would take more than allRatesTime.
	rateTime, allRatesTime = 500 * time.Millisecond, 16 * time.Second
)

var rateJobs = []load.Config{
	{Operation: load.Read, Size: mebibyte, Depth: 8},
	{Operation: load.Write, Size: mebibyte, Depth: 8},
	{Operation: load.Read, Size: 4096, Depth: 32, Random: true},
	{Operation: load.Getattr, Depth: 1},
}

// measureRates judges no figure. One host's CPUs drive both ends, and no cable is crossed.
func measureRates(ctx context.Context, s *scratch) (string, error) {
	const fileSize, credits = 8 * mebibyte, 32
	c, err := s.dial(ctx, credits)
	if err != nil {
		return "", err
	}
	_, file, err := s.create(ctx, c, make([]byte, fileSize))
	if err != nil {
		return "", err
	}
	volume := &client.Volume{Client: c, Root: client.File{Handle: s.root}}
	var figures []string
	for _, cfg := range rateJobs {
		cfg.File, cfg.FileSize, cfg.Connections = file, fileSize, 1
		cfg.Duration = min(rateTime, allRatesTime/time.Duration(s.Ports*len(rateJobs)))
		res, err := load.Run(ctx, volume, "", cfg)
		if err != nil {
			return "", err
		}
		switch seconds := res.Elapsed.Seconds(); cfg.Size {
		case 0:
			figures = append(figures, fmt.Sprintf("%s %d µs", cfg.Operation, res.Latency.P50.Microseconds()))
		case mebibyte:
			figures = append(figures, fmt.Sprintf("%s %.0f MiB/s", cfg.Operation, float64(res.Bytes)/mebibyte/seconds))
		default:
			figures = append(figures, fmt.Sprintf("%d KiB %s %.0f/s", cfg.Size>>10, cfg.Operation, float64(res.Calls)/seconds))
		}
	}
	return strings.Join(figures, ", "), nil
}
