package main

import (
	"io"
	"log/slog"
	"os"
	"time"

	"github.com/rs/zerolog"
)

// A logFormat is a value of --log-format.
type logFormat string

const (
	logAuto logFormat = "auto"
	logText logFormat = "text"
	logJSON logFormat = "json"
)

// newLogger returns a logger for the libraries, that writes to out through zerolog.
func newLogger(out io.Writer, levelName string, format logFormat) *slog.Logger {
	level, _ := zerolog.ParseLevel(levelName) // the flag has checked it
	terminal := isTerminal(out)
	if format == logText || format == logAuto && terminal {
		out = zerolog.ConsoleWriter{Out: out, TimeFormat: time.TimeOnly, NoColor: !terminal || os.Getenv("NO_COLOR") != ""}
	}
	return slog.New(zerolog.NewSlogHandler(zerolog.New(zerolog.SyncWriter(out)).Level(level)))
}
