"""What a BYTES tensor holds, where a model says so. KServe has no field for that, so it is among the properties."""

HOLDS = "corkage_holds"
# Each element is a JSON document.
JSON = "json"
# An empty element of these two is a missing value. A date is in ISO 8601, and may have a time.
CATEGORY, DATE = "category", "date"
