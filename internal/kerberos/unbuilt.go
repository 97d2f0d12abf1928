//go:build !gssapi || !cgo

package kerberos

import "github.com/nfsrdma/nfsrdma/oncrpc"

// Built says whether this build can serve Kerberos.
const Built = false

// Open returns [ErrNotBuilt].
func Open(string) (oncrpc.Mechanism, error) { return nil, ErrNotBuilt }

// ReadKeytab returns [ErrNotBuilt].
func ReadKeytab(string) (Keytab, error) { return Keytab{}, ErrNotBuilt }

// TryKey returns [ErrNotBuilt].
func TryKey(_, _, _ string) error { return ErrNotBuilt }
