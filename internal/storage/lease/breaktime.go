package lease

import (
	"os"
	"strconv"
	"strings"
	"time"
)

// BreakTime returns how long the kernel lets a lease hold up a writer. It reports false
// if there is no limit, or none that can be read.
func BreakTime() (time.Duration, bool) {
	text, _ := os.ReadFile("/proc/sys/fs/lease-break-time")
	seconds, _ := strconv.Atoi(strings.TrimSpace(string(text)))
	return time.Duration(seconds) * time.Second, seconds > 0
}
