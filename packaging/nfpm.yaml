# scripts/dist runs nfpm on this file, in a directory that it has filled.
name: nfsrdmad
version: ${VERSION}
arch: ${ARCH}
section: net
maintainer: The nfsrdmad authors
homepage: https://github.com/nfsrdma/nfsrdma
license: MIT
description: |-
  NFS 3, 4.1 and 4.2 server for RDMA and TCP, in user space
  Stock Linux clients mount it with proto=rdma, over InfiniBand, RoCE or iWARP.
  Installing it starts nothing and exports nothing.
umask: 0o022

contents:
  - {src: nfsrdmad, dst: /usr/bin/nfsrdmad, file_info: {mode: 0o755}}
  - {src: packaging/nfsrdmad.service, dst: /usr/lib/systemd/system/nfsrdmad.service}
  - {src: packaging/nfsrdmad-exportfs.service, dst: /usr/lib/systemd/system/nfsrdmad-exportfs.service}
  - {src: packaging/default, dst: /etc/default/nfsrdmad, type: config|noreplace}
  - {src: packaging/ocf/address, dst: /usr/lib/ocf/resource.d/nfsrdma/address, file_info: {mode: 0o755}}
  - {src: man/*, dst: /usr/share/man/man8/}
  - {src: completion.bash, dst: /usr/share/bash-completion/completions/nfsrdmad}
  - {src: completion.fish, dst: /usr/share/fish/vendor_completions.d/nfsrdmad.fish}
  - {src: completion.zsh, dst: /usr/share/zsh/vendor-completions/_nfsrdmad, packager: deb}
  - {src: completion.zsh, dst: /usr/share/zsh/site-functions/_nfsrdmad, packager: rpm}
  - {src: doc, dst: /usr/share/doc/nfsrdmad, type: tree}

scripts:
  postinstall: packaging/postinstall
  preremove: packaging/preremove
  postremove: packaging/postremove

overrides:
  deb:
    depends: ["libc6 (>= ${GLIBC})", libibverbs1, librdmacm1, ibverbs-providers, libgssapi-krb5-2, libkrb5-3]
    recommends: [rdma-core]
  rpm:
    depends:
      - libc.so.6(GLIBC_${GLIBC})(64bit)
      - libibverbs.so.1()(64bit)
      - librdmacm.so.1()(64bit)
      - libgssapi_krb5.so.2()(64bit)
      - libkrb5.so.3()(64bit)
    recommends: [rdma-core]
