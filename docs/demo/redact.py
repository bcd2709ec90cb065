"""Replace the identifiers in patients.csv with keyed pseudonyms. A demonstration, not a de-identification method."""
import csv
import hmac
import re
from pathlib import Path

IDENTIFIER = re.compile(r"\d{3}-\d{2,3}-\d{4}|\S+@\S+")
salt = Path("/run/secrets/salt").read_bytes()

with open("patients.csv", newline="", encoding="utf-8-sig") as source:
    rows = list(csv.DictReader(source))

with open("/out/redacted.csv", "w", newline="", encoding="utf-8") as target:
    writer = csv.writer(target, lineterminator="\n")
    writer.writerow(["patient", "birth_year", "zip3", "diagnosis", "note"])
    for row in rows:
        pseudonym = hmac.new(salt, row["ssn"].encode(), "sha256").hexdigest()[:12]
        note = IDENTIFIER.sub("[removed]", row["note"])
        writer.writerow([pseudonym, row["birth_date"][:4], row["zip"][:3], row["diagnosis"], note])

print(f"redacted {len(rows)} records")
