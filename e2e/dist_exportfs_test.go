//go:build e2e

package e2e

import "context"

// exportfs takes the manual's one step. The table then starts from /etc/exports, keeps what
// is added by hand through a restart, and starts from the file again at a reload.
func (s *service) exportfs(ctx context.Context) error {
	return s.says(ctx, "inactive; /srv/data /srv/data/added; /srv/data;", `
		served() { echo "$(nfsrdmad status | awk '/^\// {print $1}' | sort);"; }
		systemctl daemon-reload # forgets the last step's reload, which freezes the server
		echo "$(systemctl is-active nfsrdmad-exportfs);"
		echo NFSRDMAD_ETAB=/var/lib/nfs/etab >>/etc/default/nfsrdmad
		systemctl restart nfsrdmad
		mkdir $1/added; exportfs 192.0.2.99:$1/added
		systemctl restart nfsrdmad; served
		systemctl reload nfsrdmad; served
		rmdir $1/added`, servedDir)
}
