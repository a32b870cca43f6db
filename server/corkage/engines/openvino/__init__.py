"""OpenVINO: every model format, every Intel device, reshaping and preprocessing."""
