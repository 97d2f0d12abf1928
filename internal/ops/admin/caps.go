package admin

import (
	"context"
	"encoding/json"
	"net/http"

	"github.com/nfsrdma/nfsrdma/internal/ops/limit"
)

const (
	listCapsRequest = "GET /caps"
	setCapRequest   = "POST /set-cap"
	clearCapRequest = "POST /clear-cap"
)

// A CapReport is what "nfsrdmad limit --json" prints.
type CapReport struct {
	Caps []limit.Cap `json:"caps"`
}

func handleCaps(mux *http.ServeMux, table *limit.Table) {
	answer(mux, listCapsRequest, func(string) (any, error) { return CapReport{table.List()}, nil })
	change := func(request string, act func(limit.Cap) (limit.Cap, error)) {
		answer(mux, request, func(text string) (any, error) {
			var c limit.Cap
			if err := json.Unmarshal([]byte(text), &c); err != nil {
				return nil, err
			}
			return act(c)
		})
	}
	change(setCapRequest, table.Set)
	change(clearCapRequest, func(c limit.Cap) (limit.Cap, error) { return table.Clear(c.Target) })
}

// ListCaps asks the server that runs on stateDir for its caps.
func ListCaps(ctx context.Context, stateDir string) (CapReport, error) {
	return ask[CapReport](ctx, stateDir, listCapsRequest, "")
}

// SetCap asks it for [limit.Table.Set].
func SetCap(ctx context.Context, stateDir string, c limit.Cap) (limit.Cap, error) {
	return changeCap(ctx, stateDir, setCapRequest, c)
}

// ClearCap asks it for [limit.Table.Clear].
func ClearCap(ctx context.Context, stateDir string, target limit.Target) (limit.Cap, error) {
	return changeCap(ctx, stateDir, clearCapRequest, limit.Cap{Target: target})
}

func changeCap(ctx context.Context, stateDir, request string, c limit.Cap) (limit.Cap, error) {
	text, err := json.Marshal(c)
	if err != nil {
		return limit.Cap{}, err
	}
	return ask[limit.Cap](ctx, stateDir, request, string(text))
}
