//go:build !gssapi || !cgo

package kerberos

import "github.com/nfsrdma/nfsrdma/oncrpc"

// Built says whether this build can serve Kerberos.
const Built = false

// Open returns [ErrNotBuilt].
func Open(string) (oncrpc.Mechanism, error) { return nil, ErrNotBuilt }
