# Every key of version 1. Later programs must keep reading this file.
version: 1
description: Redaction of patient records
expires: 2031-01-01

platforms:
  snp:
    measurements:
      - a1a1a1a1a1a1a1a1a1a1a1a1a1a1a1a1a1a1a1a1a1a1a1a1a1a1a1a1a1a1a1a1a1a1a1a1a1a1a1a1a1a1a1a1a1a1a1a1
      - a2a2a2a2a2a2a2a2a2a2a2a2a2a2a2a2a2a2a2a2a2a2a2a2a2a2a2a2a2a2a2a2a2a2a2a2a2a2a2a2a2a2a2a2a2a2a2a2
    products:
      Genoa:
        min_tcb: {bootloader: 10, tee: 1, snp: 23, microcode: 84}
      Turin:
        min_tcb: {fmc: 1, bootloader: 1, tee: 1, snp: 4, microcode: 71}
        min_committed_tcb: {fmc: 1, bootloader: 1, tee: 1, snp: 3, microcode: 71}
        min_launch_tcb: {fmc: 1, bootloader: 1, tee: 1, snp: 2, microcode: 71}
    vmpl: 0
    chips:
      - c1c1c1c1c1c1c1c1c1c1c1c1c1c1c1c1c1c1c1c1c1c1c1c1c1c1c1c1c1c1c1c1c1c1c1c1c1c1c1c1c1c1c1c1c1c1c1c1c1c1c1c1c1c1c1c1c1c1c1c1c1c1c1c1
      - c2c2c2c2c2c2c2c2
    allow: []
    rules:
      - says: memory has error correction
        cel: claims.snp.ecc_enabled
  tdx:
    measurements:
      - mrtd: b0b0b0b0b0b0b0b0b0b0b0b0b0b0b0b0b0b0b0b0b0b0b0b0b0b0b0b0b0b0b0b0b0b0b0b0b0b0b0b0b0b0b0b0b0b0b0b0
        rtmr0: 101010101010101010101010101010101010101010101010101010101010101010101010101010101010101010101010
        rtmr1: 111111111111111111111111111111111111111111111111111111111111111111111111111111111111111111111111
        rtmr2: 121212121212121212121212121212121212121212121212121212121212121212121212121212121212121212121212
      - mrtd: b1b1b1b1b1b1b1b1b1b1b1b1b1b1b1b1b1b1b1b1b1b1b1b1b1b1b1b1b1b1b1b1b1b1b1b1b1b1b1b1b1b1b1b1b1b1b1b1
        rtmr0: 202020202020202020202020202020202020202020202020202020202020202020202020202020202020202020202020
        rtmr1: 212121212121212121212121212121212121212121212121212121212121212121212121212121212121212121212121
        rtmr2: 222222222222222222222222222222222222222222222222222222222222222222222222222222222222222222222222
        rtmr3: 232323232323232323232323232323232323232323232323232323232323232323232323232323232323232323232323
    products: [Emerald Rapids, Granite Rapids]
    tcb_statuses: [UpToDate, SWHardeningNeeded]
    advisories: [INTEL-SA-00615]
    min_evaluation_number: 18
    chips: [c3c3c3c3c3c3c3c3c3c3c3c3c3c3c3c3]
  tpm:
    measurements:
      - pcr0: d0d0d0d0d0d0d0d0d0d0d0d0d0d0d0d0d0d0d0d0d0d0d0d0d0d0d0d0d0d0d0d0
        pcr7: d7d7d7d7d7d7d7d7d7d7d7d7d7d7d7d7d7d7d7d7d7d7d7d7d7d7d7d7d7d7d7d7
    roots: &root |
      -----BEGIN CERTIFICATE-----
      MIIBfTCCASOgAwIBAgIUPC/+6+35wsuZmG8+PFIDQ6eAmE4wCgYIKoZIzj0EAwIw
      FDESMBAGA1UEAwwJVGVzdCByb290MB4XDTI2MTIyNTA2MTUzMVoXDTM2MTIyMjA2
      MTUzMVowFDESMBAGA1UEAwwJVGVzdCByb290MFkwEwYHKoZIzj0CAQYIKoZIzj0D
      AQcDQgAEA5OGYyeYRT0MZkySIskYfc4rwE+QTcEGWGS8eyHfSfgSjVLmEpFYNIr/
      KtCI1ZawXTkBCl/4yh9wCqKbD+i5U6NTMFEwHQYDVR0OBBYEFMc3Qmk5mS2jd5FP
      xDhVx1NHQx60MB8GA1UdIwQYMBaAFMc3Qmk5mS2jd5FPxDhVx1NHQx60MA8GA1Ud
      EwEB/wQFMAMBAf8wCgYIKoZIzj0EAwIDSAAwRQIgIb49iV+b4P+MhTbPr70RpoeP
      5Xr8d2EJdPWWkpIexwACIQDvcv9wIVJ8y8aqLLsX+RNxKRbuJ58j/VP6a2SM16Uq
      pg==
      -----END CERTIFICATE-----

