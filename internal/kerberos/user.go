//go:build gssapi && cgo

package kerberos

// #include <krb5.h>
import "C"

import (
	"errors"
	"fmt"
	"os/user"
	"strconv"
	"strings"

	"github.com/nfsrdma/nfsrdma/oncrpc"
)

// A userLookup is [user.Lookup], which asks NSS in a build with cgo.
type userLookup func(name string) (*user.User, error)

// userOf returns the account of principal, or nil if there is none. If the rules or the user
// database fail, so does userOf: the caller would otherwise be the anonymous user for as long
// as the context lasts.
func userOf(principal string, lookup userLookup) (*oncrpc.User, error) {
	name, err := localName(principal)
	if err != nil {
		return nil, fmt.Errorf("%w; check auth_to_local in krb5.conf", err)
	}
	if name == "" {
		return nil, nil
	}
	u, err := accountOf(name, lookup)
	if err != nil {
		return nil, fmt.Errorf("%w; check the sources of passwd and group in /etc/nsswitch.conf", err)
	}
	return u, nil
}

// localName returns what auth_to_local makes of principal, or nothing if no rule applies.
// GSS-API's own call for this would hide a failure of the rules.
func localName(principal string) (string, error) {
	// MIT cuts a local name at a zero byte, which could make it another user's.
	if strings.Contains(principal, `\0`) {
		return "", nil
	}
	lib, err := openLibrary()
	if err != nil {
		return "", err
	}
	defer lib.close()
	parsed, err := lib.parse(principal)
	if err != nil {
		return "", err
	}
	defer C.krb5_free_principal(lib.context, parsed)
	var name [1024]C.char
	code := C.krb5_aname_to_localname(lib.context, parsed, C.int(len(name)), &name[0])
	if code == C.KRB5_LNAME_NOTRANS {
		return "", nil
	}
	return C.GoString(&name[0]), lib.check(code)
}

func accountOf(name string, lookup userLookup) (*oncrpc.User, error) {
	account, err := lookup(name)
	if errors.As(err, new(user.UnknownUserError)) {
		return nil, nil
	}
	if err != nil {
		return nil, err
	}
	groups, err := account.GroupIds()
	if err != nil {
		return nil, err
	}
	var u oncrpc.User
	if u.UID, err = parseID[oncrpc.UID](account.Uid); err != nil {
		return nil, err
	}
	if u.GID, err = parseID[oncrpc.GID](account.Gid); err != nil {
		return nil, err
	}
	u.Groups = make([]oncrpc.GID, len(groups))
	for i, group := range groups {
		if u.Groups[i], err = parseID[oncrpc.GID](group); err != nil {
			return nil, err
		}
	}
	return &u, nil
}

func parseID[ID oncrpc.UID | oncrpc.GID](s string) (ID, error) {
	id, err := strconv.ParseUint(s, 10, 32)
	return ID(id), err
}
