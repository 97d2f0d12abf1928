package admin_test

import (
	"context"
	"net/http"
	"net/http/httptest"
	"runtime"
	"runtime/pprof"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/nfsrdma/nfsrdma/internal/ops/admin"
)

func TestContentionIsRecordedOnlyOnRequest(t *testing.T) {
	mux := http.NewServeMux()
	admin.HandleProfiles(mux)
	get := func(ctx context.Context, query string) string {
		w := httptest.NewRecorder()
		mux.ServeHTTP(w, httptest.NewRequestWithContext(ctx, http.MethodGet, "/debug/pprof/mutex?"+query, nil))
		return w.Body.String()
	}
	ctx, cancel := context.WithTimeout(t.Context(), time.Minute)
	defer cancel()
	var request sync.WaitGroup
	request.Go(func() { get(ctx, "seconds=3600") })
	for recorded := false; !recorded && ctx.Err() == nil; {
		contend()
		var text strings.Builder
		recorded = pprof.Lookup("mutex").WriteTo(&text, 1) == nil && strings.Contains(text.String(), "contend")
	}
	if text := get(ctx, "debug=1"); !strings.Contains(text, "contend") {
		t.Errorf("the profile lacks the lock:\n%s", text)
	}
	if runtime.SetMutexProfileFraction(-1) == 0 {
		t.Error("the end of one request stopped the recording for another")
	}
	cancel()
	if request.Wait(); runtime.SetMutexProfileFraction(-1) != 0 {
		t.Error("the recording outlasts the requests")
	}
}

func contend() {
	var mu sync.Mutex
	var group sync.WaitGroup
	for range 100 {
		group.Go(func() {
			mu.Lock()
			defer mu.Unlock()
			runtime.Gosched()
		})
	}
	group.Wait()
}
