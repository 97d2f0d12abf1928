package admin

import (
	"net/http"
	"net/http/pprof"
	"runtime"
	"sync"
)

// contentionSampling is how many waits for a lock go to one that is recorded.
const contentionSampling = 10

// HandleProfiles serves Go's profiles under /debug/pprof/.
func HandleProfiles(mux *http.ServeMux) {
	mux.HandleFunc("GET /debug/pprof/", pprof.Index)
	mux.HandleFunc("GET /debug/pprof/profile", pprof.Profile)
	mux.HandleFunc("GET /debug/pprof/trace", pprof.Trace)
	mux.HandleFunc("GET /debug/pprof/mutex", serveContention)
}

// serveContention records waits for locks only while a request lasts, as one
// with ?seconds=N does, so that they cost nothing otherwise.
func serveContention(w http.ResponseWriter, r *http.Request) {
	addContentionWatchers(1)
	defer addContentionWatchers(-1)
	pprof.Handler("mutex").ServeHTTP(w, r)
}

// contention is global, as the runtime's setting is.
var contention struct {
	sync.Mutex
	watchers int
}

func addContentionWatchers(n int) {
	contention.Lock()
	defer contention.Unlock()
	contention.watchers += n
	runtime.SetMutexProfileFraction(min(contention.watchers, 1) * contentionSampling)
}
