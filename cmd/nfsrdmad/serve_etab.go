package main

import (
	"errors"
	"os"
	"path/filepath"

	"github.com/nfsrdma/nfsrdma/internal/export/exports"
)

// chooseEtab makes the table of exportfs the file to serve, if --etab names one. Its variable
// overrides --exports, so that one line of /etc/default/nfsrdmad changes what the unit serves.
func (o *serveOptions) chooseEtab() error {
	switch {
	case o.etab == "":
	case o.Dir != "", o.ExportsFile != "" && os.Getenv("NFSRDMAD_ETAB") == "":
		return errors.New("--etab takes the place of DIR and of --exports; exportfs -r puts /etc/exports into its table")
	default:
		o.ExportsFile, o.FollowEtab = o.etab, true
	}
	return nil
}

// servesHostExports reports whether the server stands in for the kernel's. root is "/" outside tests.
func (o *serveOptions) servesHostExports(root string) bool {
	own := "/etc/exports"
	if o.FollowEtab {
		own = exports.HostEtab
	}
	return o.ExportsFile != "" && sameFile(o.ExportsFile, filepath.Join(root, own))
}
