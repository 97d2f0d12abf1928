//go:build !gssapi || !cgo

package kerberos

import (
	"errors"
	"strings"
	"testing"
)

func TestOpenNamesTheBuildThatServesKerberos(t *testing.T) {
	_, err := Open("")
	if !errors.Is(err, ErrNotBuilt) || !strings.Contains(err.Error(), "-tags gssapi") {
		t.Errorf("Open: %v", err)
	}
}
