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
    rules:
      # cgo writes 0 == 0 into each call that is given the address of a variable.
      - {path: internal/kerberos/, linters: [gocritic], text: dupSubExpr}
  settings:
    misspell:
      ignore-rules: [exportfs]
    nolintlint:
      require-explanation: true
      require-specific: true
    depguard:
      # Imports point down the table in docs/architecture.md. A strict rule lists
      # all that its packages may import. Tests and their helpers may also reach up.
      rules:
        rpc:
          list-mode: strict
          files: ["**/internal/rpc/**", "**/xdr/**", "!$test"]
          allow:
            - $gostd
            - golang.org/x/sys
            - github.com/nfsrdma/nfsrdma/internal/rpc
        backend:
          list-mode: strict
          files: ["**/backend/**", "!$test"]
          allow:
            - $gostd
            - golang.org/x/sys
            - go.uber.org/goleak
            - github.com/nfsrdma/nfsrdma/internal/rpc
            - github.com/nfsrdma/nfsrdma/backend
        codecs:
          list-mode: strict
          files: ["**/chunk/**", "**/rpcrdma/**", "!$test"]
          allow:
            - $gostd
            - github.com/nfsrdma/nfsrdma/xdr
            - github.com/nfsrdma/nfsrdma/backend$
            - github.com/nfsrdma/nfsrdma/chunk
        frmr:
          list-mode: strict
          files: ["**/frmr/**", "!$test"]
          allow:
            - $gostd
            - github.com/nfsrdma/nfsrdma/internal/rpc
            - github.com/nfsrdma/nfsrdma/backend$
            - github.com/nfsrdma/nfsrdma/chunk
        oncrpc:
          list-mode: strict
          files: ["**/oncrpc/**", "!$test"]
          allow:
            - $gostd
            - golang.org/x/sys
            - github.com/nfsrdma/nfsrdma/xdr
            - github.com/nfsrdma/nfsrdma/internal/rpc
        svcrdma:
          list-mode: strict
          files: ["**/svcrdma/**", "!$test"]
          allow:
            - $gostd
            - github.com/nfsrdma/nfsrdma/xdr
            - github.com/nfsrdma/nfsrdma/internal/rpc
            - github.com/nfsrdma/nfsrdma/backend$
            - github.com/nfsrdma/nfsrdma/chunk
            - github.com/nfsrdma/nfsrdma/rpcrdma
            - github.com/nfsrdma/nfsrdma/frmr
            - github.com/nfsrdma/nfsrdma/oncrpc
        kerberos:
          list-mode: strict
          files: ["**/internal/kerberos/**", "!$test", "!**/*test/*.go"]
          allow:
            - $gostd
            - github.com/nfsrdma/nfsrdma/oncrpc
        storage:
          list-mode: strict
          files: ["**/internal/storage/**", "!$test"]
          allow:
            - $gostd
            - golang.org/x
            - github.com/hashicorp/golang-lru/v2
            - github.com/moby/sys/mountinfo
            - github.com/nfsrdma/nfsrdma/internal/rpc/lograte
            - github.com/nfsrdma/nfsrdma/internal/storage
        export:
          list-mode: strict
          files: ["**/internal/export/**", "!$test", "!**/*test/*.go"]
          allow:
            - $gostd
            - golang.org/x
            - github.com/agnivade/levenshtein
            - github.com/mdlayher/netlink
            - github.com/nfsrdma/nfsrdma/internal/rpc/lograte
            - github.com/nfsrdma/nfsrdma/oncrpc
            - github.com/nfsrdma/nfsrdma/internal/storage
            - github.com/nfsrdma/nfsrdma/internal/export
        nfs:
          list-mode: strict
          files: ["**/internal/nfs/**", "!$test", "!**/*test/*.go"]
          allow:
            - $gostd
            - golang.org/x
            - github.com/hashicorp/golang-lru/v2
            - github.com/nfsrdma/nfsrdma/internal/rpc/lograte
            - github.com/nfsrdma/nfsrdma/xdr
            - github.com/nfsrdma/nfsrdma/oncrpc
            - github.com/nfsrdma/nfsrdma/internal/storage
            - github.com/nfsrdma/nfsrdma/internal/export
            - github.com/nfsrdma/nfsrdma/internal/nfs
        client:
          list-mode: strict
          files: ["**/internal/client/**", "!$test"]
          allow:
            - $gostd
            - golang.org/x
            - github.com/nfsrdma/nfsrdma/xdr
            - github.com/nfsrdma/nfsrdma/backend$
            - github.com/nfsrdma/nfsrdma/chunk
            - github.com/nfsrdma/nfsrdma/rpcrdma
            - github.com/nfsrdma/nfsrdma/oncrpc
            - github.com/nfsrdma/nfsrdma/internal/nfs/nfsproto
            - github.com/nfsrdma/nfsrdma/internal/nfs/nfs4proto
            - github.com/nfsrdma/nfsrdma/internal/nfs/portmap
            - github.com/nfsrdma/nfsrdma/internal/client
        ops:
          files: ["**/internal/ops/**", "!$test"]
          deny:
            - pkg: github.com/nfsrdma/nfsrdma/internal/daemon
        daemon:
          files: ["**/internal/daemon/**", "!$test"]
          deny:
            - pkg: github.com/spf13
              desc: flags belong to cmd/nfsrdmad
        testing:
          files: ["**/internal/**", "**/cmd/nfsrdmad/**", "!**/e2e/**", "!**/internal/testing/**", "!$test", "!**/*test/*.go"]
          deny:
            - pkg: github.com/nfsrdma/nfsrdma/internal/testing

formatters:
  enable: [gofmt, goimports]

issues:
  max-issues-per-linter: 0
  max-same-issues: 0
