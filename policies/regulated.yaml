# A template: "cloister policy init --template regulated" fills it in.
version: 1
description: One job, with no network and no live access. Only the recipients can read its output.

# From this day (00:00 UTC) everything is refused. Review the minimum firmware
# against the vendor's bulletins before you move it.
expires: FILL-IN

# The machines that may run the job, and the guest software that they must boot.
platforms: FILL-IN

# A key broker applies these to a secret under this policy.
release:
  # Each run can tell its owner a little, by how long it takes. So each sealed file opens
  # this often, which leaves room for runs that fail. To allow more, raise the number and
  # run "cloister keys policy NAME --set" again. The runs so far still count.
  max_per_file: 10
  allow: FILL-IN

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
  # The job can connect to nothing.
  egress: []
  # Its owner can send nothing beyond what is listed above.
  interactive: false
  # All output must be sealed, and only to these age keys.
  recipients: FILL-IN

# "cloister policy test" runs these.
tests: FILL-IN