simulator_roots: *root

manifest:
  image: e1e1e1e1e1e1e1e1e1e1e1e1e1e1e1e1e1e1e1e1e1e1e1e1e1e1e1e1e1e1e1e1
  command:
    - [python3, redact.py]
    - [python3, redact.py, --dry-run]
  skip_entrypoint: false
  workdir: [unset, /sandbox]
  env:
    MODE: strict
    LANG: [C.UTF-8, unset]
    BATCH: any
  inputs:
    - code: redact.py
      digest: sha256:f1f1f1f1f1f1f1f1f1f1f1f1f1f1f1f1f1f1f1f1f1f1f1f1f1f1f1f1f1f1f1f1
    - code: lib
      digest: tree-sha256:f2f2f2f2f2f2f2f2f2f2f2f2f2f2f2f2f2f2f2f2f2f2f2f2f2f2f2f2f2f2f2f2
      optional: true
    - code: tool
      digest: [f3f3f3f3f3f3f3f3f3f3f3f3f3f3f3f3f3f3f3f3f3f3f3f3f3f3f3f3f3f3f3f3, f4f4f4f4f4f4f4f4f4f4f4f4f4f4f4f4f4f4f4f4f4f4f4f4f4f4f4f4f4f4f4f4]
      executable: true
      optional: true
    - data: "*.csv"
    - data: lib/*.csv
      optional: true
    - data: scans
      folder: true
      optional: true
  secrets:
    salt: 5a5a5a5a5a5a5a5a5a5a5a5a5a5a5a5a5a5a5a5a5a5a5a5a5a5a5a5a5a5a5a5a
    token: [local, unset]
  egress:
    - api.example.com:443
    - {to: "mirror.example.com:80", host_visible: true}
  recipients: [age1alpha, age1beta]
  interactive: false
  terminal: false
  limits:
    cpus: 1
    memory: {min: 512M, max: 2G}
    disk: any
    pids: {max: 1024}
    timeout: {min: 10m}
  labels:
    ticket: any
  owner: 0e0e0e0e0e0e0e0e0e0e0e0e0e0e0e0e0e0e0e0e0e0e0e0e0e0e0e0e0e0e0e0e
  rules:
    - says: at most four inputs
      cel: size(manifest.input_names) <= 4

tests:
  - accept: the monthly run
    job:
      image: e1e1e1e1e1e1e1e1e1e1e1e1e1e1e1e1e1e1e1e1e1e1e1e1e1e1e1e1e1e1e1e1
      command: [python3, redact.py]
      skip_entrypoint: false
      workdir: /sandbox
      env: {MODE: strict}
      inputs:
        - {name: redact.py, digest: f1f1f1f1f1f1f1f1f1f1f1f1f1f1f1f1f1f1f1f1f1f1f1f1f1f1f1f1f1f1f1f1, executable: false}
        - patients.csv
      secrets: {salt: 5a5a5a5a5a5a5a5a5a5a5a5a5a5a5a5a5a5a5a5a5a5a5a5a5a5a5a5a5a5a5a5a, token: local}
      egress: [api.example.com:443]
      recipients: [age1alpha]
      interactive: false
      terminal: false
      limits: {cpus: 1, memory: 1G, disk: 512M, pids: 1024, timeout: 1h}
      labels: {ticket: "42"}
      owner: 0e0e0e0e0e0e0e0e0e0e0e0e0e0e0e0e0e0e0e0e0e0e0e0e0e0e0e0e0e0e0e0e
  - refuse: a shell
    like: the monthly run
    job: {command: [sh]}
    because: manifest_command
