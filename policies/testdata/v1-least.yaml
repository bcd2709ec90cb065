# The keys of version 1 that narrow a grant or waive a broker's refusal. Later programs must keep reading this file.
version: 1
platforms:
  snp:
    measurements: any
    alias_check: true
    products:
      Turin: {min_tcb: any, mitigations: 0xb, launch_mitigations: 0x3}
  tdx: {measurements: any, products: any, tcb_update: standard}
manifest:
  image: any
  command: any
  recipients: {all_of: [age1alpha, age1beta]}
  limits: any
release: {max_per_file: 10, allow: [any_code, local_secrets]}
