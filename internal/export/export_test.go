package export

import "github.com/nfsrdma/nfsrdma/internal/export/exports"

// ReadLinksWith replaces the reading of symbolic links. No call may be running.
func (p *Policy) ReadLinksWith(read exports.LinkReader) { p.links.read = read }
