version: "2"

linters:
  default: standard
  enable:
    - copyloopvar
    - depguard
    - durationcheck
    - errorlint
    - gocritic
    - intrange
    - misspell
    - nolintlint
    - revive
    - unconvert
    - unparam
    - usetesting
  exclusions:
    presets: [std-error-handling]
  settings:
    misspell:
      ignore-rules: [exportfs]
    nolintlint:
      require-explanation: true
      require-specific: true
    depguard:
      # Imports point down the table in docs/architecture.md. Each rule lists
      # all that its packages may import; tests may also reach up.
      rules:
        leaves:
          list-mode: strict
          files: ["**/internal/xdr/**", "**/internal/lend/**", "**/internal/lograte/**", "**/internal/spin/**", "**/internal/convoy/**", "**/internal/prefetch/**", "**/internal/sockowner/**", "**/internal/nfsconf/**", "!$test"]
          allow:
            - $gostd
            - golang.org/x/sys
            - github.com/nfsrdma/nfsrdma/internal/lograte
        backend:
          list-mode: strict
          files: ["**/backend/**", "!$test"]
          allow:
            - github.com/nfsrdma/nfsrdma/internal/lograte
            - github.com/nfsrdma/nfsrdma/internal/lend
            - $gostd
            - golang.org/x/sys
            - github.com/nfsrdma/nfsrdma/internal/spin
            - github.com/nfsrdma/nfsrdma/internal/prefetch
            - github.com/nfsrdma/nfsrdma/backend
            - go.uber.org/goleak
        chunk:
          list-mode: strict
          files: ["**/chunk/**", "!$test"]
          allow:
            - $gostd
            - github.com/nfsrdma/nfsrdma/internal/xdr
            - github.com/nfsrdma/nfsrdma/backend$
        rpcrdma:
          list-mode: strict
          files: ["**/rpcrdma/**", "!$test"]
          allow:
            - $gostd
            - github.com/nfsrdma/nfsrdma/internal/xdr
            - github.com/nfsrdma/nfsrdma/backend$
            - github.com/nfsrdma/nfsrdma/chunk
        frmr:
          list-mode: strict
          files: ["**/frmr/**", "!$test"]
          allow:
            - github.com/nfsrdma/nfsrdma/internal/lograte
            - $gostd
            - github.com/nfsrdma/nfsrdma/internal/lend
            - github.com/nfsrdma/nfsrdma/backend$
            - github.com/nfsrdma/nfsrdma/chunk
        oncrpc:
          list-mode: strict
          files: ["**/oncrpc/**", "!$test"]
          allow:
            - $gostd
            - golang.org/x/sys
            - github.com/nfsrdma/nfsrdma/internal/xdr
            - github.com/nfsrdma/nfsrdma/internal/lend
            - github.com/nfsrdma/nfsrdma/internal/lograte
            - github.com/nfsrdma/nfsrdma/internal/spin
            - github.com/nfsrdma/nfsrdma/internal/convoy
        svcrdma:
          list-mode: strict
          files: ["**/svcrdma/**", "!$test"]
          allow:
            - github.com/nfsrdma/nfsrdma/internal/lend
            - $gostd
            - github.com/nfsrdma/nfsrdma/internal/xdr
            - github.com/nfsrdma/nfsrdma/internal/lograte
            - github.com/nfsrdma/nfsrdma/internal/convoy
            - github.com/nfsrdma/nfsrdma/internal/prefetch
            - github.com/nfsrdma/nfsrdma/backend$
            - github.com/nfsrdma/nfsrdma/chunk
            - github.com/nfsrdma/nfsrdma/rpcrdma
            - github.com/nfsrdma/nfsrdma/frmr
            - github.com/nfsrdma/nfsrdma/oncrpc
        nfsproto:
          list-mode: strict
          files: ["**/internal/nfsproto/**", "!$test"]
          allow:
            - $gostd
            - github.com/nfsrdma/nfsrdma/internal/xdr
            - github.com/nfsrdma/nfsrdma/oncrpc
        storage:
          list-mode: strict
          files: ["**/internal/state/**", "**/internal/exports/**", "**/internal/localfs/**", "**/internal/locks/**", "!$test"]
          allow:
            - $gostd
            - golang.org/x
            - github.com/hashicorp/golang-lru/v2
            - github.com/nfsrdma/nfsrdma/internal/lograte
            - github.com/nfsrdma/nfsrdma/internal/state
            - github.com/nfsrdma/nfsrdma/internal/localfs/
        helper-programs:
          list-mode: strict
          files: ["**/internal/nsm/**", "**/internal/lockd/**", "**/internal/portmap/**", "!$test"]
          allow:
            - $gostd
            - golang.org/x
            - github.com/nfsrdma/nfsrdma/internal/xdr
            - github.com/nfsrdma/nfsrdma/internal/lograte
            - github.com/nfsrdma/nfsrdma/oncrpc
            - github.com/nfsrdma/nfsrdma/internal/state
            - github.com/nfsrdma/nfsrdma/internal/locks
            - github.com/nfsrdma/nfsrdma/internal/portmap
        programs:
          list-mode: strict
          files: ["**/internal/gate/**", "**/internal/nfs3/**", "**/internal/mount/**", "**/internal/nfsacl/**", "**/internal/nlm/**", "!$test"]
          allow:
            - $gostd
            - golang.org/x/sync
            - golang.org/x/time
            - github.com/hashicorp/golang-lru/v2
            - github.com/nfsrdma/nfsrdma/internal/xdr
            - github.com/nfsrdma/nfsrdma/oncrpc
            - github.com/nfsrdma/nfsrdma/internal/lograte
            - github.com/nfsrdma/nfsrdma/internal/nfsproto
            - github.com/nfsrdma/nfsrdma/internal/sockowner
            - github.com/nfsrdma/nfsrdma/internal/exports
            - github.com/nfsrdma/nfsrdma/internal/localfs
            - github.com/nfsrdma/nfsrdma/internal/gate
            - github.com/nfsrdma/nfsrdma/internal/lockd
            - github.com/nfsrdma/nfsrdma/internal/locks
            - github.com/nfsrdma/nfsrdma/internal/nsm
            - github.com/nfsrdma/nfsrdma/internal/portmap
        faults:
          list-mode: strict
          files: ["**/internal/faults/**", "!$test"]
          allow:
            - $gostd
            - github.com/nfsrdma/nfsrdma/backend$
        admin:
          list-mode: strict
          files: ["**/internal/admin/**", "**/internal/activity/**", "**/internal/metrics/**", "**/internal/top/**", "!$test"]
          allow:
            - $gostd
            - golang.org/x
            - github.com/gdamore/tcell/v2
            - github.com/rivo/uniseg
            - github.com/prometheus/client_golang
            - github.com/nfsrdma/nfsrdma/oncrpc
            - github.com/nfsrdma/nfsrdma/svcrdma
            - github.com/nfsrdma/nfsrdma/internal/xdr
            - github.com/nfsrdma/nfsrdma/internal/nfsproto
            - github.com/nfsrdma/nfsrdma/internal/localfs
            - github.com/nfsrdma/nfsrdma/internal/gate
            - github.com/nfsrdma/nfsrdma/internal/locks
            - github.com/nfsrdma/nfsrdma/internal/activity
            - github.com/nfsrdma/nfsrdma/internal/admin
        doctor:
          list-mode: strict
          files: ["**/internal/doctor/**", "!$test"]
          allow:
            - $gostd
            - golang.org/x/sys
            - github.com/nfsrdma/nfsrdma/backend
            - github.com/nfsrdma/nfsrdma/rpcrdma
            - github.com/nfsrdma/nfsrdma/oncrpc
            - github.com/nfsrdma/nfsrdma/internal/nfsproto
            - github.com/nfsrdma/nfsrdma/internal/state
            - github.com/nfsrdma/nfsrdma/internal/exports
            - github.com/nfsrdma/nfsrdma/internal/localfs
            - github.com/nfsrdma/nfsrdma/internal/portmap
            - github.com/nfsrdma/nfsrdma/internal/nsm
            - github.com/nfsrdma/nfsrdma/internal/nlm
            - github.com/nfsrdma/nfsrdma/internal/client
            - github.com/nfsrdma/nfsrdma/internal/admin
        client:
          list-mode: strict
          files: ["**/internal/client/**", "!$test"]
          allow:
            - $gostd
            - golang.org/x
            - github.com/nfsrdma/nfsrdma/internal/xdr
            - github.com/nfsrdma/nfsrdma/backend$
            - github.com/nfsrdma/nfsrdma/chunk
            - github.com/nfsrdma/nfsrdma/rpcrdma
            - github.com/nfsrdma/nfsrdma/oncrpc
            - github.com/nfsrdma/nfsrdma/internal/nfsproto
            - github.com/nfsrdma/nfsrdma/internal/portmap
            - github.com/nfsrdma/nfsrdma/internal/client

formatters:
  enable: [gofmt, goimports]

issues:
  max-issues-per-linter: 0
  max-same-issues: 0
