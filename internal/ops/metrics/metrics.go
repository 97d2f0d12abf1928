// Package metrics serves the server's figures to Prometheus, and its health to
// whoever asks. It counts nothing itself: a scrape reads a [Snapshot].
package metrics

import (
	"errors"
	"fmt"
	"log/slog"
	"net"
	"net/http"
	"net/netip"
	"strings"
	"sync"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/collectors"
	"github.com/prometheus/client_golang/prometheus/promhttp"
	"golang.org/x/net/netutil"

	"github.com/nfsrdma/nfsrdma/internal/ops/admin"
)

// Anyone who can reach the port can ask, so what they can take from the server
// is bounded.
const (
	maxConns       = 64
	maxScrapes     = 4
	maxHeaderBytes = 16 << 10
	readTimeout    = 10 * time.Second
	// writeTimeout is extended by a profile for its own duration.
	writeTimeout = 30 * time.Second
	idleTimeout  = 2 * time.Minute
)

// Config is what Listen needs. Its functions are called concurrently.
type Config struct {
	Snapshot func() Snapshot
	// Problems returns why the server is not healthy.
	Problems func() []string
	// Notes, if set, returns what a server does not do although it is healthy.
	Notes func() []string
	// Profiles adds /debug/pprof/.
	Profiles bool
	Logger   *slog.Logger
}

// A Server serves /metrics and /healthz by HTTP.
type Server struct {
	Addr    netip.AddrPort
	http    http.Server
	serving sync.WaitGroup
}

// Listen serves on addr, which is HOST:PORT, until Close.
func Listen(addr string, cfg Config) (*Server, error) {
	l, err := net.Listen("tcp", addr)
	if err != nil {
		return nil, err
	}
	errorLog := slog.NewLogLogger(cfg.Logger.Handler(), slog.LevelWarn)
	registry := prometheus.NewRegistry()
	registry.MustRegister(
		prometheus.CollectorFunc(func(out chan<- prometheus.Metric) { cfg.Snapshot().Collect(out) }),
		collectors.NewGoCollector(),
		collectors.NewProcessCollector(collectors.ProcessCollectorOpts{}),
	)
	mux := http.NewServeMux()
	mux.Handle("GET /metrics", promhttp.HandlerFor(registry, promhttp.HandlerOpts{ErrorLog: errorLog, MaxRequestsInFlight: maxScrapes}))
	mux.HandleFunc("GET /healthz", func(w http.ResponseWriter, _ *http.Request) {
		if problems := cfg.Problems(); len(problems) > 0 {
			http.Error(w, strings.Join(problems, "\n"), http.StatusServiceUnavailable)
			return
		}
		fmt.Fprintln(w, "ok")
		if cfg.Notes != nil {
			for _, note := range cfg.Notes() {
				fmt.Fprintln(w, "note:", note)
			}
		}
	})
	mux.Handle("GET /{$}", http.RedirectHandler("/metrics", http.StatusFound))
	if cfg.Profiles {
		admin.HandleProfiles(mux)
	}
	bound := l.Addr().(*net.TCPAddr).AddrPort()
	s := &Server{Addr: netip.AddrPortFrom(bound.Addr().Unmap(), bound.Port()), http: http.Server{
		Handler: mux, ErrorLog: errorLog, MaxHeaderBytes: maxHeaderBytes,
		ReadTimeout: readTimeout, WriteTimeout: writeTimeout, IdleTimeout: idleTimeout,
	}}
	s.serving.Go(func() {
		if err := s.http.Serve(netutil.LimitListener(l, maxConns)); !errors.Is(err, http.ErrServerClosed) {
			cfg.Logger.Error("the metrics listener failed", "reason", err.Error())
		}
	})
	return s, nil
}

// Close closes the listener and the connections.
func (s *Server) Close() {
	s.http.Close()
	s.serving.Wait()
}
