package sockowner

import (
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"syscall"
)

// Groups returns the groups that the processes of a user are in, since a socket
// records none. The user database would not do: it lacks the users of a container,
// and the groups that a login or a job scheduler adds.
func Groups(uid uint32) (groups []uint32, err error) {
	processes, err := os.ReadDir("/proc")
	if err != nil {
		return nil, err
	}
	for _, p := range processes {
		// The file is root's if the process got its ids from a set-id program.
		path := filepath.Join("/proc", p.Name(), "status")
		if info, err := os.Stat(path); err != nil || info.Sys().(*syscall.Stat_t).Uid != uid {
			continue
		}
		status, err := os.ReadFile(path)
		if outOfResources(err) {
			return nil, err
		}
		groups = append(groups, groupsIn(string(status), uid)...)
	}
	slices.Sort(groups)
	return slices.Compact(groups), nil
}

// groupsIn returns the real group and the supplementary ones of a process, if the
// user has started it. See proc_pid_status(5).
func groupsIn(status string, uid uint32) []uint32 {
	ids := make(map[string][]uint32)
	for line := range strings.Lines(status) {
		name, values, _ := strings.Cut(line, ":")
		for value := range strings.FieldsSeq(values) {
			if id, err := strconv.ParseUint(value, 10, 32); err == nil {
				ids[name] = append(ids[name], uint32(id))
			}
		}
	}
	if len(ids["Uid"]) == 0 || ids["Uid"][0] != uid || len(ids["Gid"]) == 0 {
		return nil
	}
	return append(ids["Groups"], ids["Gid"][0])
}
