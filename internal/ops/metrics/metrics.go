// Package metrics serves the server's figures to Prometheus, and its health to
// whoever asks. It counts nothing itself: a scrape reads a [Snapshot].
package metrics

import (
	"fmt"
	"log/slog"
	"net"
	"net/http"
	"net/netip"
	"slices"
	"strings"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/collectors"
	"github.com/prometheus/client_golang/prometheus/promhttp"
	"golang.org/x/net/netutil"

	"github.com/nfsrdma/nfsrdma/internal/ops/activity"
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
	listener net.Listener
	http     http.Server
}

// Listen binds addr, which is HOST:PORT. Nothing is answered before Serve.
func Listen(addr string, cfg Config) (*Server, error) {
	l, err := net.Listen("tcp", addr)
	if err != nil {
		return nil, err
	}
	errorLog := slog.NewLogLogger(cfg.Logger.Handler(), slog.LevelWarn)
	registry := prometheus.NewRegistry()
	registry.MustRegister(
		collector{Families(), cfg.Snapshot},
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
	return &Server{listener: netutil.LimitListener(l, maxConns), http: http.Server{
		Handler: mux, ErrorLog: errorLog, MaxHeaderBytes: maxHeaderBytes,
		ReadTimeout: readTimeout, WriteTimeout: writeTimeout, IdleTimeout: idleTimeout,
	}}, nil
}

// Addr returns where the server listens.
func (s *Server) Addr() netip.AddrPort {
	addr := s.listener.Addr().(*net.TCPAddr).AddrPort()
	return netip.AddrPortFrom(addr.Addr().Unmap(), addr.Port())
}

// Serve answers requests. After Close it returns http.ErrServerClosed.
func (s *Server) Serve() error { return s.http.Serve(s.listener) }

// Close closes the listener and the connections.
func (s *Server) Close() {
	s.http.Close()
	s.listener.Close() // in case Serve never ran
}

type collector struct {
	families []Family
	snapshot func() Snapshot
}

func (c collector) Describe(out chan<- *prometheus.Desc) {
	for _, f := range c.families {
		out <- f.desc
	}
}

func (c collector) Collect(out chan<- prometheus.Metric) {
	snapshot := c.snapshot()
	for i := range c.families {
		f := &c.families[i]
		f.collect(&snapshot, sink{family: f, out: out})
	}
}

// A sink takes the series of a family.
type sink struct {
	family *Family
	labels []string // the values of the first labels
	out    chan<- prometheus.Metric
}

func (s sink) value(v float64, labels ...string) {
	kind := prometheus.GaugeValue
	if s.family.Kind == Counter {
		kind = prometheus.CounterValue
	}
	s.out <- prometheus.MustNewConstMetric(s.family.desc, kind, v, slices.Concat(s.labels, labels)...)
}

func (s sink) histogram(l *activity.Latencies) {
	s.out <- prometheus.MustNewConstHistogram(s.family.desc, l.Count, l.Seconds, l.AtMost, s.labels...)
}
