package daemon

import (
	"fmt"
	"log/slog"

	"golang.org/x/sys/unix"

	"github.com/nfsrdma/nfsrdma/svcrdma"
)

const (
	// LeastMemlock is the RLIMIT_MEMLOCK that holds a connection and the largest transfer.
	LeastMemlock = 4 * mebibyte
	// queueMemory is what a card's driver pins for the queues of one connection.
	// By their source, mlx5's take about 320 KiB.
	queueMemory = 384 << 10
	// memlockParts share the limit equally: transfers, sinks that are registered a
	// second time, receives, and queues.
	memlockParts = 4
)

// AmpleMemlock is the least RLIMIT_MEMLOCK that lowers none of the limits.
func (c *Config) AmpleMemlock() uint64 {
	return memlockParts * uint64(max(c.BulkMiB*mebibyte, c.ReceiveMiB*mebibyte, c.MaxConns*queueMemory))
}

// fitMemlock keeps the server's pinned memory within what the system allows, so
// that a shortage slows clients down instead of failing their transfers.
func fitMemlock(cfg *svcrdma.Config, log *slog.Logger) error {
	header := unix.CapUserHeader{Version: unix.LINUX_CAPABILITY_VERSION_3}
	var caps [2]unix.CapUserData
	if unix.Capget(&header, &caps[0]) == nil && caps[0].Effective&(1<<unix.CAP_IPC_LOCK) != 0 {
		return nil
	}
	var limit unix.Rlimit
	if err := unix.Getrlimit(unix.RLIMIT_MEMLOCK, &limit); err != nil {
		return fmt.Errorf("reading RLIMIT_MEMLOCK: %w", err)
	}
	return shareMemlock(cfg, limit.Max, log)
}

func shareMemlock(cfg *svcrdma.Config, limit uint64, log *slog.Logger) error {
	const remedy = "raise it with 'ulimit -l unlimited', or LimitMEMLOCK=infinity in a systemd unit"
	if limit < LeastMemlock {
		return fmt.Errorf("RDMA devices need at least %d KiB of locked memory, and RLIMIT_MEMLOCK allows %d; %s", LeastMemlock>>10, limit>>10, remedy)
	}
	part := int(limit / memlockParts)
	conns := part / queueMemory
	if part >= max(cfg.Bulk.Limit, cfg.ReceiveMemory) && conns >= cfg.MaxConns {
		return nil
	}
	cfg.Bulk.Limit, cfg.ReceiveMemory = min(cfg.Bulk.Limit, part), min(cfg.ReceiveMemory, part)
	if conns < cfg.MaxConns {
		cfg.MaxConns, cfg.MaxConnsPerAddress = conns, min(cfg.MaxConnsPerAddress, conns-conns/4)
	}
	log.Warn("RLIMIT_MEMLOCK limits the RDMA connections and the transfers that run at once; "+remedy,
		"mebibytes", limit/mebibyte, "connections", cfg.MaxConns)
	return nil
}
