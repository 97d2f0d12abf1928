# docs/testing.md says what each target needs.

GOLANGCI_LINT := github.com/golangci/golangci-lint/v2/cmd/golangci-lint@v2.15.0
GOVULNCHECK := golang.org/x/vuln/cmd/govulncheck@latest
NFPM_VERSION := v2.48.0
NFPM := bin/nfpm-$(NFPM_VERSION)/nfpm
EXAMPLE := examples/checksum
FUZZTIME := 10m
DIST := dist
PARTS := amd64 arm64 verbs deb rpm
BUILDFLAGS := -trimpath

.PHONY: build static nfpm dist test race vet lint faults fuzz govulncheck packages e2e e2e-long soak bench

build:
	go build -tags verbs,gssapi -o bin/nfsrdmad ./cmd/nfsrdmad

static:
	CGO_ENABLED=0 go build -o bin/nfsrdmad ./cmd/nfsrdmad

nfpm: $(NFPM)

$(NFPM):
	GOBIN="$(CURDIR)/$(@D)" go install github.com/goreleaser/nfpm/v2/cmd/nfpm@$(NFPM_VERSION)

dist: $(if $(filter deb rpm,$(PARTS)),nfpm)
	NFPM="$(CURDIR)/$(NFPM)" BUILDFLAGS="$(BUILDFLAGS)" scripts/dist "$(DIST)" $(PARTS)

test:
	go test ./...
	go -C $(EXAMPLE) test ./...

race:
	go test -race ./...
	go test -race -tags gssapi ./internal/kerberos/...

vet:
	go vet ./...
	go vet -tags verbs,gssapi,e2e ./...
	go -C $(EXAMPLE) vet ./...
	CGO_ENABLED=0 GOARCH=arm64 go build ./...

bin/golangci-lint: Makefile
	GOBIN=$(CURDIR)/bin go install $(GOLANGCI_LINT)

lint: bin/golangci-lint
	bin/golangci-lint run ./...
	bin/golangci-lint run --build-tags verbs,gssapi,e2e ./...
	cd $(EXAMPLE) && $(CURDIR)/bin/golangci-lint run ./...

faults:
	go test -race -timeout 1h ./svcrdma -run TestFaultSchedules -schedules 10000

fuzz:
	@set -e; for package in $$(go list ./...); do \
		for target in $$(go test -list '^Fuzz' $$package | grep '^Fuzz'); do \
			echo "$$package $$target"; \
			go test $$package -run '^$$' -fuzz "^$$target$$" -fuzztime $(FUZZTIME) -fuzzminimizetime 20x; \
		done; \
	done

govulncheck:
	go run $(GOVULNCHECK) -tags verbs,gssapi ./...

packages:
	scripts/install-packages $$(cat e2e/packages.txt)

e2e: packages nfpm
	go test -tags e2e -count=1 -p 1 -v -timeout 60m ./e2e/...

e2e-long: packages nfpm
	scripts/install-packages $$(cat e2e/packages-long.txt)
	NFSRDMA_E2E_LONG=1 go test -tags e2e -count=1 -p 1 -v -timeout 6h ./e2e/...

soak: packages
	go test -tags e2e -count=1 -v -timeout 1h ./e2e/soak -duration 30m -bench . -benchtime 10x

bench: packages
	scripts/install-packages $$(cat e2e/packages-bench.txt)
	go run ./e2e/cmd/bench $(BENCHFLAGS)
