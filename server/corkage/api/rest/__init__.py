"""KServe over HTTP, and the control routes."""
