# A template: "cloister policy init --template production" fills it in.
version: 1
description: For real data. Simulated evidence is refused.

# From this day (00:00 UTC) everything is refused. Review the minimum firmware
# against the vendor's bulletins before you move it.
expires: FILL-IN

# The machines that may run the job, and the guest software that they must boot.
platforms: FILL-IN

# A key broker applies these to a secret under this policy.
release: FILL-IN

# The job. Whatever is not listed here must be absent or at its default.
manifest:
  # The root hash of the file system ("cloister image hash").
  image: FILL-IN
  command: FILL-IN
  skip_entrypoint: FILL-IN
  workdir: FILL-IN
  # "code" must have this exact content. "data" may have any.
  inputs: FILL-IN
  # The only variables that may be set, with their values.
  env: FILL-IN
  # Each secret, with the key of the broker that releases it, or "local".
  secrets: FILL-IN
  labels: FILL-IN
  # A value, or a range such as {min: 512M, max: 2G}.
  limits: FILL-IN
  # The only places to which the job may connect.
  egress: FILL-IN
  # Output must be sealed, and only to these keys.
  recipients: FILL-IN
  # The job's owner may send more than is listed here.
  interactive: FILL-IN
  terminal: FILL-IN

# "cloister policy test" runs these.
tests: FILL-IN
