package daemon

import (
	"fmt"
	"slices"

	"github.com/nfsrdma/nfsrdma/internal/export/exports"
)

// checkDirectIO fails if --direct-io names what is no export. After the start that is only a
// warning, so that an export can always be withdrawn. So it is if a mistake may have hidden the export.
func (d *Server) checkDirectIO(table *exports.Table, starting bool) (warnings []string, _ error) {
	for _, path := range d.cfg.DirectIO {
		switch {
		case slices.ContainsFunc(table.All(), func(e *exports.Export) bool { return e.Path == path }):
		case starting && !table.Incomplete():
			return nil, fmt.Errorf("--direct-io %s is not an export; give an export's own path, as DIR or the exports file spells it", path)
		default:
			d.log.Warn("--direct-io names no export, and applies once there is one", "path", path)
			warnings = append(warnings, fmt.Sprintf("--direct-io %s is not an export, and applies once it is one", path))
		}
	}
	return warnings, nil
}
